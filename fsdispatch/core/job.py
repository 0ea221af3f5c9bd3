"""One job: its tasks, where their inputs and results are, and who holds them."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby

from fsdispatch.core import ranges
from fsdispatch.core.messages import Failure, Inputs
from fsdispatch.core.promises import Promises
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import Allocated, Completed, Emitted, JobOpened, TasksListed
from fsdispatch.core.spec import Location
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED, HELD, WAITING, TaskTable, first_of

_ONE_MORE = bytes(min(count + 1, 255) for count in range(256))
_MAX_PARDONED_ATTEMPTS = 10
_OUTLASTED_FACTOR, _OUTLASTED_MARGIN_SECONDS = 1.1, 2.0  # So that an equal wall time is no match.
_MEAN_WEIGHT = 20  # Recent tasks outweigh all older ones once there are this many.


class Stint:
    """One slave's work on one job."""

    def __init__(self, job: "JobState", slave: str) -> None:
        self.job = job
        self.slave = slave
        self.tickets: dict[int, OpenTicket] = {}
        self.open = 0  # Tasks allocated and not yet reported.
        self.granted = 0  # How many of them may run at once.
        self.lanes = 0  # How many of them do.
        self.since = 0.0  # The last allocation.
        self.recalled = False  # Its backlog was called back, and it has finished nothing since.
        self.done = 0
        self.quick_failures = 0
        self.refusals_in_a_row = 0
        self.last_reason = ""

    def running(self) -> Iterator[tuple["OpenTicket", list[int]]]:
        """A slave starts a job's tasks in order, so those that run are the first that it holds."""
        room = self.lanes
        for ticket in self.tickets.values():
            if tasks := first_of(ticket.open, room):
                yield ticket, tasks
                room -= len(tasks)

    def add_open(self, change: int) -> None:
        self.open += change
        lanes = min(self.open, self.granted)
        self.job.lanes += lanes - self.lanes
        self.lanes = lanes


class OpenTicket:
    def __init__(self, record: Allocated, stint: Stint, now: float) -> None:
        self.record = record
        self.stint = stint
        self.open = record.tasks
        self.since = now
        losses = stint.job.losses
        tasks = ranges.each(record.tasks) if losses else ()
        self.most_losses = max((losses.get(task, 0) for task in tasks), default=0)


