"""Decides what goes on each ticket.

A ticket holds tasks of one group, that is, of one job and with equal needs. It books resources on
a slave for some of them to run at once. Short tasks queue behind those, about one horizon's worth,
so that the next is at hand when one ends.

Free resources go to the job with the highest priority, and among equals to the one that has
fewest cores. Within a job they go to the largest tasks that the slave could run. When the task
whose turn it is does not fit yet, the slave makes room: it gets nothing that would stand in that
task's way, and the tasks that it has run out. No more slaves make room than there are such tasks.

A job that `--max-running` or `--delay` holds back takes no turn, and no slave makes room for it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from math import ceil, inf
from typing import NamedTuple

from fsdispatch.core import health, ranges
from fsdispatch.core.groups import Group
from fsdispatch.core.job import Booking, JobState
from fsdispatch.core.losses import FAIL_AFTER, MAX_HOLD_SECONDS, most_company
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import Allocated, GivenUp
from fsdispatch.core.slaves import Slave
from fsdispatch.core.spec import Resources
from fsdispatch.core.state import State
from fsdispatch.core.tasks import HELD, REFUSED, WAITING, first_of

MAX_TICKET_TASKS = 50_000
LOST_TICKET_TASKS = 64  # Tasks that were lost once go in small tickets, to narrow down the cause.
GROWTH = 8  # A ticket is at most this many times what the slave has shown it can do.
OVERHEAD_SECONDS = 5e-6  # A task costs this much beyond its measured time.
PREFETCH_BELOW_SECONDS = 10.0
RECALL_AFTER_SECONDS = 0.1
STRAGGLER_SECONDS = 1.0
SHUN_SECONDS = 60.0
SHUFFLE_RUNS = 16
MAX_GROUPS_PASSED = 8  # A slave passes over no more groups that other slaves make room for.


class ReadySlave(NamedTuple):
    """A slave whose flag is free for the next ticket."""

    slave: Slave
    ready: bool  # If not, it gets orders only.
    seconds_left: float | None = None
    hungry: Collection[int] = ()  # These jobs' filters have answered all their lines.

    def has_time_for(self, group: Group) -> bool:
        return group.suits_wall_time(self.seconds_left, is_new_slave=not self.slave.done)

    def due_groups(self, job: JobState, room: Resources | None = None) -> Iterator[Group]:
        return filter(self.has_time_for, self.slave.due_groups(job, room))


class _Grant(NamedTuple):
    job: JobState
    tasks: Ranges
    at_once: int
    refill_at: int = 0


class Scheduler:
    def __init__(
        self, state: State, horizon_seconds: float, serves: Callable[[JobState], bool]
    ) -> None:
        self._state = state
        self._horizon = horizon_seconds
        self._serves = serves
        self._grants = 0
        self._last_grant: dict[int, int] = {}  # The keys are job numbers.
        # Each task that seems to kill its slaves will fail at this time.
        self._held_until: dict[JobState, dict[int, float]] = {}
        self._next_start: dict[JobState, float] = {}  # `--delay` holds the job back until then.
        # These two last for one plan.
        self._slots = 0
        self._making_room: Counter[Group] = Counter()  # It counts slaves, for each group.

    @property
    def next_start(self) -> float:
        """The time at which the next `--delay` ends."""
        return min((at for at in self._next_start.values() if at > self._state.now), default=inf)

    def plan(self, ready_slaves: list[ReadySlave]) -> Iterator[Allocated | GivenUp]:
        """Yield the records to add. Each must be applied to the state before the next is drawn."""
        state = self._state
        jobs = [job for job in state.active.values() if self._may_start(job)]
        yield from filter(None, map(self._give_up, jobs))
        yield from filter(None, map(self._fail_slave_killers, jobs))
        self._note_delays()
        self._slots = state.slots
        self._making_room.clear()
        # Slaves with free cores choose first, so that no task queues while a slot is idle.
        free = {each.slave: each.slave.free.cpus for each in ready_slaves}
        ready_slaves = sorted(ready_slaves, key=lambda each: -free[each.slave])
        idle = [each.slave for each in ready_slaves if each.ready and free[each.slave] > 0]
        for ready in ready_slaves:
            slave, grant = ready.slave, None
            if ready.ready and not slave.leaving and jobs and self._spare_company(slave) > 0:
                grant = self._grant(ready, jobs) or self._speculate(ready, jobs)
            recall = {
                booking.job.number
                for booking in slave.bookings
                if self._wants_back(booking, jobs, idle)
                and not (grant and grant.job is booking.job)
            }
            if grant or recall or slave.to_stop:
                record = Allocated(slave=slave.key, ticket=slave.last_ticket + 1)
                record.stop, record.recall = slave.to_stop, sorted(recall)
                if grant:
                    record.job, record.tasks = grant.job.number, grant.tasks
                    record.at_once, record.refill_at = grant.at_once, grant.refill_at
                    self._grants += 1
                    self._last_grant[grant.job.number] = self._grants
                    if delay := grant.job.spec.options.delay_seconds:
                        self._next_start[grant.job] = state.now + delay
                yield record

    def _may_start(self, job: JobState) -> bool:
        state = self._state
        return not (
            state.low_space or state.obstacle(job) or state.prerequisites(job) or job.awaits_start
        ) and self._serves(job)

    def _note_delays(self) -> None:
        """Keep a time for each job with a delay. An earlier master may have just started a task."""
        now, before = self._state.now, self._next_start
        self._next_start = {
            job: min(now + delay, before.get(job, now + delay if job.running else now))
            for job in self._state.active.values()
            if (delay := job.spec.options.delay_seconds)
        }

    def _allowance(self, job: JobState) -> int:
        """How many more of the job's tasks may start now, whatever room the slaves have."""
        if self._next_start.get(job, -inf) > self._state.now:
            return 0
        return min(job.spare_places, 1) if job.spec.options.goes_singly else job.spare_places

    # ---- Whose turn it is

    def _rank(self, job: JobState) -> tuple[int, int, int]:
        return -job.spec.options.priority, job.cores, self._last_grant.get(job.number, 0)

    def _grant(self, ready: ReadySlave, jobs: list[JobState]) -> _Grant | None:
        due = jobs
        if len(jobs) > 1:
            due = sorted((job for job in jobs if any(ready.due_groups(job))), key=self._rank)
        free, allowed = ready.slave.free, ready.slave.profile.capacity
        for index, job in enumerate(due):
            priority = job.spec.options.priority
            rivals = [each for each in due[index + 1 :] if each.spec.options.priority == priority]
            choice = self._choose_group(job, ready, free, allowed, rivals)
            if isinstance(choice, _Grant):
                return choice
            if choice is None:
                continue
            demand = choice.options.demand
            if free.fits(demand):
                return None  # Its task has been lost with other slaves, and must have less company.
            if grant := self._fill_gap(job, choice, ready, free.at_most(allowed), rivals):
                return grant
            if free.cpus < demand.cpus:
                return None
            # Other jobs may have the cores, but not what this one is short of.
            allowed = Resources(
                allowed.cpus,
                0 if free.memory_mb < demand.memory_mb else allowed.memory_mb,
                0 if free.gpus < demand.gpus else allowed.gpus,
            )
        return None

    def _choose_group(
        self,
        job: JobState,
        ready: ReadySlave,
        free: Resources,
        allowed: Resources,
        rivals: list[JobState],
    ) -> _Grant | Group | None:
        """A ticket of the job, or else the group that the slave must make room for, if any."""
        for_trial, passed, may_start = [], 0, self._allowance(job) > 0
        for group in ready.due_groups(job, allowed):
            room = free.fits(group.options.demand)
            if health.set_aside(self._state, job, ready.slave, group):
                for_trial += [group] if room and may_start else []
                continue
            if grant := self._fill(job, group, ready, _fair_room(job, group, room, rivals)):
                return grant
            waiting = group.waiting - len(job.too_long_for(group, ready.seconds_left))
            if may_start and waiting and (not room or self._suspects_for(job, group, ready)):
                if self._making_room[group] < waiting or passed == MAX_GROUPS_PASSED:
                    self._making_room[group] += 1
                    return group
                passed += 1
        return self._trial(job, for_trial, ready.slave) if for_trial else None

    def _fill_gap(
        self,
        job: JobState,
        large: Group,
        ready: ReadySlave,
        free: Resources,
        rivals: list[JobState],
    ) -> _Grant | None:
        """Smaller tasks of the job, as far as they would fit beside one task of `large`."""
        if len(job.groups.all) == 1:
            return None
        slave, capacity = ready.slave, ready.slave.profile.capacity
        gap, rank = capacity.less(large.options.demand, 1), large.rank(capacity)
        for booking in slave.bookings:
            if booking.job is not job or booking.group.rank(capacity) > rank:
                gap = gap.less(booking.group.options.demand, booking.running)
        gap = gap.at_most(free)
        for group in ready.due_groups(job, gap):
            room = _fair_room(job, group, gap.fits(group.options.demand), rivals)
            is_welcome = not health.set_aside(self._state, job, slave, group)
            if is_welcome and (grant := self._fill(job, group, ready, room)):
                return grant
        return None

    # ---- How many tasks, and which

    def _fill(self, job: JobState, group: Group, ready: ReadySlave, room: int) -> _Grant | None:
        """A ticket that lets `room` more tasks run at once, and tops up the queue behind them."""
        slave = ready.slave
        booking = job.bookings.get((slave.key, group))
        held, at_once = (booking.open, booking.running) if booking else (0, 0)
        if 0 < job.spec.options.max_running < job.running:
            return None  # Its command was typed again with a lower limit.
        room = min(room, self._allowance(job))
        at_once += room
        backlog = 0 if booking and booking.recalled else self._backlog(job, group, slave, at_once)
        count = max(0, at_once - held)
        if job.number in ready.hungry and at_once and not job.spec.options.goes_singly:
            # What it holds is done, so it gets as much again. That spares its filters a new start.
            backlog, count = max(backlog, 2 * held), max(count, 1)
        if backlog and held <= at_once + backlog // 2:
            portion, cpus = group.waiting, slave.profile.capacity.cpus
            if cpus < self._slots:  # Tickets shrink toward the end, so that slaves finish together.
                portion = portion * cpus // self._slots
                portion = max(portion // 2, min(portion, backlog // 8))
            count = max(count, min(at_once + backlog - held, portion, MAX_TICKET_TASKS))
        count = min(count, self._spare_company(slave)) if count else 0
        tasks = self._choose_tasks(job, group, ready, count, room) if count else []
        if not tasks:
            return None
        held += ranges.count(tasks)
        refill_at = min(at_once + backlog // 2, held - 1) if held > at_once else held
        return _Grant(job, tasks, min(at_once, held), refill_at if backlog else 0)

    def _backlog(self, job: JobState, group: Group, slave: Slave, at_once: int) -> int:
        """How many tasks may queue on a slave behind those that run."""
        mean, score = group.mean_seconds, job.scores.get(slave.key)
        if mean is None or mean > PREFETCH_BELOW_SECONDS:
            return 0
        if score is None or job.spec.options.goes_singly:
            return 0
        # A slave with only failures to show gets no queue while it may yet be set aside.
        shown = score.done or (score.quick_failures + score.refusals_in_a_row) // health.SICK_STREAK
        per_slot = max(1, int(self._horizon / (mean + OVERHEAD_SECONDS)))
        return min(at_once * per_slot, GROWTH * shown)

    def _choose_tasks(
        self, job: JobState, group: Group, ready: ReadySlave, count: int, room: int
    ) -> Ranges:
        slave = ready.slave
        if group.refused:
            untried = (task for task in _refused(job, group) if slave.key not in job.refusals[task])
            if tasks := sorted(islice(untried, count)):
                return ranges.of(tasks)
        if not (job.losses or job.outlasted):
            return self._next_waiting(job, group, count)
        passed_over = job.suspects | job.too_long_for(group, ready.seconds_left)
        found = ranges.each(self._next_waiting(job, group, count + len(passed_over)))
        tasks = list(islice((task for task in found if task not in passed_over), count))
        if not job.losses.keys().isdisjoint(tasks):
            del tasks[max(LOST_TICKET_TASKS, slave.profile.capacity.cpus) :]
        return ranges.of(
            tasks or sorted(self._choose_suspects(job, group, ready, min(count, room)))
        )

    def _next_waiting(self, job: JobState, group: Group, count: int) -> Ranges:
        if not job.spec.options.shuffle or count >= group.waiting:
            return job.tasks.next_waiting(group, count)
        chosen: set[int] = set()
        runs = min(count, SHUFFLE_RUNS)
        for run in range(runs):
            start = self._scatter(job, run)
            chosen.update(ranges.each(job.tasks.next_waiting(group, count // runs, start)))
        return ranges.of(sorted(chosen))

    def _scatter(self, job: JobState, run: int = 0) -> int:
        """A place in the job that jumps about from ticket to ticket, by Fibonacci hashing."""
        seed = self._grants * SHUFFLE_RUNS + run + sum(job.token.encode())
        return (seed * seed * 0x9E3779B97F4A7C15 >> 32) % len(job.tasks)

    def _trial(self, job: JobState, groups: list[Group], slave: Slave) -> _Grant | None:
        """One task for a slave that is set aside, at ever longer intervals."""
        score = job.scores[slave.key]
        if score.refusals_in_a_row >= health.SICK_STREAK:
            delay = min(30, 2 * (score.refusals_in_a_row - health.SICK_STREAK + 1))
        else:  # These trials cost a failed task each.
            delay = 2 ** min(20, score.quick_failures - health.SICK_STREAK + 2)
        is_at_work = any(booking.job is job for booking in slave.bookings)
        if is_at_work or self._state.now - score.allocated_at < delay:
            return None
        groups, place = [group for group in groups if group.waiting] or groups, self._scatter(job)
        group = groups[place % len(groups)]
        tasks = job.tasks.next_waiting(group, 1, place) or ranges.of([min(_refused(job, group))])
        return _Grant(job, tasks, 1)

    # ---- Tasks that have been lost with their slaves

    def _choose_suspects(
        self, job: JobState, group: Group, ready: ReadySlave, count: int
    ) -> list[int]:
        """As many suspects as may run together, beside the tasks that the slave holds."""
        slave, chosen = ready.slave, list[int]()
        for task in self._suspects_for(job, group, ready)[:count]:
            company = most_company(job.losses[task], slave.profile.capacity.cpus)
            if company and slave.held + len(chosen) >= company:
                break
            chosen.append(task)
        return chosen

    def _suspects_for(self, job: JobState, group: Group, ready: ReadySlave) -> list[int]:
        """The suspects that a slave may take. The least lost go first, so losses spread."""
        if not job.suspects:
            return []
        barred = job.too_long_for(group, ready.seconds_left).union(self._held_until.get(job, ()))
        waiting = job.waiting_among(job.suspects - barred, group)
        welcome = (task for task in waiting if not self._shuns(job, ready.slave, task))
        return sorted(welcome, key=lambda task: (job.losses[task], task))

    @staticmethod
    def _spare_company(slave: Slave) -> int:
        """How many more tasks may join those that the slave holds."""
        losses = max((ticket.most_losses for ticket in slave.tickets.values()), default=0)
        company = most_company(losses, slave.profile.capacity.cpus)
        return MAX_TICKET_TASKS if company is None else company - slave.held

    def _shuns(self, job: JobState, slave: Slave, task: int) -> bool:
        """Whether the task was just lost on this slave's machine, and another could take it."""

        def just_lost_on(each: Slave) -> bool:
            while each.predecessor and self._state.now - each.since < SHUN_SECONDS:
                each = each.predecessor
                if each.loss and each.loss.held(job, task):
                    return True
            return False

        able = health.able_slaves(self._state, job, job.groups.of(task))
        return just_lost_on(slave) and not all(map(just_lost_on, able))

    def _fail_slave_killers(self, job: JobState) -> GivenUp | None:
        losses, now, before = self._state.losses, self._state.now, self._held_until.pop(job, {})
        accused = (task for task in job.suspects if job.losses[task] >= FAIL_AFTER)
        held = {
            task: before.get(task, now + min(losses.seconds_at_risk(job, task), MAX_HOLD_SECONDS))
            for task in job.waiting_among(accused)
            if losses.point_at(job, task)
        }
        if held:
            self._held_until[job] = held
        guilty = sorted(task for task, until in held.items() if now >= until)
        return (
            GivenUp(job=job.number, tasks=ranges.of(guilty), kill_slaves=True) if guilty else None
        )

    # ---- Tasks that are slow, queued in the wrong place, or refused

    def _speculate(self, ready: ReadySlave, jobs: list[JobState]) -> _Grant | None:
        slave, now = ready.slave, self._state.now
        for job in jobs:
            copies = job.spec.options.speculate
            if not (copies and self._allowance(job)):
                continue
            if health.looks_sick(job, slave) or _has_waiting_for(job, slave):
                continue
            tickets = sorted(job.tickets, key=lambda ticket: ticket.since)
            for ticket in tickets:
                group = ticket.booking.group
                if now - ticket.since <= max(STRAGGLER_SECONDS, 1.5 * (group.mean_seconds or 0)):
                    continue
                if not (ready.has_time_for(group) and _has_room(slave, job, group)):
                    continue
                for task in first_of(ticket.open, ticket.booking.running):
                    racers = [t.record.slave for t in tickets if ranges.contains(t.open, task)]
                    is_wanted = len(racers) <= copies and task not in job.suspects
                    if is_wanted and slave.key not in racers:
                        own = job.bookings.get((slave.key, group))
                        return _Grant(job, [(task, task + 1)], (own.running if own else 0) + 1)
        return None

    def _wants_back(self, booking: Booking, jobs: list[JobState], idle: list[Slave]) -> bool:
        """Whether a booking's queued tasks could start sooner elsewhere, or must not start."""
        job, group = booking.job, booking.group
        if booking.recalled or booking.open <= booking.running:
            return False
        if self._state.obstacle(job):
            return True
        age = self._state.now - booking.since
        if age < RECALL_AFTER_SECONDS:
            return False
        if (
            not group.waiting
            and job.spare_places
            and any(
                other.key != booking.slave
                and _has_room(other, job, group)
                and not health.looks_sick(job, other)
                for other in idle
            )
        ):
            return True
        return age > 4 * max(self._horizon, group.mean_seconds or 0) and any(
            other.tasks.count(WAITING) > (group.waiting if other is job else 0) for other in jobs
        )

    def _give_up(self, job: JobState) -> GivenUp | None:
        """Fail the tasks that every slave has refused, unless the slaves look to be at fault."""
        state = self._state
        if not job.tasks.count(REFUSED):
            return None
        if job.spec.waits_for_slaves and (
            job.tasks.count(HELD) or any(_has_waiting_for(job, s) for s in state.live.values())
        ):
            return None
        hopeless: list[int] = []
        for group in (group for group in job.groups.due() if group.refused):
            able = list(health.able_slaves(state, job, group))
            reasons_aside = (health.set_aside(state, job, slave, group) for slave in able)
            if not able or (job.spec.waits_for_slaves and all(reasons_aside)):
                continue
            healthy = {slave.key for slave in able if not health.looks_sick(job, slave)}
            keys = healthy or {slave.key for slave in able}
            hopeless += (task for task in _refused(job, group) if keys <= job.refusals[task].keys())
        return GivenUp(job=job.number, tasks=ranges.of(sorted(hopeless))) if hopeless else None


def _fair_room(job: JobState, group: Group, room: int, rivals: list[JobState]) -> int:
    """How much of a slave's room a job may take while jobs of equal priority wait behind it."""
    if room <= 1 or not rivals:
        return room
    behind = (rivals[0].cores - job.cores) // group.options.demand.cpus
    return min(room, max(ceil(room / (len(rivals) + 1)), behind))


def _has_room(slave: Slave, job: JobState, group: Group) -> bool:
    return slave.could_run(job, group) and slave.free.fits(group.options.demand) > 0


def _has_waiting_for(job: JobState, slave: Slave) -> bool:
    return any(group.waiting for group in slave.due_groups(job))


def _refused(job: JobState, group: Group) -> Iterator[int]:
    candidates = min(job.refusals, group.tasks or job.refusals, key=len)
    refused = (task for task in candidates if job.tasks.is_in(task, REFUSED))
    return (task for task in refused if job.groups.of(task) is group)
