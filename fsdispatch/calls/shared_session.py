"""The user's own threads share this session, and may still hold it after it has ended."""

import os
import threading
from collections import deque
from collections.abc import Callable
from itertools import count

from fsdispatch.core.messages import Fields, Request, Withdraw
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session

SHUT_DOWN = "The Executor has been shut down."


class _PerThread(threading.local):
    transaction: str | None = None  # This names the thread's open transaction.


class SharedSession(Session):
    """It refuses to be used after its end or in a forked child, and it serves tuple spaces."""

    def __init__(self, farm: FarmFolder) -> None:
        super().__init__(farm)
        self.per_thread = _PerThread()
        self._names = count()
        self._pid = os.getpid()

    def send(self, *requests: Request) -> int:
        self.check_running()
        return super().send(*requests)

    def send_from(self, queue: deque[Request], how_many: int) -> None:
        """Move requests from a queue to the feed in such a way that Ctrl-C drops none."""
        self.check_running()
        with self._feed_lock:
            for _ in range(how_many):
                self.feed.add(queue[0])
                queue.popleft()
        super().send()

    def flush_feed(self) -> None:
        """Write what `send` had to leave for later. Unlike `send`, it raises the share's error."""
        with self._feed_lock:
            self.feed.flush()

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        self.check_running()
        met = super().wait_until(lambda: self.stopping.is_set() or condition(), timeout)
        self.check_running()
        return met

    def new_name(self) -> str:
        return f"{self.feed.name}-{next(self._names)}"

    def catch_up(self) -> None:
        """Wait until this process's state shows all that anyone had written by now."""
        self.await_answer(self.send(Withdraw("")))

    def ask_space(
        self, name: str, timeout: float | None, request: Request
    ) -> tuple[bool, Fields | None]:
        """Send a request about tuples. Return whether it was answered in time, and the answer."""
        self.send(request)
        with self.changed:
            answered = self.wait_until(lambda: name in self.answers, timeout)
            return answered, self.answers.pop(name) if answered else None

    def run(self) -> None:
        super().run()
        if self.error:
            self.on_step()  # Whoever waits for a future must hear of it.

    def check_running(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError("A forked process cannot use its parent's Executor. Make another.")
        self.check()
        if self.stopping.is_set() and threading.current_thread() is not self:
            raise RuntimeError(SHUT_DOWN)