class JobState:
    def __init__(self, opened: JobOpened) -> None:
        self.number = opened.job
        self.token = opened.token
        self.spec = opened.spec
        self.after = opened.after
        self.feed = opened.feed  # Of the client that last submitted it.
        self.feeds: list[str] = []  # Of every client that has submitted or attached to it.
        self.followers: set[str] = set()  # Feeds of the jobs that run after it.
        self.opened_time = self.last_time = opened.time
        self.complete = False  # Every input is listed.
        self.paused = ""  # "paused" or "interrupted".
        self.cancelled = False  # Inputs that still arrive are cancelled too.
        self.tasks = TaskTable()
        self.batches: list[Inputs] = []
        self.listing_start = 0  # Batches before this one are of earlier submissions.
        self.kept = self.adopted = 0  # What the latest submission found done and running.
        self.failures: dict[int, Failure] = {}
        self.earlier = bytearray()  # Each task's attempts before its latest.
        self.retries_used: dict[int, int] = {}
        self.losses: dict[int, int] = {}  # Slaves lost while they held the task.
        self.suspects: set[int] = set()  # The unfinished tasks that were lost more than once.
        self.worked_seconds_before = 0.0  # The farm's total when the job was last submitted.
        self.outlasted: dict[int, float] = {}  # How long a task had run when a wall time ended.
        self.refusals: dict[int, dict[str, str]] = {}  # Task, then slave, then reason.
        self.unpublished: set[int] = set()
        # Results whose files may still be beside a task. None is a failure with no output.
        self.superseded: dict[int, list[Completed | None]] = {}
        self.emitted: list[Emitted] = []
        self.emitted_counts: dict[int, int] = {}
        self.stints: dict[str, Stint] = {}
        self.lanes = 0
        self.mean_seconds: float | None = None
        self.promises = Promises(self) if opened.spec.action in ("call", "graph") else None
        self.news: Ranges | None = None  # If a list, tasks are added to it as they end.
        self._timed = 0
        self._batch_of = array("i")
        self._completions: list[Completed] = []
        self._completion_of = array("i")

    @property
    def succeeded(self) -> bool:
        return self.complete and self.tasks.counts[DONE] == self.tasks.total

    @property
    def too_many_failures(self) -> bool:
        return 0 < self.spec.options.max_fails <= self.tasks.counts[FAILED]

    @property
    def retriable_states(self) -> tuple[int, ...]:
        """A promise keeps its value: other calls may be on their way to a slave with it."""
        return (FAILED, CANCELLED) if self.promises else (FAILED, CANCELLED, DONE)

    @property
    def tickets(self) -> list[OpenTicket]:
        return [ticket for stint in self.stints.values() for ticket in stint.tickets.values()]

    @property
    def listing(self) -> list[Inputs]:
        return self.batches[self.listing_start :]

    def label(self, task: int) -> str:
        """What users call the task."""
        return f"{self.number}.{task + 1}"

    def suits_wall_time(self, seconds_left: float | None, *, is_new_slave: bool) -> bool:
        """A new slave gets no margin, because no slave with more time may ever come."""
        needed = (self.mean_seconds or 0) * (1 if is_new_slave else 1.5)
        return seconds_left is None or needed <= seconds_left

    def wall_time_needed(self, task: int) -> float:
        """For a task that has outlasted a slave's wall time."""
        return self.outlasted[task] * _OUTLASTED_FACTOR + _OUTLASTED_MARGIN_SECONDS

    def too_long_for(self, seconds_left: float | None) -> set[int]:
        """The waiting tasks that are known to need more wall time than this."""
        if seconds_left is None:
            return set()
        waiting = self.waiting_among(self.outlasted)
        return {task for task in waiting if self.wall_time_needed(task) > seconds_left}

    def waiting_among(self, tasks: Iterable[int]) -> list[int]:
        return [
            task for task in tasks if self.tasks.is_listed(task) and self.tasks[task] == WAITING
        ]

    def reopen(self, opened: JobOpened) -> None:
        """The same command was typed again: no task counts until it is listed anew."""
        self.spec, self.after, self.feed = opened.spec, opened.after, opened.feed
        self.opened_time = opened.time
        self.complete = self.cancelled = False
        self.paused = ""
        self.kept = self.adopted = 0
        self.listing_start = len(self.batches)
        self.tasks.unlist_all()
        for stint in self.stints.values():
            stint.quick_failures = stint.refusals_in_a_row = 0

    def follows_on(self, record: TasksListed) -> bool:
        """False if the record numbers its new tasks past some that were lost to damage."""
        size = len(self.tasks)
        for start, stop in record.tasks:
            if start > size:
                return False
            size = max(size, stop)
        return True

    def add_batch(self, at: Location, tasks: Ranges) -> None:
        """List these tasks, with their inputs at `at`."""
        index = array("i", [len(self.batches)])
        self.batches.append(Inputs(at, tasks))
        for start, stop in tasks:
            if start < 0:
                continue
            if start < len(self.tasks):
                self.tasks.relist([(start, stop)])
            if (new := stop - len(self.tasks)) > 0:
                self.tasks.append(new)
                self.earlier += bytes(new)
                self._completion_of += array("i", [-1]) * new
            self._batch_of[start:stop] = index * (stop - start)

    def inputs_of(self, tasks: Ranges) -> list[Inputs]:
        indexes = {index for start, stop in tasks for index in self._batch_of[start:stop]}
        return [self.batches[index] for index in sorted(indexes)]

    def batch_of(self, task: int) -> Inputs:
        return self.batches[self._batch_of[task]]

    def completion_of(self, task: int) -> Completed | None:
        """The record that accepted the task's result."""
        index = self._completion_of[task]
        return None if index < 0 else self._completions[index]

    def result_runs(self, start: int, stop: int) -> Iterator[tuple[int, int, Completed | None]]:
        """Neighbouring tasks whose results were stored together, or that have none."""
        for index, run in groupby(self._completion_of[start:stop]):
            end = start + len(list(run))
            yield start, end, None if index < 0 else self._completions[index]
            start = end

    def attempts_of(self, task: int) -> int:
        return self.earlier[task] + (self._completion_of[task] >= 0 or self.tasks[task] == HELD)

    def accept(self, record: Completed, tasks: Ranges) -> None:
        index = array("i", [len(self._completions)])
        self._completions.append(record)
        for start, stop in tasks:
            self._completion_of[start:stop] = index * (stop - start)

    def note_duration(self, seconds: float, count: int) -> None:
        weight = min(self._timed, _MEAN_WEIGHT)
        self.mean_seconds = ((self.mean_seconds or 0.0) * weight + seconds) / (weight + count)
        self._timed += count

    def count_attempt(self, tasks: Ranges) -> None:
        for start, stop in tasks:
            self.earlier[start:stop] = self.earlier[start:stop].translate(_ONE_MORE)

    def count_loss(self, tasks: Ranges) -> None:
        for task in ranges.each(tasks):
            if task in self.losses:
                self.suspects.add(task)
            self.losses[task] = self.losses.get(task, 0) + 1

    def pardon(self, tasks: Ranges) -> None:
        """Take back a loss. Not for ever: a task can also freeze each machine that runs it."""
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
        if self.news is not None:
            self.news += tasks
        if self.promises:
            self.promises.ended += tasks

    def fail(self, failure: Failure) -> None:
        self.failures[failure.task] = failure
        self.end([(failure.task, failure.task + 1)], FAILED)

    def reset(self, tasks: Ranges) -> None:
        """Let tasks that no slave holds run afresh."""
        self.tasks.move(tasks, WAITING)
        for task in ranges.each(tasks):
            had_result = self.completion_of(task)
            if had_result:
                self._completion_of[task] = -1
                self.earlier[task] = _ONE_MORE[self.earlier[task]]
            had_failure = self.failures.pop(task, None) is not None
            if (had_result or had_failure) and self.spec.results == "beside":
                self.superseded.setdefault(task, []).append(had_result)
                self.unpublished.add(task)
            for notes in (self.retries_used, self.emitted_counts):
                notes.pop(task, None)
        self._forget_setbacks(tasks)
        if self.promises:
            for task in ranges.each(tasks):
                self.promises.admit(task)

    def _forget_setbacks(self, tasks: Ranges) -> None:
        if self.losses or self.refusals or self.outlasted:
            for task in ranges.each(tasks):
                for notes in (self.losses, self.refusals, self.outlasted):
                    notes.pop(task, None)
                self.suspects.discard(task)
