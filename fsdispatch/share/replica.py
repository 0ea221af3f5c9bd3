"""A farm's state, rebuilt from its ledger. Masters, clients and `clean` all read it this way."""

from collections.abc import Callable, Iterator

from fsdispatch.core.records import Record
from fsdispatch.core.state import State
from fsdispatch.share import format1
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.ledger import LedgerReader, Rewritten


class Replica:
    def __init__(self, farm: FarmFolder, now: float = 0.0) -> None:
        self.farm = farm
        self.state = State(now)
        self._reader = LedgerReader(farm)

    @property
    def position(self) -> tuple[int, int] | None:
        """This is the term and offset up to which the ledger has been read."""
        return (self._reader.term, self._reader.offset) if self._reader.term else None

    @property
    def damage(self) -> list[str]:
        return list(dict.fromkeys(self._reader.damage))

    def stop_records(self) -> list[Record]:
        """Return what a new term must write, to stop any master of format 1 that still waits."""
        return [format1.stop_record()] if self._reader.began_in_format_1 else []

    def read(self) -> list[Record]:
        """Return the new records unapplied, so that the caller holds no lock if the share hangs."""
        found: list[Record] = []
        try:
            for record in self._reader.read():
                found.append(record)
        except OSError:
            if not found:
                raise
        return found

    def catch_up(
        self, each: Callable[[Record], None] | None = None, before_term: int | None = None
    ) -> State:
        """Apply the new records, passing each to `each` once it has been applied.

        A new master passes its own term, which fences off all later writes of older masters.
        """
        for record in self.apply_each(before_term):
            if each:
                each(record)
        return self.state

    def apply_each(self, before_term: int | None = None) -> Iterator[Record]:
        """Apply the new records one at a time, and yield each once it has been applied."""
        try:
            for record in self._reader.read(before_term):
                self.state.apply(record)
                yield record
        except Rewritten:
            self.start_over()
            yield from self.apply_each(before_term)

    def start_over(self) -> None:
        self.state, self._reader = State(self.state.now), LedgerReader(self.farm)
