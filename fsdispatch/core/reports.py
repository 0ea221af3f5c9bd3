"""Which of a slave's reported results count: those of attempts that the ledger still holds."""

from collections.abc import Collection, Iterator

from fsdispatch.core import more_memory, ranges
from fsdispatch.core.job import OpenTicket
from fsdispatch.core.messages import Failure, Finished, Posted, Report, Returned
from fsdispatch.core.records import (
    Completed,
    Emitted,
    HandedBack,
    Record,
    SlaveGone,
    SlaveLeaving,
)
from fsdispatch.core.slaves import Slave


def judge(
    slave: Slave, report: Report, line: int, live: Collection[Slave] = ()
) -> Iterator[Record]:
    """Yield the records to add. Each must be applied to the state before the next is drawn."""
    if slave.gone:
        return
    entries: list[Posted | Finished | Returned] = [
        *report.posted,
        *report.finished,
        *report.returned,
    ]
    for entry in entries:
        ticket = slave.tickets.get(entry.ticket)
        if ticket is None:
            continue
        match entry:
            case Posted():
                yield from _posted(ticket, entry, line)
            case Finished():
                yield from _finished(ticket, entry, line, live)
            case Returned():
                yield from _returned(ticket, entry, line)
    if report.presence == "left":
        yield SlaveGone(slave=slave.key)
    elif report.presence == "leaving" and not slave.leaving:
        yield SlaveLeaving(slave=slave.key)


def _posted(ticket: OpenTicket, entry: Posted, line: int) -> Iterator[Record]:
    job = ticket.booking.job
    skip = job.emitted_counts.get(entry.task, 0) - entry.first
    if ranges.contains(ticket.open, entry.task) and 0 <= skip < entry.count:
        yield Emitted(
            job=job.number,
            slave=ticket.record.slave,
            ticket=entry.ticket,
            line=line,
            task=entry.task,
            at=entry.at,
            skip=skip,
            count=entry.count - skip,
        )


def _finished(
    ticket: OpenTicket, entry: Finished, line: int, live: Collection[Slave]
) -> Iterator[Record]:
    job, group = ticket.booking.job, ticket.booking.group
    accepted, stale = ranges.split(entry.tasks, ticket.open)
    if not accepted:
        return
    failures = [
        more_memory.verdict(each, job, group, live)
        for each in entry.failures
        if not ranges.contains(stale, each.task)
    ]
    effects = [each for each in entry.effects if not ranges.contains(stale, each.task)]

    def runs_again(failure: Failure) -> bool:
        has_retries = job.retries_used.get(failure.task, 0) < group.options.retries
        return has_retries or bool(failure.memory_mb)

    spawned = any(effect.children for effect in effects)
    yield Completed(
        job=job.number,
        slave=ticket.record.slave,
        ticket=entry.ticket,
        line=line,
        at=entry.at,
        seconds=entry.seconds,
        cpu_seconds=entry.cpu_seconds,
        max_rss_mb=entry.max_rss_mb,
        done=ranges.split(accepted, ranges.of(sorted(each.task for each in failures)))[1],
        failed=[each for each in failures if not runs_again(each)],
        retried=[each for each in failures if runs_again(each)],
        effects=effects,
        children=entry.children if spawned else None,
        first_child=len(job.tasks) if spawned else 0,
    )


def _returned(ticket: OpenTicket, entry: Returned, line: int) -> Iterator[Record]:
    if tasks := ranges.split(entry.tasks, ticket.open)[0]:
        yield HandedBack(
            job=ticket.record.job,
            slave=ticket.record.slave,
            ticket=entry.ticket,
            line=line,
            tasks=tasks,
            started=entry.started,
            unable=entry.unable,
            outlasted_seconds=entry.outlasted_seconds,
        )
