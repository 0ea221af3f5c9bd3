"""The tasks of one job, grouped by what they need. The scheduler hands out one group at a time.

Tasks that state no needs of their own form the job's plain group, which keeps nothing for each
task. A job may have thousands of other groups, most of which differ only in memory. So those that
have tasks to hand out are kept sorted by memory, and a search never visits one that is too large.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec import structs

from fsdispatch.core import ranges
from fsdispatch.core.messages import Link
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spec import JobOptions, Resources

_MEAN_WEIGHT = 20  # Recent tasks outweigh all older ones once there are this many.


class Group:
    """Tasks of one job that have equal needs."""

    def __init__(self, number: int, options: JobOptions, *, is_internal: bool = False) -> None:
        self.number = number
        self.options = options
        self.is_internal = is_internal
        self.waiting = self.refused = self.held = 0  # These count its tasks by state.
        self.running = 0  # This many of the held tasks have a slot.
        self.mean_seconds: float | None = None
        self._timed = 0
        self.tasks: list[int] = []  # They are in order, and some may have left. Plain has none.
        self._waits = bytearray()  # It has a 1 for each of those tasks that waits.
        self._first_waiting = 0  # No task before this position waits.

    def add(self, task: int) -> None:
        position = bisect_left(self.tasks, task)
        if self.tasks[position : position + 1] != [task]:
            self.tasks.insert(position, task)
            self._waits.insert(position, 0)

    def mark(self, task: int, *, waits: bool) -> None:
        position = bisect_left(self.tasks, task)
        self._waits[position] = waits
        if waits:
            self._first_waiting = min(self._first_waiting, position)

    def next_waiting(self, count: int, start: int) -> Ranges:
        first = self._waits.find(1, self._first_waiting)
        self._first_waiting = len(self._waits) if first < 0 else first
        position = first
        if start:
            position = max(first, self._waits.find(1, bisect_left(self.tasks, start)))
        found: list[int] = []
        while position >= 0 and len(found) < count:
            found.append(self.tasks[position])
            position = self._waits.find(1, position + 1)
        return ranges.of(found)

    def note_duration(self, seconds: float, count: int) -> None:
        weight = min(self._timed, _MEAN_WEIGHT)
        self.mean_seconds = ((self.mean_seconds or 0.0) * weight + seconds) / (weight + count)
        self._timed += count

    def suits_wall_time(self, seconds_left: float | None, *, is_new_slave: bool) -> bool:
        """Check that a task would end in time. A new slave needs no margin: none may have more."""
        needed = (self.mean_seconds or 0) * (1 if is_new_slave else 1.5)
        return seconds_left is None or needed <= seconds_left

    def rank(self, capacity: Resources) -> tuple[bool, float, int, int, int]:
        """A job's groups get a slave in this order: internal tasks first, and then the largest.

        Internal tasks are brief, and other tasks wait for them.
        """
        demand, tags = self.options.demand, self.options.needs
        share = demand.share_of(capacity)
        return not self.is_internal, -share, -len(tags), -demand.memory_mb, self.number


class _Shape(NamedTuple):
    """All that decides where and when a group may run, except for its memory."""

    cpus: int
    gpus: float
    tags: tuple[str, ...]
    is_internal: bool


class Groups:
    def __init__(self, options: JobOptions) -> None:
        self.plain = Group(0, options)
        self.all = [self.plain]
        self._by_needs = {(options, False): self.plain}
        self._of_task: dict[int, Group] = {}
        # Each group with waiting or refused tasks is here as its memory and its negated number.
        self._due: dict[_Shape, list[tuple[int, int]]] = {}

    def of(self, task: int) -> Group:
        return self._of_task.get(task, self.plain)

    def join(self, task: int, link: Link) -> Group:
        """Put a task into the group for its needs."""
        self._of_task.pop(task, None)
        timeout = link.timeout_seconds
        if (link.demand, link.tags, link.retries, timeout) == (None,) * 4 and not link.is_internal:
            return self.plain
        options = self.plain.options
        demand = link.demand or options.demand
        options = structs.replace(
            options,
            demand=structs.replace(demand, cpus=max(1, demand.cpus)),  # Every task takes a slot.
            needs=options.needs if link.tags is None else link.tags,
            retries=options.retries if link.retries is None else link.retries,
            timeout_seconds=options.timeout_seconds if timeout is None else timeout or None,
        )
        group = self._by_needs.get((options, link.is_internal))
        if group is None:
            group = Group(len(self.all), options, is_internal=link.is_internal)
            self._by_needs[options, link.is_internal] = group
            self.all.append(group)
        if group is not self.plain:
            self._of_task[task] = group
            group.add(task)
        return group

    def set_options(self, options: JobOptions) -> None:
        """Give every group the job's new options, but its own demand. No task may be due."""
        for group in self.all:
            group.options = structs.replace(options, demand=group.options.demand)
        self.plain.options = options
        self._by_needs = {(each.options, each.is_internal): each for each in reversed(self.all)}

    def add_due(self, group: Group, *, waiting: int = 0, refused: int = 0) -> None:
        """Change how many of a group's tasks are there to be handed out."""
        was_due = bool(group.waiting or group.refused)
        group.waiting += waiting
        group.refused += refused
        if was_due == bool(group.waiting or group.refused):
            return
        demand = group.options.demand
        shape = _Shape(demand.cpus, demand.gpus, group.options.needs, group.is_internal)
        entries, entry = self._due.setdefault(shape, []), (demand.memory_mb, -group.number)
        if was_due:
            del entries[bisect_left(entries, entry)]
        else:
            insort(entries, entry)
        if not entries:
            del self._due[shape]

    def due(self) -> Iterator[Group]:
        """The groups that have tasks to hand out."""
        return (self.all[-number] for entries in self._due.values() for _, number in entries)

    def due_within(
        self, room: Resources, capacity: Resources, tags: Collection[str]
    ) -> Iterator[Group]:
        """The due groups whose tasks fit into `room` on a slave, in the order of their rank."""
        by_shape = [
            self._largest_first(entries, room.memory_mb)
            for shape, entries in self._due.items()
            if shape.cpus <= room.cpus
            and shape.gpus <= max(0, room.gpus)
            and all(tag in tags for tag in shape.tags)
        ]
        if len(by_shape) == 1:
            return by_shape[0]
        return iter(heapq.merge(*by_shape, key=lambda group: group.rank(capacity)))

    def _largest_first(self, entries: list[tuple[int, int]], memory_mb: int) -> Iterator[Group]:
        for index in reversed(range(bisect_left(entries, (max(0, memory_mb), 1)))):
            yield self.all[-entries[index][1]]
