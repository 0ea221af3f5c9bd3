"""Several tasks can race to deliver one promise."""

import pickle
from typing import Any, Generic, Self, TypeVar

from fsdispatch.calls.pickle_refs import pickle_context
from fsdispatch.calls.promise import Promise, PromiseOwner
from fsdispatch.calls.running import running_call

T = TypeVar("T")


class Sender(Generic[T]):
    """A sender lets a call deliver an `OpenPromise`. Pass it to each call that is to race."""

    def __init__(self, name: str) -> None:
        self._name = name

    def deliver(self, value: T) -> None:
        """Give the promise this value, once the running task has returned.

        The first delivery wins, and the other tasks that hold this sender are cancelled.
        """
        running_call("Sender.deliver").deliver(self._name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        if pickle_context.dependencies is None:
            raise pickle.PicklingError("A sender can only be passed on as a call's argument.")
        pickle_context.dependencies.senders[self._name] = None
        return Sender, (self._name,)


class OpenPromise(Promise[T]):
    """This promise belongs to no one call: any task that holds its `sender` may deliver it.

    It raises `BrokenPromise` once the last holder has ended without doing so. Its maker counts as
    a holder until it leaves the `with` block, waits for the promise or a dependant of it, or ends.
    """

    sender: Sender[T]

    def __init__(self, job: str, name: str, owner: PromiseOwner | None) -> None:
        super().__init__(job, name, owner)
        self.sender = Sender[T](name)
        self._notice_waiters()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owner:
            self._owner.release(self)
