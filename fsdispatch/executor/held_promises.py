"""The open promises that a client keeps from breaking, since it may yet submit a racer.

It lets go of one when it waits for that promise, or for a call that depends on it.
"""

from collections.abc import Iterable

from fsdispatch.core.messages import Hold
from fsdispatch.executor.outbox import Outbox


class HeldPromises:
    def __init__(self, outbox: Outbox) -> None:
        self.dependants: dict[str, set[str]] = {}  # Each promise counts among its own.
        self._outbox = outbox

    def hold(self, name: str) -> None:
        self._outbox.add(Hold(name, held=True))
        self.dependants[name] = {name}

    def note_call(self, name: str, needs: Iterable[str]) -> None:
        for names in list(self.dependants.values()):
            if not names.isdisjoint(needs):
                names.add(name)

    def about_to_wait(self, name: str) -> None:
        for held, names in list(self.dependants.items()):
            if name in names:
                self.let_go(held)

    def let_go(self, name: str) -> None:
        if self.dependants.pop(name, None):
            self._outbox.add(Hold(name, held=False))

    def let_go_of_all(self) -> None:
        for name in list(self.dependants):
            self.let_go(name)
