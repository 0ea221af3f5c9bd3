"""The ledger: one append-only segment per master's term.

A new master creates the next segment, exclusively, *before* it reads where the previous one
ends, and states that end in its first record. A deposed master's writes still succeed, but land
past that end. So a record counts, for its writer and for any reader, only once a listing made
after it was written shows no newer segment, or a newer segment says that it came in time.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from fsdispatch.core.records import AnyRecord, Record, TermBegan
from fsdispatch.errors import FarmError
from fsdispatch.share import format1
from fsdispatch.share.append_file import AppendFile, Entry, read_lines
from fsdispatch.share.farm import FarmFolder

_SEGMENT = re.compile(r"(\d{6,})\.jsonl")
_LOOKS_AT_A_HOLE = 3
_BATCH = 50_000


class DeposedError(FarmError):
    def __init__(self) -> None:
        super().__init__("Another master has taken over this farm, so this one has stopped.")


class Rewritten(Exception):
    """A reader must start again: the ledger was compacted, or a power cut took what it had read."""


def segment_name(term: int) -> str:
    return f"ledger/{term:06}.jsonl"


def list_terms(farm: FarmFolder) -> list[int]:
    names = map(_SEGMENT.fullmatch, farm.list("ledger"))
    return sorted(int(match[1]) for match in names if match)


def stored_bytes(farm: FarmFolder) -> int:
    total = 0
    for term in list_terms(farm):
        with suppress(FileNotFoundError):
            total += farm.disk.size(farm.path(segment_name(term)))
    return total


class LedgerWriter:
    def __init__(self, farm: FarmFolder, term: int) -> None:
        """Begin a term. Raises FileExistsError if another master got there first."""
        self.term = term
        self._farm = farm
        farm.restore_folders()
        self._log = AppendFile(
            farm, segment_name(term), farm.open(segment_name(term), "new", durable=True)
        )
        self._seq = 0
        self._is_committed = True
        farm.disk.sync_folder(farm.path("ledger"))

    def add(self, record: Record) -> None:
        record.seq, record.grouped = self._seq, not self._is_committed
        self._seq, self._is_committed = self._seq + 1, False
        self._log.add_line(record)

    def commit(self) -> None:
        self._log.flush()
        self.check_term()
        self._is_committed = True

    def replace_older_segments(
        self, opening: TermBegan, carried: list[Record], closing: Record
    ) -> None:
        """Make this segment the whole ledger. No reader uses it until `closing` is in it."""
        farm = self._farm
        opening.carries = len(carried) + 1
        for record in (opening, *carried):
            self.add(record)
        try:
            self.commit()
        except OSError:
            self.close()  # Give the room back, but keep the name: it fences off older masters.
            farm.open(segment_name(self.term), "replace").close()
            raise
        self.add(closing)
        self.commit()
        for term in list_terms(farm):
            if term < self.term:
                farm.disk.remove(farm.path(segment_name(term)))

    def check_term(self) -> None:
        if max(list_terms(self._farm), default=0) > self.term:
            raise DeposedError

    def close(self) -> None:
        self._log.close()


def _without_last_group(entries: list[Entry]) -> list[Entry]:
    """Drop the last group of records, which a new master may have been too early to read.

    The groups before it were committed, or their writer would have stopped.
    """
    starts = [at for at, entry in enumerate(entries) if entry.content and not entry.content.grouped]
    return entries[: max(starts, default=0)]


class LedgerReader:
    """Reads the ledger on from where it last stopped, across masters' terms."""

    def __init__(self, farm: FarmFolder) -> None:
        self._farm = farm
        self.term = 0
        self.offset = 0
        self.damage: list[str] = []
        self.began_in_format_1 = False
        self._terms: list[int] = []  # As last listed.
        self._seq = 0

    def read(self, before_term: int | None = None) -> Iterator[Record]:
        """Yield the records not read yet. A new master passes its term, to read no further."""
        try:
            yield from self._read(before_term)
        except FileNotFoundError:
            terms = list_terms(self._farm)
            if set(terms).issuperset(self._terms):
                raise
            raise Rewritten if before_term is None else DeposedError from None

    def _read(self, before_term: int | None) -> Iterator[Record]:
        while True:
            self._terms = list_terms(self._farm)
            terms = [term for term in self._terms if before_term is None or term < before_term]
            chain = self._chain(terms)
            for term, end in chain:
                if term != self.term:
                    self.term, self.offset, self._seq = term, 0, 0
                if end is not None and end < self.offset:
                    raise Rewritten
                if end is not None or before_term is not None:
                    yield from self._accept(self._entries(end), end)
            if before_term is not None or not chain:
                return
            while entries := self._settled_entries():
                is_all = len(entries) < _BATCH
                if list_terms(self._farm) != terms:
                    break
                if self.term != terms[-1]:
                    if self._chain(terms) != [(self.term, None)]:
                        break
                    entries = _without_last_group(entries)
                yield from self._accept(iter(entries), None)
                if is_all or not entries:
                    return
            else:
                return

    def _entries(self, end: int | None) -> Iterator[Entry]:
        return read_lines(self._farm, segment_name(self.term), self.offset, AnyRecord, end)

    def _settled_entries(self) -> list[Entry]:
        """Return the next lines of a segment that may be growing.

        NFS can show a write's pages out of order, so a hole is read again before it is believed.
        """
        for _ in range(_LOOKS_AT_A_HOLE):
            entries = list(islice(self._entries(None), _BATCH))
            while entries and entries[-1].content is None:
                entries.pop()
            if all(entry.content for entry in entries):
                break
        return entries

    def _accept(self, entries: Iterator[Entry], end: int | None) -> Iterator[Record]:
        for entry in entries:
            record: Record | None = entry.content
            if record is None:
                continue
            if record.seq != self._seq:
                self._note_damage(f"records {self._seq} to {record.seq - 1}")
            self.offset, self._seq = entry.end, record.seq + 1
            if format1.is_stop_record(record):
                self.began_in_format_1 = True
                continue
            if isinstance(record, TermBegan) and record.format == 1:
                self.began_in_format_1 = True
            yield record
        if end is not None and self.offset < end:
            self._note_damage(f"the records from {self._seq} on")

    def _note_damage(self, what: str) -> None:
        self.damage.append(
            f"{segment_name(self.term)} is damaged: {what} are lost, "
            "and the tasks that they covered run again."
        )

    def _chain(self, terms: list[int]) -> list[tuple[int, int | None]]:
        """The segments still to read, oldest first, each with its end if that is settled."""
        chain: list[tuple[int, int | None]] = []
        wanted: tuple[int, int] | None = None
        for term in reversed(terms):
            if wanted and term > wanted[0]:
                continue  # Its master was deposed before it committed anything.
            end = wanted[1] if wanted and term == wanted[0] else None
            if wanted and term < wanted[0]:
                self.damage.append(f"{segment_name(wanted[0])} is missing.")
            if term == self.term:
                return [(term, end), *reversed(chain)]
            first = self._first_record(term)
            if first is None and not chain:
                continue
            if chain and end is None:  # The record that stated its end is damaged.
                end = self._last_sound_end(term)
            chain.append((term, end))
            wanted = first.follows if isinstance(first, TermBegan) else None
            if isinstance(first, TermBegan) and first.follows is None:
                break
        if self.term:
            raise Rewritten
        return chain[::-1]

    def _first_record(self, term: int) -> Record | None:
        """Return a term's first record, or None for an empty segment or unfinished compaction."""
        name = segment_name(term)
        head = next(read_lines(self._farm, name, 0, AnyRecord, end=4096), None)
        if head and isinstance(head.content, TermBegan) and not head.content.carries:
            return head.content
        records = (e.content for e in read_lines(self._farm, name, 0, AnyRecord) if e.content)
        first: Record | None = next(records, None)
        if isinstance(first, TermBegan) and not any(r.seq >= first.carries for r in records):
            return None
        return first

    def _last_sound_end(self, term: int) -> int:
        lines = read_lines(self._farm, segment_name(term), 0, AnyRecord)
        return max((entry.end for entry in lines if entry.content), default=0)
