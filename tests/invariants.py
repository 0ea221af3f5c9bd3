"""What must be true of the state after every record. The tests and the simulation check it."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import astuple

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.records import (
    Allocated,
    FromReport,
    Record,
    SlaveGone,
    SlaveJoined,
    SlaveLeaving,
    TermBegan,
)
from fsdispatch.core.state import State
from fsdispatch.core.tasks import BLOCKED, HELD, REFUSED, STATE_NAMES, TRANSITIONS, WAITING


def apply_and_check(state: State, record: Record, *, in_full: bool = True) -> list[str]:
    """Apply a record of an undamaged ledger, and return a sentence for each rule that is broken.

    The full check goes through every task, so a long replay asks for it only now and then.
    """
    claims = list(_claims_of_record(state, record))
    slave = state.live.get(record.slave) if isinstance(record, Allocated) else None
    before = astuple(slave.free) if slave else ()
    state.apply(record)
    if slave:
        # A command that is typed again may ask for more than its running tasks were given.
        # So a ticket is at fault only if it takes something of which the slave then has too little.
        pairs = zip(before, astuple(slave.free), strict=True)
        claims.append(("no slave is overbooked", all(new >= min(old, 0) for old, new in pairs)))
        if job := state.jobs.get(record.job):
            limit = job.spec.options.max_running
            claims.append(("--max-running holds", not limit or job.running <= limit))
    if in_full:
        on_jobs = {ticket for job in state.jobs.values() for ticket in job.tickets}
        on_slaves = {ticket for each in state.live.values() for ticket in each.tickets.values()}
        claims.append(("jobs and live slaves have the same tickets", on_jobs == on_slaves))
        claims += (claim for job in state.jobs.values() for claim in _claims_of_job(state, job))
    return [f"After {record}, it is false that {text}." for text, is_true in claims if not is_true]


def _claims_of_record(state: State, record: Record) -> Iterator[tuple[str, bool]]:
    """The transitions of terms and of slave links, judged before the record is applied."""
    if isinstance(record, TermBegan):
        # A compacted ledger begins with its own term, and then repeats the older ones.
        is_next = not state.term or state.term.carries > 0 or record.term > state.term.term
        yield "each term has a higher number than the last", is_next
    elif isinstance(record, SlaveJoined):
        yield "a slave joins only once", record.slave not in state.slaves
    elif isinstance(record, Allocated | FromReport | SlaveLeaving | SlaveGone):
        yield "only a joined slave takes part", record.slave in state.live


def _claims_of_job(state: State, job: JobState) -> Iterator[tuple[str, bool]]:
    table, bookings, groups = job.tasks, job.bookings.values(), job.groups
    illegal = {(old, new) for old, new in table.transitions if new not in TRANSITIONS[old]}
    yield f"tasks make only legal transitions, and not {illegal}", not illegal

    found = [table.find(code, hidden=True) for code in range(len(STATE_NAMES))]
    counted = [table.count(code) for code in range(len(STATE_NAMES))]
    yield "a job's counts add up", counted == list(map(ranges.count, found))
    yield "only tasks with prerequisites are blocked", bool(job.promises) or not found[BLOCKED]
    yield "a job is active until it ends", job.number in state.active or state.has_ended(job)

    held = {*ranges.each(found[HELD]), *ranges.each(table.find(HELD, listed=False))}
    on_tickets = [task for ticket in job.tickets for task in ranges.each(ticket.open)]
    yield "the held tasks are those on tickets", held == set(on_tickets)
    has_copies = len(on_tickets) > len(held)
    yield "only speculation copies a task", bool(job.spec.options.speculate) or not has_copies
    yield "bookings count their tasks", sum(each.open for each in bookings) == len(on_tickets)
    running = [min(each.open, each.at_once) for each in bookings]
    yield "a job counts its running tasks", job.running == sum(running)
    cores = sum(each.running * each.group.options.demand.cpus for each in bookings)
    yield "a job counts its cores", job.cores == cores

    for ticket in job.tickets:
        of_ticket = set(map(groups.of, ranges.each(ticket.open)))
        yield "a ticket has tasks of one group", of_ticket == {ticket.booking.group}
    waiting, refused = (Counter(map(groups.of, ranges.each(found[s]))) for s in (WAITING, REFUSED))
    yield "the due groups are known", set(groups.due()) == {*waiting, *refused}
    for group in groups.due():
        offered = ranges.count(table.next_waiting(group, len(table)))
        yield "each waiting task is offered", offered == group.waiting == waiting[group]
