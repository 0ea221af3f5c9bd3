"""Results are unpickled on a thread of their own, since a pickle can run any code.

A result whose unpickling exits, or never ends, fails alone. The others go on without it.
"""

import pickle
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from fsdispatch.calls.errors import TaskError, one_line
from fsdispatch.calls.pickle_refs import pickle_context, unpickle
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.value_files import ValueFile, ValueReader
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.retry import retry

TAKE_OVER_SECONDS = 0.5  # After this, a new thread takes over the results that wait behind one.
LIMIT_SECONDS = 60.0
SLOWEST_BYTES_PER_SECOND = 1 << 20
_LONGEST_STEP_SECONDS = 1.0  # A longer gap means that this process was suspended or starved.

Receiver = Callable[[Any, BaseException | None], None]


class _Load(NamedTuple):
    pickled: bytes
    receivers: list[Receiver]  # The thread that pops the only one gives the answer.
    how: Callable[[bytes], Any]
    on_file: Callable[[ValueFile], object] | None


class LoaderThread(threading.Thread):
    def __init__(self, serve: Callable[["LoaderThread"], None]) -> None:
        super().__init__(name="loader", target=serve, args=[self], daemon=True)
        self.load: _Load | None = None
        self.file_bytes = 0  # The load has asked for files of this size.
        self.timed: tuple[_Load | None, float] = None, 0.0  # The load has taken this long.


class Loader:
    """Any thread may `add` a pickle. Call `watch` a few times a second, to enforce the limit."""

    def __init__(
        self,
        farm: FarmFolder,
        promise_named: Callable[[str], Promise[Any]],
        on_idle: Callable[[], None],
    ) -> None:
        self._farm = farm
        self._values = ValueReader(farm)
        self._promise_named = promise_named
        self._on_idle = on_idle
        self._queue: SimpleQueue[_Load | None] = SimpleQueue()
        self._unanswered: dict[int, _Load] = {}
        self._is_closed = False
        self._watched_at = time.monotonic()
        self._replaced: list[LoaderThread] = []
        self._thread = LoaderThread(self._serve)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    def add(
        self,
        pickled: bytes,
        receive: Receiver,
        how: Callable[[bytes], Any] = unpickle,
        on_file: Callable[[ValueFile], object] | None = None,
    ) -> None:
        """Queue a pickle. `receive` is called once, with its value or with the error."""
        load = _Load(pickled, [receive], how, on_file)
        self._unanswered[id(load)] = load
        self._queue.put(load)
        if self._is_closed:
            self.close()

    def watch(self) -> None:
        now = time.monotonic()
        step, self._watched_at = min(now - self._watched_at, _LONGEST_STEP_SECONDS), now
        self._replaced = [thread for thread in self._replaced if thread.is_alive()]
        for thread in (*self._replaced, self._thread):
            load, (earlier, seconds) = thread.load, thread.timed
            seconds = seconds + step if load is earlier else 0.0
            thread.timed = load, seconds
            if load is None:
                continue
            if (
                seconds
                > LIMIT_SECONDS + (len(load.pickled) + thread.file_bytes) / SLOWEST_BYTES_PER_SECOND
            ):
                self._give_up(load, f"it had not finished after {seconds:.0f} s")
            if seconds > TAKE_OVER_SECONDS and thread is self._thread:
                self._replaced.append(thread)
                self._thread = LoaderThread(self._serve)
                self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._queue.put(None)
        for load in self._unanswered.copy().values():
            self._give_up(load, "the Executor was stopped first")

    def _serve(self, thread: LoaderThread) -> None:
        pickle_context.promise_named = self._promise_named
        pickle_context.read_file = partial(self._read_file, thread)
        while thread is self._thread:
            if (load := self._queue.get()) is None:
                self._queue.put(None)  # A thread that was just replaced may be waiting too.
                return
            thread.load, thread.file_bytes, value, error = load, 0, None, None
            try:
                value = load.how(load.pickled)
            except Exception as problem:
                error = problem
            except BaseException as problem:  # Raised again as itself, it would end the client.
                error = _cannot_load(f"that raised {one_line(problem)}")
                error.__cause__ = problem
            thread.load = None
            self._answer(load, value, error)
            del load, value, error

    def _read_file(self, thread: LoaderThread, file: ValueFile) -> memoryview:
        thread.file_bytes += file.size
        try:
            data = retry(self._farm, lambda: self._values.read(file))
        except OSError as error:
            raise TaskError(f"Its result cannot be read: {error}") from None
        if thread.load and thread.load.on_file:
            thread.load.on_file(file)
        return data

    def _give_up(self, load: _Load, why: str) -> None:
        self._answer(load, None, _cannot_load(why))

    def _answer(self, load: _Load, value: object, error: BaseException | None) -> None:
        try:
            receive = load.receivers.pop()
        except IndexError:
            return
        try:
            receive(value, error)
        finally:
            del self._unanswered[id(load)]
        if not self._unanswered:
            self._on_idle()


class Loading:
    """It waits for one value from the loader, and costs far less than a future."""

    __slots__ = ("_error", "_pending", "_value")
    _error: BaseException | None
    _value: object

    def __init__(
        self, loader: Loader, pickled: bytes, on_file: Callable[[ValueFile], object] | None = None
    ) -> None:
        self._pending = threading.Lock()
        self._pending.acquire()
        loader.add(pickled, self._receive, on_file=on_file)

    def result(self, timeout: float | None) -> Any:
        """Wait for the value, or raise its error. It may be called only once."""
        if not self._pending.acquire(timeout=-1 if timeout is None else timeout):
            raise TimeoutError
        if self._error is not None:
            raise self._error
        value, self._value = self._value, None  # The caller decides how long it lives.
        return value

    def _receive(self, value: object, error: BaseException | None) -> None:
        self._value, self._error = value, error
        self._pending.release()


def runs_no_code(pickled: bytes) -> bool:
    """From protocol 4 on, a pickle reaches a function or a class only through this opcode."""
    return pickle.STACK_GLOBAL not in pickled


def _cannot_load(why: str) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(
        f"The call's result cannot be unpickled: {why}. "
        "Check the __reduce__ and __setstate__ of its classes, or return plain data."
    )
