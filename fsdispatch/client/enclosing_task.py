"""A client that runs inside a task of the same farm.

Such a task holds its slot while it waits. If every slot did so, nothing that they wait for could
start. So the client runs its job in the task's own slot, or says why it cannot.
"""

import os
from typing import NamedTuple

from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Profile
from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.share import slaves
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system.process_id import is_local


class EnclosingTask(NamedTuple):
    job: int
    cpus: int
    slave: Profile

    def check_can_wait_for(self, state: State, job: JobState) -> None:
        """Raises FarmError if the job may never end for as long as this task waits."""
        awaited = [job]
        for each in awaited:
            awaited += (other for other in state.prerequisites(each) if other not in awaited)
        if any(each.number == self.job for each in awaited):
            raise FarmError(
                f"This command runs in a task of job {self.job} and would wait for that job to "
                "end. Submit the work without waiting for it, or give it another farm with --flags."
            )
        demand, own_gpus = job.spec.options.demand, state.jobs[self.job].spec.options.demand.gpus
        has_tags = set(job.spec.options.needs).issubset(self.slave.tags)
        is_larger = demand.cpus > self.cpus or demand.gpus > own_gpus
        if is_larger and has_tags and self.slave.capacity.fits(demand):
            raise FarmError(
                f"This command runs in a task of job {self.job}, which holds cores or GPUs that "
                f"job {job.number} needs, so both could wait for ever. Give job {self.job} as many "
                "--cpus and --gpus, or submit the work without waiting for it."
            )


def enclosing_task(farm: FarmFolder) -> EnclosingTask | None:
    """None unless one of this farm's slaves has started this process."""
    slave_id = os.environ.get("FSDISPATCH_SLAVE")
    who = slave_id and slaves.newest_incarnations(farm).get(slave_id.lower())
    beat = who and slaves.read_first_beat(farm, who.key)
    if not beat or not is_local(beat.profile.process):
        return None
    import psutil

    if all(parent.pid != beat.profile.process.pid for parent in psutil.Process().parents()):
        return None
    job, cpus = (int(os.environ[f"FSDISPATCH_{name}"]) for name in ("JOB", "CPUS"))
    return EnclosingTask(job, cpus, beat.profile)
