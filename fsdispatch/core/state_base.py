"""What is known about a farm, and the questions that it answers. `State` adds `apply` to it."""

from typing import NamedTuple

from fsdispatch.core import ranges, records
from fsdispatch.core.job import JobState
from fsdispatch.core.losses import Losses
from fsdispatch.core.messages import AttemptId, Load, Role
from fsdispatch.core.slaves import Slave
from fsdispatch.core.spaces import Spaces
from fsdispatch.core.tasks import HELD, WAITING


class Feed:
    """How far the master has answered one client."""

    def __init__(self) -> None:
        self.serial = 0
        self.end = 0
        self.job: int | None = None
        self.refusal = ""
        self.closed: records.FeedClosed | None = None
        self.closings = 0


class Submission(NamedTuple):
    """One time that a job was submitted or its command typed again."""

    serial: int
    host: str  # This machine's clock gave `time`.
    time: float
    behind: set[int]  # These jobs were then at work beside some of the same files.


class StateBase:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now  # The master sets it from its monotonic clock, to age tickets.
        self.term: records.TermBegan | None = None
        self.term_ended: records.TermEnded | None = None
        self.jobs: dict[int, JobState] = {}
        self.active: dict[int, JobState] = {}  # These have something to list, run or publish.
        self.last_job = 0
        self.submission_count = 0
        self.latest: JobState | None = None  # This job was submitted or resumed last.
        self.submissions: dict[str, Submission] = {}  # It has each job's latest, by token.
        self.slaves: dict[str, Slave] = {}
        self.live: dict[str, Slave] = {}
        self.feeds: dict[str, Feed] = {}
        self.spaces = Spaces()
        self.losses = Losses()
        self.low_space = ""
        self.damage_noted: set[str] = set()

    def obstacle(self, job: JobState) -> str:
        """Why no task of the job may start until someone acts, if that is so."""
        if job.paused:
            return job.paused
        if job.too_many_failures:
            return "stopped at --max-fails"
        for earlier in self.prerequisites(job):
            if self.has_ended(earlier):
                return f"held: job {earlier.number} did not succeed"
        return ""

    def prerequisites(self, job: JobState) -> list[JobState]:
        """The jobs that must still succeed before this one starts."""
        earlier = filter(None, map(self.jobs.get, job.after))
        return [each for each in earlier if not each.succeeded or each.unpublished]

    def is_due_to_start(self, job: JobState) -> bool:
        """Say whether the time has come to list and judge the inputs of a job with `--after`."""
        is_ready = job.awaits_start and not job.cancelled
        return is_ready and not (self.obstacle(job) or self.prerequisites(job))

    def earlier_jobs_beside_files(self, job: JobState) -> list[JobState]:
        """The active jobs that were submitted before this one, if both write beside files."""
        own = self.submissions[job.token].serial
        others = self.active.values() if job.spec.results == "beside" else ()
        beside = (other for other in others if other.spec.results == "beside")
        return [other for other in beside if self.submissions[other.token].serial < own]

    def held_back_by(self, job: JobState) -> list[JobState]:
        waiting = (other for other in self.active.values() if other.has_work_left)
        return [other for other in waiting if job in self.prerequisites(other)]

    def has_ended(self, job: JobState) -> bool:
        """Say whether nothing more will happen to the job unless someone acts."""
        if job.running or job.unpublished:
            return False
        if job.paused != "paused" and job.has_work_left and self.obstacle(job):
            return True
        return not job.has_work_left and not self.is_listing(job)

    @property
    def all_have_ended(self) -> bool:
        return all(map(self.has_ended, self.active.values()))

    @property
    def has_master(self) -> bool:
        """Whether the ledger shows a master at work. One that was killed still seems to be."""
        return (
            self.term is not None and self.term.role != Role.LEDGER_ONLY and self.term_ended is None
        )

    @property
    def slots(self) -> int:
        return sum(slave.profile.capacity.cpus for slave in self.live.values())

    def job_of(self, feed: str) -> JobState | None:
        """The job that the feed has submitted or attached to."""
        return self.jobs.get(self.feeds[feed].job or 0) if feed in self.feeds else None

    def last_answered(self, feed: str) -> int:
        """The serial of the feed's last request that the ledger holds."""
        return self.feeds[feed].serial if feed in self.feeds else 0

    def is_listing(self, job: JobState) -> bool:
        """Whether more inputs are still to come."""
        feeds = job.feeds if job.promises else [job.feed]
        return not job.complete and any(self.feeds[feed].closed is None for feed in feeds)

    def load(self) -> Load:
        jobs = self.active.values()
        running = sum(job.running for job in jobs)
        due = sum(job.tasks.count(WAITING) + job.tasks.count(HELD) for job in jobs)
        return Load(max(0, due - running), running, self.slots)

    def holds(self, attempt: AttemptId) -> bool:
        slave = self.live.get(attempt.slave)
        ticket = slave.tickets.get(attempt.ticket) if slave else None
        return ticket is not None and ranges.contains(ticket.open, attempt.task)
