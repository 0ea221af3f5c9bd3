"""The tasks that a slave holds, and which slot runs which. It does no I/O of its own."""

import os
from collections import Counter, deque
from collections.abc import Collection
from math import ceil
from typing import TypeVar

from fsdispatch.core import ranges
from fsdispatch.core.messages import Detail, Results, Returned, Running, Work
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spec import Resources, gpus_less
from fsdispatch.share.packs import JobFiles
from fsdispatch.slave.slot_pool import SlotPool
from fsdispatch.slot.protocol import Chunk, Item, Setup, Stop, Update

T = TypeVar("T")
CHUNK_SECONDS = 0.02
MAX_CHUNK_TASKS = 4096
SLOT_DIED = "the process that ran it was killed"


class Assignment:
    """One ticket's work."""

    def __init__(self, number: int, work: Work, files: JobFiles, setup: Setup) -> None:
        self.number = number
        self.work = work
        self.group = work.job, work.group
        self.files = files
        self.setup = setup
        self.items: dict[int, Item] = {}  # These tasks have no result yet.
        self.queue: deque[int] = deque()
        self.names: dict[int, str] = {}  # They name the tasks' files, if results go beside them.
        self.emitted_counts: dict[int, int] = {}
        self.withdrawn = False  # Start no more of its tasks.
        self.one_at_a_time = False  # A slot died under one of its chunks.

    def load(self, items: dict[int, Item]) -> None:
        self.items = items
        self.queue.extend(sorted(items))
        if self.work.spec.results == "beside":
            self.names = {task: os.fsdecode(item[1]) for task, item in items.items()}

    def failing(self, tasks: list[int], reason: str) -> Update:
        """An update that fails these tasks, for when no slot can send one."""
        nothing = [b""] * len(tasks)
        values = nothing.copy() if self.work.spec.has_promises else []
        details = {task: Detail(None, reason) for task in tasks}
        return Update(Results(tasks, [0.0] * len(tasks), nothing, values, details), idle=True)


class BusySlot:
    """What one slot is doing.

    A filter's slot may hold results that are not yet proven. It then keeps its resources, and takes
    further chunks of that job only, until those results have been collected.
    """

    def __init__(self, assignment: Assignment, gpus: tuple[str, ...]) -> None:
        self.assignment = assignment
        self.demand = assignment.work.spec.options.demand
        self.gpus = gpus
        self.tasks: list[int] = []
        self.running = 0
        self.since = 0.0
        self.progress = ""
        self.held: dict[Assignment, list[int]] = {}
        self.is_waiting = False  # It holds results, and has no chunk.
        self.is_collecting = False


