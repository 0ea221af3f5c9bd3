"""An Executor's threads: its session, a master in waiting, and perhaps a slave."""

import shutil
import tempfile
from contextlib import suppress
from glob import escape, glob

from fsdispatch.api.session import SharedSession
from fsdispatch.core.spec import Resources
from fsdispatch.errors import FarmError
from fsdispatch.master.election import MasterSettings
from fsdispatch.service.master import MasterService
from fsdispatch.service.slave import SlaveService
from fsdispatch.share import masters, opening
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.system import machine
from fsdispatch.system.host import Host

PRIVATE_PREFIX = "fsdispatch-farm-"


class Connection:
    def __init__(
        self, root: str | None, slots: int | None, key_file: str | None, *, must_exist: bool
    ) -> None:
        self.is_private = root is None
        if root is None:
            _remove_dead_private_farms()
            root, slots = tempfile.mkdtemp(prefix=PRIVATE_PREFIX), slots or machine.usable_cpus()
        self._root = root
        try:
            self.farm = (opening.open_farm if must_exist else opening.open_or_create)(
                root, key_file
            )
            opening.check_trust(self.farm, pointed_at=True)  # Results are unpickled here.
            self.session = SharedSession(self.farm)
        except (OSError, FarmError) as error:
            self._remove_if_private()
            raise opening.explained(error, root) if isinstance(error, OSError) else error from None
        self._master = MasterService(self.farm, MasterSettings("guest", standby=True))
        self.slots = slots or 0
        self._slave = None
        if slots:
            gpus = machine.gpu_names(None)
            capacity = Resources(slots, machine.memory_mb(), len(gpus))
            settings = SlaveSettings(capacity=capacity, gpus=gpus, only_for=self.session.feed.name)
            self._slave = SlaveService(self.farm, settings)

    def start(self) -> None:
        for service in filter(None, (self._slave, self._master, self.session)):
            service.start()
        if not self.is_private:
            self.session.watch_ledger()

    def check(self) -> None:
        self._master.check()
        if slave := self._slave:
            slave.check()

    def close(self) -> None:
        self.session.say_goodbye()
        if self._slave:
            self._slave.stop(at_once=True)
            self._slave.join()
            self._slave = None  # Its last pipes close with it, and futures may outlive us.
        self._master.stop()
        self._master.join()
        self.session.close()
        self._remove_if_private()

    def _remove_if_private(self) -> None:
        if self.is_private:
            shutil.rmtree(self._root, ignore_errors=True)


def _remove_dead_private_farms() -> None:
    """A client that was killed could not remove its own."""
    for root in glob(f"{escape(tempfile.gettempdir())}/{PRIVATE_PREFIX}*"):
        with suppress(OSError, FarmError):
            farm = opening.open_farm(root)
            opening.check_trust(farm, pointed_at=False)
            beat = masters.look_for_master(farm)[2]
            if beat and beat.role == "guest" and Host().is_proven_dead(beat.process):
                shutil.rmtree(root)
