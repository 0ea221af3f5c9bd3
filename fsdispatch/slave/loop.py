"""One incarnation of a slave: flag, tickets, report and heartbeat.

Any call on the share may fail, and may have happened all the same. So each part of a step keeps
what it has to write until that has succeeded, and is simply tried again on a later step.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Literal, NamedTuple

from fsdispatch.core import ranges
from fsdispatch.core.messages import Presence, Profile, Report, Returned, SlaveBeat, Ticket
from fsdispatch.core.spec import Resources
from fsdispatch.errors import FarmError
from fsdispatch.share import checkpoints, slaves
from fsdispatch.share.farm import FORMAT, OWN_MASTER, FarmFolder
from fsdispatch.share.flags import QUIT, READY, Flag, flag_name
from fsdispatch.share.packs import Store
from fsdispatch.share.polling import poll_interval
from fsdispatch.slave.join import JoinedSlave
from fsdispatch.slave.result_writer import ResultWriter
from fsdispatch.slave.slot_pool import SlotPool
from fsdispatch.slave.task_queue import Assignment, TaskQueue
from fsdispatch.slave.tickets import assignment_for, read_items
from fsdispatch.slot.protocol import Update
from fsdispatch.system.host import Host

log = logging.getLogger("fsdispatch")

IDLE_POLL_SECONDS = 0.5
RETRY_SECONDS = 0.25
BEATS_PER_CHECK = 10
LOCAL_REPORT_SECONDS = 0.1
SHARE_REPORT_SECONDS = 0.5
WALL_TIME_MARGIN_SECONDS = 5.0
GRACE_SHARE = 0.1  # The tasks' grace takes at most this part of a slave's wall time.
KILL_SECONDS = 1.0  # A slot has this long to kill its task once the grace is over.
NO_HOLD_SECONDS = 30.0  # This close to the wall time, a filter's answers are proven at once.
INPUT_LOST = "the farm's copy of its input is damaged or altered. Submit the job again"

Ending = Literal["quit", "idle", "stopped", "wall time", "rejoin", "superseded"]


class SlaveSettings(NamedTuple):
    id: str | None = None
    capacity: Resources = Resources()
    gpus: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    niceness: int = 10
    idle_timeout_seconds: float | None = None
    deadline: float | None = None  # Its wall time ends then, on the monotonic clock.
    origin: str = ""
    only_for: str = ""
    why_resting: Callable[[], str] = lambda: ""  # It is asked once a heartbeat.


class SlaveLoop:
    def __init__(
        self,
        farm: FarmFolder,
        host: Host,
        settings: SlaveSettings,
        joined: JoinedSlave,
        slot_pool: SlotPool,
    ) -> None:
        self.who, self._report, self._heartbeat, self._flag = joined
        self.ending: Ending | None = None  # It is set once the slave is leaving.
        self.has_left = False
        self.tasks_run = 0
        self._farm, self._host, self._settings, self._slot_pool = farm, host, settings, slot_pool
        self._profile = Profile(
            process=host.process,
            nonce=host.new_token(),
            capacity=settings.capacity,
            tags=settings.tags,
            origin=settings.origin,
            only_for=settings.only_for,
            format=FORMAT,
        )
        self._task_queue = TaskQueue(slot_pool, settings.capacity, settings.gpus)
        self._result_writer = ResultWriter(farm, self.who.key)
        self._store = Store(farm, frames_kept=4)
        self._flag.listener = self.hear
        self._claimed = 0
        self._ticket_names: dict[int, str] = {}
        self._unopened: list[Assignment] = []
        self._reported: tuple[int, Presence] = (0, "serving")
        self._hungry: list[int] = []  # The last report named these jobs.
        self._said_ready = False
        self._garbled_looks = 0
        self._aborted = False
        self._stop_by: float | None = None  # The running tasks must be gone by this time.
        self._joined_at = host.now()
        self._resting = ""
        self._troubles: dict[str, str] = {}
        self._beats = 0
        self._last_activity = self._last_work = self._next_look = self._next_beat = host.now()
        self._try(self._beat, host.now())

    def hear(self, name: str) -> None:
        """Take note that a file has changed. Any thread may call it."""
        if name == flag_name(self.who.id) or name.startswith(f"tickets/{self.who.id}/"):
            self._next_look, self._last_activity = 0.0, self._host.now()
            self._slot_pool.wake()

    def leave(self, ending: Ending) -> None:
        """Finish the running tasks and go. Any thread may call it."""
        if self.ending is None:
            self.ending, self._next_beat = ending, 0.0
        self._slot_pool.wake()

    def stop(self, ending: Ending) -> None:
        """Give the running tasks their grace, hand them back and go. Any thread may call it."""
        if self._stop_by is None:
            by = min(self._host.now() + self._task_queue.grace_seconds, self._wall_time_end)
            self._stop_by = by
            self.leave(ending)
            self._slot_pool.stop_tasks(by)

    def abort(self, ending: Ending) -> None:
        """Kill the running tasks, hand them back and go. Any thread may call it."""
        self._aborted = True
        self._slot_pool.dismiss()
        self.leave(ending)

    @property
    def is_in_grace(self) -> bool:
        return not self._aborted and self._slot_pool.is_in_grace

    @property
    def is_listening(self) -> bool:
        return not self._result_writer.is_full

    def step(self, updates: list[tuple[int, Update | None]]) -> float:
        """Do what is due, and return how long the caller may wait for the slots."""
        now, task_queue = self._host.now(), self._task_queue
        for slot, update in updates:
            if (update or not self._aborted) and (stored := task_queue.absorb(slot, update, now)):
                self._result_writer.add(*stored, now)
                self.tasks_run += len(stored[1].results.tasks)
        self._check_time_limits(now)
        self._start_tasks(now)
        self._try(self._report_results, now)
        if now >= self._next_look or (self._wants_work and not self._said_ready):
            self._try(self._check_flag, now)
        if self._unopened:
            self._try(self._open_tickets, now)
            self._start_tasks(now)
            if self._wants_work:
                self._try(self._check_flag, now)
        if self._reported != (self._claimed, self._presence) or task_queue.returned:
            self._try(self._report_results, now)
        self._retire_tickets()
        if now >= self._next_beat:
            self._try(self._beat, now)
            self._try(self._tidy, now)
            # A successor may die before it takes the flag. That is rare, and asking is slow on SMB.
            is_due = not self._beats % BEATS_PER_CHECK
            if is_due and slaves.has_successor(self._farm, self.who):
                self._yield_to_successor()
            if is_due or self._troubles:
                self._farm.require_not_deleted()
        if self._reported[1] == "left" and self._report.flushed == self._report.size:
            self.has_left = True
        due = min(self._next_look, self._next_beat)
        if self._result_writer.waiting_since is not None:
            due = min(due, self._result_writer.waiting_since + self._report_seconds)
        if self._troubles:
            return RETRY_SECONDS
        return 0.0 if self._unopened else due - self._host.now()

    def close(self) -> None:
        with suppress(OSError):
            self._heartbeat.write(SlaveBeat(self._beats + 1, self._profile, gone=True))
            flag = self._flag.read()
            if flag and flag.incarnation == self.who.number and flag.says != QUIT:
                self._flag.write(Flag(QUIT, self.who.number, self._claimed))
        for number in self._ticket_names:
            self._result_writer.discard(number)
        self._result_writer.close_packs(set())
        for file in (self._flag, self._heartbeat, self._report):
            file.close()

    @property
    def _wall_time_end(self) -> float:
        deadline = self._settings.deadline
        return inf if deadline is None else deadline - WALL_TIME_MARGIN_SECONDS

    @property
    def _wants_work(self) -> bool:
        if self.ending or self._resting or self._unopened:
            return False
        return self._task_queue.wants_work

    @property
    def _holds_work(self) -> bool:
        unstored = self._result_writer.waiting_since is not None
        return bool(self._task_queue.assignments or self._unopened) or unstored

    @property
    def _presence(self) -> Presence:
        if not self.ending:
            return "serving"
        return "leaving" if self._task_queue.is_busy or self._unopened else "left"

    @property
    def _report_seconds(self) -> float:
        return LOCAL_REPORT_SECONDS if self._farm.disk.local else SHARE_REPORT_SECONDS

    def _try(self, part: Callable[[float], None], now: float) -> None:
        try:
            part(now)
        except OSError as error:
            trouble = f"cannot use {error.filename or 'the share'}: {error.strerror}"
            if not self._troubles and self._farm.should_warn_of(error):
                log.warning("Slave %s %s. It keeps trying.", self.who.id, trouble)
            self._troubles[part.__name__] = trouble
        else:
            self._troubles.pop(part.__name__, None)

    def _check_time_limits(self, now: float) -> None:
        settings, end = self._settings, self._wall_time_end
        if settings.deadline is not None and self._stop_by is None:
            grace = min(self._task_queue.grace_seconds, GRACE_SHARE * (end - self._joined_at))
            if now > end - grace:
                self._task_queue.wall_time_end = end
                self.stop("wall time")
        if self._stop_by is not None and now > self._stop_by + KILL_SECONDS:
            self.abort(self.ending or "stopped")
        is_late = settings.deadline is not None and now > settings.deadline - NO_HOLD_SECONDS
        self._task_queue.may_hold = not (is_late or self.ending)
        limit = settings.idle_timeout_seconds
        if self._holds_work:
            self._last_work = now
        elif limit is not None and now - self._last_work >= limit:
            self.leave("idle")

    def _start_tasks(self, now: float) -> None:
        task_queue = self._task_queue
        if self._aborted:
            task_queue.abandon()
        elif self.ending or self._resting:
            for assignment in task_queue.assignments.values():
                task_queue.withdraw(assignment)
        else:
            task_queue.dispatch(now)

    def _check_flag(self, now: float) -> None:
        self._next_look = now + self._host.jitter(IDLE_POLL_SECONDS)
        flag, number = self._flag.read(), self.who.number
        self._garbled_looks = 0 if flag else self._garbled_looks + 1
        if flag and (flag.incarnation or 0) > number:
            self._yield_to_successor()
        elif flag and flag.tells_to_quit(number):
            if flag.rejoin:
                self.abort("rejoin")
                self.has_left = True
            self.leave("quit")
        elif flag and flag.incarnation == number and flag.turn > self._claimed:
            if not self._unopened:  # Its orders may concern that ticket.
                self._claim(flag, now)
        elif self._wants_work and (flag or self._garbled_looks > 1):
            ready = Flag(READY, number, self._claimed)
            if flag != ready:
                if self._said_ready:
                    self._flag.reopen()
                self._send_report()  # The master sizes the next ticket by what is left.
                self._flag.write(ready)
                self._last_activity = now
            self._said_ready = True
        if self._wants_work or self._task_queue.has_idle_core:
            quiet = now - self._last_activity
            pause = poll_interval(self._farm, quiet, IDLE_POLL_SECONDS, OWN_MASTER)
            if pause < IDLE_POLL_SECONDS:
                self._next_look = min(self._next_look, now + self._host.jitter(pause))

    def _yield_to_successor(self) -> None:
        self.abort("superseded")
        self.has_left = True

    def _claim(self, flag: Flag, now: float) -> None:
        ticket: Ticket | None = None
        with suppress(FarmError):
            ticket = slaves.claim_ticket(self._farm, self.who, flag.says)
        if ticket is None or (ticket.number, ticket.nonce) != (flag.turn, self._profile.nonce):
            return  # The master writes it again.
        self._claimed, self._said_ready, self._last_activity = ticket.number, False, now
        self._ticket_names[ticket.number] = flag.says
        for number, tasks in ticket.stop:
            self._task_queue.stop(number, tasks)
        for assignment in self._task_queue.assignments.values():
            if assignment.work.job in ticket.recall:
                self._task_queue.withdraw(assignment)
        if ticket.work:
            self._unopened.append(
                assignment_for(self._farm, self.who.key, ticket.number, ticket.work)
            )

    def _open_tickets(self, now: float) -> None:
        self._send_report(with_results=False)  # A task may take this machine down.
        while self._unopened:
            assignment = self._unopened[0]
            try:
                in_use = {each.work.token for each in self._task_queue.assignments.values()}
                self._result_writer.open_pack(assignment, in_use)
                checkpoints.refresh(self._farm, assignment.work)
                assignment.load(read_items(self._store, assignment.work))
                self._task_queue.add(assignment)
                if len(assignment.items) < ranges.count(assignment.work.tasks):
                    lost = set(ranges.each(assignment.work.tasks)) - assignment.items.keys()
                    self._result_writer.add(
                        assignment, assignment.failing(sorted(lost), INPUT_LOST), now
                    )
            except OSError as error:
                if self._farm.will_pass(error):
                    raise
                unable = f"cannot use {error.filename}: {error.strerror}"
                returned = Returned(assignment.number, assignment.work.tasks, unable=unable)
                self._task_queue.returned.append(returned)
            self._unopened.pop(0)

    def _report_results(self, now: float) -> None:
        result_writer = self._result_writer
        self._stop_tasks_whose_output_is_lost(now)
        result_writer.write_output_files(now, everything=False)
        since = result_writer.waiting_since
        pressing = result_writer.is_heavy or self._task_queue.has_idle_core or bool(self.ending)
        due = since is not None and (pressing or now - since >= self._report_seconds)
        self._send_report(with_results=due or bool(self._task_queue.returned))

    def _stop_tasks_whose_output_is_lost(self, now: float) -> None:
        for ticket, task, reason in self._result_writer.lost_outputs():
            assignment = self._task_queue.assignments.get(ticket)
            if assignment and task in assignment.items:
                self._task_queue.stop(ticket, [(task, task + 1)])
                self._result_writer.fail(assignment, task, reason, now)

    def _send_report(self, *, with_results: bool = True) -> None:
        presence = self._presence
        is_due = with_results or presence == "left"
        posted, finished = self._result_writer.store(self._host.now()) if is_due else ([], [])
        returned, self._task_queue.returned = self._task_queue.returned, []
        hungry = self._task_queue.hungry if self._wants_work else []
        is_news = self._reported != (self._claimed, presence) or hungry != self._hungry
        if posted or finished or returned or is_news:
            report = Report(self._claimed, presence, posted, finished, returned, hungry)
            self._report.add_line(report)
            self._reported, self._hungry = (self._claimed, presence), hungry
            self._last_activity = self._host.now()
        self._report.flush(durable=False)  # The ledger is what makes a result last.

    def _retire_tickets(self) -> None:
        self._task_queue.retire_finished()
        held = {*self._task_queue.assignments, *(each.number for each in self._unopened)}
        for number in self._ticket_names.keys() - held:
            self._result_writer.discard(number)
            slaves.discard_ticket(self._farm, self._ticket_names.pop(number))

    def _beat(self, now: float) -> None:
        self._next_beat = now + self._host.jitter(slaves.BEAT_SECONDS)
        self._beats += 1
        self._resting = self._settings.why_resting()
        deadline = self._settings.deadline
        beat = SlaveBeat(
            self._beats,
            self._profile,
            self._task_queue.running(now),
            trouble=next(iter(self._troubles.values()), ""),
            seconds_left=deadline and round(deadline - WALL_TIME_MARGIN_SECONDS - now),
            resting=self._resting,
            leaving=bool(self.ending),
        )
        self._heartbeat.write(beat)

    def _tidy(self, now: float) -> None:
        self._result_writer.write_output_files(now, everything=True)  # `show --follow` reads them.
        if not self._holds_work and now - self._last_work > slaves.BEAT_SECONDS:
            self._result_writer.close_packs(set())
            self._store.batch.cache_clear()
