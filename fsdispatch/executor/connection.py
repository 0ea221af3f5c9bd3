"""An Executor's farm, and its threads there: a session, a master in waiting, perhaps a slave."""

import os
import shutil
import tempfile
import threading
from contextlib import suppress
from glob import escape, glob
from operator import index

from fsdispatch.calls import PYTHON
from fsdispatch.calls.shared_session import SharedSession
from fsdispatch.client.enclosing_task import enclosing_task
from fsdispatch.core.job import JobState
from fsdispatch.core.lookup import job_named
from fsdispatch.core.messages import Control
from fsdispatch.core.spec import Resources
from fsdispatch.errors import FarmError
from fsdispatch.master.election import MasterSettings
from fsdispatch.master.thread import MasterThread
from fsdispatch.share import locate, masters
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.slave.thread import SlaveThread
from fsdispatch.system import machine
from fsdispatch.system.host import Host

StrPath = str | os.PathLike[str]
PRIVATE_PREFIX = "fsdispatch-farm-"


class Connection:
    def __init__(
        self,
        farm: StrPath | None,
        slots: int | None,
        key_file: StrPath | None,
        *,
        must_exist: bool = False,
    ) -> None:
        if isinstance(farm, int):
            raise TypeError(f"The first argument is a farm's folder. Write Executor(slots={farm}).")
        if slots is not None and index(slots) < (1 if farm is None else 0):
            raise ValueError("slots must be greater than 0.")
        key = None if key_file is None else os.fspath(key_file)
        self.is_private = farm is None
        if farm is None:
            _remove_dead_private_farms()
            farm, slots = tempfile.mkdtemp(prefix=PRIVATE_PREFIX), slots or machine.usable_cpus()
        self._root = root = os.fspath(farm)
        try:
            self.farm = (locate.open_farm if must_exist else locate.open_or_create)(root, key)
            locate.check_trust(self.farm, pointed_at=True)  # Results are unpickled here.
            self._task = enclosing_task(self.farm)
            self.session = SharedSession(self.farm)
        except (OSError, FarmError) as error:
            self._remove_if_private()
            raise locate.explained(error, root) if isinstance(error, OSError) else error from None
        self._master = MasterThread(self.farm, MasterSettings("guest", standby=True))
        self.slots = slots or 0
        self._slave = self._new_slave(slots) if slots else None
        self._slave_lock = threading.Lock()
        self._is_closed = False

    def start(self) -> None:
        for service in filter(None, (self._slave, self._master, self.session)):
            service.start()
        if not self.is_private:
            self.session.watch_ledger()

    def attach(self, name: str) -> JobState:
        """Make the newest Python job of this name the session's own."""
        session = self.session
        # Its answer comes after those to all that the first client left unanswered.
        serial = session.send(Control("attach"))
        while not session.await_answer(serial, 0.5):
            self.check()
        job = job_named(session.state, name)
        if job is None or job.promises is None:
            raise FarmError(f"The farm has no Python job called {name}. See `fsdispatch status`.")
        if job.spec.python != PYTHON:
            raise FarmError(
                f"Job {name} was made with Python {job.spec.python}, and this is {PYTHON}. "
                "Attach with the same version."
            )
        session.await_answer(session.send(Control("attach", job.number)))
        return job

    def check(self) -> None:
        self._master.check()
        if slave := self._slave:
            slave.check()

    def work_in_own_task(self) -> None:
        """A task that waits for its own farm lends its slot, since there may be no other."""
        task, session = self._task, self.session
        if task is None:
            return
        with session.changed:
            if session.job is None or not session.job.tasks.unfinished:
                return
            lent = task._replace(cpus=self.slots or task.cpus)
            lent.check_can_wait_for(session.state, session.job)
        with self._slave_lock:
            if self._slave is None and not self._is_closed:
                self._slave = self._new_slave(task.cpus)
                self._slave.start()

    def close(self) -> None:
        with self._slave_lock:
            self._is_closed = True
        self.session.say_goodbye()
        if self._slave:
            self._slave.stop(at_once=True)
            self._slave.join()
            self._slave = None  # Its last pipes close with it, and futures may outlive us.
        self._master.stop()
        self._master.join()
        self.session.close()
        self._remove_if_private()

    def _new_slave(self, slots: int) -> SlaveThread:
        gpus = machine.gpu_names(None)
        settings = SlaveSettings(
            capacity=Resources(slots, machine.memory_mb(), len(gpus)),
            gpus=gpus,
            tags=self._task.slave.tags if self._task else (),
            only_for=self.session.feed.name,
        )
        return SlaveThread(self.farm, settings)

    def _remove_if_private(self) -> None:
        if self.is_private:
            shutil.rmtree(self._root, ignore_errors=True)


def _remove_dead_private_farms() -> None:
    """A client that was killed could not remove its own."""
    for root in glob(f"{escape(tempfile.gettempdir())}/{PRIVATE_PREFIX}*"):
        with suppress(OSError, FarmError):
            farm = locate.open_farm(root)
            locate.check_trust(farm, pointed_at=False)
            beat = masters.look_for_master(farm)[2]
            if beat and beat.role == "guest" and Host().is_proven_dead(beat.process):
                shutil.rmtree(root)
