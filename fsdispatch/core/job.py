"""One job: its tasks, where their inputs and results are, and who holds them."""

import sys
from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby

from fsdispatch.core import ranges
from fsdispatch.core.groups import Group, Groups
from fsdispatch.core.messages import Failure, Inputs
from fsdispatch.core.promises import Promises
from fsdispatch.core.ranges import Numbers, Ranges
from fsdispatch.core.records import Allocated, Completed, Emitted, JobOpened, TasksListed
from fsdispatch.core.spec import Location
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED, HELD, WAITING, TaskTable, first_of

_ONE_MORE = bytes(min(count + 1, 255) for count in range(256))
_MAX_PARDONED_ATTEMPTS = 10
_OUTLASTED_FACTOR, _OUTLASTED_MARGIN_SECONDS = 1.1, 2.0  # An equal wall time must not suffice.


class Booking:
    """The tasks of one group that one slave holds, and the resources that they take there."""

    def __init__(self, job: "JobState", group: Group, slave: str) -> None:
        self.job = job
        self.group = group
        self.slave = slave
        self.tickets: dict[int, OpenTicket] = {}
        self.open = 0  # This many tasks are allocated and not yet reported.
        self.at_once = 0  # This many of them may run at once.
        self.running = 0  # This many of them do run. The others queue on the slave.
        self.since = 0.0  # The last ticket was allocated at this time.
        self.recalled = False  # Its queue was called back, and it has finished nothing since.

    def running_tasks(self) -> Iterator[tuple["OpenTicket", list[int]]]:
        """Yield the running tasks. They are the first that it holds, as it starts them in order."""
        room = self.running
        for ticket in self.tickets.values():
            if tasks := first_of(ticket.open, room):
                yield ticket, tasks
                room -= len(tasks)

    def add_open(self, change: int) -> None:
        self.open += change
        started = min(self.open, self.at_once) - self.running
        self.running += started
        self.group.running += started
        self.job.running += started
        self.job.cores += started * self.group.options.demand.cpus


class OpenTicket:
    def __init__(self, record: Allocated, booking: Booking, now: float) -> None:
        self.record = record
        self.booking = booking
        self.open = record.tasks
        self.since = now
        losses = booking.job.losses
        tasks = ranges.each(record.tasks) if losses else ()
        self.most_losses = max((losses.get(task, 0) for task in tasks), default=0)


class SlaveScore:
    """How well one slave has done with one job's tasks."""

    def __init__(self) -> None:
        self.allocated_at = 0.0
        self.done = 0
        self.quick_failures = 0
        self.refusals_in_a_row = 0
        self.last_reason = ""


