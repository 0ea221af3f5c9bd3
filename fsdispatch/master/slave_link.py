"""The master's dealings with one incarnation of a slave. One errand is under way at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from fsdispatch.core import ranges
from fsdispatch.core.heartbeat_timer import HeartbeatTimer
from fsdispatch.core.messages import SlaveBeat, Ticket
from fsdispatch.core.records import SlaveGone, SlaveJoined
from fsdispatch.core.reports import judge
from fsdispatch.core.scheduler import ReadySlave
from fsdispatch.core.slaves import Slave
from fsdispatch.core.tickets import ticket_for
from fsdispatch.master.shared import MasterContext
from fsdispatch.share import format1, slaves
from fsdispatch.share.append_file import Entry
from fsdispatch.share.flags import QUIT, READY, Flag, FlagFile
from fsdispatch.share.polling import poll_interval
from fsdispatch.share.slaves import Incarnation

T = TypeVar("T")
BUSY_POLL_SECONDS = 0.25
STRANGER_POLL_SECONDS = 2.0  # For one that was lost, or has never been seen to beat.
BEATS_BEFORE_REWRITE = 3


class _Look(NamedTuple):
    flag: Flag | None
    reports: list[Entry]
    garbled: bool  # The report goes on with a line that is not sound.
    beat: SlaveBeat | None
    dead: bool


class SlaveLink:
    def __init__(self, context: MasterContext, who: Incarnation, *, is_new: bool) -> None:
        self.who = who
        self.next_look = self.next_act = 0.0
        self.is_busy = False
        self.is_over = False  # There is nothing more to hear from it or tell it.
        self.superseded = False
        self._dismissed = self._has_warned_of_age = False
        self._context = context
        self._alive = is_new  # Its files may be those of a slave that died long ago.
        self._flag: FlagFile | None = None
        self._flag_is_in_use = False  # By an errand, which then is the one to close it.
        self._beat: SlaveBeat | None = None
        self._next_beat = 0.0
        self._timer = HeartbeatTimer(context.own_timer)
        self._last_activity = context.host.now()
        self._report_offset = self.slave.report_line if self.slave else 0
        self._garbled_beats = 0
        self._claimed: int | None = None  # None until the report has been read.
        self._hungry: list[int] = []
        self._ready_turn: int | None = None
        self._offer: Flag | None = None  # What the flag should say until it is claimed.
        self._flag_is_wrong = False
        self._editions = 0
        self._unclaimed_beats = 0

    @property
    def slave(self) -> Slave | None:
        return self._context.state.live.get(self.who.key)

    @property
    def serves_everyone(self) -> bool:
        """The slave inside another `run` is that command's to end."""
        known = self._beat or self.slave
        return not (known and known.profile.only_for)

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
        return self._timer.seconds > 3 * slaves.BEAT_SECONDS or self._is_written_off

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
                self._editions += 1
                ticket = ticket_for(self._context.state, slave)
                self._write(partial(self._write_offer, ticket, self._editions))
            elif self._flag_is_wrong:
                self._write(partial(self._write_flag, self._offer, leaving=slave.leaving))
        elif self._flag_is_wrong and (self.dismissing or self._is_written_off):
            order = Flag(QUIT, self.who.number, rejoin=self._is_written_off and not self.dismissing)
            self._write(partial(self._write_flag, order, leaving=False))

    def dismiss(self) -> None:
        self._dismissed = True
        self._flag_is_wrong = self._flag_is_wrong or self.dismissing

    def close(self) -> None:
        self.is_over = True
        if (flag := self._flag) and not self._flag_is_in_use:
            self._context.io_pool.run(flag.close, lambda _: None, inline=self._cannot_block)

    @property
    def _is_outdated(self) -> bool:
        known = self._beat or self.slave
        return known is not None and format1.is_old_slave(known.profile)

    @property
    def _is_local(self) -> bool:
        known = self._beat or self.slave
        return known is not None and self._context.host.is_local(known.profile.process)

    @property
    def _cannot_block(self) -> bool:
        """Until the flag is open, a machine that is cut off may hold a delegation for it."""
        return self._is_local and self._flag is not None

    @property
    def _is_written_off(self) -> bool:
        return self.slave is None and self.who.key in self._context.state.slaves

    # ---- Errands

    def _open_flag(self) -> FlagFile:
        self._flag = self._flag or FlagFile(self._context.farm, self.who.id)
        self._flag.listener = self._context.listener
        return self._flag

    def _read(self, *, with_beat: bool, joined: bool) -> _Look:
        farm, key = self._context.farm, self.who.key
        beat, dead = None, False
        if with_beat:
            beat = (slaves.read_beat if self._beat else slaves.read_first_beat)(farm, key)
            known = beat or self._beat or self.slave
            dead = known is not None and self._context.host.is_proven_dead(known.profile.process)
        if not joined:
            return _Look(None, [], False, beat, dead)
        # In this order: a slave reports before it says `ready`, and before it dies.
        flag = self._open_flag().read()
        try:
            return _Look(flag, *slaves.read_reports(farm, key, self._report_offset), beat, dead)
        except FileNotFoundError:
            farm.require_mounted()
            return _Look(flag, [], True, beat, dead)

    def _write_offer(self, ticket: Ticket, edition: int) -> Flag:
        context, label = self._context, "orders"
        if work := ticket.work:
            label = context.store.ticket_label(work)
            label += f"-and-{more}-more" if (more := ranges.count(work.tasks) - 1) else ""
        name = slaves.ticket_name(self.who, ticket.number, f"{context.term}.{edition}", label)
        slaves.write_ticket(context.farm, name, ticket)
        slave = self.slave
        offer = Flag(name, self.who.number, ticket.number)
        return self._write_flag(offer, leaving=slave is not None and slave.leaving)

    def _write_flag(self, flag: Flag, *, leaving: bool) -> Flag:
        file = self._open_flag()
        current = file.read()
        if current is not None:
            unheard_quit = current.tells_to_quit(self.who.number) and not leaving
            taken_over = (current.incarnation or 0) > self.who.number
            if unheard_quit or taken_over:
                return flag
        if self._flag_is_wrong:
            file.reopen()
        file.write(flag)
        return flag

    # ---- On the loop

    def _write(self, call: "partial[Flag]") -> None:
        self._run(call, self._written)

    def _run(self, call: Callable[[], T], then: Callable[[T | OSError], None]) -> None:
        def io_call() -> T:
            try:
                return call()
            finally:
                self._flag_is_in_use = False
                if self.is_over and self._flag:
                    self._flag.close()

        self.is_busy = self._flag_is_in_use = True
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

    def _heard(self, with_beat: bool, superseded: bool, look: _Look | OSError) -> None:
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
        gone = look.dead or superseded or (look.beat is not None and look.beat.gone)
        if self.slave:
            if self._is_outdated and self._alive and not (gone or self._has_warned_of_age):
                self._has_warned_of_age = True
                warning = format1.old_slave_warning(self.who.id, self.slave.profile)
                self._context.state_writer.warn(warning)
            if why := self._why_lost(self.slave, look, superseded):
                record = SlaveGone(slave=self.who.key, lost=why, claimed=self._claimed or 0)
                if beat := self._beat:
                    record.running = beat.running
                    record.lived_seconds = beat.beat * slaves.BEAT_SECONDS
                self._context.state_writer.add(record)
                self._flag_is_wrong = not gone
        elif not (gone or self._is_written_off) and self._alive and self._beat:
            self._context.state_writer.add(
                SlaveJoined(slave=self.who.key, profile=self._beat.profile)
            )
            self.next_look = 0.0
            return
        known = self._context.state.slaves.get(self.who.key)
        if not self.slave and (gone or (known and known.gone and not known.gone.lost)):
            self.close()
        self._schedule(now)

    def _note_beat(self, look: _Look, now: float) -> None:
        beat, previous = look.beat, self._beat
        self._next_beat = now + self._context.host.jitter(slaves.BEAT_SECONDS)
        self._timer.observe(beat.beat if beat else None, now)
        self._beat = beat or previous
        self._alive = self._alive or self._timer.advanced or self._is_local
        if beat and previous and beat.beat != previous.beat:
            self._garbled_beats = (
                self._garbled_beats + 1 if look.garbled and not look.reports else 0
            )
            self._flag_is_wrong = self._flag_is_wrong or self._is_written_off
            self._unclaimed_beats += 1
            if self._unclaimed_beats > BEATS_BEFORE_REWRITE and not beat.trouble:
                self._offer = None  # It is alive, so it must have found the ticket unsound.

    def _note_reports(self, slave: Slave, look: _Look, now: float) -> None:
        self._claimed = self._claimed or 0
        for entry in look.reports:
            self._report_offset, self._last_activity = entry.end, now
            self._claimed = max(self._claimed, entry.content.claimed)
            self._hungry = entry.content.hungry
            for record in judge(slave, entry.content, entry.offset):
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

    def _why_lost(self, slave: Slave, look: _Look, superseded: bool) -> str:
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
            pause = poll_interval(context.farm, quiet, STRANGER_POLL_SECONDS)
        elif slave.tickets or self._ready_turn != slave.last_ticket or self.dismissing:
            sources = "slaves", slaves.report_name(self.who.key)
            pause = poll_interval(context.farm, quiet, BUSY_POLL_SECONDS, *sources)
            pause = max(pause, context.shortest_pause)
        else:
            pause = slaves.BEAT_SECONDS
        due = now + context.host.jitter(pause)
        self.next_look = min(self.next_look, due, self._next_beat or due)
