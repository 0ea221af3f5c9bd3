"""Stores what slots return, and says what may be reported once it is safely on the share."""

import errno
import os
from functools import partial
from math import ceil

from fsdispatch.core import ranges
from fsdispatch.core.messages import (
    Batch,
    Detail,
    Effect,
    Emission,
    Failure,
    Finished,
    Posted,
    Results,
)
from fsdispatch.share import codec
from fsdispatch.share.append_file import AppendFile
from fsdispatch.share.disk import reserved_bytes
from fsdispatch.share.farm import FarmFolder
from fsdispatch.slave.output_file import LARGE_BYTES, OutputFile
from fsdispatch.slave.task_queue import Assignment
from fsdispatch.slot.protocol import Update

FLUSH_BYTES = 1 << 20
BACKLOG_BYTES = 1 << 26
OUTPUT_WRITE_BYTES = 1 << 22
PACKS_KEPT_OPEN = 32


class _PendingResults:
    """One ticket's results that are not in its pack yet."""

    def __init__(self) -> None:
        self.results = Results()
        self.effects: list[Effect] = []
        self.children: list[bytes] = []
        self.emitted: dict[int, list[Emission]] = {}


class ResultWriter:
    def __init__(self, farm: FarmFolder, slave: str) -> None:
        self.waiting_since: float | None = None  # The oldest unstored result arrived then.
        self._farm = farm
        self._slave = slave
        self._packs: dict[str, AppendFile] = {}
        self._pending: dict[Assignment, _PendingResults] = {}
        self._output_files: dict[tuple[int, int, str], OutputFile] = {}
        self._bytes = 0
        self._finished: list[Finished] = []
        self._posted: list[Posted] = []

    @property
    def is_heavy(self) -> bool:
        return self._bytes > FLUSH_BYTES

    @property
    def is_full(self) -> bool:
        """Say whether the share has fallen so far behind that the slots must wait."""
        unsynced = sum(len(file.unsynced) for file in self._output_files.values())
        return self._bytes + unsynced > BACKLOG_BYTES

    def open_pack(self, assignment: Assignment, in_use: set[str]) -> None:
        token = assignment.work.token
        if token in self._packs:
            return
        if len(self._packs) >= PACKS_KEPT_OPEN and self.waiting_since is None:
            self.close_packs(in_use)
        self._packs[token] = assignment.files.create_log(f"{self._slave}-{assignment.number}")

    def close_packs(self, in_use: set[str]) -> None:
        for token in self._packs.keys() - in_use:
            self._packs.pop(token).close()

    def add(self, assignment: Assignment, update: Update, now: float) -> None:
        ticket, results = assignment.number, update.results
        for task, stream, data in update.output:
            if (ticket, task, stream) not in self._output_files:
                attempt = self._slave, ticket, task, stream, assignment.names.get(task, "")
                create = partial(assignment.files.create_output_file, *attempt)
                self._output_files[ticket, task, stream] = OutputFile(self._farm, create)
            self._output_files[ticket, task, stream].unsynced += data
        for task, detail in results.details.items():
            for stream in detail.output_files:
                self._output_files[ticket, task, stream].ended = True
            self._bytes += len(detail.stderr)
        if not (results.tasks or update.emitted):
            return
        pending = self._pending.get(assignment) or self._pending.setdefault(
            assignment, _PendingResults()
        )
        pending.results.extend(results)
        for effect in update.effects:
            for link in effect.children:
                link.position += len(pending.children)
        pending.effects += update.effects
        pending.children += update.children
        for task, emission in update.emitted:
            pending.emitted.setdefault(task, []).append(emission)
        self._bytes += sum(map(len, results.stdout)) + sum(map(len, results.values))
        self.waiting_since = now if self.waiting_since is None else self.waiting_since

    def write_output_files(self, now: float, *, everything: bool) -> None:
        """Write large outputs. An OSError waits until the end, as a later file may free room."""
        troubles = []
        for file in self._output_files.values():
            try:
                if everything or file.ended or len(file.unsynced) >= OUTPUT_WRITE_BYTES:
                    file.write(now)
            except OSError as error:
                troubles.append(error)
        if troubles:
            raise troubles[0]

    def lost_outputs(self) -> list[tuple[int, int, str]]:
        """The ticket, task and reason for each running task whose output cannot be stored."""
        lost = (
            (key, each) for key, each in self._output_files.items() if each.error and not each.ended
        )
        return [(ticket, task, file.error) for (ticket, task, _), file in lost]

    def fail(self, assignment: Assignment, task: int, reason: str, now: float) -> None:
        """Store a failure in a frame of its own, ahead of any result that the slot may send."""
        pending = _PendingResults()
        pending.results = assignment.failing([task], reason).results
        self._pack(assignment, pending)
        self.waiting_since = now if self.waiting_since is None else self.waiting_since

    def discard(self, ticket: int) -> None:
        """Remove the output of a finished ticket's attempts that were killed."""
        for key, file in list(self._output_files.items()):
            if key[0] == ticket and not file.ended:
                del self._output_files[key]
                file.remove()

    def store(self, now: float) -> tuple[list[Posted], list[Finished]]:
        """Make all that has been added durable. After an OSError, call it again."""
        if self.waiting_since is None:
            return [], []
        self.write_output_files(now, everything=False)
        if self._bytes > LARGE_BYTES:
            self._fail_values_that_cannot_fit()
        while self._pending:
            assignment = next(iter(self._pending))
            self._pack(assignment, self._pending.pop(assignment))
        for pack in self._packs.values():
            pack.flush()
        stored = self._posted, self._finished
        self._posted, self._finished, self._bytes, self.waiting_since = [], [], 0, None
        return stored

    def _fail_values_that_cannot_fit(self) -> None:
        """Fail each call whose value would fill the disk, or wait if it is full already."""
        free, total = self._farm.disk.space(self._farm.root)
        room = free - reserved_bytes(total)
        for results in (pending.results for pending in self._pending.values()):
            if not total or max(map(len, results.values), default=0) <= LARGE_BYTES:
                continue
            if room <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._farm.root)
            for position, value in enumerate(results.values):
                if len(value) <= max(room, LARGE_BYTES):
                    room -= len(value)
                    continue
                detail = results.details.setdefault(results.tasks[position], Detail())
                detail.exit_code, results.values[position] = None, b""
                detail.reason = (
                    f"its result of {len(value) >> 20:,} MB does not fit on the farm's disk. "
                    "Free some space, or return less"
                )

    def _pack(self, assignment: Assignment, pending: _PendingResults) -> None:
        pack, ticket, results = (
            self._packs[assignment.work.token],
            assignment.number,
            pending.results,
        )
        for task, emissions in pending.emitted.items():
            first = assignment.emitted_counts.get(task, 0)
            assignment.emitted_counts[task] = first + len(emissions)
            at = pack.add_frame(codec.encode_binary(emissions))
            self._posted.append(Posted(ticket, task, first, len(emissions), at))
        if not results.tasks:
            return
        for task, detail in results.details.items():
            self._close_output_files(ticket, task, detail)
        failures = [
            Failure(task, detail.exit_code, detail.reason, detail.outgrown_mb)
            for task, detail in results.details.items()
            if detail.reason
        ]
        failed, usage = {failure.task for failure in failures}, results.usage.values()
        children = pending.children and pack.add_frame(codec.encode_binary(Batch(pending.children)))
        self._finished.append(
            Finished(
                ticket=ticket,
                tasks=ranges.of(sorted(results.tasks)),
                at=pack.add_frame(codec.encode_binary(results)),
                seconds=round(sum(results.seconds), 6),
                cpu_seconds=round(sum(each.cpu_seconds or 0.0 for each in usage), 6),
                max_rss_mb=ceil(max((each.max_rss_mb or 0 for each in usage), default=0)),
                failures=failures,
                effects=[effect for effect in pending.effects if effect.task not in failed],
                children=children or None,
            )
        )

    def _close_output_files(self, ticket: int, task: int, detail: Detail) -> None:
        for stream in list(detail.output_files):
            file = self._output_files.pop((ticket, task, stream))
            file.close()
            detail.output_files[stream] = file.check.hexdigest()
            if file.error:
                detail.reason = file.error
                del detail.output_files[stream]
