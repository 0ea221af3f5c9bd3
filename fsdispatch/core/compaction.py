"""A shorter ledger that says the same about every job, feed and slave that still matters.

Records are copied, never summarised, so `show` and `log` keep the whole history of what is kept.
Only the tuple spaces lose theirs, because it holds every tuple that was ever taken.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from fsdispatch.core import records
from fsdispatch.core.messages import AttemptId, Put, Role, Seek
from fsdispatch.core.records import Record
from fsdispatch.core.state import State


class _Wanted(NamedTuple):
    jobs: set[int]
    feeds: set[str]
    slaves: set[str]
    spaces: bool  # Their whole history is kept while a transaction is open or a client waits.


def compact(
    history: list[Record], state: State, stored_feeds: set[str], stored_slaves: set[str]
) -> list[Record] | None:
    """The records to carry over, or None if no shorter ledger would give the same `state`.

    A feed or slave that still has files must stay known, or a master would take it for new.
    """
    wanted = _wanted(history, state, stored_feeds, stored_slaves)
    carried = list(_carry(history, state, wanted))
    if not wanted.spaces:
        carried = [*map(_without_puts, carried), *_present_tuples(state, history)]
    replayed = State()
    for record in carried:
        replayed.apply(record)
    return carried if _essence(replayed, wanted) == _essence(state, wanted) else None


def _wanted(history: list[Record], state: State, feeds: set[str], slaves: set[str]) -> _Wanted:
    is_awaited = any(space.seekers for space in state.spaces.named.values())
    spaces = is_awaited or bool(state.spaces.transactions)
    wanted = _Wanted(set(state.jobs), set(feeds), slaves | state.live.keys(), spaces)
    for record in history:
        match record:
            case records.JobOpened() if record.feed in feeds:
                wanted.jobs.add(record.job)  # It may be forgotten, but not all its files are gone.
            case records.Completed() if spaces and any(each.puts for each in record.effects):
                wanted.jobs.add(record.job)
            case records.SpaceUsed(request=request) if spaces:
                wanted.feeds.add(record.feed)
                if isinstance(request, Seek) and isinstance(request.owner, AttemptId):
                    wanted.jobs.add(request.owner.job)
    for record in history:
        if getattr(record, "job", 0) in wanted.jobs:
            if isinstance(record, records.FromFeed):
                wanted.feeds.add(record.feed)
            elif isinstance(record, records.Allocated):
                wanted.slaves.add(record.slave)
    return wanted


def _carry(history: list[Record], state: State, wanted: _Wanted) -> Iterator[Record]:
    oldest = _first_term_of_interest(history, wanted)
    term: records.TermBegan | None = None
    for position, record in enumerate(history):
        job = getattr(record, "job", 0)
        is_needed = job in wanted.jobs if job else not isinstance(record, records.SpaceUsed)
        is_recent = position >= oldest
        match record:
            case records.TermBegan() | records.TermEnded():
                term = record if isinstance(record, records.TermBegan) else term
                if is_recent and term and term.role != Role.LEDGER_ONLY:
                    yield record
            case records.Noted():
                if record.text == state.low_space or (is_recent and record.kind != "compacted"):
                    yield record
            case records.FeedClosed() | records.FromFeed() if record.feed not in wanted.feeds:
                pass
            case records.SpaceUsed() if wanted.spaces:
                yield record
            case records.FromFeed() if not is_needed:  # Its feed's serials must have no gap.
                yield records.Answered(
                    time=record.time, feed=record.feed, serial=record.serial, end=record.end
                )
            case _ if hasattr(record, "slave") and record.slave not in wanted.slaves:
                pass
            case records.Allocated() if not is_needed:
                slave = state.live.get(record.slave)
                if record.stop or record.recall or (slave and slave.last_offer is record):
                    yield structs.replace(record, job=0, tasks=[], at_once=0, refill_at=0)
            case _ if is_needed:
                yield record


def _without_puts(record: Record) -> Record:
    if isinstance(record, records.Completed) and any(each.puts for each in record.effects):
        return structs.replace(
            record, effects=[structs.replace(e, puts=[]) for e in record.effects]
        )
    return record


def _present_tuples(state: State, history: list[Record]) -> Iterator[Record]:
    """The tuples that are there now, as the requests of a feed that has no name and no file."""
    spaces = state.spaces.named.items()
    puts = [Put(name, [fields]) for name, space in spaces for fields in space.tuples.values()]
    for serial, put in enumerate(puts, 1):
        yield records.SpaceUsed(time=history[-1].time, serial=serial, request=put)
    if puts:
        yield records.FeedClosed(time=history[-1].time, feed="", serial=len(puts))


def _first_term_of_interest(history: list[Record], wanted: _Wanted) -> int:
    """The position at which the first term with a record of a wanted job began."""
    began = 0
    for position, record in enumerate(history):
        if isinstance(record, records.TermBegan):
            began = position
        elif getattr(record, "job", 0) in wanted.jobs:
            return began
    return len(history)


def _space_contents(state: State) -> dict[str, object]:
    spaces = state.spaces.named.items()
    return {name: [*s.tuples.values(), *s.seekers] for name, s in spaces if s.tuples or s.seekers}


def _essence(state: State, wanted: _Wanted) -> object:
    jobs = {
        number: (job.tasks.counts, job.batches, job.unpublished, job.paused, job.running)
        for number, job in state.jobs.items()
    }
    feeds = {
        name: (feed.serial, feed.end, feed.closed)
        for name, feed in state.feeds.items()
        if name in wanted.feeds
    }
    slaves = {
        key: (slave.last_ticket, list(slave.tickets), slave.to_stop)
        for key, slave in state.live.items()
    }
    return jobs, feeds, slaves, _space_contents(state), state.spaces.transactions, state.low_space
