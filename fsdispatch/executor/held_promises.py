"""The open promises that a client keeps from breaking, since it may yet submit a call to race.

It releases one when it waits for that promise, or for a call that depends on it.
"""

from collections.abc import Iterable

from fsdispatch.core.messages import Hold
from fsdispatch.executor.send_queue import SendQueue


class HeldPromises:
    def __init__(self, send_queue: SendQueue) -> None:
        self.dependants: dict[str, set[str]] = {}  # Each promise counts among its own.
        self._send_queue = send_queue

    def hold(self, name: str) -> None:
        self._send_queue.add(Hold(name, held=True))
        self.dependants[name] = {name}

    def note_call(self, name: str, needs: Iterable[str]) -> None:
        for names in list(self.dependants.values()):
            if not names.isdisjoint(needs):
                names.add(name)

    def about_to_wait(self, name: str) -> None:
        for held, names in list(self.dependants.items()):
            if name in names:
                self.release(held)

    def release(self, name: str) -> None:
        if self.dependants.pop(name, None):
            self._send_queue.add(Hold(name, held=False))

    def release_all(self) -> None:
        for name in list(self.dependants):
            self.release(name)