class JobState:
    def __init__(self, opened: JobOpened) -> None:
        self.number = opened.job
        self.token = opened.token
        self.spec = opened.spec
        self.after = opened.after
        self.feed = opened.feed  # This feed's client submitted the job last.
        self.feeds: list[str] = []  # These feeds have submitted the job or attached to it.
        self.followers: set[str] = set()  # These feeds have jobs that run after this one.
        self.opened_time = self.last_time = opened.time
        self.complete = False  # Every input is listed.
        self.awaits_start = bool(opened.spec.later)  # Its inputs have yet to be judged.
        self.accepted_time = 0.0  # With `--keep`, a user accepted the files as they were then.
        self.retry_count = 0
        self.paused = ""  # It is empty, "paused" or "interrupted".
        self.cancelled = False  # Inputs that still arrive are cancelled too.
        self.groups = Groups(opened.spec.options)
        self.tasks = TaskTable(self.groups)
        self.batches: list[Inputs] = []
        self.listing_start = 0  # Batches before this one are of earlier submissions.
        self.outdated: Ranges = []  # The latest submission found these results out of date.
        self.kept = self.adopted = 0  # The latest submission found these done and running.
        self.failures: dict[int, Failure] = {}
        self.earlier = bytearray()  # It counts each task's attempts before its latest.
        # It counts, modulo 256, how often a task's checkpoint has gone out of date.
        self.restarts = bytearray()
        self.retries_used: dict[int, int] = {}
        self.losses: dict[int, int] = {}  # It counts the slaves lost while they held a task.
        self.suspects: set[int] = set()  # These unfinished tasks were lost more than once.
        self.worked_seconds_before = 0.0  # The farm had this total at the last submission.
        self.outlasted: dict[int, float] = {}  # A task had run this long as a wall time ended.
        self.refusals: dict[int, dict[str, str]] = {}  # It has each slave's reason, by task.
        self.unpublished: set[int] = set()
        # The files of these results may still be beside a task. None is a failure with no output.
        self.superseded: dict[int, list[Completed | None]] = {}
        self.emitted: list[Emitted] = []
        self.emitted_counts: dict[int, int] = {}
        self.bookings: dict[tuple[str, Group], Booking] = {}  # An empty booking is removed.
        self.scores: dict[str, SlaveScore] = {}  # The keys are those of slaves.
        self.running = 0  # This many tasks have a slot.
        self.cores = 0  # They take this many cores.
        self.promises = Promises(self) if opened.spec.has_promises else None
        self.just_ended: Ranges = []  # `State.apply` takes them away after each record.
        self._batch_of = array("i")
        self.completions: list[Completed] = []
        self._completion_of = array("i")
        self._completions_before: dict[str, int] = {}  # A feed found this many as it resumed.

    @property
    def succeeded(self) -> bool:
        tasks = self.tasks
        return self.complete and not (
            self.awaits_start or tasks.unfinished or tasks.count(FAILED) or tasks.count(CANCELLED)
        )

    @property
    def has_work_left(self) -> bool:
        return bool(self.tasks.unfinished) or (self.awaits_start and not self.cancelled)

    @property
    def spare_places(self) -> int:
        """How many more tasks `--max-running` allows to run."""
        limit = self.spec.options.max_running
        return max(0, limit - self.running) if limit else sys.maxsize

    @property
    def too_many_failures(self) -> bool:
        return 0 < self.spec.options.max_fails <= self.tasks.counts[FAILED]

    @property
    def retriable_states(self) -> tuple[int, ...]:
        """Return the states that `retry` undoes. A promise keeps its value, which may be in use."""
        return (FAILED, CANCELLED) if self.promises else (FAILED, CANCELLED, DONE)

    @property
    def tickets(self) -> list[OpenTicket]:
        return [ticket for booking in self.bookings.values() for ticket in booking.tickets.values()]

    @property
    def present_completions(self) -> list[Completed]:
        """The records that hold some task's present result."""
        return [self.completions[index] for index in set(self._completion_of) - {-1}]

    @property
    def listing(self) -> list[Inputs]:
        return self.batches[self.listing_start :]

    def label(self, task: int) -> str:
        """What users call the task."""
        return f"{self.number}.{task + 1}"

    def wall_time_needed(self, task: int) -> float:
        """The wall time that a slave must have left for a task that outlasted another's."""
        return self.outlasted[task] * _OUTLASTED_FACTOR + _OUTLASTED_MARGIN_SECONDS

    def too_long_for(self, group: Group, seconds_left: float | None) -> set[int]:
        """The group's waiting tasks that are known to need more wall time than this."""
        if seconds_left is None:
            return set()
        waiting = self.waiting_among(self.outlasted, group)
        return {task for task in waiting if self.wall_time_needed(task) > seconds_left}

    def waiting_among(self, tasks: Iterable[int], group: Group | None = None) -> list[int]:
        waiting = (task for task in tasks if self.tasks.is_in(task, WAITING))
        return [task for task in waiting if group in (None, self.groups.of(task))]

    def reopen(self, opened: JobOpened) -> None:
        """Start over for a command that was typed again. No task counts until it is listed anew."""
        self.spec, self.after, self.feed = opened.spec, opened.after, opened.feed
        self.opened_time = opened.time
        self.complete = self.cancelled = False
        self.awaits_start = bool(opened.spec.later)
        self.accepted_time = opened.time if opened.spec.keep else self.accepted_time
        self.paused = ""
        self.kept = self.adopted = 0
        self.outdated = opened.outdated
        self._completions_before[opened.feed] = len(self.completions)
        self.listing_start = len(self.batches)
        self.tasks.unlist_all()
        self.groups.set_options(opened.spec.options)
        self.cores = sum(b.running * b.group.options.demand.cpus for b in self.bookings.values())
        for score in self.scores.values():
            score.quick_failures = score.refusals_in_a_row = 0

    def follows_on(self, record: TasksListed) -> bool:
        """Check that the record does not number its new tasks past some lost to damage."""
        size = len(self.tasks)
        for start, stop in ranges.unpacked(record.tasks) if ranges.end(record.tasks) > size else ():
            if start > size:
                return False
            size = max(size, stop)
        return True

    def add_batch(self, at: Location, tasks: Numbers) -> None:
        """List these tasks, with their inputs at `at`."""
        index, batch_of = len(self.batches), self._batch_of
        self.batches.append(Inputs(at, tasks))
        if (new := ranges.end(tasks) - len(self.tasks)) > 0:
            self.tasks.append(new)
            self.earlier += bytes(new)
            self.restarts += bytes(new)
            for column in (batch_of, self._completion_of):
                column.extend(array("i", [-1]) * new)
        if isinstance(tasks, bytes):
            for task in ranges.each(tasks):
                batch_of[task] = index
        else:
            for start, stop in tasks:
                if start >= 0:
                    batch_of[start:stop] = array("i", [index]) * (stop - start)

    def inputs_of(self, tasks: Iterable[int]) -> list[Inputs]:
        indexes = set(map(self._batch_of.__getitem__, tasks))
        return [self.batches[index] for index in sorted(indexes)]

    def batch_of(self, task: int) -> Inputs:
        return self.batches[self._batch_of[task]]

    def completion_of(self, task: int) -> Completed | None:
        """The record that accepted the task's result."""
        index = self._completion_of[task]
        return None if index < 0 else self.completions[index]

    def completions_of(self, tasks: Iterable[int]) -> list[Completed | None]:
        indexes = map(self._completion_of.__getitem__, tasks)
        return [None if index < 0 else self.completions[index] for index in indexes]

    def is_kept(self, task: int, feed: str) -> bool:
        """Say whether the task had its result before this feed submitted the job."""
        return 0 <= self._completion_of[task] < self._completions_before.get(feed, 0)

    def result_runs(self, start: int, stop: int) -> Iterator[tuple[int, int, Completed | None]]:
        """Neighbouring tasks whose results were stored together, or that have none."""
        for index, run in groupby(self._completion_of[start:stop]):
            end = start + len(list(run))
            yield start, end, None if index < 0 else self.completions[index]
            start = end

    def attempts_of(self, task: int) -> int:
        return self.earlier[task] + (self._completion_of[task] >= 0 or self.tasks[task] == HELD)

    def accept(self, record: Completed, tasks: Ranges) -> None:
        index = array("i", [len(self.completions)])
        self.completions.append(record)
        for start, stop in tasks:
            self._completion_of[start:stop] = index * (stop - start)

    def count_attempt(self, tasks: Ranges) -> None:
        for start, stop in tasks:
            self.earlier[start:stop] = self.earlier[start:stop].translate(_ONE_MORE)

    def count_loss(self, tasks: Ranges) -> None:
        for task in ranges.each(tasks):
            if task in self.losses:
                self.suspects.add(task)
            self.losses[task] = self.losses.get(task, 0) + 1

    def pardon(self, tasks: Ranges) -> None:
        """Take back a loss, but only so often, since a task may freeze each machine it runs on."""
        for task in ranges.each(tasks):
            if task in self.losses and self.earlier[task] < _MAX_PARDONED_ATTEMPTS:
                self.losses[task] -= 1
                if self.losses[task] <= 1:
                    self.suspects.discard(task)
                if not self.losses[task]:
                    del self.losses[task]

    def end(self, tasks: Ranges, state: int) -> None:
        self.tasks.move(tasks, state)
        self._forget_setbacks(tasks)
        if self.spec.results == "beside" and state != CANCELLED:
            self.unpublished.update(ranges.each(tasks))
        self.just_ended += tasks

    def fail(self, failure: Failure) -> None:
        self.failures[failure.task] = failure
        self.tasks.set_hidden(failure.task, hidden=False)
        self.end([(failure.task, failure.task + 1)], FAILED)

    def reset(self, tasks: Numbers, *, have_changed: bool = False) -> None:
        """Let tasks that no slave holds run afresh."""
        self.tasks.move(tasks, WAITING)
        for task in ranges.each(tasks):
            had_result = self.completion_of(task)
            if had_result:
                self._completion_of[task] = -1
                self.earlier[task] = _ONE_MORE[self.earlier[task]]
            had_failure = self.failures.pop(task, None) is not None
            if have_changed or (had_result and not had_failure):
                self.restarts[task] = (self.restarts[task] + 1) % 256
            if (had_result or had_failure) and self.spec.results == "beside":
                self.superseded.setdefault(task, []).append(had_result)
                self.unpublished.add(task)
            for notes in (self.retries_used, self.emitted_counts):
                notes.pop(task, None)
        self._forget_setbacks(tasks)
        if self.promises:
            for task in ranges.each(tasks):
                self.promises.admit(task)

    def _forget_setbacks(self, tasks: Numbers) -> None:
        if self.losses or self.refusals or self.outlasted:
            for task in ranges.each(tasks):
                for notes in (self.losses, self.refusals, self.outlasted):
                    notes.pop(task, None)
                self.suspects.discard(task)
