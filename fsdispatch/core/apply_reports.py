"""How the records about slaves, their tickets and their reports change the state."""

from fsdispatch.core import attempts, more_memory, ranges, records
from fsdispatch.core.job import Booking, JobState, OpenTicket, SlaveScore
from fsdispatch.core.messages import AttemptId, Failure
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.slaves import Slave
from fsdispatch.core.state_base import StateBase
from fsdispatch.core.tasks import DONE, HELD, REFUSED, WAITING

FORMAT_1_LOSSES = 3  # Its ledgers have no record of a failure for losses: the third implies it.
QUICK_SECONDS = 5.0  # A task that fails sooner may have failed because of its machine.
NOT_FOUND = 127  # Shells give this exit code for a missing program.


def slave_joined(state: StateBase, record: records.SlaveJoined) -> None:
    slave = Slave(record.slave, record.profile, state.now)
    state.slaves[slave.key] = state.live[slave.key] = slave
    before = state.slaves.get(f"{slave.id}.{int(slave.key.rpartition('.')[2]) - 1}")
    slave.predecessor = before
    if before and before.loss and before.profile.process == slave.profile.process:
        for job, tasks in before.loss.tasks:  # It was only out of touch.
            job.pardon(tasks)


def slave_leaving(state: StateBase, record: records.SlaveLeaving) -> None:
    if slave := state.live.get(record.slave):
        slave.leaving = True


def slave_gone(state: StateBase, record: records.SlaveGone) -> None:
    slave = state.live.pop(record.slave, None)
    if slave is None:
        return
    slave.gone = record
    running = sum(booking.running for booking in slave.bookings)
    lost: list[tuple[JobState, Ranges]] = []
    for number, ticket in list(slave.tickets.items()):
        job = ticket.booking.job
        tasks = attempts.without_copies(job, attempts.release(state, ticket, ticket.open))
        blamed = bool(record.lost) and number <= record.claimed
        # A slave that was only cut off may yet claim and run any ticket it was offered.
        started = blamed or bool(record.lost and job.spec.options.at_most_once)
        attempts.requeue(job, tasks, started=started, why=f"slave {slave.id} was lost")
        # A slave that serves one command dies with it, whenever a person kills that.
        if blamed and not slave.profile.only_for:
            lost.append((job, job.tasks.find(WAITING, within=tasks, hidden=True)))
            _count_loss(state, *lost[-1], ticket)
    for job in state.active.values():
        job.scores.pop(slave.key, None)
    if record.lost and not slave.profile.only_for and (lost or record.lived_seconds):
        slave.loss = state.losses.add(record, lost, running)


def _count_loss(state: StateBase, job: JobState, tasks: Ranges, ticket: OpenTicket) -> None:
    job.count_loss(tasks)
    if state.term and state.term.format == 1 and ranges.count(ticket.record.tasks) == 1:
        _fail_for_losses(job, [t for t in ranges.each(tasks) if job.losses[t] >= FORMAT_1_LOSSES])


def allocated(state: StateBase, record: records.Allocated) -> None:
    slave = state.live.get(record.slave)
    if slave is None:
        return
    slave.last_offer, slave.to_stop = record, []
    for booking in slave.bookings:
        booking.recalled = booking.recalled or booking.job.number in record.recall
    job = state.jobs.get(record.job)
    if job is None or not record.tasks or record.tasks[-1][1] > len(job.tasks):
        return
    group = job.groups.of(record.tasks[0][0])
    booking = job.bookings.setdefault((slave.key, group), Booking(job, group, slave.key))
    ticket = OpenTicket(record, booking, state.now)
    slave.tickets[record.ticket] = booking.tickets[record.ticket] = ticket
    booking.at_once, booking.since, booking.recalled = record.at_once, state.now, False
    booking.add_open(ranges.count(record.tasks))
    job.scores.setdefault(slave.key, SlaveScore()).allocated_at = state.now
    job.tasks.move(record.tasks, HELD)