class TaskQueue:
    def __init__(self, slot_pool: SlotPool, capacity: Resources, gpus: tuple[str, ...]) -> None:
        self.assignments: dict[int, Assignment] = {}
        self.returned: list[Returned] = []
        self.may_hold = True  # Otherwise a filter's results are collected after every chunk.
        self.wall_time_end = 0.0  # It is set once tasks are stopped for that reason.
        self._slot_pool = slot_pool
        self._free, self._offered_mb = capacity, capacity.memory_mb
        self._free_gpus = dict.fromkeys(gpus, 1.0)  # This part of each GPU is free.
        self._busy_slots: dict[int, BusySlot] = {}
        self._idle = list(reversed(range(capacity.cpus)))
        # This has the kind of task that each slot ran last, and the GPUs that it had.
        self._last_chunk: dict[int, tuple[object, tuple[str, ...]]] = {}
        # These two are by job and group.
        self._latest: dict[tuple[int, int], Work] = {}
        self._mean_seconds: dict[tuple[int, int], float] = {}
        # For --max-fails, these count each job's tasks that may still fail, and those failed since
        # the last ticket came. The master may have written the next before it heard of those.
        self._fails_left: dict[int, int] = {}
        self._recent_failures: Counter[int] = Counter()

    @property
    def is_busy(self) -> bool:
        return bool(self._busy_slots)

    @property
    def grace_seconds(self) -> float:
        """The longest grace of any task that it holds. Any thread may ask."""
        held = list(self.assignments.values())
        return max((each.work.spec.options.grace_seconds for each in held), default=0.0)

    @property
    def has_idle_core(self) -> bool:
        return self._free.cpus > 0 or any(busy.is_waiting for busy in self._busy_slots.values())

    @property
    def hungry(self) -> list[int]:
        """The jobs whose filters would have to be started again if no more lines came."""
        waiting = (busy for busy in self._busy_slots.values() if busy.is_waiting)
        return sorted({busy.assignment.work.job for busy in waiting})

    @property
    def wants_work(self) -> bool:
        if self.has_idle_core:
            return True
        unfinished: dict[tuple[int, int], int] = {}
        for each in self.assignments.values():
            unfinished[each.group] = unfinished.get(each.group, 0) + len(each.items)
        return any(0 < count <= self._latest[key].refill_at for key, count in unfinished.items())

    def add(self, assignment: Assignment) -> None:
        self.assignments[assignment.number] = assignment
        work = self._latest[assignment.group] = assignment.work
        if work.fails_left:
            self._fails_left[work.job] = work.fails_left - self._recent_failures[work.job]
        else:
            self._fails_left.pop(work.job, None)
        self._recent_failures.clear()

    def running(self, now: float) -> list[Running]:
        return [
            Running(
                busy.assignment.work.job,
                busy.running,
                busy.assignment.number,
                round(now - busy.since, 1),
                busy.progress,
            )
            for busy in self._busy_slots.values()
        ]

    def dispatch(self, now: float) -> None:
        for assignment in self.assignments.values():
            if self._fails_left.get(assignment.work.job, 1) <= 0:
                self.withdraw(assignment)  # If the job goes on after all, the master sends more.
            if not assignment.queue:
                continue
            group, demand = assignment.group, assignment.work.spec.options.demand
            at_once = self._latest[group].at_once
            own_slots = {
                s: busy for s, busy in self._busy_slots.items() if busy.assignment.group == group
            }
            used = len(own_slots)
            while assignment.queue and used < at_once and self._has_room_for(demand):
                slot = self._occupy(assignment)
                self._start(slot, assignment, self._take_chunk(assignment, at_once), now)
                used += 1
            for slot, busy in own_slots.items():
                is_same = busy.assignment.work.edition == assignment.work.edition
                if busy.is_waiting and is_same and assignment.queue:
                    self._start(slot, assignment, self._take_chunk(assignment, at_once), now)

    def absorb(
        self, slot: int, update: Update | None, now: float
    ) -> tuple[Assignment, Update] | None:
        """Account for a slot's update, or its death. Returns what there is to store."""
        busy = self._busy_slots.get(slot)
        if busy is None:
            return None
        assignment, items = busy.assignment, busy.assignment.items
        update = update or self._update_for_dead_slot(busy)
        if update.waits is False and not update.idle:
            if busy.is_waiting:
                self._end_chunk(slot, now, may_wait=False)
            return None
        results = update.results
        if update.held:
            busy.held.setdefault(assignment, []).extend(update.held)
            self._note_pace(assignment, update.held.values())
        if results.tasks:
            for task in results.tasks:
                items.pop(task, None)
            self._note_pace(assignment, results.seconds)
            self._count_failures(assignment.work, results)
        for task, reason in update.refused:
            self._give_back(assignment, [task], unable=reason)
        if not busy.is_collecting:
            assignment.queue.extendleft(t for t in reversed(update.unstarted) if t in items)
        elif update.unstarted:
            busy.held.setdefault(assignment, [])[:0] = update.unstarted
        if assignment.withdrawn:
            self.withdraw(assignment)
        if update.stopped:
            self._abandon_slot(slot, has_checkpoint=update.has_checkpoint)
        elif update.idle:
            self._end_chunk(slot, now, may_wait=bool(update.waits))
        elif update.running is not None:
            accounted = {*results.tasks, *update.unstarted, *update.held}
            busy.tasks = [task for task in busy.tasks if task not in accounted]
            if update.progress or busy.running != update.running:
                busy.progress = update.progress
            busy.running, busy.since = update.running, now - update.running_seconds
        return assignment, update

    def stop(self, ticket: int, tasks: Ranges) -> None:
        """Kill tasks that the master has already taken back."""
        assignment = self.assignments.get(ticket)
        if assignment is None:
            return
        stopped = {task for task in ranges.each(tasks) if assignment.items.pop(task, None)}
        assignment.queue = deque(task for task in assignment.queue if task not in stopped)
        for slot, busy in self._busy_slots.items():
            if busy.assignment is assignment and (mine := stopped.intersection(busy.tasks)):
                self._slot_pool.send(slot, Stop(mine))

    def withdraw(self, assignment: Assignment, unable: str = "") -> None:
        """Hand back the tasks that have not started, now and as slots give them up."""
        if not assignment.withdrawn:
            for slot, busy in self._busy_slots.items():
                if busy.assignment is assignment and len(busy.tasks) > 1:
                    self._slot_pool.send(slot, Stop(set()))
        assignment.withdrawn = True
        tasks, assignment.queue = list(assignment.queue), deque()
        self._give_back(assignment, tasks, unable=unable)

    def abandon(self) -> None:
        """Hand back everything. The slots have been dismissed."""
        for slot in list(self._busy_slots):
            self._abandon_slot(slot)
        for assignment in self.assignments.values():
            self.withdraw(assignment)

    def retire_finished(self) -> None:
        busy = [busy.assignment for busy in self._busy_slots.values()]
        for number, assignment in list(self.assignments.items()):
            if not assignment.items and assignment not in busy:
                del self.assignments[number]
                if all(each.group != assignment.group for each in self.assignments.values()):
                    del self._latest[assignment.group]

    def _take_chunk(self, assignment: Assignment, at_once: int) -> list[int]:
        queue, mean = assignment.queue, self._mean_seconds.get(assignment.group)
        size = 1
        if mean is not None and not assignment.one_at_a_time:
            fair = ceil(len(queue) / at_once)
            size = max(1, min(int(CHUNK_SECONDS / (mean + 1e-6)), fair, MAX_CHUNK_TASKS))
        return [queue.popleft() for _ in range(size)]

    def _has_room_for(self, demand: Resources) -> bool:
        """Parts of different GPUs do not add up, so a task may have to wait for others to end."""
        fits = self._free.fits(demand) > 0
        return fits and (not demand.gpus or len(self._choose_gpus(demand)) >= demand.gpus)

    def _choose_gpus(self, demand: Resources, familiar: Collection[str] = ()) -> tuple[str, ...]:
        """Take the fullest GPUs that have room, which keeps the others whole."""
        free = self._free_gpus
        able = [gpu for gpu in free if free[gpu] >= min(1, demand.gpus)]
        able.sort(key=lambda gpu: (free[gpu], gpu not in familiar))
        return tuple(able[: ceil(demand.gpus)])

    def _book(self, demand: Resources, gpus: tuple[str, ...], times: int) -> None:
        self._free = self._free.less(demand, times)
        for gpu in gpus:
            self._free_gpus[gpu] = gpus_less(self._free_gpus[gpu], min(1, demand.gpus) * times)

    def _occupy(self, assignment: Assignment) -> int:
        demand = assignment.work.spec.options.demand
        kind = assignment.work.token, demand.cpus, demand.gpus
        # The slot that last ran such tasks has their program warm, on the GPUs that it had then.
        warm = (s for s in reversed(self._idle) if self._last_chunk.get(s, ("",))[0] == kind)
        slot = next(warm, self._idle[-1])
        self._idle.remove(slot)
        familiar = self._last_chunk.get(slot, ("", ()))[1]
        gpus = self._choose_gpus(demand, familiar) if demand.gpus else ()
        self._book(demand, gpus, 1)
        self._busy_slots[slot] = BusySlot(assignment, gpus)
        self._last_chunk[slot] = kind, gpus
        return slot

    def _start(self, slot: int, assignment: Assignment, tasks: list[int], now: float) -> None:
        busy, work = self._busy_slots[slot], assignment.work
        busy.assignment, busy.tasks, busy.is_waiting = assignment, tasks, False
        busy.running, busy.since, busy.progress = tasks[0], now, ""
        chunk = Chunk(
            setup=assignment.setup,
            ticket=assignment.number,
            slot=slot + 1,
            items=[assignment.items[task] for task in tasks],
            earlier=_part(work.earlier, tasks),
            restarts=_part(work.restarts, tasks),
            values=_part(work.values, tasks),
            gpus=busy.gpus,
            offered_mb=self._offered_mb,
            load=work.load,
            holds=busy.is_collecting or bool(busy.held),
            collects=busy.is_collecting,
        )
        self._slot_pool.send(slot, chunk)

    def _end_chunk(self, slot: int, now: float, *, may_wait: bool) -> None:
        """Let a slot that holds results wait for more lines, or else collect those results."""
        busy = self._busy_slots[slot]
        if may_wait and busy.held and self.may_hold and not busy.is_collecting:
            busy.tasks, busy.is_waiting = [], True
            return
        while busy.held:
            assignment, held = next(iter(busy.held.items()))
            tasks = [task for task in held[:MAX_CHUNK_TASKS] if task in assignment.items]
            del held[:MAX_CHUNK_TASKS]
            if not held:
                del busy.held[assignment]
            if tasks:
                busy.is_collecting = True
                self._start(slot, assignment, tasks, now)
                return
        self._release(slot)

    def _abandon_slot(self, slot: int, *, has_checkpoint: bool = False) -> None:
        busy = self._busy_slots[slot]
        # A task that goes on from a checkpoint has no need of a longer wall time.
        if self.wall_time_end and not (has_checkpoint or busy.is_waiting or busy.is_collecting):
            seconds = max(0.0, self.wall_time_end - busy.since)
            self._give_back(busy.assignment, [busy.running], started=True, outlasted=seconds)
        for assignment, tasks in ((busy.assignment, busy.tasks), *busy.held.items()):
            self._give_back(assignment, tasks, started=True)
        self._release(slot)

    def _release(self, slot: int) -> None:
        busy = self._busy_slots.pop(slot)
        self._book(busy.demand, busy.gpus, -1)
        self._idle.append(slot)

    def _note_pace(self, assignment: Assignment, seconds: Collection[float]) -> None:
        earlier = self._mean_seconds.get(assignment.group)
        mean = sum(seconds) / len(seconds)
        self._mean_seconds[assignment.group] = mean if earlier is None else (mean + earlier) / 2

    def _count_failures(self, work: Work, results: Results) -> None:
        if work.job not in self._fails_left:
            return
        failed = (task for task, detail in results.details.items() if detail.reason)
        # One that has had fewer attempts than --retries allows is sure to run again.
        if count := sum(work.earlier.get(task, 0) >= work.spec.options.retries for task in failed):
            self._recent_failures[work.job] += count
            self._fails_left[work.job] -= count

    def _update_for_dead_slot(self, busy: BusySlot) -> Update:
        """A slot has died. Blame its task if it had only one, or else try them one at a time."""
        for assignment, held in busy.held.items():
            assignment.queue.extendleft(t for t in reversed(held) if t in assignment.items)
            if assignment.withdrawn:
                self.withdraw(assignment)
        assignment, busy.held, busy.is_collecting = busy.assignment, {}, False
        tasks = [task for task in busy.tasks if task in assignment.items]
        if len(tasks) != 1:
            assignment.one_at_a_time = True
            return Update(unstarted=tasks, idle=True)
        return assignment.failing(tasks, SLOT_DIED)

    def _give_back(
        self,
        assignment: Assignment,
        tasks: list[int],
        *,
        started: bool = False,
        unable: str = "",
        outlasted: float = 0.0,
    ) -> None:
        held = sorted(task for task in tasks if assignment.items.pop(task, None))
        if held:
            returned = Returned(assignment.number, ranges.of(held), started, unable, outlasted)
            self.returned.append(returned)


def _part(by_task: dict[int, T], tasks: list[int]) -> dict[int, T]:
    return {task: by_task[task] for task in tasks if task in by_task} if by_task else {}
