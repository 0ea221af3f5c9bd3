"""A slave on this machine: what it offers, and its life from finding the farm to leaving it."""

import logging
import os
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from fsdispatch.client.options import check_slots
from fsdispatch.client.signals import Signals
from fsdispatch.core.spec import Resources
from fsdispatch.errors import FarmError
from fsdispatch.share import locate, slave_logs, slaves
from fsdispatch.share.farm import SLAVE_ID, FarmFolder
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.slave.thread import SlaveThread
from fsdispatch.system import machine
from fsdispatch.system.background import start_in_background, started_by
from fsdispatch.system.host import Host
from fsdispatch.system.limits import check_room_for_slots

log = logging.getLogger("fsdispatch")
LOOK_SECONDS = 0.25
JOIN_SECONDS = 60.0
_WHY_IT_LEFT = {
    "quit": "it was told to quit",
    "idle": "there was no work for --idle-timeout",
    "wall time": "its wall time is up",
    "superseded": "a newer slave has taken its id",
}


class SlaveOptions(NamedTuple):
    """These say what a slave offers, and for how long. None offers all that this machine has."""

    slots: int | None = None
    tags: Sequence[str] = ()
    nice: int = 10
    id: str | None = None
    memory_mb: int | None = None
    gpus: int | None = None
    idle_timeout: float | None = None
    wall_time: float | None = None
    idle_load: float | None = None  # It rests while other programs use more cores than this.
    origin: str = ""

    def checked(self) -> Self:
        """Check options that come from Python, as click checks those that were typed."""
        amounts = self.memory_mb, self.gpus, self.nice, self.idle_timeout, self.wall_time
        if min(amount or 0 for amount in (*amounts, self.idle_load)) < 0:
            raise ValueError("No option of a slave may be negative.")
        check_slots(self.slots or 0)
        return self._replace(tags=[self.tags]) if isinstance(self.tags, str) else self

    def settings(self) -> SlaveSettings:
        """Check the options against this machine. The wall time counts from now."""
        gpus = machine.gpu_names(self.gpus)
        slots = machine.usable_cpus() if self.slots is None else self.slots
        check_room_for_slots(slots)
        if self.id is not None and not SLAVE_ID.fullmatch(self.id):
            raise FarmError("--id may have up to 40 letters, digits, - and _. Try --id 02.")
        if slots < 1:
            raise FarmError("A slave needs at least one slot. Give -j 1 or more.")
        settings = SlaveSettings(
            id=self.id,
            capacity=Resources(slots, self.memory_mb or machine.memory_mb(), len(gpus)),
            gpus=gpus,
            tags=tuple(tag.lower() for tag in self.tags),
            niceness=self.nice,
            idle_timeout_seconds=self.idle_timeout or None,
            deadline=None if self.wall_time is None else time.monotonic() + self.wall_time,
            origin=self.origin,
        )
        if self.idle_load:
            from fsdispatch.system.idle_detector import IdleDetector

            return settings._replace(why_resting=IdleDetector(self.idle_load).why_resting)
        return settings


def work(folder: FarmFolder, settings: SlaveSettings, signals: Signals) -> int:
    """Be a slave until it is time to leave, and return how many tasks it has run."""
    slave = SlaveThread(folder, settings)
    signals.on_signal = lambda: slave.stop(at_once=signals.aborted)
    signals.is_in_grace = slave.is_in_grace
    slave.start()
    try:
        while slave.is_alive() and not signals.interrupted:
            slave.join(0.5)
    except KeyboardInterrupt:
        slave.stop(at_once=True)
        slave.join()
        raise
    if signals.interrupted:
        signals.on_signal()
        if slave.is_alive() and not signals.aborted:
            log.info("Finishing the running tasks. Ctrl-C again to hand them back now.")
    slave.join()
    slave.check()
    count = slave.tasks_run
    if slave.loop:
        why = _WHY_IT_LEFT.get(slave.loop.ending or "", "it was stopped")
        tasks = f"{count:,} task{'s' * (count != 1)}"
        log.info("Slave %s has left after %s: %s.", slave.loop.who.id, tasks, why)
    return count


def missing_farm(named: str | None) -> str:
    """Say where a farm was looked for in vain. Return "" if there is one."""
    root = locate.locate(named)
    if root and locate.is_farm(root):
        return ""
    locate.check_could_become_farm(root or "")
    return root or " or ".join(locate.DEFAULT_ROOTS)


def await_farm(named: str | None, signals: Signals, patience: float | None) -> None:
    """Wait until the farm appears, the patience runs out or a signal comes."""
    deadline = time.monotonic() + (patience or float("inf"))
    if where := missing_farm(named):
        log.info("Waiting for a farm at %s. Is the share mounted?", where)
        while missing_farm(named) and not signals.interrupted and time.monotonic() < deadline:
            time.sleep(LOOK_SECONDS)


class DetachedSlave:
    """A detached slave runs in a process of its own, which outlives this one.

    Its log goes into the farm, or to a temporary file if there is no farm yet.
    """

    def __init__(self, argv: list[str], folder: FarmFolder | None) -> None:
        import tempfile

        self._folder, self._host = folder, Host()
        self._earlier = set(slaves.newest_incarnations(folder).values()) if folder else set()
        if folder:
            host = self._host
            self.log_path, file = slave_logs.create_log(folder, host.process.host, host.new_token())
        else:
            descriptor, self.log_path = tempfile.mkstemp(".log", "fsdispatch-")
            file = os.fdopen(descriptor, "wb")
        with file:
            self.process: subprocess.Popen[bytes] = start_in_background(argv, file)

    def await_joining(self) -> tuple[str, int] | None:
        """Return the slave's id and process number, or None if it ends or is slow to join."""
        host, folder = self._host, self._folder
        deadline = host.now() + JOIN_SECONDS
        while folder:
            for who in set(slaves.newest_incarnations(folder).values()) - self._earlier:
                beat = slaves.read_first_beat(folder, who.key)
                process = beat.profile.process if beat else None
                if process and host.is_local(process) and started_by(self.process, process.pid):
                    return who.id, process.pid
            if self.process.poll() is not None or host.now() > deadline:
                break
            host.sleep(0.1)
        return None

    def read_log(self) -> str:
        return slave_logs.read_log(self.log_path)
