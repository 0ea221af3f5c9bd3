"""The work of one term. Each step looks, decides, commits, and only then acts."""

from collections.abc import Callable
from contextlib import suppress

from fsdispatch.core import health
from fsdispatch.core.heartbeat_timer import HeartbeatTimer
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import MasterBeat, Role
from fsdispatch.core.records import Noted, TermEnded
from fsdispatch.core.scheduler import Scheduler
from fsdispatch.master.election import MasterLease, MasterSettings
from fsdispatch.master.io_pool import IoPool
from fsdispatch.master.publisher import Publisher
from fsdispatch.master.requests import RequestReader
from fsdispatch.master.shared import MasterContext
from fsdispatch.master.slave_links import SlaveLinks
from fsdispatch.master.state_writer import StateWriter
from fsdispatch.share import masters
from fsdispatch.share.disk import reserved_bytes
from fsdispatch.share.farm import FORMAT, FarmFolder
from fsdispatch.system.host import Host

LOCAL_HORIZON_SECONDS = 0.25
SHARE_HORIZON_SECONDS = 1.5
REPLAN_SECONDS = 0.1
CHECK_SECONDS = 1.0
RETRY_SECONDS = 0.25


class MasterLoop:
    def __init__(
        self,
        farm: FarmFolder,
        host: Host,
        settings: MasterSettings,
        master_lease: MasterLease,
        io_pool: IoPool,
        wake: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._master_lease = master_lease
        self._timer = HeartbeatTimer()
        self._timer.observe(0, host.now())  # An outage may begin while the ledger is read.
        self._state_writer = state_writer = StateWriter(
            farm, host, master_lease.ledger, settings.role
        )
        self._context = MasterContext(
            farm, host, state_writer, io_pool, settings.lease_seconds, self._timer
        )
        self._context.listener, self._wake = self.hear, wake
        self.state = self._state_writer.state
        self.request_reader = RequestReader(self._context)
        self.slave_links = SlaveLinks(self._context)
        self.publisher = Publisher(self._context, master_lease.ledger)
        horizon = LOCAL_HORIZON_SECONDS if farm.disk.local else SHARE_HORIZON_SECONDS
        self._scheduler = Scheduler(self.state, horizon, self._serves)
        self._is_serving = settings.role != Role.LEDGER_ONLY
        self._beats = 0
        self._next_beat = self._next_plan = self._next_check = 0.0
        self._set_aside: set[tuple[int, str]] = set()

    def is_finished(self, own_feed: str, serial: int) -> bool:
        """Say whether every job has ended, and only the master's own client might add to one."""
        return (
            self._state_writer.is_committed
            and self.request_reader.is_caught_up
            and self.state.last_answered(own_feed) >= serial
            and self.request_reader.job_clients <= {own_feed}
            and self.state.all_have_ended
        )

    @property
    def is_at_rest(self) -> bool:
        """Say whether stopping would leave no order undelivered and no result half published."""
        return (
            self._state_writer.is_committed
            and not self.publisher.is_busy
            and self.slave_links.is_at_rest
        )

    @property
    def has_published_all(self) -> bool:
        jobs = self.state.active.values()
        return self.request_reader.is_caught_up and not any(job.unpublished for job in jobs)

    def hear(self, name: str) -> None:
        """Take note that a file has changed. Any thread may call it."""
        if name.startswith(("inbox/", "feeds/")):
            self.request_reader.hear(name)
        elif not self.slave_links.hear(name):
            return
        self._wake()

    def step(self) -> float:
        """Do what is due, and return how long the caller may sleep. It raises DeposedError."""
        context, state_writer = self._context, self._state_writer
        now = self.state.now = context.host.now()
        try:
            if now >= self._next_beat:
                self._beat(now)
            state_writer.commit()  # If the last one failed, take on nothing more.
            context.io_pool.finish()
            if now >= self._next_check:
                self._check_farm(now)
            self.slave_links.look(now)
            # A command that is typed again must not be told that dead tasks are still running.
            if not self.slave_links.has_dead_slaves(now):
                self.request_reader.look(now)
            if context.replan or not state_writer.is_committed or now >= self._next_plan:
                context.replan, self._next_plan = False, now + REPLAN_SECONDS
                for record in self._scheduler.plan(self.slave_links.ready_slaves()):
                    state_writer.add(record)
                self._next_plan = min(self._next_plan, self._scheduler.next_start)
            state_writer.commit()
        except OSError as error:
            with suppress(OSError):  # `clean` removes the files of a master that was deposed.
                self._master_lease.ledger.check_term()
            context.trouble(error)
            return RETRY_SECONDS
        self.slave_links.act(now)
        self.request_reader.act()
        self.publisher.act(now)
        due = min(self._next_beat, self.slave_links.next_look, self.request_reader.next_look)
        return min(due, self._next_plan if self.state.active else due) - context.host.now()

    def stop_serving(self) -> None:
        self._is_serving = False

    def resign(self, *, finished: bool) -> None:
        """End the term in good order."""
        self.publisher.await_writes()  # The commit then shows whether they came in time.
        with suppress(OSError):
            self._state_writer.add(TermEnded(finished=finished))
            self._state_writer.commit()
        self._master_lease.heartbeat.close()
        masters.remove_heartbeat(self._context.farm, self._context.term)

    def close(self) -> None:
        self.slave_links.close()

    def _serves(self, job: JobState) -> bool:
        ahead = health.jobs_ahead(self.state, job)
        is_next = all(self._is_abandoned(other) and not other.running for other in ahead)
        return self._is_serving and is_next and not self._is_abandoned(job)

    def _is_abandoned(self, job: JobState) -> bool:
        """Say whether this is an embedded master, and the job an interrupted command's."""
        if self._settings.role != Role.EMBEDDED:
            return False
        return job.spec.attached and self.request_reader.present.isdisjoint(job.feeds)

    def _beat(self, now: float) -> None:
        settings, host = self._settings, self._context.host
        self._next_beat = now + masters.BEAT_SECONDS
        self._beats += 1
        load = self.state.load()
        beat = MasterBeat(
            self._beats, host.process, settings.role, settings.lease_seconds, load, FORMAT
        )
        self._master_lease.heartbeat.write(beat)
        self._timer.observe(self._beats, host.now())

    def _check_farm(self, now: float) -> None:
        self._next_check = now + CHECK_SECONDS
        self._master_lease.ledger.check_term()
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
            self._state_writer.add(Noted(kind="low_space", text=text))
        elif self.state.low_space and free >= floor * 5 // 4:
            self._state_writer.add(
                Noted(kind="space_freed", text="there is room on the share again")
            )

    def _note_sick_slaves(self) -> None:
        state, now_aside = self.state, set()
        for job in state.active.values():
            for key in list(job.scores):
                slave = state.live.get(key)
                if slave and (reason := health.set_aside(state, job, slave)):
                    now_aside.add((job.number, key))
                    if (job.number, key) not in self._set_aside:
                        self._state_writer.warn(
                            f"slave {slave.id} on {slave.profile.process.host} is set aside from "
                            f"job {job.number}, because every task fails there: {reason}"
                        )
        self._set_aside = now_aside
