"""`Executor`: the farm as a `concurrent.futures.Executor`."""

import concurrent.futures
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import index
from typing import Any, NoReturn, Self, TypeVar, Unpack, cast, overload

from fsdispatch.calls import task  # noqa: F401 (It declares stored names.)
from fsdispatch.calls.encoding import Reference
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.racing import OpenPromise
from fsdispatch.calls.space import Space
from fsdispatch.client.options import Options, StrPath, TaskOptions, job_options
from fsdispatch.core.messages import Load
from fsdispatch.executor.call_keys import key_of
from fsdispatch.executor.future_map import check_sizes, map_by_futures
from fsdispatch.executor.mapping import Map
from fsdispatch.executor.python_job import PythonJob
from fsdispatch.executor.shutdown import Shutdown
from fsdispatch.executor.with_options import WithOptions
from fsdispatch.farm import Farm
from fsdispatch.system import machine

T = TypeVar("T")


class ExecutorOptions(TaskOptions, total=False):
    """An Executor takes these `Options` of a job."""

    priority: int
    speculate: int
    at_most_once: bool
    grace: float
    env: Mapping[str, str]
    setup: str


class Executor(concurrent.futures.Executor):
    """This `concurrent.futures.Executor` runs calls on a farm's slaves, as one job.

    Lambdas, closures and the functions of a script or notebook all work. Slaves need the same
    minor version of Python, and the installed packages that the calls use. Your own modules are
    copied into the job. The Executor stands in as the master whenever the farm has none.

    Args:
        farm: The farm's folder, which is created if need be. Without it, the Executor makes a
            private farm on this machine, and removes it at the end.
        slots: How many cores of this machine run calls. The default is all of them for a private
            farm, and none otherwise.
        name: The job's name, by which `attach` finds it later. In a named job, each call is
            safely on the share before `submit` returns.
        resume: A call that the last job of this name has finished or is running is not run again.
        key_file: The file with the farm's key, if it has one.
        initializer: Each worker calls this before its first call. What it sets lasts there.
        initargs: The initializer gets these arguments.
        max_tasks_per_child: A worker is replaced after this many calls.
        options: Any of `retries`, `timeout`, `priority`, `cpus`, `memory_mb`, `gpus`, `needs`,
            `speculate`, `at_most_once`, `grace`, `env` and `setup`, which mean the same as in
            `Farm.submit`.
    """

    def __init__(
        self,
        farm: StrPath | None = None,
        *,
        slots: int | None = None,
        name: str | None = None,
        resume: bool = False,
        key_file: StrPath | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        **options: Unpack[ExecutorOptions],
    ) -> None:
        stored_options, env = job_options(cast(Options, options), ExecutorOptions.__optional_keys__)
        if name is not None and not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"A job's name must be printable text, not {name!r}.")
        if isinstance(farm, int):
            raise TypeError(f"The first argument is a farm's folder. Write Executor(slots={farm}).")
        if slots is not None and index(slots) < (1 if farm is None else 0):
            raise ValueError("slots must be greater than 0.")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable.")
        if max_tasks_per_child is not None and index(max_tasks_per_child) < 1:
            raise ValueError("max_tasks_per_child must be >= 1.")
        if resume and (farm is None or name is None):
            raise ValueError("resume needs a farm's folder and a name, to find the earlier job by.")
        start = None if initializer is None else partial(initializer, *initargs)
        signature = key_of((start, max_tasks_per_child)) if resume else ""
        script = getattr(sys.modules["__main__"], "__file__", None) or "python"
        if farm is None:
            opened, slots = Farm.temporary(key_file=key_file), slots or machine.usable_cpus()
        else:
            opened = Farm(farm, key_file=key_file)
        name, is_durable = name or os.path.basename(script), name is not None
        setup = options.get("setup", "")
        self._begin(
            PythonJob.create(
                opened,
                slots or 0,
                name,
                stored_options,
                env,
                setup,
                durable=is_durable,
                signature=signature,
            )
        )
        try:
            if not self._python_job.code.has_job:
                self._python_job.code.set_rules(start, max_tasks_per_child)
        except BaseException:
            self.terminate()
            raise

    @classmethod
    def attach(
        cls, farm: StrPath, name: str, *, slots: int | None = None, key_file: StrPath | None = None
    ) -> Self:
        """Return an Executor for the newest Python job of this name, whose client may have died.

        Its `futures` give the results of the earlier calls, and it can submit more. Raises
        `FarmError` if there is no such job, or if another version of Python made it.
        """
        self = cls.__new__(cls)
        opened = Farm(farm, key_file=key_file, create=False)
        self._begin(PythonJob.attach(opened, slots or 0, name))
        return self

    @overload
    def submit(self, fn: Callable[..., Promise[T]], /, *args: Any, **kwargs: Any) -> Promise[T]: ...
    @overload
    def submit(
        self, fn: Callable[..., T | Promise[T]], /, *args: Any, **kwargs: Any
    ) -> Promise[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Promise[Any]:
        """Schedule `fn(*args, **kwargs)`, and return a `Promise` of its result.

        The call gets its own copies of the function and the arguments, as they are now. A promise
        among the arguments is waited for, and arrives as its value.
        """
        return self._open_job().submit(fn, args, kwargs)

    @overload
    def map(
        self,
        fn: Callable[..., Promise[T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...
    @overload
    def map(
        self,
        fn: Callable[..., T | Promise[T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]: ...
    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """Call `fn` on the items of the iterables, and return an iterator of the results in order.

        All calls are submitted at once. The iterator raises `TimeoutError` if a result is still
        missing `timeout` seconds after this call. If it raises or is closed, the remaining calls
        are cancelled. Calls are batched by how long they take, so `chunksize` is ignored.

        With `buffersize`, only that many calls are submitted ahead of the results that you have
        taken, so the iterables may be endless.
        """
        check_sizes(chunksize, buffersize)
        if buffersize or self._python_job.known_calls:
            return map_by_futures(self._open_job, fn, iterables, timeout, buffersize)
        calls = Map(self._open_job(), timeout)
        self._shutdown.maps.add(calls)
        calls.send(fn, iterables)
        return calls.results()

    def put(self, value: T) -> Reference[T]:
        """Store a value as it is now, and return a reference to pass to calls in its place.

        Each call gets its own copy. `submit` need not look at the value again, however large.
        """
        key = key_of(value) if self._python_job.known_calls else ""
        reference = self._open_job().encoder.put(value)
        reference._key = key
        return reference

    def options(self, **options: Unpack[TaskOptions]) -> WithOptions:
        """Return an object whose `submit` and `map` use these options in place of the job's.

        They are any of `cpus`, `memory_mb`, `gpus`, `needs`, `timeout` and `retries`.
        """
        return WithOptions(self._open_job, options)

    def promise(self) -> OpenPromise[Any]:
        """Make a promise for calls to race for. Pass them its `sender`."""
        return self._open_job().open_promise()

    def futures(self) -> list[Promise[Any]]:
        """Return a promise for every call that any client has made in this job, oldest first."""
        return self._python_job.futures()

    def emitted(self, timeout: float | None = None) -> Iterator[Any]:
        """Yield every value that the job's tasks `emit`, from the first, until no task is left.

        Raises `TimeoutError` after `timeout` seconds with nothing new.
        """
        yield from self._python_job.emitted(timeout)  # As a generator, it keeps the Executor alive.

    def space(self, name: str = "default") -> Space:
        """Return one of the farm's tuple spaces. It exists as soon as it is used."""
        return Space(lambda: self._python_job.session, name, in_task=False)

    def spaces(self) -> dict[str, int]:
        """Return the names of the farm's tuple spaces, and how many tuples each holds."""
        session = self._python_job.session
        session.catch_up()
        with session.changed:
            return {name: len(it.tuples) for name, it in session.state.spaces.named.items()}

    def load(self) -> Load:
        """Return how busy the farm is, in the same form as `fsdispatch.load`."""
        session = self._python_job.session
        session.wait_until(lambda: session.has_caught_up)
        with session.changed:
            return session.state.load()

    def update_code(self) -> None:
        """Copy your own modules into the job again, for the tasks that no slave holds yet."""
        self._open_job().update_code()

    def joblib_backend(self) -> Any:
        """Return a backend for `joblib.parallel_config`, which sends joblib's calls here."""
        from fsdispatch.executor.joblib_backend import FarmBackend

        return FarmBackend(self._open_job, lambda: self._max_workers)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and disconnect once every task of the job has ended.

        With `wait`, return only then. With `cancel_futures`, first cancel the calls that have not
        started. Leaving a `with` block calls this, or `terminate` after Ctrl-C.
        """
        self._shutdown.finish(wait=wait, cancel=cancel_futures)

    def terminate(self) -> None:
        """Cancel everything, kill the calls that are running, and shut down."""
        self._shutdown.terminate()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.terminate()
        else:
            self.shutdown()

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            "A call cannot use its client's Executor, or that Executor's joblib backend: it would "
            "hold a slot while it waited for another. Use fsdispatch.spawn inside the call."
        )

    @property
    def _max_workers(self) -> int:
        """dask and joblib keep this many calls in flight. Slaves may join, so leave room."""
        slots = max(self.load().slots, self._python_job.connection.slots)
        return slots if self._python_job.farm.is_temporary else max(2 * slots, 16)

    def _begin(self, python_job: PythonJob) -> None:
        self._python_job = python_job
        self._shutdown = Shutdown(self, python_job)

    def _open_job(self) -> PythonJob:
        if not self._shutdown.takes_calls:
            raise RuntimeError("cannot schedule new futures after shutdown, or in a forked child")
        self._python_job.code.send_new()
        return self._python_job
