"""A worker notes here which call it is running, and what that call has created so far."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from fsdispatch.calls.encoding import Encoder
from fsdispatch.core.messages import AttemptId, Effect, Link, Load
from fsdispatch.share.farm import FarmFolder

if TYPE_CHECKING:  # It is slow to import, and most workers never use a tuple space.
    from fsdispatch.calls.shared_session import SharedSession


class Worker(Protocol):
    """A running call needs this from the process that runs it."""

    farm: FarmFolder
    has_output: bool  # The slot must collect what this call printed or posted before the next.
    run_call: Callable[[bytes], object]

    @property
    def call(self) -> "RunningCall": ...
    @property
    def encoder(self) -> Encoder: ...
    def new_name(self) -> str: ...
    def checkpoint(self) -> str: ...
    def pickle_result(self, value: object) -> bytes: ...
    def session(self) -> "SharedSession": ...
    def known_load(self) -> tuple[Load, bool]: ...


worker: Worker | None = None  # It is set only in a worker process.


class RunningCall:
    """This is one attempt at a call. What it creates counts only if the master accepts it."""

    def __init__(self, owner: Worker, attempt: AttemptId, attempt_number: int) -> None:
        self.worker = owner
        self.attempt = attempt
        self.attempt_number = attempt_number
        self.effect = Effect(attempt.task)
        self.part = 0  # If several calls run as one task, this counts those that have returned.
        self.has_checkpoint = False
        self.children: list[bytes] = []
        self.delivered: dict[str, bytes] = {}

    def spawn(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str:
        """Add a child call, and return the name of its promise."""
        encoder, name = self.worker.encoder, self.worker.new_name()
        raw, dependencies = encoder.encode(encoder.pickle_function(function), args, kwargs)
        self.effect.children.append(
            Link(len(self.children), name, list(dependencies.needs), list(dependencies.senders))
        )
        self.children.append(raw)
        return name

    def deliver(self, name: str, value: object) -> None:
        if name not in self.delivered:
            self.delivered[name] = self.worker.pickle_result(value)
            self.effect.delivers.append(name)


def note_output() -> None:
    if worker is not None:
        worker.has_output = True


def running_call(what: str, *, in_any_thread: bool = False) -> RunningCall:
    """Return the running call, or raise an error which says that `what` needs one."""
    if worker is None:
        raise RuntimeError(f"{what} works only inside a call that an Executor runs.")
    # Another thread can outlast its call, and what it did would then count for the next one.
    if not in_any_thread and threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            f"{what} works only in a call's own thread. Hand the values to that one."
        )
    return worker.call
