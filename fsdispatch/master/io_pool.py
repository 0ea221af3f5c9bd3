"""Calls that may block for minutes, kept off the master's loop."""

import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from fsdispatch.errors import FarmError

T = TypeVar("T")
MAX_THREADS = 64
_IDLE_SECONDS = 30.0


def attempt(call: Callable[[], T]) -> T | OSError:
    try:
        return call()
    except FarmError as error:  # The share holds a name that must not be followed.
        return OSError(0, str(error))
    except OSError as error:
        return error


class IoPool:
    """Threads that run calls on the share. The simulation replaces this class."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]]] = SimpleQueue()
        self._results: deque[tuple[Any, Callable[[Any], None]]] = deque()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0

    def run(
        self, call: Callable[[], T], then: Callable[[T | OSError], None], *, inline: bool = False
    ) -> None:
        """Run `call`, and later `then` on the loop. Inline a call that cannot block on a slave."""
        if inline:
            then(attempt(call))
            return
        with self._lock:
            self._unfinished += 1
            self._jobs.put((call, then))
            if self._threads < min(self._unfinished, MAX_THREADS):
                self._threads += 1
                # A ThreadPoolExecutor would hold up the exit while a share hangs.
                threading.Thread(target=self._work, name="io", daemon=True).start()

    def finish(self) -> None:
        while self._results:
            result, then = self._results.popleft()
            if isinstance(result, Exception) and not isinstance(result, OSError):
                raise result
            then(result)

    def _work(self) -> None:
        while True:
            try:
                call, then = self._jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return
                continue
            try:
                result = attempt(call)
            except Exception as bug:
                result = bug
            with self._lock:
                self._unfinished -= 1
            self._results.append((result, then))
            self._wake()
