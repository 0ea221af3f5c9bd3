"""Decides what goes on each ticket.

A job holds lanes on a slave: each lane runs one task at a time and keeps that task's resources.
Free resources go to the job with the highest priority, and among equals to the one that has
fewest cores. Short tasks queue behind their lanes, about one horizon's worth, so that the next
is at hand when one ends. When the job whose turn it is does not fit, the slave gets nothing that
would stand in its way, so lanes run dry until it does.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from math import ceil
from typing import NamedTuple

from fsdispatch.core import health, ranges
from fsdispatch.core.job import JobState, Stint
from fsdispatch.core.losses import FAIL_AFTER, MAX_HOLD_SECONDS, most_company
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import Allocated, GivenUp
from fsdispatch.core.slaves import Slave
from fsdispatch.core.spec import Resources
from fsdispatch.core.state import State
from fsdispatch.core.tasks import HELD, PARKED, WAITING, first_of

MAX_TICKET_TASKS = 50_000
LOST_TICKET_TASKS = 64  # Tasks that were lost once go in small tickets, to narrow down the cause.
GROWTH = 8  # A ticket is at most this many times what the slave has shown it can do.
OVERHEAD_SECONDS = 5e-6  # What a task costs beyond its measured time.
PREFETCH_BELOW_SECONDS = 10.0
RECALL_AFTER_SECONDS = 0.1
STRAGGLER_SECONDS = 1.0
SHUN_SECONDS = 60.0
SHUFFLE_RUNS = 16


class ReadySlave(NamedTuple):
    """A slave whose flag is free for the next ticket."""

    slave: Slave
    ready: bool  # If not, it gets orders only.
    seconds_left: float | None = None
    hungry: Collection[int] = ()  # Jobs whose filters have answered all their lines, unproven.


class _Grant(NamedTuple):
    job: JobState
    tasks: Ranges
    lanes: int
    refill_at: int = 0


class Scheduler:
    def __init__(
        self, state: State, horizon_seconds: float, serves: Callable[[JobState], bool]
    ) -> None:
        self._state = state
        self._horizon = horizon_seconds
        self._serves = serves
        self._turn = 0
        self._last_turn: dict[int, int] = {}
        self._held_until: dict[
            JobState, dict[int, float]
        ] = {}  # Tasks that seem to kill their slaves.

    def plan(self, ready_slaves: list[ReadySlave]) -> Iterator[Allocated | GivenUp]:
        """The records to add. Each must be applied to the state before the next is drawn."""
        state = self._state
        jobs = [job for job in state.active.values() if self._may_start(job)]
        yield from filter(None, map(self._give_up, jobs))
        yield from filter(None, map(self._fail_slave_killers, jobs))
        slots = state.slots
        draining: dict[int, int] = {}  # How many slaves make room for each job.
        # Slaves with free lanes choose first, so that no task queues while a slot is idle.
        ready_slaves = sorted(ready_slaves, key=lambda each: -each.slave.free.cpus)
        idle = [each.slave for each in ready_slaves if each.ready and each.slave.free.cpus > 0]
        for ready_slave in ready_slaves:
            slave = ready_slave.slave
            grant = None
            if ready_slave.ready and not slave.leaving and jobs:
                grant = self._grant(ready_slave, jobs, slots, draining) or self._speculate(
                    ready_slave, jobs
                )
            recall = [
                stint.job.number
                for stint in slave.stints
                if self._wants_back(stint, jobs, idle) and not (grant and grant.job is stint.job)
            ]
            if grant or recall or slave.to_stop:
                record = Allocated(
                    slave=slave.key, ticket=slave.last_ticket + 1, stop=slave.to_stop, recall=recall
                )
                if grant:
                    record.job, record.tasks = grant.job.number, grant.tasks
                    record.lanes, record.refill_at = grant.lanes, grant.refill_at
                    self._turn += 1
                    self._last_turn[grant.job.number] = self._turn
                yield record

    def _may_start(self, job: JobState) -> bool:
        state = self._state
        return not (
            state.low_space or state.obstacle(job) or state.prerequisites(job)
        ) and self._serves(job)

    def _rank(self, job: JobState) -> tuple[int, int, int]:
        options = job.spec.options
        return (
            -options.priority,
            job.lanes * options.demand.cpus,
            self._last_turn.get(job.number, 0),
        )

    def _grant(
        self, ready_slave: ReadySlave, jobs: list[JobState], slots: int, draining: dict[int, int]
    ) -> _Grant | None:
        slave = ready_slave.slave
        due = [job for job in jobs if job.tasks.counts[WAITING] or job.tasks.counts[PARKED]]
        due = sorted((job for job in due if self._suits(job, ready_slave)), key=self._rank)
        free = slave.free
        if self._spare_company(slave) <= 0:
            return None
        for index, job in enumerate(due):
            demand = job.spec.options.demand
            stint = job.stints.get(slave.key)
            room = free.fits(demand)
            if health.set_aside(self._state, job, slave):
                if room and stint and (trial := self._trial(stint)):
                    return _Grant(job, trial, 1)
                continue
            if room > 1 and (rivals := self._rivals(job, due[index + 1 :])):
                behind = (self._rank(rivals[0])[1] - self._rank(job)[1]) // demand.cpus
                room = min(room, max(ceil(room / (len(rivals) + 1)), behind))
            if grant := self._fill(job, ready_slave, room, slots):
                return grant
            waiting = job.tasks.counts[WAITING] - len(job.too_long_for(ready_slave.seconds_left))
            is_too_full = bool(room and self._suspects_for(job, ready_slave))
            if (is_too_full or not room) and draining.get(job.number, 0) < waiting:
                draining[job.number] = draining.get(job.number, 0) + 1
                if is_too_full or free.cpus < demand.cpus:
                    return None
                # Others may have the cores, but not what this job is short of.
                free = Resources(
                    free.cpus,
                    0 if demand.memory_mb else free.memory_mb,
                    0 if demand.gpus else free.gpus,
                )
        return None

    @staticmethod
    def _suits(job: JobState, ready_slave: ReadySlave) -> bool:
        slave = ready_slave.slave
        in_time = job.suits_wall_time(ready_slave.seconds_left, is_new_slave=not slave.done)
        return in_time and slave.could_run(job)

    @staticmethod
    def _rivals(job: JobState, behind: list[JobState]) -> list[JobState]:
        return [
            other for other in behind if other.spec.options.priority == job.spec.options.priority
        ]

    def _fill(self, job: JobState, ready_slave: ReadySlave, room: int, slots: int) -> _Grant | None:
        """A ticket that opens `room` more lanes and tops up the queue behind them."""
        slave = ready_slave.slave
        stint = job.stints.get(slave.key)
        held, lanes = (stint.open, stint.lanes) if stint else (0, 0)
        if job.spec.options.at_most_once:
            room = min(room, 1)
        lanes += room
        backlog = self._backlog(job, stint, lanes)
        count = max(0, lanes - held)
        if job.number in ready_slave.hungry and not job.spec.options.at_most_once:
            # What it holds is done, so it gets as much again. That spares its filters a new start.
            backlog, count = max(backlog, 2 * held), max(count, 1)
        if backlog and held <= lanes + backlog // 2:
            portion = job.tasks.counts[WAITING]
            cpus = slave.profile.capacity.cpus
            if cpus < slots:  # Tickets shrink toward the end, so that slaves finish together.
                portion = portion * cpus // slots
                portion = max(portion // 2, min(portion, backlog // 8))
            count = max(count, min(lanes + backlog - held, portion, MAX_TICKET_TASKS))
        count = min(count, self._spare_company(slave))
        tasks = self._choose(job, ready_slave, count, room) if count else []
        if not tasks:
            return None
        held += ranges.count(tasks)
        refill_at = min(lanes + backlog // 2, held - 1) if held > lanes else held
        return _Grant(job, tasks, min(lanes, held), refill_at if backlog else 0)

    def _backlog(self, job: JobState, stint: Stint | None, lanes: int) -> int:
        """How many tasks may queue behind these lanes."""
        mean = job.mean_seconds
        if mean is None or mean > PREFETCH_BELOW_SECONDS or job.spec.options.at_most_once:
            return 0
        if stint is None or stint.recalled:
            return 0
        # A slave with only failures to show gets no queue while it may yet be set aside.
        shown = stint.done or (stint.quick_failures + stint.refusals_in_a_row) // health.SICK_STREAK
        per_lane = max(1, int(self._horizon / (mean + OVERHEAD_SECONDS)))
        return min(lanes * per_lane, GROWTH * shown)

    def _choose(self, job: JobState, ready_slave: ReadySlave, count: int, room: int) -> Ranges:
        slave = ready_slave.slave
        if job.tasks.counts[PARKED]:
            untried = (
                task
                for task, refusals in job.refusals.items()
                if slave.key not in refusals and job.tasks[task] == PARKED
            )
            if parked := sorted(islice(filter(job.tasks.is_listed, untried), count)):
                return ranges.of(parked)
        if not (job.losses or job.outlasted):
            return self._next_waiting(job, count)
        passed_over = job.suspects | job.too_long_for(ready_slave.seconds_left)
        found = ranges.each(self._next_waiting(job, count + len(passed_over)))
        tasks = list(islice((task for task in found if task not in passed_over), count))
        if not job.losses.keys().isdisjoint(tasks):
            del tasks[max(LOST_TICKET_TASKS, slave.profile.capacity.cpus) :]
        return ranges.of(tasks or sorted(self._choose_suspects(job, ready_slave, min(count, room))))

    def _next_waiting(self, job: JobState, count: int) -> Ranges:
        if not job.spec.options.shuffle or count >= job.tasks.counts[WAITING]:
            return job.tasks.next_waiting(count)
        chosen: set[int] = set()
        runs = min(count, SHUFFLE_RUNS)
        for run in range(runs):
            start = self._scatter(job, run)
            chosen.update(ranges.each(job.tasks.next_waiting(count // runs, start)))
        return ranges.of(sorted(chosen))

    def _choose_suspects(self, job: JobState, ready_slave: ReadySlave, count: int) -> list[int]:
        """As many as may run together, beside the tasks that the slave holds."""
        slave, chosen = ready_slave.slave, list[int]()
        for task in self._suspects_for(job, ready_slave)[:count]:
            company = most_company(job.losses[task], slave.profile.capacity.cpus)
            if company and slave.held + len(chosen) >= company:
                break
            chosen.append(task)
        return chosen

    def _suspects_for(self, job: JobState, ready_slave: ReadySlave) -> list[int]:
        """Those with fewest losses come first, so that losses by chance spread over them all."""
        if not job.suspects:
            return []
        barred = job.too_long_for(ready_slave.seconds_left).union(self._held_until.get(job, ()))
        waiting = job.waiting_among(job.suspects - barred)
        welcome = (task for task in waiting if not self._shuns(job, ready_slave.slave, task))
        return sorted(welcome, key=lambda task: (job.losses[task], task))

    @staticmethod
    def _spare_company(slave: Slave) -> int:
        """How many more tasks may join those that the slave holds."""
        losses = max((ticket.most_losses for ticket in slave.tickets.values()), default=0)
        company = most_company(losses, slave.profile.capacity.cpus)
        return MAX_TICKET_TASKS if company is None else company - slave.held

    def _shuns(self, job: JobState, slave: Slave, task: int) -> bool:
        """The task was just lost on this slave's machine, and another is there that it was not."""

        def just_lost_on(each: Slave) -> bool:
            while each.predecessor and self._state.now - each.since < SHUN_SECONDS:
                each = each.predecessor
                if each.loss and each.loss.held(job, task):
                    return True
            return False

        return just_lost_on(slave) and not all(map(just_lost_on, health.takers(self._state, job)))

    def _scatter(self, job: JobState, run: int = 0) -> int:
        """A place in the job that jumps about from turn to turn, by Fibonacci hashing."""
        seed = self._turn * SHUFFLE_RUNS + run + sum(job.token.encode())
        return (seed * seed * 0x9E3779B97F4A7C15 >> 32) % len(job.tasks)

    def _trial(self, stint: Stint) -> Ranges:
        """One task for a slave that is set aside, at ever longer intervals."""
        job = stint.job
        if stint.refusals_in_a_row >= health.SICK_STREAK:
            delay = min(30, 2 * (stint.refusals_in_a_row - health.SICK_STREAK + 1))
        else:  # These trials cost a failed task each.
            delay = 2 ** min(20, stint.quick_failures - health.SICK_STREAK + 2)
        if stint.open or self._state.now - stint.since < delay:
            return []
        return job.tasks.next_waiting(1, self._scatter(job)) or ranges.of(
            first_of(job.tasks.find(PARKED), 1)
        )

    def _speculate(self, ready_slave: ReadySlave, jobs: list[JobState]) -> _Grant | None:
        slave = ready_slave.slave
        for job in jobs if self._spare_company(slave) > 0 else ():
            options = job.spec.options
            if not options.speculate or job.tasks.counts[WAITING]:
                continue
            if not (self._suits(job, ready_slave) and slave.free.fits(options.demand)):
                continue
            if health.looks_sick(job, slave):
                continue
            slow_since = self._state.now - max(STRAGGLER_SECONDS, 1.5 * (job.mean_seconds or 0))
            tickets = sorted(job.tickets, key=lambda ticket: ticket.since)
            for ticket in (each for each in tickets if each.since < slow_since):
                for task in first_of(ticket.open, ticket.stint.lanes):
                    racers = [t.record.slave for t in tickets if ranges.contains(t.open, task)]
                    is_wanted = len(racers) <= options.speculate and task not in job.suspects
                    if is_wanted and slave.key not in racers:
                        stint = job.stints.get(slave.key)
                        return _Grant(job, [(task, task + 1)], (stint.lanes if stint else 0) + 1)
        return None

    def _wants_back(self, stint: Stint, jobs: list[JobState], idle: list[Slave]) -> bool:
        """Whether the tasks queued behind a stint's lanes could start sooner, or must not."""
        job = stint.job
        if stint.recalled or stint.open <= stint.lanes:
            return False
        if self._state.obstacle(job):
            return True
        age = self._state.now - stint.since
        if age < RECALL_AFTER_SECONDS:
            return False
        if not job.tasks.counts[WAITING] and any(
            other.key != stint.slave
            and other.could_run(job)
            and other.free.fits(job.spec.options.demand)
            and not health.looks_sick(job, other)
            for other in idle
        ):
            return True
        overdue = age > 4 * max(self._horizon, job.mean_seconds or 0)
        return overdue and any(other is not job and other.tasks.counts[WAITING] for other in jobs)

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

    def _give_up(self, job: JobState) -> GivenUp | None:
        """Fail the tasks that every slave has refused, unless the slaves look to be at fault."""
        counts = job.tasks.counts
        if not counts[PARKED] or not (takers := health.takers(self._state, job)):
            return None
        reasons_aside = (health.set_aside(self._state, job, slave) for slave in takers)
        if job.spec.waits_for_slaves and (counts[WAITING] or counts[HELD] or all(reasons_aside)):
            return None
        healthy = [s for s in takers if not health.looks_sick(job, s)] or takers
        hopeless = [
            task
            for task in ranges.each(job.tasks.find(PARKED))
            if all(slave.key in job.refusals[task] for slave in healthy)
        ]
        return GivenUp(job=job.number, tasks=ranges.of(hopeless)) if hopeless else None
