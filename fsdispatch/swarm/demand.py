"""How many more slaves the tasks that could run now would keep busy."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import structs

from fsdispatch.core.groups import Group
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Profile, Role, SlaveBeat
from fsdispatch.core.slaves import Slave
from fsdispatch.core.spec import Resources
from fsdispatch.core.state import State
from fsdispatch.swarm.slave_spec import SlaveSpec
from fsdispatch.system.process_id import ProcessId


@dataclass
class _Room:
    slave: Slave
    free: Resources
    seconds_left: float | None

    def take(self, job: JobState, group: Group, tasks: int) -> int:
        """Make room for up to that many tasks of a group, and say for how many."""
        demand = group.options.demand
        in_time = group.suits_wall_time(self.seconds_left, is_new_slave=not self.slave.done)
        if not (self.free.fits(demand) and in_time and self.slave.could_run(job, group)):
            return 0
        tasks = max(0, tasks - len(job.too_long_for(group, self.seconds_left)))
        taken = min(tasks, self.free.fits(demand))
        self.free = self.free.less(demand, taken)
        return taken


def slaves_wanted(
    state: State, beats: Mapping[str, SlaveBeat], slave_spec: SlaveSpec, limit: int
) -> int:
    """Count the slaves that are wanted beyond the living ones, up to `limit`."""
    rooms = []
    for key, beat in beats.items():
        if not (beat.leaving or beat.resting):
            slave = state.live.get(key) or Slave(key, beat.profile)
            rooms.append(_Room(slave, slave.free, beat.seconds_left))
    wanted = 0
    for job in state.active.values():
        spare = job.spare_places
        for group, count in _due(state, job):
            due = allowed = min(count, spare)
            for room in rooms:
                due -= room.take(job, group, due) if due else 0
            while due and wanted < limit:
                room = _new_room(slave_spec)
                if not (taken := room.take(job, group, due)):
                    break
                rooms.append(room)
                wanted += 1
                due -= taken
            spare -= allowed - due
            rooms = [room for room in rooms if room.free.cpus > 0]
    return wanted


def beyond_reach(state: State, slave_spec: SlaveSpec) -> list[JobState]:
    """Return the jobs with tasks due that no slave of this kind could take."""
    return [
        job
        for job in state.active.values()
        if not all(_new_room(slave_spec).take(job, group, due) for group, due in _due(state, job))
    ]


def _due(state: State, job: JobState) -> list[tuple[Group, int]]:
    """Count each group's tasks that wait only for a slot, at the master or in a slave's queue.

    The largest come first, so that the small ones fill the gaps that they leave.
    """
    if state.low_space or state.obstacle(job) or state.prerequisites(job):
        return []
    is_embedded = state.term is not None and state.term.role == Role.EMBEDDED
    if is_embedded and job.spec.attached and all(state.feeds[feed].closed for feed in job.feeds):
        return []  # Another command's `run` does not revive it.
    counts = ((group, group.waiting + group.held - group.running) for group in job.groups.all)
    due = [(group, count) for group, count in counts if count > 0]
    return sorted(due, key=lambda each: structs.astuple(each[0].options.demand), reverse=True)


def _new_room(slave_spec: SlaveSpec) -> _Room:
    # A slave whose memory was not stated gets an unknown amount, so nothing is promised for it.
    capacity = Resources(slave_spec.slots or 1, slave_spec.memory_mb or 0, slave_spec.gpus or 0)
    profile = Profile(
        process=ProcessId("", "", 0, ""), nonce="", capacity=capacity, tags=slave_spec.tags
    )
    return _Room(Slave("", profile), capacity, slave_spec.wall_time)
