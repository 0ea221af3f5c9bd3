"""The ticket that goes with an allocation. Any master can write it again from the ledger."""

from msgspec import structs

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState, OpenTicket
from fsdispatch.core.messages import Inputs, Ticket, Work
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.slaves import Slave
from fsdispatch.core.state import State
from fsdispatch.core.tasks import FAILED


def ticket_for(state: State, slave: Slave) -> Ticket:
    record = slave.last_offer
    assert record is not None
    held = slave.tickets.get(record.ticket)
    return Ticket(
        number=record.ticket,
        nonce=slave.profile.nonce,
        work=_work(state, held) if held else None,
        stop=record.stop,
        recall=record.recall,
    )


def _work(state: State, ticket: OpenTicket) -> Work:
    job, group, tasks = ticket.booking.job, ticket.booking.group, ticket.open
    max_fails = job.spec.options.max_fails
    return Work(
        job=job.number,
        token=job.token,
        edition=f"{job.feed}.{job.retry_count}",
        spec=structs.replace(job.spec, options=group.options),
        group=group.number,
        tasks=tasks,
        inputs=_inputs(job, tasks),
        at_once=ticket.record.at_once,
        refill_at=ticket.record.refill_at,
        earlier=_unless_zero(job.earlier, tasks),
        restarts=_unless_zero(job.restarts, tasks),
        values=job.promises.values_for(tasks) if job.promises else {},
        fails_left=max_fails and max(1, max_fails - job.tasks.counts[FAILED]),
        unattended=all(state.feeds[feed].closed for feed in job.feeds),
        load=state.load(),
    )


def _unless_zero(counts: bytearray, tasks: Ranges) -> dict[int, int]:
    spans = [(start, stop) for start, stop in tasks if counts.count(0, start, stop) < stop - start]
    return {task: counts[task] for task in ranges.each(spans) if counts[task]}


def _inputs(job: JobState, tasks: Ranges) -> list[Inputs]:
    """Return the tasks' batches. A packed one names no other task, to keep the ticket small."""
    batches = job.inputs_of(ranges.each(tasks))
    places = {each.at: dict[int, int]() for each in batches if isinstance(each.tasks, bytes)}
    for task in ranges.each(tasks) if places else ():
        if (batch := job.batch_of(task)).at in places:
            places[batch.at][ranges.index(batch.tasks, task)] = task
    return [Inputs(b.at, _with_gaps(places[b.at])) if b.at in places else b for b in batches]


def _with_gaps(task_at: dict[int, int]) -> Ranges:
    """Return ranges that have each task at its position, and negative numbers between them."""
    spans, filled = Ranges(), 0
    for position, task in sorted(task_at.items()):
        spans += (filled - position, 0), (task, task + 1)
        filled = position + 1
    return spans
