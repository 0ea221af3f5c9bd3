"""Telling a person how the work goes: in plain lines here, or live in `console`."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fsdispatch.client import status as overview
from fsdispatch.core import health, ranges, records
from fsdispatch.core.job import JobState
from fsdispatch.core.slaves import slave_id
from fsdispatch.share.session import Session
from fsdispatch.views.log import LogPrinter
from fsdispatch.views.text import DataStream, duration, escape_controls, say

PROGRESS_SECONDS = 5.0
STUCK_SECONDS = 2.0
FAILURES_NAMED = 50


class Ending(NamedTuple):
    job: JobState
    task: int
    completion: records.Completed | None
    reason: str  # Empty for a success.


class Reporter:
    """Plain lines on standard error."""

    def __init__(self, session: Session, jobs: Callable[[], list[JobState]]) -> None:
        self.session = session
        self.jobs = jobs  # Those to report on. Call it with the session's lock held.
        self.began = time.monotonic()
        self.streams = {name: DataStream(name) for name in ("out", "err")}
        self._news: deque[records.Record] = deque()
        self._failures_told: dict[int, set[int]] = {}
        self._next_progress = self.began + PROGRESS_SECONDS
        self._last_progress = self._last_hindrance = ""
        self._hindered_since: float | None = None

    def note(self, record: records.Record) -> None:
        if self.session.has_caught_up and isinstance(
            record, records.Completed | records.Noted | records.SlaveJoined | records.SlaveGone
        ):
            self._news.append(record)

    def say(self, text: str) -> None:
        say(text)

    def write(self, stream: str, data: bytes) -> None:
        self.streams[stream].write(data)

    def refresh(self) -> None:
        for ending in self.digest():
            if ending.reason or ending.job.spec.source == "folder":
                self.say(self._line(ending))
        now = time.monotonic()
        with self.session.changed:
            progress, hindrance = str(overview.count_tasks(self.jobs())), self.hindrance()
        if now >= self._next_progress and progress != self._last_progress:
            self._next_progress, self._last_progress = now + PROGRESS_SECONDS, progress
            self.say(progress)
        self._hindered_since = (self._hindered_since or now) if hindrance else None
        if (
            hindrance != self._last_hindrance
            and now - (self._hindered_since or now) > STUCK_SECONDS
        ):
            self._last_hindrance = hindrance
            self.say(hindrance)

    def close(self) -> None:
        self.refresh()

    def restore_terminal(self) -> None:
        """For an exit that cannot wait for `close`."""

    def hindrance(self) -> str:
        state = self.session.state
        for job in self.jobs():
            if job.tasks.unfinished and not job.running and not state.has_ended(job):
                if job.paused or state.prerequisites(job) or health.jobs_ahead(state, job):
                    why = health.why_waiting(state, job)
                else:
                    why = (
                        health.lack_of_slaves(state, job) if state.has_master else health.NO_MASTER
                    )
                if why:
                    return escape_controls(f"Job {job.number} waits: {why}.")
        return ""

    def digest(self, successes_per_record: int | None = None) -> Iterator[Ending]:
        """The tasks that have ended since the last call. Other news is said at once."""
        session = self.session
        with session.changed:
            jobs = {job.number: job for job in self.jobs()}
            news = [self._news.popleft() for _ in range(len(self._news))]
            failed = [ending for job in jobs.values() for ending in self._new_failures(job)]
        for record in news:
            if not isinstance(record, records.Completed):
                if self.is_newsworthy(record):
                    for line in LogPrinter(session.state, session.store).tell(record):
                        self.say(escape_controls(line))
            elif (job := jobs.get(record.job)) and (
                successes_per_record or job.spec.source == "folder"
            ):
                latest = deque(ranges.each(record.done), successes_per_record)
                yield from (Ending(job, task, record, "") for task in latest)
        yield from failed

    def name(self, ending: Ending) -> str:
        return escape_controls(
            overview.label_or_blank(self.session.store, ending.job, ending.task), 200
        )

    def where(self, ending: Ending) -> str:
        if ending.completion is None:
            return ""
        slave = f"slave {slave_id(ending.completion.slave)}"
        try:
            outcome = self.session.store.outcome(ending.job, ending.completion, ending.task)
        except OSError:
            return slave
        return f"{slave}, {duration(outcome.seconds)}"

    def _new_failures(self, job: JobState) -> list[Ending]:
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
