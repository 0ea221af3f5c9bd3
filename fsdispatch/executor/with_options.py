"""`Executor.options` gives some calls other needs than those of their job."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from msgspec import structs

from fsdispatch.calls.promise import Promise
from fsdispatch.client.options import Options, TaskOptions, job_options, refuse_unknown
from fsdispatch.core.messages import Link
from fsdispatch.core.spec import JobOptions
from fsdispatch.executor.future_map import check_sizes, map_by_futures
from fsdispatch.executor.python_job import PythonJob

T = TypeVar("T")


class WithOptions:
    """It submits calls to an Executor's job, with the options given to `Executor.options`."""

    def __init__(self, open_job: Callable[[], PythonJob], options: TaskOptions) -> None:
        self._open_job = open_job
        self._link = _link_for(options, open_job().spec.options)

    def submit(self, fn: Callable[..., T | Promise[T]], /, *args: Any, **kwargs: Any) -> Promise[T]:
        """Do what `Executor.submit` does, with these options."""
        return self._open_job().submit(fn, args, kwargs, self._link)

    def map(
        self,
        fn: Callable[..., T | Promise[T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Do what `Executor.map` does, with these options."""
        check_sizes(chunksize, buffersize)
        return map_by_futures(self._open_job, fn, iterables, timeout, buffersize, self._link)


def _link_for(options: TaskOptions, job: JobOptions) -> Link:
    refuse_unknown(options, TaskOptions.__optional_keys__)
    own = job_options(cast(Options, {**options, "at_most_once": job.at_most_once}))[0]
    amounts = {name: it for name, it in structs.asdict(own.demand).items() if name in options}
    return Link(
        0,
        demand=structs.replace(job.demand, **amounts),
        tags=own.needs if "needs" in options else None,
        retries=own.retries if "retries" in options else None,
        timeout_seconds=(own.timeout_seconds or 0.0) if "timeout" in options else None,
    )
