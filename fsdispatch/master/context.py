"""What the parts of one master share."""

import logging
from collections.abc import Callable

from fsdispatch.core.silence import Silence
from fsdispatch.master.errands import Errands
from fsdispatch.master.journal import Journal
from fsdispatch.share.farm import Farm
from fsdispatch.share.packs import Store
from fsdispatch.system.host import Host

log = logging.getLogger("fsdispatch")
REPEAT_TROUBLE_SECONDS = 60.0


class Context:
    def __init__(
        self,
        farm: Farm,
        host: Host,
        journal: Journal,
        errands: Errands,
        lease_seconds: float,
        own_silence: Silence,
    ) -> None:
        self.farm = farm
        self.host = host
        self.journal = journal
        self.state = journal.state
        self.term = journal.state.term.term if journal.state.term else 0
        self.errands = errands
        self.store = Store(farm, frames_kept=8)
        self.lease_seconds = lease_seconds
        self.own_silence = own_silence
        self.listener: Callable[[str], None] | None = None  # This master's, on the farm.
        self.replan = True  # Something has changed that the ledger does not show.
        self.shortest_pause = 0.0  # Between two looks at one slave. It grows with their number.
        # By job and task: a write beside it may have been left half done.
        jobs = self.state.active.values()
        self.cut_short = {(job.number, task) for job in jobs for task in job.unpublished}
        self._troubles: dict[str, float] = {}

    def trouble(self, error: OSError) -> None:
        """Mention a failure that will be retried. Not in the ledger, which may be its cause."""
        now, cause = self.host.now(), error.strerror or str(error)
        if now >= self._troubles.get(cause, now) and not self.farm.seems_deleted():
            self._troubles[cause] = now + REPEAT_TROUBLE_SECONDS
            log.warning(
                "The master cannot use %s: %s. It keeps trying.",
                error.filename or "the share",
                cause,
            )
