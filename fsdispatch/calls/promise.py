"""A promise is a future that other calls can depend on."""

import pickle
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import ref

from fsdispatch.calls import pickle_refs
from fsdispatch.calls.pickle_refs import pickle_context

T = TypeVar("T")
_CANNOT_WAIT = (
    "A task cannot wait for a promise, because it would hold its slot meanwhile. "
    "Pass the promise to fsdispatch.spawn as an argument, or return it."
)


class PromiseOwner(Protocol):
    """A promise needs this from the client that made it. A promise in a task has no owner."""

    def is_running(self, promise: "Promise[Any]") -> bool: ...
    def task_id(self, promise: "Promise[Any]") -> str | None: ...
    def cancel_call(self, promise: "Promise[Any]") -> None: ...
    def about_to_wait(self, promise: "Promise[Any]") -> None: ...
    def release(self, promise: "Promise[Any]") -> None: ...
    def call_back(self, callback: Callable[[Any], object], promise: "Promise[Any]") -> None: ...


class Promise(Future[T]):
    """A promise is a `concurrent.futures.Future` that other calls can depend on.

    If it is among a call's arguments, however deeply nested, that call starts once the promise
    is done and gets its value. If the promise fails or is cancelled, so are its dependants.

    A task cannot wait for a promise. It passes it on to `spawn`, or returns it as its own result.
    """

    _key = ""  # In a job with `resume`, its call has this name in every run.

    def __init__(self, job: str, name: str, owner: PromiseOwner | None) -> None:
        super().__init__()
        self._job = job
        self._name = name
        self._owner = owner
        self._files: list[object] = []  # It keeps the files of its result, for dependants.
        if owner is None:
            self._waiters = _NO_WAITERS

    def result(self, timeout: float | None = None) -> T:
        """Wait for the call, and return its value or raise its exception.

        Raises `TimeoutError` after `timeout` seconds, and the call goes on.
        """
        self._require_owner().about_to_wait(self)
        value = super().result(timeout)
        if self._exception is not None:  # `Future` overlooks an exception that is falsy.
            raise self._exception
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the call, and return its exception, or None if it succeeded."""
        self._require_owner().about_to_wait(self)
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Call `fn` with this promise once it is done. It may wait for other promises."""
        super().add_done_callback(partial(self._require_owner().call_back, fn))

    def running(self) -> bool:
        """Say whether the farm's ledger shows the call as running."""
        return self._owner is not None and not self.done() and self._owner.is_running(self)

    def cancel(self) -> bool:
        """Cancel the call and its dependants. Return False if it is running or has finished.

        The client's view can lag, so a cancelled call may have started. It is then killed.
        """
        if self._owner is None or self.running():
            return False
        self._kill()
        return self.cancelled()

    def kill(self) -> bool:
        """Cancel the call and its dependants, even if it runs. Return False if it is done."""
        self._kill()
        return self.cancelled()

    @property
    def task_id(self) -> str | None:
        """The call's id, such as "2.17", for `fsdispatch show`. It is None if there is no call."""
        return self._require_owner().task_id(self)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # It is slow to import.

        self._require_owner().about_to_wait(self)
        return asyncio.wrap_future(self).__await__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._job != pickle_context.job:
            if not self.done():
                raise pickle.PicklingError("A future of another Executor must be done first.")
            return pickle_refs.itself, (self.result(),)
        if pickle_context.dependencies is None:
            return pickle_refs.promise_named, (self._name,)
        pickle_context.dependencies.needs[self._name] = None
        pickle_context.dependencies.kept[id(self._files)] = self._files
        return pickle_refs.value_of, (self._name,)

    def _kill(self) -> None:
        """Cancel the call even if it is running."""
        if self._owner is not None and self._mark_cancelled():
            self._owner.cancel_call(self)

    def _mark_cancelled(self) -> bool:
        """Cancel only this future. Return True to the first caller that does so."""
        if not super().cancel():
            return False
        with self._condition:
            first = self._state == "CANCELLED"
            if first:
                self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
        return first

    def _fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # It was cancelled meanwhile.
            self.set_exception(error)

    def _notice_waiters(self) -> None:
        self._waiters = _Waiters(self)

    def _require_owner(self) -> PromiseOwner:
        if self._owner is None:
            raise RuntimeError(_CANNOT_WAIT)
        return self._owner


class _Waiters(list[Any]):
    """`wait` and `as_completed` call no method of a future, but they do join this list."""

    def __init__(self, promise: Promise[Any] | None) -> None:
        self._promise = promise and ref(promise)  # A cycle would keep its result's files.

    def append(self, waiter: Any) -> None:
        promise = self._promise() if self._promise else None
        if promise is None:
            raise RuntimeError(_CANNOT_WAIT)
        promise._require_owner().about_to_wait(promise)
        super().append(waiter)


_NO_WAITERS = _Waiters(None)


def countdown(timeout: float | None) -> Callable[[], float | None]:
    """Return a function that gives the seconds left of one timeout that several waits share."""
    if timeout is None:
        return lambda: None
    deadline = time.monotonic() + timeout
    return lambda: max(0.0, deadline - time.monotonic())
