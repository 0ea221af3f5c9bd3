"""An Executor's threads: its session, a master in waiting, and perhaps a slave."""

import os
import shutil
import tempfile

from fsdispatch.core.spec import Resources
from fsdispatch.master.election import MasterSettings
from fsdispatch.service.master import MasterService
from fsdispatch.service.session import Session
from fsdispatch.service.slave import SlaveService
from fsdispatch.share import opening
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.system import machine


class Connection:
    def __init__(
        self, root: str | None, slots: int | None, key_file: str | None, *, must_exist: bool
    ) -> None:
        self.is_private = root is None
        if root is None:
            root, slots = (
                tempfile.mkdtemp(prefix="fsdispatch-farm-"),
                slots or machine.usable_cpus(),
            )
        try:
            self.farm = (opening.open_farm if must_exist else opening.open_or_create)(
                root, key_file
            )
            opening.check_trust(self.farm, pointed_at=True)  # Results are unpickled here.
            self.session = Session(self.farm)
        except OSError as error:
            raise opening.explained(error, root) from None
        self._master = MasterService(self.farm, MasterSettings("guest", standby=True))
        self.slots = slots or 0
        self._slave = None
        self._pid = os.getpid()
        if slots:
            gpus = machine.gpu_names(None)
            capacity = Resources(slots, machine.memory_mb(), len(gpus))
            settings = SlaveSettings(capacity=capacity, gpus=gpus, only_for=self.session.feed.name)
            self._slave = SlaveService(self.farm, settings)

    @property
    def is_inherited(self) -> bool:
        """This process is a fork of the one that has the threads."""
        return self._pid != os.getpid()

    def start(self) -> None:
        for service in filter(None, (self._slave, self._master, self.session)):
            service.start()
        if not self.is_private:
            self.session.watch_ledger()

    def check(self) -> None:
        self._master.check()
        if self._slave:
            self._slave.check()

    def close(self) -> None:
        self.session.say_goodbye()
        if self._slave:
            self._slave.stop(at_once=True)
            self._slave.join()
        self._master.stop()
        self._master.join()
        self.session.close()
        if self.is_private:
            shutil.rmtree(self.farm.root, ignore_errors=True)
