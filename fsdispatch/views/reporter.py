"""Telling a person how the work goes: in plain lines here, or live in `console`."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from fsdispatch.client.job_run import JobRun, Observer
from fsdispatch.client.status import Counts, count_tasks, label_or_blank
from fsdispatch.client.submission import Submission
from fsdispatch.core import ranges, records
from fsdispatch.core.job import JobState
from fsdispatch.core.slaves import slave_id
from fsdispatch.share.session import Session
from fsdispatch.views.failures import without_input
from fsdispatch.views.job_lines import opening_lines
from fsdispatch.views.log import LogPrinter
from fsdispatch.views.text import DataStream, duration, escape_controls, route_messages, say

PROGRESS_SECONDS = 5.0
FAILURES_NAMED = 50
EQUAL_FAILURES_NAMED = 3


class Ending(NamedTuple):
    job: JobState
    task: int
    completion: records.Completed | None
    reason: str  # It is empty for a success.


class Reporter(Observer):
    """Writes plain lines to standard error, and the tasks' output to both streams."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.streams = {name: DataStream(name) for name in ("out", "err")}
        self.jobs: list[JobState] = []
        self.counts = Counts()
        self._news: deque[records.Record] = deque()
        self._new_failures: list[Ending] = []
        self._failures_told: dict[int, set[int]] = {}
        self._reasons_told = Counter[tuple[int, str]]()
        self._next_progress = time.monotonic() + PROGRESS_SECONDS
        self._last_progress = ""

    def attach(self, job_run: JobRun) -> None:
        """Observe the run, and take over all the messages that are meant for the user."""
        job_run.observers.append(self)
        job_run.connection.say = self.say
        route_messages(self.say)

    def note(self, record: records.Record) -> None:
        if self.session.has_caught_up and isinstance(
            record, records.Completed | records.Noted | records.SlaveJoined | records.SlaveGone
        ):
            self._news.append(record)

    def listed(self, job: JobState, submission: Submission) -> None:
        with self.session.changed:
            lines = opening_lines(job, submission)
        for line in lines:
            self.say(line)

    def look(self, jobs: list[JobState]) -> None:
        self.jobs, self.counts = jobs, count_tasks(jobs)
        for job in jobs:
            self._new_failures += self._untold_failures(job)

    def show(self) -> None:
        for ending in self.endings():
            repeats = self._count_failure(ending) if ending.reason else 0
            if repeats <= EQUAL_FAILURES_NAMED:
                self.say(self._line(ending))
            elif repeats == EQUAL_FAILURES_NAMED + 1:
                self.say("More tasks fail in the same way. They are counted at the end.")
        now, progress = time.monotonic(), str(self.counts)
        if now >= self._next_progress and progress != self._last_progress:
            self._next_progress, self._last_progress = now + PROGRESS_SECONDS, progress
            self.say(progress)

    def finish(self) -> None:
        self.show()

    def say(self, text: str) -> None:
        say(text)

    def write(self, output: Iterator[tuple[str, bytes]]) -> None:
        for stream, data in output:
            self.write_piece(stream, data)
        for each in self.streams.values():
            each.flush()

    def write_piece(self, stream: str, data: bytes) -> None:
        self.streams[stream].write(data)

    def endings(self, successes_per_record: int | None = None) -> Iterator[Ending]:
        """Yield the tasks that have ended since the last call. Other news is said at once."""
        session, jobs = self.session, {job.number: job for job in self.jobs}
        for record in [self._news.popleft() for _ in range(len(self._news))]:
            if not isinstance(record, records.Completed):
                if self.is_newsworthy(record):
                    for line in LogPrinter(session.state, session.store).tell(record):
                        self.say(escape_controls(line))
            elif (job := jobs.get(record.job)) and (
                successes_per_record or job.spec.source == "folder"
            ):
                latest = deque(ranges.each(record.done), successes_per_record)
                shown = (task for task in latest if not job.tasks.is_hidden(task))
                yield from (Ending(job, task, record, "") for task in shown)
        failed, self._new_failures = self._new_failures, []
        yield from failed

    def name(self, ending: Ending) -> str:
        return escape_controls(label_or_blank(self.session.store, ending.job, ending.task), 200)

    def where(self, ending: Ending) -> str:
        if ending.completion is None:
            return ""
        slave = f"slave {slave_id(ending.completion.slave)}"
        try:
            outcome = self.session.store.outcome(ending.job, ending.completion, ending.task)
        except OSError:
            return slave
        return f"{slave}, {duration(outcome.seconds)}"

    def _count_failure(self, ending: Ending) -> int:
        """Return how many of the job's tasks have now failed in this way."""
        label = label_or_blank(self.session.store, ending.job, ending.task)
        keys = {
            (ending.job.number, why) for why in (ending.reason, without_input(ending.reason, label))
        }
        self._reasons_told.update(keys)
        return max(self._reasons_told[key] for key in keys)

    def _untold_failures(self, job: JobState) -> list[Ending]:
        told = self._failures_told.setdefault(job.number, set())
        if len(told) == len(job.failures) or not job.batches[job.listing_start :]:
            return []
        told.intersection_update(job.failures)
        fresh = [task for task in job.failures.keys() - told if job.tasks.is_listed(task)]
        told.update(fresh)
        return [
            Ending(job, task, job.completion_of(task), job.failures[task].reason)
            for task in sorted(fresh)[:FAILURES_NAMED]
        ]

    def is_newsworthy(self, record: records.Record) -> bool:
        slave = self.session.state.slaves.get(getattr(record, "slave", ""))
        return slave is None or not slave.profile.only_for

    def _line(self, ending: Ending) -> str:
        where = f" ({where})" if (where := self.where(ending)) else ""
        verdict, why = (
            ("FAILED", f": {escape_controls(ending.reason)}") if ending.reason else ("done", "")
        )
        return f"{verdict} {ending.job.label(ending.task)} {self.name(ending)}{where}{why}"


class QuietReporter(Reporter):
    """Writes only the tasks' output, and warnings."""

    def note(self, record: records.Record) -> None:
        if isinstance(record, records.Noted):
            super().note(record)

    def listed(self, job: JobState, submission: Submission) -> None:
        pass

    def look(self, jobs: list[JobState]) -> None:
        pass

    def show(self) -> None:
        deque(self.endings(), 0)  # This says the warnings.
