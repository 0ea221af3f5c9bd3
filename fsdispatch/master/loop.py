"""One master's term. Each step looks, decides, commits, and only then acts."""

from collections.abc import Callable
from contextlib import suppress

from fsdispatch.core import health
from fsdispatch.core.job import Job
from fsdispatch.core.messages import MasterBeat
from fsdispatch.core.records import Noted, TermEnded
from fsdispatch.core.scheduler import Scheduler
from fsdispatch.core.silence import Silence
from fsdispatch.master.context import Context
from fsdispatch.master.election import MasterSettings, Seat
from fsdispatch.master.errands import Errands
from fsdispatch.master.intake import Intake
from fsdispatch.master.journal import Journal
from fsdispatch.master.publisher import Publisher
from fsdispatch.master.roster import Roster
from fsdispatch.share import masters
from fsdispatch.share.disk import reserved_bytes
from fsdispatch.share.farm import Farm
from fsdispatch.system.host import Host

LOCAL_HORIZON_SECONDS = 0.25
SHARE_HORIZON_SECONDS = 1.5
REPLAN_SECONDS = 0.1
CHORE_SECONDS = 1.0
RETRY_SECONDS = 0.25


class MasterLoop:
    def __init__(
        self,
        farm: Farm,
        host: Host,
        settings: MasterSettings,
        seat: Seat,
        errands: Errands,
        wake: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._seat = seat
        self._silence = Silence()
        self._silence.observe(0, host.now())  # An outage may begin while the ledger is read.
        self._journal = journal = Journal(farm, host, seat.ledger, settings.role)
        self._context = Context(farm, host, journal, errands, settings.lease_seconds, self._silence)
        self._context.listener, self._wake = self.hear, wake
        self.state = self._journal.state
        self.intake = Intake(self._context)
        self.roster = Roster(self._context)
        self.publisher = Publisher(self._context, seat.ledger)
        horizon = LOCAL_HORIZON_SECONDS if farm.disk.local else SHARE_HORIZON_SECONDS
        self._scheduler = Scheduler(self.state, horizon, self._serves)
        self._is_serving = settings.role != "clerk"
        self._beats = 0
        self._next_beat = self._next_plan = self._next_chores = 0.0
        self._set_aside: set[tuple[int, str]] = set()

    def is_finished(self, own_feed: str, serial: int) -> bool:
        """Every job has ended, and no client but the master's own might still add to one."""
        return (
            self._journal.is_committed
            and self.intake.is_caught_up
            and self.state.last_answered(own_feed) >= serial
            and self.intake.job_clients <= {own_feed}
            and self.state.all_have_ended
        )

    @property
    def is_at_rest(self) -> bool:
        """Stopping now would leave no order undelivered and no result half published."""
        return self._journal.is_committed and not self.publisher.is_busy and self.roster.is_at_rest

    @property
    def has_published_all(self) -> bool:
        jobs = self.state.active.values()
        return self.intake.is_caught_up and not any(job.unpublished for job in jobs)

    def hear(self, name: str) -> None:
        """A file has changed. Any thread may call it."""
        if name.startswith(("inbox/", "feeds/")):
            self.intake.hear(name)
        elif not self.roster.hear(name):
            return
        self._wake()

    def step(self) -> float:
        """Returns how long the caller may sleep. Raises DeposedError."""
        context, journal = self._context, self._journal
        now = self.state.now = context.host.now()
        try:
            if now >= self._next_beat:
                self._beat(now)
            journal.commit()  # If the last one failed, take on nothing more.
            context.errands.finish()
            if now >= self._next_chores:
                self._do_chores(now)
            self.roster.look(now)
            self.intake.look(now)
            if context.replan or not journal.is_committed or now >= self._next_plan:
                context.replan, self._next_plan = False, now + REPLAN_SECONDS
                for record in self._scheduler.plan(self.roster.openings()):
                    journal.add(record)
            journal.commit()
        except OSError as error:
            with suppress(OSError):  # `clean` removes the files of a master that was deposed.
                self._seat.ledger.check_term()
            context.trouble(error)
            return RETRY_SECONDS
        self.roster.act(now)
        self.intake.act()
        self.publisher.act(now)
        due = min(self._next_beat, self.roster.next_look, self.intake.next_look)
        return min(due, self._next_plan if self.state.active else due) - context.host.now()

    def stop_serving(self) -> None:
        self._is_serving = False

    def resign(self, *, finished: bool) -> None:
        """End the term in good order."""
        self.publisher.await_writes()  # So that the commit shows whether they came in time.
        with suppress(OSError):
            self._journal.add(TermEnded(finished=finished))
            self._journal.commit()
        self._seat.heartbeat.close()
        masters.remove_heartbeat(self._context.farm, self._context.term)

    def close(self) -> None:
        self.roster.close()

    def _serves(self, job: Job) -> bool:
        ahead = health.jobs_ahead(self.state, job)
        is_next = all(self._is_forsaken(other) and not other.lanes for other in ahead)
        return self._is_serving and is_next and not self._is_forsaken(job)

    def _is_forsaken(self, job: Job) -> bool:
        """A guest must not revive another command that was interrupted."""
        is_guest = self._settings.role == "guest"
        return is_guest and job.spec.attached and self.intake.present.isdisjoint(job.feeds)

    def _beat(self, now: float) -> None:
        settings, host = self._settings, self._context.host
        self._next_beat = now + masters.BEAT_SECONDS
        self._beats += 1
        load = self.state.load()
        beat = MasterBeat(self._beats, host.process, settings.role, settings.lease_seconds, load)
        self._seat.heartbeat.write(beat)
        self._silence.observe(self._beats, host.now())

    def _do_chores(self, now: float) -> None:
        self._next_chores = now + CHORE_SECONDS
        self._seat.ledger.check_term()
        self._check_space()
        self._note_sick_slaves()

    def _check_space(self) -> None:
        farm = self._context.farm
        free, total = farm.disk.space(farm.root)
        floor = reserved_bytes(total)
        if not self.state.low_space and free < floor:
            text = (
                f"dispatch is paused: only {free >> 20} MB are free on the share. "
                "It goes on by itself when there is room"
            )
            self._journal.add(Noted(kind="low_space", text=text))
        elif self.state.low_space and free >= floor * 5 // 4:
            self._journal.add(Noted(kind="space_freed", text="there is room on the share again"))

    def _note_sick_slaves(self) -> None:
        state, now_aside = self.state, set()
        for job in state.active.values():
            for key in list(job.stints):
                slave = state.live.get(key)
                if slave and (reason := health.set_aside(state, job, slave)):
                    now_aside.add((job.number, key))
                    if (job.number, key) not in self._set_aside:
                        self._journal.warn(
                            f"slave {slave.id} on {slave.profile.process.host} is set aside from "
                            f"job {job.number}, because every task fails there: {reason}"
                        )
        self._set_aside = now_aside
