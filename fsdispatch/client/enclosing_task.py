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
        """Raise FarmError if the job may never end for as long as this task waits."""
        awaited = [job]
        for each in awaited:
            awaited += (other for other in state.prerequisites(each) if other not in awaited)
        if any(each.number == self.job for each in awaited):
            raise FarmError(
                f"This command runs in a task of job {self.job} and would wait for that job to "
                "end. Submit the work without waiting for it, or give it another farm with --flags."
            )
        own_gpus = min(group.options.demand.gpus for group in state.jobs[self.job].groups.all)
        if any(
            (options.demand.cpus > self.cpus or options.demand.gpus > own_gpus)
            and set(options.needs).issubset(self.slave.tags)
            and self.slave.capacity.fits(options.demand)
            for options in (group.options for group in job.groups.all)
        ):
            raise FarmError(
                f"This command runs in a task of job {self.job}, which holds cores or GPUs that "
                f"job {job.number} needs, so both could wait for ever. Give job {self.job} as many "
                "--cpus and --gpus, or submit the work without waiting for it."
            )


def enclosing_task(farm: FarmFolder) -> EnclosingTask | None:
    """Return the task that this process runs in, if one of this farm's slaves has started it."""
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
