"""Runs futures' callbacks off the session's thread, so that they may wait for the farm."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger("fsdispatch")


class Callbacks(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="callbacks", daemon=True)
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def add(self, callback: Callable[[], object]) -> None:
        self._queue.put(callback)

    def run(self) -> None:
        while callback := self._queue.get():
            try:
                callback()
            except BaseException:
                log.exception("A future's callback failed.")
            del callback  # It holds a result, and perhaps the Executor.

    def finish(self) -> None:
        """Run the remaining callbacks, and end the thread. A callback may call this too."""
        self._queue.put(None)
        if threading.current_thread() is not self:
            self.join()
