"""What must be true of the state after every record. The tests and the simulation check it."""

from collections import Counter
from collections.abc import Iterator

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.records import Allocated, Record
from fsdispatch.core.state import State
from fsdispatch.core.tasks import BLOCKED, HELD, REFUSED, STATE_NAMES, TRANSITIONS, WAITING


def broken_invariants(state: State) -> list[str]:
    """A sentence for each fault in the state. The time that it takes grows with the tasks."""
    faults = [
        f"job {job.number}: it is not true that {claim}"
        for job in state.jobs.values()
        for claim, is_true in _claims(state, job)
        if not is_true
    ]
    on_jobs = {ticket for job in state.jobs.values() for ticket in job.tickets}
    if on_jobs != {ticket for slave in state.live.values() for ticket in slave.tickets.values()}:
        faults.append("the jobs and the live slaves do not have the same open tickets")
    return faults


def overbooking(state: State, applied: Record) -> str:
    """A sentence if the record that was just applied has overbooked a slave.

    It is asked of a record and not of the state, because a command that is typed again may
    ask for more than its running tasks were given.
    """
    if not isinstance(applied, Allocated) or applied.slave not in state.live:
        return ""
    slave = state.live[applied.slave]
    ticket, free = slave.tickets.get(applied.ticket), slave.free
    if ticket and min(free.cpus, free.memory_mb, free.gpus) < 0:
        return (
            f"ticket {applied.ticket} has overbooked slave {slave.key}, which is left with {free}"
        )
    return ""


def _claims(state: State, job: JobState) -> Iterator[tuple[str, bool]]:
    table, bookings, groups = job.tasks, job.bookings.values(), job.groups
    illegal = {(old, new) for old, new in table.transitions if new not in TRANSITIONS[old]}
    yield f"its tasks made only legal transitions: {illegal}", not illegal

    found = [table.find(code, hidden=True) for code in range(len(STATE_NAMES))]
    counted = [table.count(code) for code in range(len(STATE_NAMES))]
    yield "its counts add up", counted == list(map(ranges.count, found))
    yield "only tasks with prerequisites are blocked", bool(job.promises) or not found[BLOCKED]
    yield "it is active until it ends", job.number in state.active or state.has_ended(job)

    held = {*ranges.each(found[HELD]), *ranges.each(table.find(HELD, listed=False))}
    on_tickets = [task for ticket in job.tickets for task in ranges.each(ticket.open)]
    yield "the held tasks are those on tickets", held == set(on_tickets)
    has_copies = len(on_tickets) > len(held)
    yield "only speculation copies a task", bool(job.spec.options.speculate) or not has_copies
    yield "its bookings count their tasks", sum(each.open for each in bookings) == len(on_tickets)
    running = [min(each.open, each.at_once) for each in bookings]
    yield "it counts its running tasks", job.running == sum(running)
    cores = sum(each.running * each.group.options.demand.cpus for each in bookings)
    yield "it counts its cores", job.cores == cores

    for ticket in job.tickets:
        of_ticket = set(map(groups.of, ranges.each(ticket.open)))
        yield "a ticket has tasks of one group", of_ticket == {ticket.booking.group}
    waiting, refused = (Counter(map(groups.of, ranges.each(found[s]))) for s in (WAITING, REFUSED))
    yield "its due groups are known", set(groups.due()) == {*waiting, *refused}
    for group in groups.due():
        offered = ranges.count(table.next_waiting(group, len(table)))
        yield "each waiting task is offered", offered == group.waiting == waiting[group]
