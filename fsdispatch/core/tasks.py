"""The state of every task of one job, at one byte each.

A new task is WAITING, or BLOCKED until all its prerequisites have values. The scheduler puts it on
a slave's ticket, where it is HELD, whether it runs there or still queues for a slot. Only a slave
that holds a task can give it a result, so a task that is taken back can never end twice. A task
that a slave could not even start is REFUSED, and is offered only to slaves that have not tried it.
DONE, FAILED and CANCELLED are ends, which only a user's request undoes.

    from       to         when
    WAITING    HELD       it is put on a ticket
               BLOCKED    it is new or retried, and a prerequisite has no value yet
               REFUSED    its slave has just handed it back as impossible to start
               FAILED     a prerequisite has failed, it kills its slaves, or it may not run twice
    BLOCKED    WAITING    its last prerequisite has a value
               FAILED     a prerequisite has failed
    HELD       DONE       its slave reports success
               FAILED     its slave reports a failure, and no retry is left
               WAITING    a retry is left, it is handed or taken back, or its slave is lost
    REFUSED    HELD       it is put on another slave's ticket
               FAILED     every slave has refused it
               WAITING    its command is typed again
    unfinished CANCELLED  a user cancels it or a prerequisite, or another task wins its race
    ended      WAITING    a user retries it, or types its command again after a change

Three flags share the byte with the state. A task is *unlisted* if its input is not in the job's
latest listing: it keeps its state, but nothing counts or runs it. An internal task is *hidden*
unless it fails by itself: it runs, but users do not see it. A *grouped* task has needs of its own.

The tests replay the ledgers that they make, and check each move against TRANSITIONS.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import islice, takewhile

from fsdispatch.core import ranges
from fsdispatch.core.groups import Group, Groups
from fsdispatch.core.messages import Link
from fsdispatch.core.ranges import Numbers, Ranges

WAITING, HELD, BLOCKED, REFUSED, DONE, FAILED, CANCELLED = STATES = range(7)
UNFINISHED = (WAITING, HELD, BLOCKED, REFUSED)
STATE_NAMES = ("waiting", "running", "waiting", "waiting", "done", "failed", "cancelled")
TRANSITIONS = {
    WAITING: {HELD, BLOCKED, REFUSED, FAILED, CANCELLED},
    BLOCKED: {WAITING, FAILED, CANCELLED},
    HELD: {DONE, FAILED, WAITING, CANCELLED},
    REFUSED: {HELD, FAILED, WAITING, CANCELLED},
    DONE: {WAITING},
    FAILED: {WAITING},
    CANCELLED: {WAITING},
}

_STATE, _UNLISTED, _HIDDEN, _GROUPED = 7, 8, 16, 32


def _translation(*, clear: int = 0, add: int = 0) -> bytes:
    return bytes(old & ~clear | add for old in range(256))


_MOVE_TO = [_translation(clear=_STATE, add=state) for state in range(len(STATE_NAMES))]
_UNLIST, _RELIST = _translation(add=_UNLISTED), _translation(clear=_UNLISTED)
_HIDE, _SHOW = _translation(add=_HIDDEN), _translation(clear=_HIDDEN)


class TaskTable:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._states = bytearray()
        self._first_waiting = 0  # No task of the plain group before this one waits.
        # `counts[state]` counts the tasks that users see. Higher indexes are for flagged tasks.
        self.counts = [0] * _GROUPED
        self.transitions: set[tuple[int, int]] = set()  # Tests check these against TRANSITIONS.

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, task: int) -> int:
        return self._states[task] & _STATE

    def is_listed(self, task: int) -> bool:
        """Whether users see the task as one of its job's."""
        return 0 <= task < len(self._states) and not self._states[task] & (_UNLISTED | _HIDDEN)

    def is_hidden(self, task: int) -> bool:
        return bool(self._states[task] & _HIDDEN)

    def is_in(self, task: int, state: int) -> bool:
        """Whether the task is in this state, hidden or not. An unlisted task is in none."""
        return self._states[task] & (_STATE | _UNLISTED) == state

    @property
    def total(self) -> int:
        """How many tasks users see."""
        return sum(self.counts[:_UNLISTED])

    @property
    def unfinished(self) -> int:
        """How many tasks have not ended, including hidden ones."""
        return sum(self.counts[:DONE]) + sum(self.counts[_HIDDEN : _HIDDEN + DONE])

    def count(self, state: int) -> int:
        """How many tasks are in this state, including hidden ones."""
        return self.counts[state] + self.counts[state | _HIDDEN]

    def append(self, count: int) -> None:
        self._states += bytes(count)
        self.counts[WAITING] += count
        self._groups.add_due(self._groups.plain, waiting=count)

    def set_needs(self, task: int, link: Link) -> None:
        """Give a task that no slave holds the needs that its link states."""
        groups, code = self._groups, self._states[task]
        before, group = groups.of(task), groups.join(task, link)
        if group is before:
            return
        self._count_in(before, code, -1)
        self._count_in(group, code, 1)
        if before is not groups.plain:
            before.mark(task, waits=False)
        if group is groups.plain:
            self._states[task] &= ~_GROUPED
            self._first_waiting = min(self._first_waiting, task)
        else:
            self._states[task] |= _GROUPED
            group.mark(task, waits=self.is_in(task, WAITING))
        self.set_hidden(task, hidden=link.is_internal)

    def set_hidden(self, task: int, *, hidden: bool) -> None:
        if hidden != self.is_hidden(task):
            self._translate([(task, task + 1)], _HIDE if hidden else _SHOW)

    def move(self, tasks: Numbers, state: int) -> None:
        self._translate(tasks, _MOVE_TO[state])

    def unlist_all(self) -> None:
        self._translate([(0, len(self))], _UNLIST)

    def relist(self, tasks: Numbers) -> None:
        self._translate(tasks, _RELIST)

    def find(
        self, *states: int, within: Numbers | None = None, listed: bool = True, hidden: bool = False
    ) -> Ranges:
        """The tasks in any of these states, in order. `hidden` includes the hidden ones."""
        wanted = {state if listed else state | _UNLISTED for state in states}
        if hidden:
            wanted |= {state | _HIDDEN for state in wanted}
        return self._find(wanted, within)

    def until_unfinished(self, tasks: Iterable[int], *, or_unlisted: bool) -> list[int]:
        """Return the tasks before the first that users see and that has not ended."""
        states, flags = self._states, _HIDDEN if or_unlisted else _HIDDEN | _UNLISTED
        return list(takewhile(lambda t: states[t] & _STATE >= DONE or states[t] & flags, tasks))

    def find_hidden(self, *states: int) -> Ranges:
        return self._find({state | _HIDDEN for state in states}, None)

    def next_waiting(self, group: Group, count: int, start: int = 0) -> Ranges:
        """Up to `count` waiting tasks of a group, from `start` on or else from its first."""
        if group is not self._groups.plain:
            return group.next_waiting(count, start)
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

    def _find(self, wanted: set[int], within: Numbers | None) -> Ranges:
        if not any(self.counts[code] for code in wanted):
            return []
        marker = bytearray(256)
        for code in wanted:
            marker[code] = marker[code | _GROUPED] = 1
        if isinstance(within, bytes):
            return ranges.of(sorted(t for t in ranges.each(within) if marker[self._states[t]]))
        found: Ranges = []
        for start, stop in [(0, len(self))] if within is None else sorted(within):
            marks = self._states[start:stop].translate(marker) + b"\0"
            high = 0
            while (low := marks.find(1, high)) >= 0:
                high = marks.find(0, low)
                found.append((start + low, start + high))
        return found

    def _translate(self, tasks: Numbers, table: bytes) -> None:
        if isinstance(tasks, bytes) and len(self._groups.all) == 1:
            self._translate_packed(tasks, table)
            return
        states, groups = self._states, self._groups
        for start, stop in ranges.unpacked(tasks):
            before = states[start:stop]
            if not before:
                continue
            states[start:stop] = before.translate(table)
            uniform = before.count(before[0]) == len(before)
            tally = {before[0]: len(before)} if uniform else Counter(before)
            for old, times in tally.items():
                if not old & _GROUPED:
                    self._recount(groups.plain, old, table[old], times)
                if table[old] == WAITING and start < self._first_waiting:
                    self._first_waiting = start
            for task, old in enumerate(before, start) if max(tally) & _GROUPED else ():
                if old & _GROUPED:
                    self._recount(groups.of(task), old, table[old], 1)
                    groups.of(task).mark(task, waits=self.is_in(task, WAITING))

    def _translate_packed(self, tasks: bytes, table: bytes) -> None:
        """This is a faster way for a job that has only the plain group."""
        states, tally = self._states, [0] * _GROUPED
        for task in ranges.each(tasks):
            old = states[task]
            states[task] = table[old]
            tally[old] += 1
        for old, times in enumerate(tally):
            if times:
                self._recount(self._groups.plain, old, table[old], times)
        self._first_waiting = 0

    def _recount(self, group: Group, old: int, new: int, times: int) -> None:
        if old & _STATE != new & _STATE:
            self.transitions.add((old & _STATE, new & _STATE))
        for code, change in ((new, times), (old, -times)):
            self.counts[code & ~_GROUPED] += change
            self._count_in(group, code, change)

    def _count_in(self, group: Group, code: int, change: int) -> None:
        state = code & (_STATE | _UNLISTED)
        if state == WAITING:
            self._groups.add_due(group, waiting=change)
        elif state == REFUSED:
            self._groups.add_due(group, refused=change)
        elif state == HELD:
            group.held += change


def first_of(tasks: Ranges, count: int) -> list[int]:
    return list(islice(ranges.each(tasks), count))
