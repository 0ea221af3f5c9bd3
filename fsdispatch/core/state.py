"""All that is known about a farm, as a function of its ledger.

`apply` never raises on a record that refers to something unknown. Records can be lost to damage,
and then whatever built on them is ignored too, the same way on every replay: the tasks they
covered wait again, and the master reads the requests they answered again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fsdispatch.core import apply_reports, apply_requests, attempts, ranges, records
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import AttemptId
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spaces import Answer
from fsdispatch.core.state_base import StateBase


class Changes(NamedTuple):
    """What one record brought about that a client may be waiting for."""

    ended: list[tuple[JobState, Ranges]]
    settled: list[tuple[JobState, str]]  # These free promises were delivered or broken.
    answers: list[Answer]  # They answer requests for tuples.


class State(StateBase):
    def apply(self, record: records.Record) -> Changes:
        changes = Changes([], [], [])
        for job in self._dispatch(record):
            self._propagate(job, changes)
            self._note_activity(job)
        for owner in list(self.spaces.transactions):
            if isinstance(owner, AttemptId) and not self.holds(owner):
                self.spaces.settle(owner, commit=False)
        changes.answers.extend(self.spaces.answers)
        self.spaces.answers.clear()
        return changes

    def _dispatch(self, record: records.Record) -> list[JobState]:
        """Pass a record to its handler. Returns the jobs whose tasks it may have changed."""
        job = self.jobs.get(getattr(record, "job", 0))
        if isinstance(record, records.FromFeed) and not apply_requests.advance_feed(
            self, record, job
        ):
            return []
        jobs = []
        if job and type(record) in _JOB_HANDLERS:
            _JOB_HANDLERS[type(record)](self, job, record)
            jobs = [job]
        elif isinstance(record, records.SlaveGone) and (slave := self.live.get(record.slave)):
            jobs = list(dict.fromkeys(booking.job for booking in slave.bookings))
        for each in jobs:
            each.last_time = record.time
        if isinstance(record, records.FeedClosed) and (job := self.job_of(record.feed)):
            jobs = [job]
        if handle := _HANDLERS.get(type(record)):
            handle(self, record)
        return jobs

    def _propagate(self, job: JobState, changes: Changes) -> None:
        """Follow up the tasks that have ended, which may unblock, fail or cancel others."""
        promises = job.promises
        while True:
            if job.just_ended:
                ended, job.just_ended = job.just_ended, []
                changes.ended.append((job, ended))
                if promises:
                    promises.propagate(ended)
            elif promises and promises.losers:
                losers, promises.losers = promises.losers, set()
                attempts.cancel(self, job, ranges.of(sorted(losers)))
            elif not (promises and promises.break_deadlock()):
                break
        if promises and promises.just_settled:
            changes.settled.extend((job, name) for name in promises.just_settled)
            promises.just_settled.clear()

    def _note_activity(self, job: JobState) -> None:
        busy = job.has_work_left or job.unpublished or job.running
        if job.number in self.jobs and (busy or self.is_listing(job)):
            self.active[job.number] = job
        else:
            self.active.pop(job.number, None)

    def _term_began(self, record: records.TermBegan) -> None:
        self.term, self.term_ended = record, None
        self.last_job = max(self.last_job, record.last_job)

    def _term_ended(self, record: records.TermEnded) -> None:
        self.term_ended = record

    def _noted(self, record: records.Noted) -> None:
        if record.kind == "damage":
            self.damage_noted.add(record.text)
        elif record.kind in ("low_space", "space_freed"):
            self.low_space = record.text if record.kind == "low_space" else ""


_JOB_HANDLERS: dict[type, Callable[[State, JobState, Any], None]] = {
    records.TasksListed: apply_requests.tasks_listed,
    records.ListingClosed: apply_requests.listing_closed,
    records.Controlled: apply_requests.controlled,
    records.PromiseHeld: apply_requests.promise_held,
    records.Completed: apply_reports.completed,
    records.HandedBack: apply_reports.handed_back,
    records.Emitted: apply_reports.emitted,
    records.GivenUp: apply_reports.given_up,
    records.Published: apply_reports.published,
}
_HANDLERS: dict[type, Callable[[State, Any], None]] = {
    records.TermBegan: State._term_began,
    records.TermEnded: State._term_ended,
    records.Noted: State._noted,
    records.JobOpened: apply_requests.job_opened,
    records.SpaceUsed: apply_requests.space_used,
    records.Answered: apply_requests.answered,
    records.FeedClosed: apply_requests.feed_closed,
    records.SlaveJoined: apply_reports.slave_joined,
    records.SlaveLeaving: apply_reports.slave_leaving,
    records.SlaveGone: apply_reports.slave_gone,
    records.Allocated: apply_reports.allocated,
}
