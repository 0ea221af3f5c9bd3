"""What ran where and when, which the state alone does not remember."""

from bisect import bisect_right
from typing import Literal

from msgspec import Struct

from fsdispatch.core import ranges, records
from fsdispatch.core.job import OpenTicket
from fsdispatch.core.messages import Role
from fsdispatch.core.slaves import Slave
from fsdispatch.core.state import State
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.ledger import Rewritten
from fsdispatch.share.replica import Replica

Fate = Literal["done", "failed", "lost", "returned", "cancelled", "running"]


class Span(Struct, gc=False):
    """A span holds attempts that one slave ended together, or still runs."""

    start: float
    end: float
    width: int  # This many ran side by side.
    job: int
    task: int  # This is the first of them, or the first that failed.
    count: int
    fate: Fate
    completion: records.Completed | None = None


class SlaveSession:
    """A session records when one incarnation of a slave was there."""

    def __init__(self, slave: Slave, joined: float) -> None:
        self.slave = slave
        self.joined = joined
        self.left: float | None = None
        self.spans: list[Span] = []

    @property
    def lost(self) -> str:
        return self.slave.gone.lost if self.slave.gone else ""


class Clock:
    """This counts the seconds that masters have served. Two masters' clocks are never compared."""

    def __init__(self) -> None:
        self.now = 0.0
        self.changes_of_master: list[float] = []
        self._anchors: list[tuple[float, float]] = []  # Each pairs a moment with its wall time.
        self._wall = float("inf")

    def advance(self, record: records.Record) -> None:
        if isinstance(record, records.TermBegan) or record.time < self._wall:
            self.now += 0.001  # The last moment of a term then keeps its own wall time.
            self._anchors.append((self.now, record.time))
        else:
            self.now += record.time - self._wall
        if isinstance(record, records.TermBegan) and record.role != Role.LEDGER_ONLY:
            self.changes_of_master.append(self.now)
        self._wall = record.time

    def wall(self, moment: float) -> float:
        index = bisect_right(self._anchors, (moment, float("inf")))
        since, wall = self._anchors[max(0, index - 1)]
        return wall + moment - since


class History:
    def __init__(self, farm: FarmFolder) -> None:
        self.replica = Replica(farm)
        self.clock = Clock()
        self._sessions: dict[str, SlaveSession] = {}

    @property
    def state(self) -> State:
        return self.replica.state

    def catch_up(self) -> bool:
        """Read the new records, and return whether there were any."""
        try:
            news = self.replica.read()
        except Rewritten:
            self.replica.start_over()
            self.clock, self._sessions = Clock(), {}
            return self.catch_up()
        for record in news:
            self.apply(record)
        return bool(news)

    def sessions(self) -> list[SlaveSession]:
        """Return the spans, with what runs now and without the jobs that were cleaned away."""
        found, jobs = [], self.state.jobs
        for session in self._sessions.values():
            shown = SlaveSession(session.slave, session.joined)
            shown.left = session.left
            shown.spans = [span for span in session.spans if span.job in jobs]
            shown.spans += (self._span(*held, "running") for held in _running(session.slave))
            if shown.spans or session.lost or session.left is None:
                found.append(shown)
        return found

    def apply(self, record: records.Record) -> None:
        state = self.state
        self.clock.advance(record)
        state.now = self.clock.now  # Tickets then remember when they were handed out.
        if isinstance(record, records.Completed):
            self._complete(record)
            return
        at_risk = [(slave, held) for slave in self._disturbed(record) for held in _running(slave)]
        state.apply(record)
        for slave, (ticket, tasks) in at_risk:
            if cut := [task for task in tasks if not ranges.contains(ticket.open, task)]:
                self._sessions[slave.key].spans.append(self._span(ticket, cut, _fate(record)))
        if isinstance(record, records.SlaveJoined):
            self._sessions[record.slave] = SlaveSession(state.slaves[record.slave], state.now)
        elif isinstance(record, records.SlaveGone) and record.slave in self._sessions:
            self._sessions[record.slave].left = state.now

    def _disturbed(self, record: records.Record) -> list[Slave]:
        """Return the slaves whose running tasks this record may cut short."""
        live = self.state.live
        match record:
            case records.SlaveGone() | records.HandedBack(started=True) if record.slave in live:
                return [live[record.slave]]
            case records.Controlled() if record.control.verb in ("cancel", "abort"):
                return list(live.values())
        return []

    def _complete(self, record: records.Completed) -> None:
        state = self.state
        slave = state.live.get(record.slave)
        ticket = slave.tickets.get(record.ticket) if slave else None
        before = ticket.open if ticket else None
        state.apply(record)
        if ticket is None or ticket.open is before:  # The state did not accept it.
            return
        failures = record.failed + record.retried
        count = ranges.count(record.done) + len(failures)
        if count:
            width = max(1, min(count, ticket.record.at_once))
            start = max(ticket.since, state.now - record.seconds / width)
            task = failures[0].task if failures else record.done[0][0]
            fate: Fate = "failed" if failures else "done"
            span = Span(start, state.now, width, record.job, task, count, fate, record)
            self._sessions[record.slave].spans.append(span)

    def _span(self, ticket: OpenTicket, tasks: list[int], fate: Fate) -> Span:
        count = len(tasks)
        return Span(ticket.since, self.clock.now, count, ticket.record.job, tasks[0], count, fate)


def _fate(record: records.Record) -> Fate:
    """Return what became of the attempts that the record cuts short."""
    if isinstance(record, records.Controlled):
        return "cancelled"
    return "lost" if isinstance(record, records.SlaveGone) and record.lost else "returned"


def _running(slave: Slave) -> list[tuple[OpenTicket, list[int]]]:
    return [held for booking in slave.bookings for held in booking.running_tasks()]
