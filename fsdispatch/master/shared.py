"""What the parts of one master share."""

import logging
from collections.abc import Callable

from fsdispatch.core.heartbeat_timer import HeartbeatTimer
from fsdispatch.master.io_pool import IoPool
from fsdispatch.master.state_writer import StateWriter
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Store
from fsdispatch.system.host import Host

log = logging.getLogger("fsdispatch")
REPEAT_TROUBLE_SECONDS = 60.0


class MasterContext:
    def __init__(
        self,
        farm: FarmFolder,
        host: Host,
        state_writer: StateWriter,
        io_pool: IoPool,
        lease_seconds: float,
        own_timer: HeartbeatTimer,
    ) -> None:
        self.farm = farm
        self.host = host
        self.state_writer = state_writer
        self.state = state_writer.state
        self.term = state_writer.state.term.term if state_writer.state.term else 0
        self.io_pool = io_pool
        self.store = Store(farm, frames_kept=8)
        self.lease_seconds = lease_seconds
        self.own_timer = own_timer
        self.listener: Callable[[str], None] | None = None  # It hears of each file that changes.
        self.replan = True  # Something has changed that the ledger does not show.
        self.shortest_pause = 0.0  # The time between looks at one slave grows with their number.
        # A write beside each of these tasks may have been left half done.
        jobs = self.state.active.values()
        self.cut_short = {(job.number, task) for job in jobs for task in job.unpublished}
        self._troubles: dict[str, float] = {}

    def trouble(self, error: OSError) -> None:
        """Log a failure that will be retried. The ledger is not used, as it may be the cause."""
        now, cause = self.host.now(), error.strerror or str(error)
        if now >= self._troubles.get(cause, now) and self.farm.should_warn_of(error):
            self._troubles[cause] = now + REPEAT_TROUBLE_SECONDS
            log.warning(
                "The master cannot use %s: %s. It keeps trying.",
                error.filename or "the share",
                cause,
            )
