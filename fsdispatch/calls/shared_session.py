"""A session that the user's own threads share, and may still hold after it has ended."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

from fsdispatch.core.messages import Request
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session

SHUT_DOWN = "The Executor has been shut down."


def countdown(timeout: float | None) -> Callable[[], float | None]:
    """What is left of one timeout that several waits share."""
    if timeout is None:
        return lambda: None
    deadline = time.monotonic() + timeout
    return lambda: max(0.0, deadline - time.monotonic())


class SharedSession(Session):
    def __init__(self, farm: FarmFolder) -> None:
        super().__init__(farm)
        self._pid = os.getpid()

    def send(self, *requests: Request) -> int:
        self._check_running()
        return super().send(*requests)

    def send_from(self, queue: deque[Request], count: int) -> None:
        """Each request stays queued until the feed has it, so that Ctrl-C drops none."""
        self._check_running()
        with self._feed_lock:
            for _ in range(count):
                self.feed.add(queue[0])
                queue.popleft()
        super().send()

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        self._check_running()
        met = super().wait_until(lambda: self.stopping.is_set() or condition(), timeout)
        self._check_running()
        return met

    def run(self) -> None:
        super().run()
        if self.error:
            self.on_step()  # Whoever waits for a future must hear of it.

    def _check_running(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError("A forked process cannot use its parent's Executor. Make another.")
        self.check()
        if self.stopping.is_set() and threading.current_thread() is not self:
            raise RuntimeError(SHUT_DOWN)
