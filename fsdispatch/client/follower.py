"""A reader's own copy of a farm's state. It needs no master and writes nothing."""

from collections.abc import Callable

from fsdispatch.core.records import Record
from fsdispatch.core.state import State
from fsdispatch.share.farm import Farm
from fsdispatch.share.ledger import LedgerReader, Rewritten


class Follower:
    def __init__(self, farm: Farm) -> None:
        self.farm = farm
        self.state = State()
        self._reader = LedgerReader(farm)

    @property
    def damage(self) -> list[str]:
        return list(dict.fromkeys(self._reader.damage))

    def read(self) -> list[Record]:
        """New records, not yet applied, so that the caller holds no lock if the share hangs."""
        found: list[Record] = []
        try:
            for record in self._reader.read():
                found.append(record)
        except OSError:
            if not found:
                raise
        return found

    def catch_up(self, each: Callable[[Record], None] | None = None) -> State:
        """Apply the new records, passing each to `each` once it has been applied."""
        try:
            for record in self._reader.read():
                self.state.apply(record)
                if each:
                    each(record)
        except Rewritten:
            self.start_over()
            return self.catch_up(each)
        return self.state

    def start_over(self) -> None:
        listener = self.state.spaces.listener
        self.state, self._reader = State(), LedgerReader(self.farm)
        self.state.spaces.listener = listener
