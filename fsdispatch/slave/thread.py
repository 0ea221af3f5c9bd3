"""A slave as a thread."""

import logging

from fsdispatch.share import file_events
from fsdispatch.share.farm import FarmFolder
from fsdispatch.slave.join import JoinedSlave, join_farm
from fsdispatch.slave.loop import Ending, SlaveLoop, SlaveSettings
from fsdispatch.slave.slot_pool import SlotPool
from fsdispatch.system.host import Host
from fsdispatch.system.threads import BackgroundThread

log = logging.getLogger("fsdispatch")


class SlaveThread(BackgroundThread):
    def __init__(self, farm: FarmFolder, settings: SlaveSettings) -> None:
        super().__init__("slave")
        self.loop: SlaveLoop | None = None
        self.tasks_run = 0
        self._farm = farm
        self._settings = settings
        self._host = Host()
        self._aborted = False

    def stop(self, *, at_once: bool) -> None:
        """Ask the slave to leave. It never blocks, so a signal handler may call it."""
        self._aborted = self._aborted or at_once
        self.stopping.set()
        if loop := self.loop:
            (loop.stop if self._aborted else loop.leave)("stopped")

    def is_in_grace(self) -> bool:
        """Say whether a task that was told to stop may still be saving its state."""
        return self.loop is not None and self.loop.is_in_grace

    def serve(self) -> None:
        wanted = self._settings.id
        while True:
            # Slots start before any farm file is open, since a file that hangs would block that.
            slot_pool = SlotPool(self._settings.capacity.cpus, self._settings.niceness)
            try:
                joined = self.see_through(join_farm(self._farm, self._host, wanted))
                if joined is None or self._serve_incarnation(joined, slot_pool) != "rejoin":
                    return
            finally:
                slot_pool.close()
            log.warning("The master had given this slave up for lost, so it joins afresh.")
            wanted = joined.who.id

    def _serve_incarnation(self, joined: JoinedSlave, slot_pool: SlotPool) -> Ending | None:
        farm, settings = self._farm, self._settings
        loop = self.loop = SlaveLoop(farm, self._host, settings, joined, slot_pool)
        if self.stopping.is_set():
            self.stop(at_once=False)
        farm.listeners.append(loop.hear)
        slots = f"{settings.capacity.cpus} slot{'s' * (settings.capacity.cpus > 1)}"
        log.info("Slave %s is ready with %s on %s.", loop.who.id, slots, farm.root)
        # One that serves a single client nearly always has its master in the same process.
        # The flag is not watched: watchdog would wake every slave for every flag in its folder.
        unwatch = (
            None
            if settings.only_for
            else file_events.watch(farm, {f"tickets/{loop.who.id}": False})
        )
        try:
            pause = 0.0
            while not loop.has_left:
                pause = loop.step(slot_pool.wait(pause, listen=loop.is_listening))
        finally:
            slot_pool.dismiss()
            farm.listeners.remove(loop.hear)
            if unwatch:
                unwatch()
            loop.close()
            self.tasks_run += loop.tasks_run
        return loop.ending
