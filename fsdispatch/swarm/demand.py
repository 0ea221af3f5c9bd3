"""How many more slaves the tasks that could run now would keep busy."""

from collections.abc import Mapping
from dataclasses import dataclass

from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Profile, SlaveBeat
from fsdispatch.core.slaves import Slave
from fsdispatch.core.spec import Resources
from fsdispatch.core.state import State
from fsdispatch.core.tasks import HELD, WAITING
from fsdispatch.swarm.slave_spec import SlaveSpec
from fsdispatch.system.process_id import ProcessId


@dataclass
class _Room:
    slave: Slave
    free: Resources
    seconds_left: float | None

    def take(self, job: JobState, tasks: int) -> int:
        """Make room for up to that many tasks, and say for how many."""
        in_time = job.suits_wall_time(self.seconds_left, is_new_slave=not self.slave.done)
        if not (in_time and self.slave.could_run(job)):
            return 0
        tasks = max(0, tasks - len(job.too_long_for(self.seconds_left)))
        taken = min(tasks, self.free.fits(job.spec.options.demand))
        self.free = self.free.less(job.spec.options.demand, taken)
        return taken


def slaves_wanted(
    state: State, beats: Mapping[str, SlaveBeat], slave_spec: SlaveSpec, limit: int
) -> int:
    """Beyond the living slaves, whoever started those, and at most `limit`."""
    rooms = []
    for key, beat in beats.items():
        if not (beat.leaving or beat.resting):
            slave = state.live.get(key) or Slave(key, beat.profile)
            rooms.append(_Room(slave, slave.free, beat.seconds_left))
    living = len(rooms)
    for job in state.active.values():
        due = _due(state, job)
        for room in rooms:
            due -= room.take(job, due)
        while due and len(rooms) - living < limit:
            room = _new_room(slave_spec)
            if not (taken := room.take(job, due)):
                break
            rooms.append(room)
            due -= taken
    return len(rooms) - living


def beyond_reach(state: State, slave_spec: SlaveSpec) -> list[JobState]:
    """The jobs with tasks due that no slave of this recipe could take."""
    due = (job for job in state.active.values() if _due(state, job))
    return [job for job in due if not _new_room(slave_spec).take(job, _due(state, job))]


def _due(state: State, job: JobState) -> int:
    """Tasks that wait only for a slot, be it at the master or in a slave's queue."""
    if state.low_space or state.obstacle(job) or state.prerequisites(job):
        return 0
    under_guest = state.term is not None and state.term.role == "guest"
    if under_guest and job.spec.attached and all(state.feeds[feed].closed for feed in job.feeds):
        return 0  # Another command's `run` does not revive it.
    return max(0, job.tasks.counts[WAITING] + job.tasks.counts[HELD] - job.lanes)


def _new_room(slave_spec: SlaveSpec) -> _Room:
    # A slave whose memory was not stated gets an unknown amount, so nothing is promised for it.
    capacity = Resources(slave_spec.slots or 1, slave_spec.memory_mb or 0, slave_spec.gpus or 0)
    profile = Profile(
        process=ProcessId("", "", 0, ""), nonce="", capacity=capacity, tags=slave_spec.tags
    )
    return _Room(Slave("", profile), capacity, slave_spec.wall_seconds)