def completed(state: StateBase, job: JobState, record: records.Completed) -> None:
    ticket = _reported(state, record)
    failures = [*record.failed, *record.retried]
    reported = sorted([*record.done, *((f.task, f.task + 1) for f in failures)])
    if ticket is None or ranges.split(reported, ticket.open)[1]:
        return
    if record.children and record.first_child != len(job.tasks):
        return
    attempts.release(state, ticket, reported)
    ended = sorted([*record.done, *((f.task, f.task + 1) for f in record.failed)])
    if job.spec.options.speculate:
        attempts.revoke(state, job, ended)
    job.accept(record, ended)
    job.end(record.done, DONE)
    for failure in record.failed:
        job.fail(failure)
    for failure in record.retried:
        if failure.memory_mb:
            more_memory.rebook(state, job, failure)
        else:
            job.retries_used[failure.task] = job.retries_used.get(failure.task, 0) + 1
    retried = attempts.without_copies(job, ranges.of(sorted(f.task for f in record.retried)))
    job.count_attempt(retried)
    job.tasks.move(retried, WAITING)
    state.losses.worked_seconds += record.seconds
    ticket.booking.group.note_duration(record.seconds, ranges.count(reported))

    done, score = ranges.count(record.done), job.scores[record.slave]
    score.done += done
    state.slaves[record.slave].done += done
    if record.seconds < QUICK_SECONDS * len(failures):
        score.quick_failures += sum(not failure.memory_mb for failure in failures)
    score.refusals_in_a_row, ticket.booking.recalled = 0, False
    score.last_reason = failures[-1].reason if failures else score.last_reason
    _commit_effects(state, job, record)


def _commit_effects(state: StateBase, job: JobState, record: records.Completed) -> None:
    for owner in list(state.spaces.transactions):
        if (
            isinstance(owner, AttemptId)
            and (owner.slave, owner.ticket) == (record.slave, record.ticket)
            and ranges.contains(record.done, owner.task)
        ):
            state.spaces.settle(owner, commit=True)
    if job.promises and record.effects:
        job.promises.add_effects(record.effects, record.at, record.children)
        if job.cancelled:
            attempts.cancel(state, job, None)
    for effect in record.effects:
        for space, fields in effect.puts:
            state.spaces.put(space, fields)


def handed_back(state: StateBase, job: JobState, record: records.HandedBack) -> None:
    ticket = _reported(state, record)
    if ticket is None:
        return
    tasks = attempts.without_copies(job, attempts.release(state, ticket, record.tasks))
    attempts.requeue(job, tasks, started=record.started, why="its slave was stopped")
    if record.outlasted_seconds:
        for task in ranges.each(job.tasks.find(WAITING, within=tasks, hidden=True)):
            job.outlasted[task] = max(record.outlasted_seconds, job.outlasted.get(task, 0))
    if record.unable:
        job.scores[record.slave].refusals_in_a_row += ranges.count(record.tasks)
        job.scores[record.slave].last_reason = record.unable
        job.tasks.move(tasks, REFUSED)
        for task in ranges.each(tasks):
            job.refusals.setdefault(task, {})[record.slave] = record.unable


def emitted(state: StateBase, job: JobState, record: records.Emitted) -> None:
    _reported(state, record)
    job.emitted.append(record)
    job.emitted_counts[record.task] = job.emitted_counts.get(record.task, 0) + record.count


def given_up(_: StateBase, job: JobState, record: records.GivenUp) -> None:
    if record.kill_slaves:
        _fail_for_losses(
            job, job.waiting_among(job.suspects.intersection(ranges.each(record.tasks)))
        )
        return
    for task in ranges.each(job.tasks.find(REFUSED, within=record.tasks, hidden=True)):
        job.fail(Failure(task, NOT_FOUND, next(reversed(job.refusals[task].values()))))


def published(_: StateBase, job: JobState, record: records.Published) -> None:
    job.unpublished.difference_update(ranges.each(record.tasks))


def _reported(state: StateBase, record: records.FromReport) -> OpenTicket | None:
    slave = state.live.get(record.slave)
    if slave is None:
        return None
    slave.report_line = record.line
    return slave.tickets.get(record.ticket)


def _fail_for_losses(job: JobState, tasks: list[int]) -> None:
    for task in sorted(tasks):
        reason = f"it took down {job.losses[task]} slaves: each was lost while running it"
        job.fail(Failure(task, None, reason))
