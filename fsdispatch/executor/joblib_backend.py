"""The farm as a joblib backend."""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from fsdispatch.calls.encoding import Encoder, PickledFunction
from fsdispatch.calls.pickle_refs import Dependencies
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.task import CallGroup
from fsdispatch.executor.python_job import PythonJob


class FarmBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, open_job: Callable[[], PythonJob], max_workers: Callable[[], int]) -> None:
        super().__init__(nesting_level=0)
        self._open_job = open_job
        self._max_workers = max_workers
        self._pending: dict[Promise[Any], Any] = {}  # Each maps to the `Parallel` that sent it.

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> Any:
        if options.get("initializer"):
            raise TypeError(
                "Every Parallel shares the Executor's workers, so give the initializer to that: "
                "Executor(initializer=..., initargs=...)."
            )
        return super().configure(n_jobs, parallel, **options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # With one worker, joblib would run the calls in this process.
        return max(2, self._max_workers())

    def submit(
        self, func: Any, callback: Callable[[Future[Any]], None] | None = None
    ) -> Future[Any]:
        python_job = self._open_job()
        try:
            call = _encode(python_job.encoder, func)
        except Exception as error:
            future = python_job.unsendable(error)
        else:
            future = python_job.submit_encoded(call)
        parallel = self._pending[future] = getattr(callback, "parallel", None)
        future.add_done_callback(self._forget)
        if callback:
            future.add_done_callback(callback)
        if getattr(parallel, "_aborting", False):  # Another thread gave up meanwhile.
            future._kill()
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()[0]

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Several `Parallel`s may share this backend, and joblib does not say which gave up."""
        for future, parallel in self._pending.copy().items():
            if getattr(parallel, "_aborting", True):
                future._kill()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def _forget(self, future: Any) -> None:
        del self._pending[future]


def _encode(encoder: Encoder, calls: Any) -> tuple[bytes, Dependencies]:
    """Encode each call apart, since in joblib's own batch they would share their arguments."""
    inputs, dependencies = [], Dependencies()
    functions: dict[int, PickledFunction] = {}
    unchanging: dict[int, Any] = {}
    for function, args, kwargs in calls.items:
        if id(function) not in functions:
            functions[id(function)] = encoder.pickle_function(function)
        raw, own = encoder.encode(functions[id(function)], args, kwargs, unchanging)
        inputs.append(raw)
        dependencies.add(own)
    batch = copy.copy(calls)  # It sets the backend for nested uses of joblib.
    batch.items = [(CallGroup(inputs, dependencies), (), {})]
    return encoder.encode(encoder.pickle_function(batch), (), None)
