"""The master's dealings with one incarnation of a slave.

A link begins when the master finds the slave's folder. The folder may be that of a slave that died
long ago, so the slave is entered in the ledger only once it shows life. From then on the link looks
at the heartbeat, the flag and the report, enters what they say, and keeps the flag in line with the
ledger. The phase is read from the ledger, so a new master finds each link where the last left it.

    phase    event                                                     record       next phase
    UNKNOWN  it is new, is on this machine, or its heartbeat moves     SlaveJoined  JOINED
             its process has ended, or its id was taken again                       closed
    JOINED   it reports that it has left                               SlaveGone    LEFT
             its process has ended, its id was taken again, it is
             silent for a lease, or its report cannot be trusted       SlaveGone    LOST
    LOST     its heartbeat moves, so it is told to join afresh                      LOST
             its process has ended, or its id was taken again                       closed
    LEFT     at once                                                                closed

While the slave is JOINED, its tickets go round one at a time.

    the flag says   the ledger has         so the link
    ready           no unclaimed ticket    offers the slave to the scheduler
    anything else   an unclaimed ticket    writes the ticket, and then its name into the flag
    that name       an unclaimed ticket    waits, and writes a new copy if the slave beats on
                                           without claiming it
    that name       no unclaimed ticket    waits for `ready`

A slave that is being dismissed gets `quit` instead. Each link has at most one call under way on
the share, so a machine that hangs holds up no other.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from fsdispatch.core.heartbeat_timer import HeartbeatTimer
from fsdispatch.core.messages import Profile, SlaveBeat, Ticket
from fsdispatch.core.records import SlaveGone, SlaveJoined
from fsdispatch.core.reports import judge
from fsdispatch.core.scheduler import ReadySlave
from fsdispatch.core.slaves import Slave
from fsdispatch.core.state import State
from fsdispatch.core.tickets import ticket_for
from fsdispatch.master.shared import MasterContext
from fsdispatch.master.slave_files import Look, SlaveFiles
from fsdispatch.share import format1, slaves
from fsdispatch.share.flags import QUIT, READY, Flag
from fsdispatch.share.polling import poll_interval
from fsdispatch.share.slaves import Incarnation

T = TypeVar("T")
BUSY_POLL_SECONDS = 0.25
SLOW_POLL_SECONDS = 2.0  # A slave that is UNKNOWN or LOST is looked at this rarely.
BEATS_BEFORE_REWRITE = 3


class Phase(Enum):
    UNKNOWN = auto()
    JOINED = auto()
    LOST = auto()
    LEFT = auto()


def phase_of(state: State, key: str) -> Phase:
    slave = state.slaves.get(key)
    if slave is None:
        return Phase.UNKNOWN
    if slave.gone is None:
        return Phase.JOINED
    return Phase.LOST if slave.gone.lost else Phase.LEFT


class SlaveLink:
    def __init__(self, context: MasterContext, who: Incarnation, *, is_new: bool) -> None:
        self.who, self._key = who, who.key
        self.superseded = False  # A later incarnation has taken its id.
        self.is_closed = False
        self._context = context
        self._dismissed = self._has_warned_of_age = False
        # These pace the calls on the share.
        self.next_look = self.next_act = self._next_beat = 0.0
        self.is_busy = False
        self._files = SlaveFiles(context, who)
        self._files_are_in_use = False  # The call that uses them is then the one to close them.
        self._last_activity = context.host.now()
        # These follow its heartbeat.
        self._alive = is_new
        self._beat: SlaveBeat | None = None
        self._timer = HeartbeatTimer(context.own_timer)
        # These follow its report.
        self._report_offset = self.slave.report_line if self.slave else 0
        self._garbled_beats = 0
        self._claimed: int | None = None  # It is None until the report has been read.
        self._hungry: list[int] = []
        # These follow its flag.
        self._ready_turn: int | None = None
        self._offer: Flag | None = None  # The flag should say this until it is claimed.
        self._flag_is_wrong = False
        self._ticket_copies = 0
        self._unclaimed_beats = 0

    @property
    def phase(self) -> Phase:
        return phase_of(self._context.state, self._key)

    @property
    def slave(self) -> Slave | None:
        return self._context.state.live.get(self._key)

    @property
    def serves_everyone(self) -> bool:
        """False for the slave inside a `run`, which only that command may end."""
        return not (self._profile and self._profile.only_for)

    @property
    def dismissing(self) -> bool:
        return self._is_outdated or (self._dismissed and self.serves_everyone)

    @property
    def has_unclaimed_offer(self) -> bool:
        slave = self.slave
        return slave is not None and slave.last_ticket > (self._claimed or 0)

    @property
    def ready_slave(self) -> ReadySlave | None:
        slave, beat = self.slave, self._beat
        if slave is None or beat is None or not self._alive or self._claimed != slave.last_ticket:
            return None
        ready = self._ready_turn == slave.last_ticket and not (beat.resting or self.dismissing)
        return ReadySlave(slave, ready and not self.is_overdue, beat.seconds_left, self._hungry)

    @property
    def is_overdue(self) -> bool:
        return self._timer.seconds > 3 * slaves.BEAT_SECONDS or self.phase is Phase.LOST

    @property
    def was_told(self) -> bool:
        return not (self._flag_is_wrong or self.is_busy)

    def look(self, now: float) -> None:
        with_beat = now >= self._next_beat or self.superseded or self._beat is None
        self.next_look = float("inf")
        call = partial(self._read, with_beat=with_beat, joined=self.slave is not None)
        self._run(call, partial(self._heard, with_beat, self.superseded))

    def act(self) -> None:
        """Bring the flag into line with the ledger, which must be committed."""
        slave = self.slave
        if slave and self._claimed is not None and self.has_unclaimed_offer and not self.dismissing:
            if self._offer is None or self._offer.turn != slave.last_ticket:
                self._ticket_copies += 1
                ticket = ticket_for(self._context.state, slave)
                self._run(partial(self._write_offer, ticket, self._ticket_copies), self._written)
            elif self._flag_is_wrong:
                write = partial(self._write_flag, self._offer, over_quit=slave.leaving)
                self._run(write, self._written)
        elif self._flag_is_wrong and (self.dismissing or self.phase is Phase.LOST):
            order = Flag(QUIT, self.who.number, rejoin=not self.dismissing)
            self._run(partial(self._write_flag, order, over_quit=False), self._written)

    def dismiss(self) -> None:
        self._dismissed = True
        self._flag_is_wrong = self._flag_is_wrong or self.dismissing

    def close(self) -> None:
        self.is_closed = True
        if self._files.is_open and not self._files_are_in_use:
            self._context.io_pool.run(self._files.close, lambda _: None, inline=self._cannot_block)

    @property
    def _profile(self) -> Profile | None:
        known = self._beat or self.slave
        return known.profile if known else None

    @property
    def _is_outdated(self) -> bool:
        return (profile := self._profile) is not None and format1.is_old_slave(profile)

    @property
    def _is_local(self) -> bool:
        profile = self._profile
        return profile is not None and self._context.host.is_local(profile.process)

    @property
    def _cannot_block(self) -> bool:
        """Say whether calls are safe inline. A cut-off machine may hold up opening the flag."""
        return self._is_local and self._files.is_open

    # ---- In the I/O pool

    def _read(self, *, with_beat: bool, joined: bool) -> Look:
        """Read the slave's files. The heartbeat is first, since a slave reports before it dies."""
        beat, dead = None, False
        if with_beat:
            beat, dead = self._files.read_beat(self._profile, is_first=self._beat is None)
        if not joined:
            return Look(beat, dead, None, [], False)
        return Look(beat, dead, *self._files.read_flag_and_reports(self._report_offset))

    def _write_offer(self, ticket: Ticket, copy: int) -> Flag:
        offer, slave = self._files.write_ticket(ticket, copy), self.slave
        return self._write_flag(offer, over_quit=slave is not None and slave.leaving)

    def _write_flag(self, flag: Flag, *, over_quit: bool) -> Flag:
        self._files.write_flag(flag, over_quit=over_quit, reopen=self._flag_is_wrong)
        return flag

    # ---- On the loop

    def _run(self, call: Callable[[], T], then: Callable[[T | OSError], None]) -> None:
        def io_call() -> T:
            try:
                return call()
            finally:
                self._files_are_in_use = False
                if self.is_closed:
                    self._files.close()

        self.is_busy = self._files_are_in_use = True
        self._context.io_pool.run(io_call, then, inline=self._cannot_block)

    def _written(self, flag: Flag | OSError) -> None:
        self.is_busy = False
        now = self._context.host.now()
        if isinstance(flag, OSError):
            self._context.trouble(flag)
            self.next_look = self.next_act = now + BUSY_POLL_SECONDS
            return
        self._flag_is_wrong = False
        if flag != self._offer:
            self._offer, self._unclaimed_beats, self._last_activity = flag, 0, now
        self._schedule(now)

    def _heard(self, with_beat: bool, superseded: bool, look: Look | OSError) -> None:
        self.is_busy = False
        now = self._context.host.now()
        if isinstance(look, OSError):
            self._context.trouble(look)
            self.next_look = now + slaves.BEAT_SECONDS
            return
        if with_beat:
            self._note_beat(look, now)
        if slave := self.slave:
            self._note_reports(slave, look, now)
            self._note_flag(look.flag)
        has_ended = look.dead or superseded or (look.beat is not None and look.beat.gone)
        if slave := self.slave:
            if self._is_outdated and self._alive and not (has_ended or self._has_warned_of_age):
                self._has_warned_of_age = True
                warning = format1.old_slave_warning(self.who.id, slave.profile)
                self._context.state_writer.warn(warning)
            if why := self._why_lost(slave, look, superseded):
                self._lose(why)
                self._flag_is_wrong = not has_ended
        elif self.phase is Phase.UNKNOWN and self._alive and self._beat and not has_ended:
            joined = SlaveJoined(slave=self._key, profile=self._beat.profile)
            self._context.state_writer.add(joined)
            self.next_look = 0.0
            return
        if has_ended or self.phase is Phase.LEFT:
            self.close()
        self._schedule(now)

    def _lose(self, why: str) -> None:
        record = SlaveGone(slave=self._key, lost=why, claimed=self._claimed or 0)
        if beat := self._beat:
            record.running, record.lived_seconds = beat.running, beat.beat * slaves.BEAT_SECONDS
        self._context.state_writer.add(record)

    def _note_beat(self, look: Look, now: float) -> None:
        beat, previous = look.beat, self._beat
        self._next_beat = now + self._context.host.jitter(slaves.BEAT_SECONDS)
        self._timer.observe(beat.beat if beat else None, now)
        self._beat = beat or previous
        self._alive = self._alive or self._timer.advanced or self._is_local
        if beat and previous and beat.beat != previous.beat:
            self._garbled_beats = (
                self._garbled_beats + 1 if look.garbled and not look.reports else 0
            )
            self._flag_is_wrong = self._flag_is_wrong or self.phase is Phase.LOST
            self._unclaimed_beats += 1
            if self._unclaimed_beats > BEATS_BEFORE_REWRITE and not beat.trouble:
                self._offer = None  # It is alive, so it must have found the ticket unsound.

    def _note_reports(self, slave: Slave, look: Look, now: float) -> None:
        self._claimed = self._claimed or 0
        for entry in look.reports:
            self._report_offset, self._last_activity = entry.end, now
            self._claimed = max(self._claimed, entry.content.claimed)
            self._hungry = entry.content.hungry
            live = self._context.state.live.values()
            for record in judge(slave, entry.content, entry.offset, live):
                self._context.state_writer.add(record)
            self._context.replan = True

    def _note_flag(self, flag: Flag | None) -> None:
        mine = flag is not None and flag.incarnation == self.who.number
        ready_turn = flag.turn if flag and mine and flag.says == READY else None
        if flag is not None and ready_turn != self._ready_turn:
            self._ready_turn = ready_turn
            self._context.replan = True
        if self.dismissing:
            self._flag_is_wrong = not (flag and flag.tells_to_quit(self.who.number))
        else:
            self._flag_is_wrong = self.has_unclaimed_offer and flag != self._offer

    def _why_lost(self, slave: Slave, look: Look, superseded: bool) -> str:
        lease = self._context.lease_seconds
        if look.dead or (look.beat and look.beat.gone):
            return "its process ended"
        if superseded:
            return "it was started again"
        if self._timer.seconds > lease + slaves.BEAT_SECONDS:
            return f"it was silent for {lease:g} s"
        if (self._claimed or 0) > slave.last_ticket:
            self._claimed = 0
            return "it holds a ticket that the ledger has lost"
        if self._garbled_beats > BEATS_BEFORE_REWRITE and not (look.beat and look.beat.trouble):
            self._claimed = 0
            return "its report is damaged"
        return ""

    def _schedule(self, now: float) -> None:
        slave, context = self.slave, self._context
        quiet = now - self._last_activity
        if slave is None:
            self._next_beat = 0.0
            pause = poll_interval(context.farm, quiet, SLOW_POLL_SECONDS)
        elif slave.tickets or self._ready_turn != slave.last_ticket or self.dismissing:
            sources = "slaves", slaves.report_name(self._key)
            pause = poll_interval(context.farm, quiet, BUSY_POLL_SECONDS, *sources)
            pause = max(pause, context.shortest_pause)
        else:
            pause = slaves.BEAT_SECONDS
        due = now + context.host.jitter(pause)
        self.next_look = min(self.next_look, due, self._next_beat or due)
