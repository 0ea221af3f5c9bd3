"""The state of every task of one job, at one byte each."""

from collections import Counter
from itertools import islice

from fsdispatch.core import ranges
from fsdispatch.core.ranges import Ranges

WAITING, HELD, BLOCKED, PARKED, DONE, FAILED, CANCELLED = range(7)
UNFINISHED = (WAITING, HELD, BLOCKED, PARKED)
STATE_NAMES = ("waiting", "running", "waiting", "waiting", "done", "failed", "cancelled")

# A task whose input is not in the job's latest listing keeps its state under this bit,
# which hides it from the scheduler and from every count.
_UNLISTED = 8
_STATE_BITS = _UNLISTED - 1
_MOVE_TO = [bytes(old & _UNLISTED | new for old in range(256)) for new in range(_UNLISTED)]
_UNLIST = bytes(old | _UNLISTED for old in range(256))
_RELIST = bytes(old & _STATE_BITS for old in range(256))


class TaskTable:
    def __init__(self) -> None:
        self._states = bytearray()
        self._first_waiting = 0  # No task before this one waits.
        self.counts = [0] * (2 * _UNLISTED)

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, task: int) -> int:
        return self._states[task] & _STATE_BITS

    def is_listed(self, task: int) -> bool:
        return 0 <= task < len(self._states) and self._states[task] < _UNLISTED

    @property
    def total(self) -> int:
        return sum(self.counts[:_UNLISTED])

    @property
    def unfinished(self) -> int:
        return sum(self.counts[:DONE])

    def append(self, count: int) -> None:
        self._states += bytes(count)
        self.counts[WAITING] += count

    def move(self, tasks: Ranges, state: int) -> None:
        self._translate(tasks, _MOVE_TO[state])

    def unlist_all(self) -> None:
        self._translate([(0, len(self))], _UNLIST)

    def relist(self, tasks: Ranges) -> None:
        self._translate(tasks, _RELIST)

    def find(self, *states: int, within: Ranges | None = None, listed: bool = True) -> Ranges:
        """The tasks in any of these states, in order."""
        wanted = {state if listed else state | _UNLISTED for state in states}
        if not any(self.counts[state] for state in wanted):
            return []
        marker = bytearray(256)
        for state in wanted:
            marker[state] = 1
        found: Ranges = []
        for start, stop in [(0, len(self))] if within is None else sorted(within):
            marks = self._states[start:stop].translate(marker) + b"\0"
            high = 0
            while (low := marks.find(1, high)) >= 0:
                high = marks.find(0, low)
                found.append((start + low, start + high))
        return found

    def next_waiting(self, count: int, start: int = 0) -> Ranges:
        """Up to `count` waiting tasks from `start` on, or from the first if none follows."""
        states = self._states
        first = states.find(WAITING, self._first_waiting)
        self._first_waiting = len(states) if first < 0 else first
        low = max(first, states.find(WAITING, start)) if start else first
        found: Ranges = []
        while count and low >= 0:
            window = states[low : low + count]
            length = len(window) - len(window.lstrip(b"\0"))
            found.append((low, low + length))
            count -= length
            low = states.find(WAITING, low + length) if count else -1
        return found

    def _translate(self, tasks: Ranges, table: bytes) -> None:
        states, counts = self._states, self.counts
        for start, stop in tasks:
            before = states[start:stop]
            if not before:
                continue
            uniform = before.count(before[0]) == len(before)
            for old, times in ((before[0], len(before)),) if uniform else Counter(before).items():
                counts[old] -= times
                counts[table[old]] += times
                if table[old] == WAITING and start < self._first_waiting:
                    self._first_waiting = start
            states[start:stop] = before.translate(table)


def first_of(tasks: Ranges, count: int) -> list[int]:
    return list(islice(ranges.each(tasks), count))
