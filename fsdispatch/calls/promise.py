"""Futures that other calls can depend on."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar

from fsdispatch.calls import pickle_refs
from fsdispatch.calls.pickle_refs import pickle_context

T = TypeVar("T")
_CANNOT_WAIT = (
    "A task cannot wait for a promise, because it would hold its slot meanwhile. "
    "Pass the promise to fsdispatch.spawn as an argument, or return it."
)


class Keeper(Protocol):
    """What a client's promises need from it."""

    def is_running(self, promise: "Promise[Any]") -> bool: ...
    def cancelled(self, promise: "Promise[Any]") -> None: ...
    def about_to_wait(self, promise: "Promise[Any]") -> None: ...
    def let_go(self, promise: "Promise[Any]") -> None: ...
    def call_back(self, callback: Callable[[Any], object], promise: "Promise[Any]") -> None: ...


class Promise(Future[T]):
    """A `Future` that can be an argument of another call, which then gets its value.

    A task cannot wait for one. It passes it on to `spawn`, or returns it as its own result.
    """

    def __init__(self, job: str, name: str, keeper: Keeper | None) -> None:
        super().__init__()
        self._job = job
        self._name = name
        self._keeper = keeper
        if keeper is None:
            self._waiters = _NO_WAITERS

    def result(self, timeout: float | None = None) -> T:
        self._waitable().about_to_wait(self)
        value = super().result(timeout)
        if self._exception is not None:  # `Future` overlooks an exception that is falsy.
            raise self._exception
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._waitable().about_to_wait(self)
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(partial(self._waitable().call_back, fn))

    def running(self) -> bool:
        return self._keeper is not None and not self.done() and self._keeper.is_running(self)

    def cancel(self) -> bool:
        if self._keeper is None or self.running():
            return False
        self._kill()
        return self.cancelled()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._job != pickle_context.job:
            if not self.done():
                raise pickle.PicklingError("A future of another Executor must be done first.")
            return pickle_refs.itself, (self.result(),)
        if pickle_context.dependencies is None:
            return pickle_refs.promise_named, (self._name,)
        pickle_context.dependencies.needs[self._name] = None
        return pickle_refs.value_of, (self._name,)

    def _kill(self) -> None:
        """Cancel the call even if it is running."""
        if self._keeper is not None and self._mark_cancelled():
            self._keeper.cancelled(self)

    def _mark_cancelled(self) -> bool:
        """True for the one caller that did it."""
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

    def _waitable(self) -> Keeper:
        if self._keeper is None:
            raise RuntimeError(_CANNOT_WAIT)
        return self._keeper


class Sender(Generic[T]):
    """The right to deliver a promise. Pass it to the tasks that are to race for it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def deliver(self, value: T) -> None:
        """Takes effect when this task returns. The first wins, and cancels the other holders."""
        from fsdispatch.calls.task import running_call

        running_call("Sender.deliver").deliver(self._name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        if pickle_context.dependencies is None:
            raise pickle.PicklingError("A sender can only be passed on as a call's argument.")
        pickle_context.dependencies.senders[self._name] = None
        return Sender, (self._name,)


class OpenPromise(Promise[T]):
    """A promise that belongs to no one call: any task that holds its `sender` may deliver it.

    It is broken once the last holder has ended without doing so. Its maker counts as a holder
    until it leaves the `with` block, waits for the promise or a dependant of it, or ends.
    """

    def __init__(self, job: str, name: str, keeper: Keeper | None) -> None:
        super().__init__(job, name, keeper)
        self.sender = Sender[T](name)
        self._notice_waiters()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._keeper:
            self._keeper.let_go(self)


class _Waiters(list[Any]):
    """`wait` and `as_completed` call no method of a future, but they do join this list."""

    def __init__(self, promise: Promise[Any] | None) -> None:
        self._promise = promise

    def append(self, waiter: Any) -> None:
        if self._promise is None:
            raise RuntimeError(_CANNOT_WAIT)
        self._promise._waitable().about_to_wait(self._promise)
        super().append(waiter)


_NO_WAITERS = _Waiters(None)
