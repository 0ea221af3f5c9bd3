"""`Executor`: the farm as a `concurrent.futures.Executor`."""

import concurrent.futures
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import index
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

import msgspec

from fsdispatch.api.client import Client, default_name
from fsdispatch.api.connection import Connection
from fsdispatch.api.errors import add_note
from fsdispatch.api.lifetime import Lifetime
from fsdispatch.api.mapping import MapResults
from fsdispatch.api.promise import OpenPromise, Promise
from fsdispatch.api.space import Space, SpaceLink
from fsdispatch.api.travel import Ties
from fsdispatch.core.lookup import job_named
from fsdispatch.core.messages import Control, Load
from fsdispatch.core.promises import call_name
from fsdispatch.core.spec import JobSpec, Resources, Terms
from fsdispatch.errors import FarmError
from fsdispatch.slot.calls import PYTHON

T = TypeVar("T")
StrPath = str | os.PathLike[str]
FIRST_MAP_BATCH = 64  # Small, so that work starts while a slow iterable is still being read.
MAP_BATCH = 4096


class JobOptions(TypedDict, total=False):
    """The same as the options of `fsdispatch submit`."""

    retries: int
    timeout: float
    priority: int
    cpus: int
    memory_mb: int
    gpus: int
    needs: Sequence[str]
    speculate: int
    at_most_once: bool
    env: Mapping[str, str]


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
        **options: Unpack[JobOptions],
    ) -> None:
        terms, folder = _terms(options), os.getcwd()
        if name is not None and not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"A job's name must be printable text, not {name!r}.")
        connection = self._connect(farm, slots, key_file)
        spec = JobSpec(
            name=name or default_name(),
            source="python",
            action="call",
            cwd=connection.farm.place(folder),
            env=dict(options.get("env", {})),
            terms=terms,
            attached=True,
            patient=False,
            python=PYTHON,
        )
        self._begin(Client(connection, spec), durable=name is not None)
        connection.start()

    @classmethod
    def attach(
        cls, farm: StrPath, name: str, *, slots: int | None = None, key_file: StrPath | None = None
    ) -> Self:
        """Take up the newest job of this name, whose client may have died. See `futures`."""
        self = cls.__new__(cls)
        connection = self._connect(farm, slots, key_file, must_exist=True)
        session = connection.session
        try:
            connection.start()
            # Its answer comes after those to all that the first client left unanswered.
            serial = session.send(Control("attach"))
            while not session.await_answer(serial, 0.5):
                connection.check()
            job = job_named(session.state, name)
            if job is None or job.promises is None:
                raise FarmError(
                    f"The farm has no Python job called {name}. See `fsdispatch status`."
                )
            if job.spec.python != PYTHON:
                raise FarmError(
                    f"Job {name} was made with Python {job.spec.python}, and this is {PYTHON}. "
                    "Attach with the same version."
                )
            session.await_answer(session.send(Control("attach", job.number)))
            self._begin(Client(connection, job.spec, job), durable=True)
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
        client = self._open_client()
        was_idle = client.settlement.is_idle
        try:
            call = client.encoder.encode(client.encoder.head(fn), args, kwargs)
        except Exception as error:
            return self._unsendable(error)
        promise = client.promise_of_new_call(call_name(self._feed, client.send([call])))
        if was_idle or self._durable or client.outbox.is_heavy:
            self._flush()
        else:
            client.session.wake()
        return promise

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
        deadline = None if timeout is None else time.monotonic() + timeout
        results = MapResults(self._open_client())
        self._lifetime.maps.add(results)
        try:
            self._send_map(fn, iterables, results)
        except BaseException:
            results.cancel_rest()  # Nobody will ever read them.
            raise
        return results.values(deadline)

    def promise(self) -> OpenPromise[Any]:
        """A promise for calls to race for. Pass them its `sender`."""
        return self._open_client().open_promise()

    def futures(self) -> list[Promise[Any]]:
        """One for every call that any client has made in this job, in the order they were made."""
        return [self._client.promise_named(name) for name in self._client.call_names()]

    def emitted(self, timeout: float | None = None) -> Iterator[Any]:
        """All that the job's tasks `emit`, from the first, until no task is left.

        Raises TimeoutError after `timeout` seconds with nothing new.
        """
        client, session, seen = self._client, self._client.session, 0

        def unseen() -> bool:
            return session.job is not None and len(session.job.emitted) > seen

        while True:
            if not client.wait_until(
                lambda: unseen() or client.has_ended() or client.is_stalled(), timeout
            ):
                raise TimeoutError(f"No task has emitted anything for {timeout} s.")
            with session.changed:
                has_news, is_stalled = unseen(), client.is_stalled()
            if not has_news:
                if not is_stalled:
                    return
                client.holds.let_go_of_all()
                continue
            for each in session.store.emissions(client.job, client.job.emitted[seen]):
                yield client.settlement.load(each.pickled) if each.pickled else each.text
            seen += 1

    def space(self, name: str = "default") -> Space:
        """One of the farm's tuple spaces."""
        return Space(lambda: self._spaces, name)

    def spaces(self) -> dict[str, int]:
        """The farm's tuple spaces, and how many tuples each holds."""
        self._spaces.catch_up()
        with self._client.session.changed:
            named = self._client.session.state.spaces.named
            return {name: len(space.tuples) for name, space in named.items()}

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
        from fsdispatch.api.joblib_backend import FarmBackend

        return FarmBackend(self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._lifetime.shutdown(wait=wait, cancel=cancel_futures)

    def terminate(self) -> None:
        """Cancel everything, kill the calls that are running, and shut down."""
        self._lifetime.terminate()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.terminate()
        else:
            self.shutdown()

    @property
    def _max_workers(self) -> int:
        """dask and joblib keep this many calls in flight. Slaves may join, so leave room."""
        slots = max(self.load().slots, self._connection.slots)
        return slots if self._connection.is_private else max(2 * slots, 16)

    def _connect(
        self,
        farm: StrPath | None,
        slots: int | None,
        key_file: StrPath | None,
        *,
        must_exist: bool = False,
    ) -> Connection:
        if isinstance(farm, int):
            raise TypeError(f"The first argument is a farm's folder. Write Executor(slots={farm}).")
        if slots is not None and index(slots) < (farm is None):
            raise ValueError("slots must be greater than 0.")
        root = None if farm is None else os.fspath(farm)
        key = None if key_file is None else os.fspath(key_file)
        self._connection = Connection(root, slots, key, must_exist=must_exist)
        return self._connection

    def _begin(self, client: Client, *, durable: bool) -> None:
        self._client = client
        self._feed = client.session.feed.name
        self._durable = durable  # Each call is on the share before `submit` returns.
        self._flush = client.outbox.make_durable if durable else client.outbox.flush
        self._spaces = SpaceLink(client.session)
        self._lifetime = Lifetime(self, self._connection, client)

    def _open_client(self) -> Client:
        if not self._lifetime.takes_calls:
            raise RuntimeError("cannot schedule new futures after shutdown, or in a forked child")
        self._client.prepare()
        return self._client

    def _send_map(
        self, fn: Callable[..., Any], iterables: tuple[Iterable[Any], ...], results: MapResults
    ) -> None:
        client, rows, size = self._client, zip(*iterables, strict=False), FIRST_MAP_BATCH
        try:
            head = client.encoder.head(fn, repeated=True)
        except Exception as error:
            for _ in islice(rows, 1):
                results.add(self._unsendable(error))
            return
        encode = client.encoder.encode
        calls: list[tuple[bytes, Ties]] = []
        unchanging: dict[int, Any] | None = {} if all(map(_is_settled, iterables)) else None

        def send() -> None:
            if calls:
                client.prepare()
                first = client.send(calls)
                results.add(range(first, first + len(calls)))
                self._flush()
                calls.clear()

        for args in rows:
            try:
                calls.append(encode(head, args, None, unchanging))
            except Exception as error:
                send()
                results.add(self._unsendable(error))
            if len(calls) >= size:
                send()
                size = min(2 * size, MAP_BATCH)
        send()

    def _unsendable(self, error: Exception) -> Promise[Any]:
        """The failed future of a call that cannot be pickled."""
        if isinstance(error, FarmError):
            raise error
        promise: Promise[Any] = Promise("", "", self._client)
        if not isinstance(error, pickle.PicklingError):
            add_note(error, "Raised while a call's function and arguments were being pickled.")
        promise.set_exception(error)
        return promise


def _is_settled(iterable: Iterable[Any]) -> bool:
    """No code of the user's runs between its items, so none can change one."""
    return type(iterable).__name__ in ("list", "tuple", "range", "repeat", "ndarray", "product")


def _terms(options: JobOptions) -> Terms:
    if unknown := options.keys() - JobOptions.__optional_keys__:
        hint = " Use slots." if "max_workers" in unknown else ""
        raise TypeError(f"Executor has no option {min(unknown)!r}.{hint}")
    demand = Resources(options.get("cpus", 1), options.get("memory_mb", 0), options.get("gpus", 0))
    needs = options.get("needs", ())
    terms = Terms(
        demand=demand,
        needs=tuple(tag.lower() for tag in ([needs] if isinstance(needs, str) else needs)),
        priority=options.get("priority", 0),
        retries=options.get("retries", 0),
        timeout_seconds=options.get("timeout"),
        speculate=options.get("speculate", 0),
        at_most_once=options.get("at_most_once", False),
    )
    try:
        msgspec.json.decode(msgspec.json.encode(terms), type=Terms)
        msgspec.convert(dict(options.get("env", {})), dict[str, str])
    except (msgspec.ValidationError, TypeError) as error:
        raise TypeError(f"An option of Executor has the wrong type: {error}") from None
    if min(demand.cpus - 1, demand.memory_mb, demand.gpus, terms.retries, terms.speculate) < 0:
        raise ValueError("cpus must be at least 1, and no other count may be negative.")
    if terms.timeout_seconds is not None and not terms.timeout_seconds > 0:
        raise ValueError("timeout must be greater than 0.")
    if terms.at_most_once and (terms.retries or terms.speculate):
        raise ValueError("at_most_once rules out retries and speculate.")
    return terms
