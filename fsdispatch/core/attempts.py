"""Taking tasks off their tickets, which both requests and reports can cause."""

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState, OpenTicket
from fsdispatch.core.messages import Failure
from fsdispatch.core.ranges import Numbers, Ranges
from fsdispatch.core.state_base import StateBase
from fsdispatch.core.tasks import CANCELLED, UNFINISHED, WAITING


def release(state: StateBase, ticket: OpenTicket, tasks: Ranges) -> Ranges:
    """Take tasks off a ticket, and return those that were on it."""
    booking = ticket.booking
    released, ticket.open = ranges.split(ticket.open, tasks)
    booking.add_open(-ranges.count(released))
    if not ticket.open:
        del booking.tickets[ticket.record.ticket]
        del state.slaves[booking.slave].tickets[ticket.record.ticket]
    if not booking.tickets:
        del booking.job.bookings[booking.slave, booking.group]
    return released


def without_copies(job: JobState, tasks: Ranges) -> Ranges:
    """The tasks among these that no slave holds a speculative copy of."""
    if job.spec.options.speculate:
        for ticket in job.tickets:
            tasks = ranges.split(tasks, ticket.open)[1]
    return tasks


def revoke(state: StateBase, job: JobState, tasks: Ranges) -> None:
    """Have slaves kill these tasks. No result of those attempts will be accepted."""
    for ticket in job.tickets if tasks else ():
        if released := release(state, ticket, tasks):
            state.slaves[ticket.record.slave].to_stop.append((ticket.record.ticket, released))


def requeue(job: JobState, tasks: Ranges, *, started: bool, why: str) -> None:
    job.tasks.move(tasks, WAITING)
    if started:
        job.count_attempt(tasks)
        for task in ranges.each(tasks) if job.spec.options.at_most_once else ():
            job.fail(Failure(task, None, f"{why}, and --at-most-once forbids another try"))


def cancel(state: StateBase, job: JobState, tasks: Numbers | None) -> None:
    unfinished = job.tasks.find(*UNFINISHED, within=tasks, hidden=True)
    revoke(state, job, unfinished)
    job.end(unfinished, CANCELLED)
