"""The batch systems, by the names that users type."""

from fsdispatch.swarm.gridengine import GridEngine
from fsdispatch.swarm.launcher import BatchSystem
from fsdispatch.swarm.slurm import Slurm

BATCH_SYSTEMS: dict[str, type[BatchSystem]] = {Slurm.kind: Slurm, GridEngine.kind: GridEngine}
