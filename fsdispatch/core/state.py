"""All that is known about a farm, as a function of its ledger.

`apply` never raises on a record that refers to something unknown. Records can be lost to damage,
and then whatever built on them is ignored too, the same way on every replay: the tasks they
covered wait again, and the master reads the requests they answered again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import structs

from fsdispatch.core import ranges, records
from fsdispatch.core.job import JobState, OpenTicket, Stint
from fsdispatch.core.losses import Losses
from fsdispatch.core.messages import AttemptId, Failure, Load, Seek
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.slaves import Feed, Slave
from fsdispatch.core.spaces import Spaces
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED, HELD, PARKED, UNFINISHED, WAITING

FORMAT_1_LOSSES = 3  # Its ledgers have no record of a failure for losses: the third implies it.
QUICK_SECONDS = 5.0  # A task that fails sooner may have failed because of its machine.
NOT_FOUND = 127  # The exit code that shells give for a missing program.


class Submission(NamedTuple):
    """One time that a job was submitted or its command typed again."""

    serial: int
    host: str  # Of the master whose clock gave `time`.
    time: float
    behind: set[int]  # Jobs that were then at work beside some of the same files.


class State:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now  # Set by the master from its monotonic clock, to age tickets.
        self.term: records.TermBegan | None = None
        self.term_ended: records.TermEnded | None = None
        self.jobs: dict[int, JobState] = {}
        self.active: dict[int, JobState] = {}  # Those with anything left to list, run or publish.
        self.last_job = 0
        self._submission_count = 0
        self.latest: JobState | None = None  # The one most recently submitted or resumed.
        self.submissions: dict[str, Submission] = {}  # The latest of each job, by its token.
        self.slaves: dict[str, Slave] = {}
        self.live: dict[str, Slave] = {}
        self.feeds: dict[str, Feed] = {}
        self.spaces = Spaces()
        self.losses = Losses()
        self.low_space = ""
        self.damage_noted: set[str] = set()

    def apply(self, record: records.Record) -> None:
        job = self.jobs.get(getattr(record, "job", 0))
        if isinstance(record, records.FromFeed) and not self._in_turn(record, job):
            return
        if handle := _JOB_HANDLERS.get(type(record)):
            if job is not None:
                handle(self, job, record)
                self._review(job, record.time)
        elif handle_other := _HANDLERS.get(type(record)):
            handle_other(self, record)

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

    def earlier_jobs_beside_files(self, job: JobState) -> list[JobState]:
        """The active jobs that were submitted before this one, if both write beside files."""
        own = self.submissions[job.token].serial
        others = self.active.values() if job.spec.results == "beside" else ()
        beside = (other for other in others if other.spec.results == "beside")
        return [other for other in beside if self.submissions[other.token].serial < own]

    def held_back_by(self, job: JobState) -> list[JobState]:
        waiting = (other for other in self.active.values() if other.tasks.unfinished)
        return [other for other in waiting if job in self.prerequisites(other)]

    def has_ended(self, job: JobState) -> bool:
        """Nothing more will happen to the job unless someone acts. A pause is not an end."""
        if job.lanes or job.unpublished:
            return False
        if job.paused != "paused" and job.tasks.unfinished and self.obstacle(job):
            return True
        return not job.tasks.unfinished and not self.is_listing(job)

    @property
    def all_have_ended(self) -> bool:
        return all(map(self.has_ended, self.active.values()))

    @property
    def has_master(self) -> bool:
        """As far as the ledger knows. One that was killed has not said so."""
        return self.term is not None and self.term.role != "clerk" and self.term_ended is None

    @property
    def slots(self) -> int:
        return sum(slave.profile.capacity.cpus for slave in self.live.values())

    def job_of(self, feed: str) -> JobState | None:
        """The one that the feed has submitted or attached to."""
        return self.jobs.get(self.feeds[feed].job or 0) if feed in self.feeds else None

    def last_answered(self, feed: str) -> int:
        """The serial of the feed's last request that the ledger holds."""
        return self.feeds[feed].serial if feed in self.feeds else 0

    def is_listing(self, job: JobState) -> bool:
        """More inputs are still to come."""
        feeds = job.feeds if job.promises else [job.feed]
        return not job.complete and any(self.feeds[feed].closed is None for feed in feeds)

    def load(self) -> Load:
        jobs = self.active.values()
        running = sum(job.lanes for job in jobs)
        due = sum(job.tasks.counts[WAITING] + job.tasks.counts[HELD] for job in jobs)
        return Load(max(0, due - running), running, self.slots)

    def holds(self, attempt: AttemptId) -> bool:
        slave = self.live.get(attempt.slave)
        ticket = slave.tickets.get(attempt.ticket) if slave else None
        return ticket is not None and ranges.contains(ticket.open, attempt.task)

    # ---- Feeds

    def _in_turn(self, record: records.FromFeed, job: JobState | None) -> bool:
        feed = self.feeds.get(record.feed) or self.feeds.setdefault(record.feed, Feed())
        if record.serial != feed.serial + 1:
            return False
        if type(record) in _JOB_HANDLERS and job is None:
            return False
        if isinstance(record, records.TasksListed) and job and not job.follows_on(record):
            return False
        feed.serial, feed.end, feed.closed = record.serial, record.end, None
        return True

    def _answered(self, record: records.Answered) -> None:
        feed = self.feeds[record.feed]
        feed.refusal = feed.refusal or record.refusal

    def _feed_closed(self, record: records.FeedClosed) -> None:
        feed = self.feeds.setdefault(record.feed, Feed())
        feed.closed = record
        feed.closings += 1
        self.spaces.close_feed(record.feed)
        if job := self.job_of(record.feed):
            if job.promises:
                job.promises.let_go_of_all(record.feed)
            self._review(job, job.last_time)

    def _job_opened(self, record: records.JobOpened) -> None:
        job = self.jobs.get(record.job)
        if job is None:
            job = self.jobs[record.job] = JobState(record)
        else:
            job.reopen(record)
        self._submission_count += 1
        host = self.term.host if self.term else ""
        self.submissions[job.token] = Submission(self._submission_count, host, record.time, set())
        job.feeds.append(record.feed)
        job.worked_seconds_before = self.losses.worked_seconds
        awaited = self.prerequisites(job)
        while awaited:
            if record.feed not in (earlier := awaited.pop()).followers:
                earlier.followers.add(record.feed)
                awaited += self.prerequisites(earlier)
        self.feeds[record.feed].job = job.number
        self.last_job = max(self.last_job, job.number)
        self.latest = self.active[job.number] = job

    def _tasks_listed(self, job: JobState, record: records.TasksListed) -> None:
        known = record.tasks and min(record.tasks)[0] < len(job.tasks)
        job.add_batch(record.at, record.tasks)
        self.submissions[job.token].behind.update(record.behind)
        if known:
            self._revoke(job, record.rerun)
            job.reset(record.rerun)
            again = job.tasks.find(FAILED, CANCELLED, PARKED, within=record.tasks)
            if job.spec.options.at_most_once:  # Only `retry` runs again what was lost midway.
                lost = (t for t in job.failures if job.earlier[t] and not job.completion_of(t))
                again = ranges.split(again, ranges.of(sorted(lost)))[1]
            job.reset(again)
            job.kept += ranges.count(job.tasks.find(DONE, within=record.tasks))
            job.adopted += ranges.count(job.tasks.find(HELD, within=record.tasks))
        if job.promises:
            job.promises.add_calls(record.feed, record.tasks, record.links)
        if job.cancelled:
            self._cancel(job, record.tasks)

    def _listing_closed(self, job: JobState, _: records.ListingClosed) -> None:
        job.complete = True
        removed = job.tasks.find(HELD, listed=False)
        self._revoke(job, removed)
        job.tasks.move(removed, WAITING)

    def _controlled(self, job: JobState, record: records.Controlled) -> None:
        control = record.control
        match control.verb:
            case "cancel":
                job.cancelled = job.cancelled or control.tasks is None
                self._cancel(job, control.tasks)
            case "retry":
                job.paused, job.cancelled = "", False
                states = (FAILED,) if control.tasks is None else job.retriable_states
                job.reset(job.tasks.find(*states, within=control.tasks))
            case "pause" | "resume":
                job.paused = "paused" if control.verb == "pause" else ""
            case "interrupt":
                job.paused = "interrupted"
            case "abort":
                job.paused = "interrupted"
                held = job.tasks.find(HELD)
                self._revoke(job, held)
                self._requeue(job, held, started=True, why="it was interrupted")
            case "attach":
                job.feeds.append(record.feed)
                self.feeds[record.feed].job = job.number
                job.complete = job.complete and not job.promises
            case "upgrade":
                job.spec = structs.replace(job.spec, code=control.code)
            case "republish" if job.spec.results == "beside":
                known = ranges.overlap(control.tasks or [], 0, len(job.tasks))
                job.unpublished.update(ranges.each(known))
            case "forget" if self.has_ended(job) and not self.held_back_by(job):
                del self.jobs[job.number], self.submissions[job.token]
                if self.latest is job:
                    self.latest = next(reversed(self.jobs.values()), None)

    def _promise_held(self, job: JobState, record: records.PromiseHeld) -> None:
        if job.promises:
            act = job.promises.hold if record.hold.held else job.promises.let_go
            act(record.hold.promise, record.feed)

    def _space_used(self, record: records.SpaceUsed) -> None:
        request = record.request
        owner = request.owner if isinstance(request, Seek) else None
        if isinstance(request, Seek) and isinstance(owner, AttemptId) and not self.holds(owner):
            self.spaces.answer(record.feed, request.name, None)
        else:
            self.spaces.apply(record.feed, request)

    # ---- Slaves

    def _slave_joined(self, record: records.SlaveJoined) -> None:
        slave = Slave(record.slave, record.profile, self.now)
        self.slaves[slave.key] = self.live[slave.key] = slave
        before = self.slaves.get(f"{slave.id}.{int(slave.key.rpartition('.')[2]) - 1}")
        slave.predecessor = before
        if before and before.loss and before.profile.process == slave.profile.process:
            for job, tasks in before.loss.tasks:  # It was only out of touch.
                job.pardon(tasks)

    def _slave_leaving(self, record: records.SlaveLeaving) -> None:
        if slave := self.live.get(record.slave):
            slave.leaving = True

    def _slave_gone(self, record: records.SlaveGone) -> None:
        slave = self.live.pop(record.slave, None)
        if slave is None:
            return
        slave.gone = record
        lanes = sum(stint.lanes for stint in slave.stints)
        lost: list[tuple[JobState, Ranges]] = []
        for number, ticket in list(slave.tickets.items()):
            job = ticket.stint.job
            tasks = self._orphans(job, self._release(ticket, ticket.open))
            blamed = bool(record.lost) and number <= record.claimed
            # A slave that was only cut off may yet claim and run any ticket it was offered.
            started = blamed or bool(record.lost and job.spec.options.at_most_once)
            self._requeue(job, tasks, started=started, why=f"slave {slave.id} was lost")
            # A slave that serves one command dies with it, whenever a person kills that.
            if blamed and not slave.profile.only_for:
                lost.append((job, job.tasks.find(WAITING, within=tasks)))
                self._count_loss(*lost[-1], ticket)
            self._review(job, record.time)
        for job in self.active.values():
            job.stints.pop(slave.key, None)
        if record.lost and not slave.profile.only_for and (lost or record.lived_seconds):
            slave.loss = self.losses.add(record, lost, lanes)

    def _count_loss(self, job: JobState, tasks: Ranges, ticket: OpenTicket) -> None:
        job.count_loss(tasks)
        if self.term and self.term.format == 1 and ranges.count(ticket.record.tasks) == 1:
            _fail_for_losses(
                job, [t for t in ranges.each(tasks) if job.losses[t] >= FORMAT_1_LOSSES]
            )

    def _allocated(self, record: records.Allocated) -> None:
        slave = self.live.get(record.slave)
        if slave is None:
            return
        slave.last_offer, slave.to_stop = record, []
        for stint in slave.stints:
            stint.recalled = stint.recalled or stint.job.number in record.recall
        job = self.jobs.get(record.job)
        if job is None or not record.tasks or record.tasks[-1][1] > len(job.tasks):
            return
        stint = job.stints.get(slave.key) or job.stints.setdefault(slave.key, Stint(job, slave.key))
        ticket = OpenTicket(record, stint, self.now)
        slave.tickets[record.ticket] = stint.tickets[record.ticket] = ticket
        stint.granted, stint.since, stint.recalled = record.lanes, self.now, False
        stint.add_open(ranges.count(record.tasks))
        job.tasks.move(record.tasks, HELD)

    def _completed(self, job: JobState, record: records.Completed) -> None:
        ticket = self._reported(record)
        failures = [*record.failed, *record.retried]
        reported = sorted([*record.done, *((f.task, f.task + 1) for f in failures)])
        if ticket is None or ranges.split(reported, ticket.open)[1]:
            return
        if record.children and record.first_child != len(job.tasks):
            return
        self._release(ticket, reported)
        stint = ticket.stint
        ended = sorted([*record.done, *((f.task, f.task + 1) for f in record.failed)])
        if job.spec.options.speculate:
            self._revoke(job, ended)
        job.accept(record, ended)
        job.end(record.done, DONE)
        for failure in record.failed:
            job.fail(failure)
        for failure in record.retried:
            job.retries_used[failure.task] = job.retries_used.get(failure.task, 0) + 1
        retried = self._orphans(job, ranges.of(sorted(f.task for f in record.retried)))
        job.count_attempt(retried)
        job.tasks.move(retried, WAITING)
        self.losses.worked_seconds += record.seconds
        job.note_duration(record.seconds, ranges.count(reported))

        done = ranges.count(record.done)
        stint.done += done
        self.slaves[record.slave].done += done
        if record.seconds < QUICK_SECONDS * len(failures):
            stint.quick_failures += len(failures)
        stint.refusals_in_a_row, stint.recalled = 0, False
        stint.last_reason = failures[-1].reason if failures else stint.last_reason
        self._commit_effects(job, record)

    def _commit_effects(self, job: JobState, record: records.Completed) -> None:
        for owner in list(self.spaces.transactions):
            if (
                isinstance(owner, AttemptId)
                and (owner.slave, owner.ticket) == (record.slave, record.ticket)
                and ranges.contains(record.done, owner.task)
            ):
                self.spaces.settle(owner, commit=True)
        if job.promises and record.effects:
            job.promises.add_effects(record.effects, record.at, record.children)
            if job.cancelled:
                self._cancel(job, None)
        for effect in record.effects:
            for space, fields in effect.puts:
                self.spaces.put(space, fields)

    def _handed_back(self, job: JobState, record: records.HandedBack) -> None:
        ticket = self._reported(record)
        if ticket is None:
            return
        tasks = self._orphans(job, self._release(ticket, record.tasks))
        self._requeue(job, tasks, started=record.started, why="its slave was stopped")
        if record.outlasted_seconds:
            for task in ranges.each(job.tasks.find(WAITING, within=tasks)):
                job.outlasted[task] = max(record.outlasted_seconds, job.outlasted.get(task, 0))
        if record.unable:
            ticket.stint.refusals_in_a_row += ranges.count(record.tasks)
            ticket.stint.last_reason = record.unable
            job.tasks.move(tasks, PARKED)
            for task in ranges.each(tasks):
                job.refusals.setdefault(task, {})[record.slave] = record.unable

    def _emitted(self, job: JobState, record: records.Emitted) -> None:
        self._reported(record)
        job.emitted.append(record)
        job.emitted_counts[record.task] = job.emitted_counts.get(record.task, 0) + record.count

    def _given_up(self, job: JobState, record: records.GivenUp) -> None:
        if record.kill_slaves:
            _fail_for_losses(
                job, job.waiting_among(job.suspects.intersection(ranges.each(record.tasks)))
            )
            return
        for task in ranges.each(job.tasks.find(PARKED, within=record.tasks)):
            job.fail(Failure(task, NOT_FOUND, next(reversed(job.refusals[task].values()))))

    def _published(self, job: JobState, record: records.Published) -> None:
        job.unpublished.difference_update(ranges.each(record.tasks))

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

    # ---- Shared steps

    def _reported(self, record: records.FromReport) -> OpenTicket | None:
        slave = self.live.get(record.slave)
        if slave is None:
            return None
        slave.report_line = record.line
        return slave.tickets.get(record.ticket)

    def _release(self, ticket: OpenTicket, tasks: Ranges) -> Ranges:
        """Take tasks off a ticket, and return those that were on it."""
        released, ticket.open = ranges.split(ticket.open, tasks)
        ticket.stint.add_open(-ranges.count(released))
        if not ticket.open:
            del ticket.stint.tickets[ticket.record.ticket]
            del self.slaves[ticket.record.slave].tickets[ticket.record.ticket]
        return released

    def _orphans(self, job: JobState, tasks: Ranges) -> Ranges:
        """Those of the tasks that no other copy is racing on."""
        if job.spec.options.speculate:
            for ticket in job.tickets:
                tasks = ranges.split(tasks, ticket.open)[1]
        return tasks

    def _revoke(self, job: JobState, tasks: Ranges) -> None:
        """Have slaves kill these tasks. No result of those attempts will be accepted."""
        for ticket in job.tickets if tasks else ():
            if released := self._release(ticket, tasks):
                self.slaves[ticket.record.slave].to_stop.append((ticket.record.ticket, released))

    def _requeue(self, job: JobState, tasks: Ranges, *, started: bool, why: str) -> None:
        job.tasks.move(tasks, WAITING)
        if started:
            job.count_attempt(tasks)
            for task in ranges.each(tasks) if job.spec.options.at_most_once else ():
                job.fail(Failure(task, None, f"{why}, and --at-most-once forbids another try"))

    def _cancel(self, job: JobState, tasks: Ranges | None) -> None:
        unfinished = job.tasks.find(*UNFINISHED, within=tasks)
        self._revoke(job, unfinished)
        job.end(unfinished, CANCELLED)

    def _review(self, job: JobState, time: float) -> None:
        """Follow up all that a change to a job sets off."""
        job.last_time = time
        while promises := job.promises:
            promises.propagate()
            if promises.losers:
                losers, promises.losers = promises.losers, set()
                self._cancel(job, ranges.of(sorted(losers)))
            elif not promises.break_deadlock():
                break
        for owner in list(self.spaces.transactions):
            if isinstance(owner, AttemptId) and not self.holds(owner):
                self.spaces.settle(owner, commit=False)
        busy = job.tasks.unfinished or job.unpublished or job.lanes
        if job.number in self.jobs and (busy or self.is_listing(job)):
            self.active[job.number] = job
        else:
            self.active.pop(job.number, None)


def _fail_for_losses(job: JobState, tasks: list[int]) -> None:
    for task in sorted(tasks):
        reason = f"it took down {job.losses[task]} slaves: each was lost while running it"
        job.fail(Failure(task, None, reason))


_JOB_HANDLERS: dict[type, Callable[[State, JobState, Any], None]] = {
    records.TasksListed: State._tasks_listed,
    records.ListingClosed: State._listing_closed,
    records.Controlled: State._controlled,
    records.PromiseHeld: State._promise_held,
    records.Completed: State._completed,
    records.HandedBack: State._handed_back,
    records.Emitted: State._emitted,
    records.GivenUp: State._given_up,
    records.Published: State._published,
}
_HANDLERS: dict[type, Callable[[State, Any], None]] = {
    records.TermBegan: State._term_began,
    records.TermEnded: State._term_ended,
    records.Noted: State._noted,
    records.JobOpened: State._job_opened,
    records.SpaceUsed: State._space_used,
    records.Answered: State._answered,
    records.FeedClosed: State._feed_closed,
    records.SlaveJoined: State._slave_joined,
    records.SlaveLeaving: State._slave_leaving,
    records.SlaveGone: State._slave_gone,
    records.Allocated: State._allocated,
}
