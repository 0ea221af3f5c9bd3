"""A slave as a thread."""

import logging

from fsdispatch.service.threads import Service
from fsdispatch.share import watching
from fsdispatch.share.farm import Farm
from fsdispatch.slave.crew import Crew
from fsdispatch.slave.enlisting import Enlistment, enlist
from fsdispatch.slave.loop import Ending, SlaveLoop, SlaveSettings
from fsdispatch.system.host import Host

log = logging.getLogger("fsdispatch")


class SlaveService(Service):
    def __init__(self, farm: Farm, settings: SlaveSettings) -> None:
        super().__init__("slave")
        self.loop: SlaveLoop | None = None
        self.tasks_run = 0
        self._farm = farm
        self._settings = settings
        self._host = Host()
        self._aborted = False

    def stop(self, *, at_once: bool) -> None:
        """Never blocks, so a signal handler may call it while the share hangs."""
        self._aborted = self._aborted or at_once
        self.stopping.set()
        if loop := self.loop:
            (loop.abort if self._aborted else loop.leave)("stopped")

    def serve(self) -> None:
        wanted = self._settings.id
        while True:
            # Before any farm file is open: starting a process blocks while one of those hangs.
            crew = Crew(self._settings.capacity.cpus, self._settings.niceness)
            try:
                enlistment = self.see_through(enlist(self._farm, self._host, wanted))
                if enlistment is None or self._serve_incarnation(enlistment, crew) != "rejoin":
                    return
            finally:
                crew.close()
            log.warning("The master had given this slave up for lost, so it joins afresh.")
            wanted = enlistment.who.id

    def _serve_incarnation(self, enlistment: Enlistment, crew: Crew) -> Ending | None:
        farm, settings = self._farm, self._settings
        loop = self.loop = SlaveLoop(farm, self._host, settings, enlistment, crew)
        if self.stopping.is_set():
            self.stop(at_once=False)
        farm.listeners.append(loop.hear)
        slots = f"{settings.capacity.cpus} slot{'s' * (settings.capacity.cpus > 1)}"
        log.info("Slave %s is ready with %s on %s.", loop.who.id, slots, farm.root)
        # One that serves a single client nearly always has its master in the same process.
        # Not the flag: watchdog would watch its folder, and wake every slave for every flag.
        unwatch = (
            None if settings.only_for else watching.watch(farm, {f"tickets/{loop.who.id}": False})
        )
        try:
            pause = 0.0
            while not loop.has_left:
                pause = loop.step(crew.wait(pause, listen=loop.is_listening))
        finally:
            crew.dismiss()
            farm.listeners.remove(loop.hear)
            if unwatch:
                unwatch()
            loop.close()
            self.tasks_run += loop.tasks_run
        return loop.ending
