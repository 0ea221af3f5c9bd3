"""`Executor`: the farm as a `concurrent.futures.Executor`."""

import concurrent.futures
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Self, TypeVar, Unpack, overload

from fsdispatch.calls.promise import OpenPromise, Promise
from fsdispatch.calls.space import Space, SpaceLink
from fsdispatch.core.messages import Load
from fsdispatch.core.spec import JobSpec
from fsdispatch.executor.client import Client
from fsdispatch.executor.connection import Connection, StrPath
from fsdispatch.executor.mapping import Map
from fsdispatch.executor.options import ExecutorOptions, terms_and_env
from fsdispatch.executor.shutdown import Shutdown
from fsdispatch.slot.calls import PYTHON

T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Runs calls on a farm's slaves, as one job.

    With no `farm` it makes a private one on this machine. With one, it stands in as the master
    whenever there is none. `slots` are cores of this machine to use: by default all of them for
    a private farm, and none otherwise. Give the job a `name` to `attach` to it later.
    """

    def __init__(
        self,
        farm: StrPath | None = None,
        *,
        slots: int | None = None,
        name: str | None = None,
        key_file: StrPath | None = None,
        **options: Unpack[ExecutorOptions],
    ) -> None:
        (terms, env), folder = terms_and_env(options), os.getcwd()
        if name is not None and not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"A job's name must be printable text, not {name!r}.")
        connection = Connection(farm, slots, key_file)
        script = getattr(sys.modules["__main__"], "__file__", None) or "python"
        spec = JobSpec(
            name=name or os.path.basename(script),
            source="python",
            action="call",
            cwd=connection.farm.place(folder),
            env=env,
            options=terms,
            attached=True,
            waits_for_slaves=False,
            python=PYTHON,
        )
        self._begin(Client(connection, spec, durable=name is not None))
        connection.start()

    @classmethod
    def attach(
        cls, farm: StrPath, name: str, *, slots: int | None = None, key_file: StrPath | None = None
    ) -> Self:
        """Take up the newest job of this name, whose client may have died. See `futures`."""
        self = cls.__new__(cls)
        connection = Connection(farm, slots, key_file, must_exist=True)
        try:
            connection.start()
            job = connection.attach(name)
            self._begin(Client(connection, job.spec, job, durable=True))
        except BaseException:
            connection.close()
            raise
        return self

    @overload
    def submit(self, fn: Callable[..., Promise[T]], /, *args: Any, **kwargs: Any) -> Promise[T]: ...
    @overload
    def submit(
        self, fn: Callable[..., T | Promise[T]], /, *args: Any, **kwargs: Any
    ) -> Promise[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Promise[Any]:
        """A future among the arguments is waited for, and arrives as its value."""
        return self._open_client().submit(fn, args, kwargs)

    @overload
    def map(
        self,
        fn: Callable[..., Promise[T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]: ...
    @overload
    def map(
        self,
        fn: Callable[..., T | Promise[T]],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]: ...
    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[Any]:
        """Calls are batched by how long they take, so `chunksize` is not needed and is ignored."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        calls = Map(self._open_client(), timeout)
        self._shutdown.maps.add(calls)
        calls.send(fn, iterables)
        return calls.results()

    def promise(self) -> OpenPromise[Any]:
        """A promise for calls to race for. Pass them its `sender`."""
        return self._open_client().open_promise()

    def futures(self) -> list[Promise[Any]]:
        """One for every call that any client has made in this job, in the order they were made."""
        return self._client.futures()

    def emitted(self, timeout: float | None = None) -> Iterator[Any]:
        """All that the job's tasks `emit`, from the first, until no task is left.

        Raises TimeoutError after `timeout` seconds with nothing new.
        """
        yield from self._client.emitted(timeout)  # As a generator, it keeps the Executor alive.

    def space(self, name: str = "default") -> Space:
        """One of the farm's tuple spaces."""
        return Space(lambda: self._spaces, name)

    def spaces(self) -> dict[str, int]:
        """The farm's tuple spaces, and how many tuples each holds."""
        return self._spaces.sizes()

    def load(self) -> Load:
        """How busy the farm is: its `slots`, and how many tasks are `running` and `waiting`."""
        session = self._client.session
        session.wait_until(lambda: session.has_caught_up)
        with session.changed:
            return session.state.load()

    def update_code(self) -> None:
        """Snapshot your modules again. Tasks that no slave holds yet will run the new code."""
        self._open_client().update_code()

    def joblib_backend(self) -> Any:
        """For `joblib.parallel_config(backend=...)`."""
        from fsdispatch.executor.joblib_backend import FarmBackend

        return FarmBackend(self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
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
        connection = self._client.connection
        slots = max(self.load().slots, connection.slots)
        return slots if connection.is_private else max(2 * slots, 16)

    def _begin(self, client: Client) -> None:
        self._client = client
        self._spaces = SpaceLink(client.session)
        self._shutdown = Shutdown(self, client)

    def _open_client(self) -> Client:
        if not self._shutdown.takes_calls:
            raise RuntimeError("cannot schedule new futures after shutdown, or in a forked child")
        self._client.code.keep_up()
        return self._client
