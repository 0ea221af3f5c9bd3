"""The batch systems, by the names that users type, and what their jobs give a slave."""

import logging
import os

from fsdispatch.client.local_slave import SlaveOptions
from fsdispatch.errors import FarmError
from fsdispatch.swarm.gridengine import GridEngine
from fsdispatch.swarm.launcher import BatchSystem, origin
from fsdispatch.swarm.slurm import Slurm

log = logging.getLogger("fsdispatch")
BATCH_SYSTEMS: dict[str, type[BatchSystem]] = {Slurm.kind: Slurm, GridEngine.kind: GridEngine}


def within_allocation(kind: str, options: SlaveOptions) -> SlaveOptions:
    """Fill in from the batch job that this process runs in whatever the options leave open."""
    limits = [options.wall_time]
    try:
        allocation = BATCH_SYSTEMS[kind].allocation()
        try:
            limits.append(BATCH_SYSTEMS[kind].seconds_left(allocation))
        except FarmError as error:
            log.warning(
                "Could not ask for this job's wall time, so only --wall-time counts. %s", error
            )
    except KeyError as missing:
        raise FarmError(
            f"This is no {kind} job: ${missing.args[0]} is not set. "
            f"Drop --allocation, or submit slaves with `fsdispatch swarm {kind} start`."
        ) from None
    if options.gpus is None and "CUDA_VISIBLE_DEVICES" not in os.environ:
        options = options._replace(gpus=0)  # The node's own GPUs were not given to this job.
    return options._replace(
        id=options.id or allocation.slave_id,
        slots=options.slots or allocation.slots,
        memory_mb=options.memory_mb or allocation.memory_mb,
        origin=origin(kind, allocation.name),
        wall_time=min((limit for limit in limits if limit is not None), default=None),
    )
