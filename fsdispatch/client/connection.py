"""This process's part in a farm: a session, and the master and slave that may run beside it.

Every client starts its master here, and does all its waiting here.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from fsdispatch.client.enclosing_task import enclosing_task
from fsdispatch.client.local_slave import SlaveOptions
from fsdispatch.client.signals import Signals
from fsdispatch.client.status import why_stuck
from fsdispatch.core import health
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Request, Role
from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.master.election import DEFAULT_LEASE_SECONDS, MasterSettings
from fsdispatch.master.thread import MasterThread
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.locate import explained
from fsdispatch.share.session import Session
from fsdispatch.slave.thread import SlaveThread

T = TypeVar("T")
log = logging.getLogger("fsdispatch")
TICK_SECONDS = 0.1
STUCK_SECONDS = 2.0
DELIVERY_SECONDS = 10.0


class Interrupted(Exception):
    """The user has asked the command to stop, with Ctrl-C or another signal."""


class Connection:
    """A connection owns a session, and the master and slave that run beside it in this process.

    With `slots`, a slave of that size works here on this connection's job alone.
    A private farm is one that no other slave can join.
    """

    def __init__(self, session: Session, slots: int = 0, *, is_private: bool = False) -> None:
        self.session = session
        self.folder = session.farm
        self.slots = slots
        self.is_private = is_private
        self.signals = Signals()
        self.master: MasterThread | None = None
        self.slave: SlaveThread | None = None
        self.followed: dict[int, None] = {}  # These are job numbers, in the order they came.
        self.say: Callable[[str], None] = log.info
        self.start_workflow: Callable[[FarmFolder, int], None] | None = None  # `Farm` sets it.
        self.waits_for_jobs = True  # It is false for a client that only sends requests.
        self.warns_if_stuck = True
        self._task = enclosing_task(self.folder)
        self._slave_lock = threading.Lock()
        self._is_closed = False
        self._role = Role.LEDGER_ONLY
        self._starter: threading.Thread | None = None
        self._stuck_since: float | None = None
        self._next_stuck_check = 0.0
        self._last_warning = ""

    def start(self) -> None:
        """Start the slave, the session, and a master that serves whenever no other does."""
        if self.slots:
            options = SlaveOptions(self.slots, self._task.slave.tags if self._task else ())
            self.start_slave(options._replace(nice=0) if self.is_private else options)
        self.start_master(Role.EMBEDDED)
        self.session.start()
        if not self.is_private:
            self.session.watch_ledger()

    def start_master(
        self, role: Role, lease: float = DEFAULT_LEASE_SECONDS, *, standby: bool = True
    ) -> MasterThread:
        """Start a master, which with `standby` waits for its turn if another one is up."""
        self.master = MasterThread(self.folder, MasterSettings(role, lease, standby))
        self.master.start()
        self._role = role
        if role != Role.LEDGER_ONLY:
            self.session.after_step = self._start_due_jobs
        return self.master

    def _start_due_jobs(self) -> None:
        """As the master, start the jobs that ran after others and whose commands have left."""
        master, state = self.master, self.session.state
        if not (master and master.loop) or (self._starter and self._starter.is_alive()):
            return
        for job in filter(state.is_due_to_start, state.active.values()):
            has_left = master.loop.request_reader.present.isdisjoint(job.feeds)
            if not job.spec.attached or (has_left and self._role == Role.DEDICATED):
                from fsdispatch.client.late_start import start_for_submitter

                start = self.start_workflow if job.spec.is_workflow else start_for_submitter
                self._starter = threading.Thread(
                    target=start, args=(self.folder, job.number), daemon=True
                )
                self._starter.start()
                return

    def start_slave(self, options: SlaveOptions) -> None:
        """Start a slave for this connection's job alone, unless it has one already."""
        with self._slave_lock:
            if self.slave is None and not self._is_closed:
                settings = options.settings()._replace(only_for=self.session.feed.name)
                self.slave = SlaveThread(self.folder, settings)
                self.slave.start()

    def close(self, *, finished: bool = False, dismiss_slaves: bool = False) -> None:
        """Stop all the threads. Tasks that run here are killed and handed back.

        `finished` records that every job has ended, which lets standby masters leave too.
        """
        with self._slave_lock:
            if self._is_closed:
                return
            self._is_closed = True
        self.session.say_goodbye()
        if self.slave:
            self.slave.stop(at_once=True)
            self.slave.join()
            self.slave = None  # Its last pipes close with it, and this object may live on.
        if self.master:
            self.master.stop(finished=finished, dismiss_slaves=dismiss_slaves)
            self.master.join()
        self.session.close()

    def jobs(self) -> list[JobState]:
        """Return the session's own job and the followed ones. Hold the session's lock."""
        state, own = self.session.state, self.session.job
        if own:
            self.followed[own.number] = None
        return [state.jobs[number] for number in self.followed if number in state.jobs]

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for a condition on the state, which is tested with the session's lock held.

        It returns False after `timeout` seconds, and raises Interrupted after a signal.
        """

        def is_met() -> object:
            with self.session.changed:
                if met := condition():
                    return met
            if self.signals.interrupted:
                raise Interrupted
            return False

        return self.poll(is_met, timeout)

    def poll(self, is_done: Callable[[], object], timeout: float | None = None) -> bool:
        """Call `is_done` on each piece of news, with no lock held, until it returns true."""
        session = self.session
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            seen = session.updates
            done = is_done()
            self.check()
            left = deadline - time.monotonic()
            if done or left <= 0:
                return bool(done)
            self.lend_slot()
            if self.waits_for_jobs and self.warns_if_stuck:
                self.warn_if_stuck()
            session.await_update(seen, min(TICK_SECONDS, left))

    def ask(self, *requests: Request) -> None:
        """Send requests, and wait until the ledger has answered all that were sent so far."""
        serial = self.session.send(*requests)
        self.wait(lambda: self.session.is_answered(serial))

    def deliver(self) -> bool:
        """Have the requests entered in the ledger, by a master here if no other is up.

        False means that no master has answered, and that they are stored for the next one.
        """
        session, feed = self.session, self.session.feed
        if not session.wait_until(lambda: feed.is_flushed, 0.5) and session.trouble:
            raise explained(session.trouble, self.folder.root)
        master = self.start_master(Role.LEDGER_ONLY)
        try:
            answered = None
            while answered != (answered := session.state.last_answered(feed.name)):
                if self.wait(session.is_answered, DELIVERY_SECONDS):
                    if feed.is_closed:
                        self.wait(lambda: session.state.feeds[feed.name].closed, 1)
                    return True
            return False
        finally:
            master.stop()
            master.join()
            self.master = None

    def check(self) -> None:
        """Raise the error that has ended one of the threads, or the master's refusal."""
        for thread in filter(None, (self.session, self.master, self.slave)):
            thread.check()
        self.session.check_refusal()

    def lend_slot(self) -> None:
        """Inside a task of this farm, run the awaited job in the task's own slot."""
        task, session = self._task, self.session
        if task is None or not self.waits_for_jobs:
            return
        with session.changed:
            awaited = [job for job in self.jobs() if job.tasks.unfinished]
            for job in awaited:
                task._replace(cpus=self.slots or task.cpus).check_can_wait_for(session.state, job)
        if awaited:
            self.start_slave(SlaveOptions(task.cpus, task.slave.tags, nice=0))

    def warn_if_stuck(self) -> None:
        """Say once why the jobs cannot go on. In a private farm, a lack of slaves is an error."""
        now, slave = time.monotonic(), self.slave
        if now < self._next_stuck_check:  # It is called on each piece of news.
            return
        self._next_stuck_check = now + TICK_SECONDS
        with self.session.changed:
            state, jobs = self.session.state, self.jobs()
            is_joining = slave and not (slave.loop and slave.loop.who.key in state.slaves)
            why = "" if is_joining else why_stuck(state, jobs)
            lack = why and self.is_private and health.lack_of_slaves(state, jobs[0])
        self._stuck_since = (self._stuck_since or now) if why else None
        if now - (self._stuck_since or now) > STUCK_SECONDS:
            if lack and slave:
                raise FarmError(f"The tasks cannot run on this machine: {lack}.")
            if why != self._last_warning:
                self._last_warning = why
                log.warning("%s", why)


def watch_farm(
    folder: FarmFolder,
    look: Callable[[State], T | None],
    seconds: float,
    signals: Signals | None = None,
) -> T:
    """Call `look` on the farm's state at intervals, and return its first answer that is not None.

    It writes nothing to the farm. As every wait does, it raises Interrupted after a signal.
    """
    session = Session(folder, read_only=True)
    with closing(Connection(session)) as connection:
        connection.waits_for_jobs = False
        connection.signals = signals or connection.signals
        session.start()
        connection.wait(lambda: session.has_caught_up)
        while True:
            with session.changed:
                if session.has_caught_up and (answer := look(session.state)) is not None:
                    return answer
            connection.wait(lambda: False, seconds)
