"""Telling a sick slave from a bad job, and saying why a task waits."""

from collections.abc import Iterator
from itertools import chain

from fsdispatch.core.groups import Group
from fsdispatch.core.job import JobState
from fsdispatch.core.slaves import Slave
from fsdispatch.core.state import State
from fsdispatch.core.tasks import BLOCKED, REFUSED, WAITING

SICK_STREAK = 5
NO_MASTER = "no master is running; start one with `fsdispatch master`"


def looks_sick(job: JobState, slave: Slave) -> bool:
    score = job.scores.get(slave.key)
    return score is not None and (
        score.refusals_in_a_row >= SICK_STREAK
        or (not score.done and score.quick_failures >= SICK_STREAK)
    )


def able_slaves(state: State, job: JobState, group: Group) -> Iterator[Slave]:
    return (slave for slave in state.live.values() if slave.could_run(job, group))


def set_aside(state: State, job: JobState, slave: Slave, group: Group | None = None) -> str:
    """Why the slave gets only a rare trial task of a group, by default the plain one, if so.

    When every slave fails, the job is at fault and runs on. When no slave can even start it,
    nothing is gained by failing it, unless its submitter is waiting on this very machine.
    """
    if not looks_sick(job, slave):
        return ""
    score = job.scores[slave.key]
    if (score.refusals_in_a_row >= SICK_STREAK and job.spec.waits_for_slaves) or not all(
        looks_sick(job, other) for other in able_slaves(state, job, group or job.groups.plain)
    ):
        return score.last_reason
    return ""


def jobs_ahead(state: State, job: JobState) -> list[JobState]:
    """The jobs that must first finish with the same files. One that cannot go on is not awaited."""

    def goes_on(other: JobState) -> bool:
        is_stuck = state.obstacle(other) or state.prerequisites(other)
        return bool(other.tasks.count(WAITING)) and not (is_stuck or lack_of_slaves(state, other))

    behind = state.submissions[job.token].behind
    others = state.earlier_jobs_beside_files(job) if behind else []
    return [o for o in others if o.number in behind and (o.running or o.unpublished or goes_on(o))]


def why_waiting(
    state: State, job: JobState, task: int | None = None, *, has_master: bool = True
) -> str:
    if job.paused.startswith("not started"):
        return f"its job was {job.paused.removesuffix('.')}"
    if obstacle := state.obstacle(job):
        remedy = "resume" if job.paused else "retry"
        return f"its job is {obstacle}; see `fsdispatch {remedy}`"
    if earlier := state.prerequisites(job):
        return f"its job runs after job {earlier[0].number}, which has not ended"
    if not has_master:
        return NO_MASTER
    if ahead := jobs_ahead(state, job):
        return f"job {ahead[0].number} is at work on the same files, and goes first"
    if state.low_space:
        return state.low_space
    if task is not None and job.tasks[task] == BLOCKED and job.promises:
        roots = (job.promises.root(job.promises.node(n)) for n in job.promises.links[task].needs)
        pending = [root for root in roots if job.promises.outcome(root) is None]
        names = [f"task {job.label(n)}" if isinstance(n, int) else "a promise" for n in pending]
        return f"it needs the result of {', '.join(names[:5])}"
    if task is not None and job.tasks[task] == REFUSED:
        slave, reason = next(reversed(job.refusals[task].items()))
        return f"slave {state.slaves[slave].id} cannot start it: {reason}"
    if task in job.suspects:
        return (
            f"{job.losses[task]} slaves were lost while they held it, so it goes after the other "
            "tasks, on a slave that has little else to do"
        )
    if task in job.outlasted:
        return _outlasted(job, task)
    busy = "every slave that could take it is busy, resting or short of wall time"
    if not job.spare_places:
        busy = f"its job is at its --max-running {job.spec.options.max_running}"
    elif delay := job.spec.options.delay_seconds:
        busy = f"its job starts a task only every {delay:g} s, or {busy}"
    if task is not None and len(job.groups.all) > 1:
        return _lack_for_group(state, job, job.groups.of(task)) or busy
    return lack_of_slaves(state, job) or busy


def _outlasted(job: JobState, task: int) -> str:
    return (
        f"task {job.label(task)} had run for {job.outlasted[task]:.0f} s when a slave's wall time "
        f"ended, so it needs a slave with over {job.wall_time_needed(task):.0f} s left. "
        "Start one with a longer wall time"
    )


def lack_of_slaves(state: State, job: JobState) -> str:
    """Why no slave that is here now will ever take any of the job's due tasks, if that is so."""
    too_long = job.waiting_among(job.outlasted)
    if too_long and not job.running and len(too_long) == job.tasks.count(WAITING):
        return _outlasted(job, too_long[0])
    for slave in state.live.values():
        if any(not set_aside(state, job, slave, group) for group in slave.due_groups(job)):
            return ""
    held = (booking.group for booking in job.bookings.values())
    return _lack_for_group(state, job, next(chain(job.groups.due(), held), job.groups.plain))


def _lack_for_group(state: State, job: JobState, group: Group) -> str:
    if reasons := [set_aside(state, job, each, group) for each in able_slaves(state, job, group)]:
        return f"every slave is set aside: {reasons[0]}" if all(reasons) else ""
    if not any(slave.serves(job) for slave in state.live.values()):
        return "no slave is running; start one with `fsdispatch slave`"
    demand = group.options.demand
    wants = [f"{demand.cpus} cpus"] if demand.cpus > 1 else []
    wants += [f"{demand.memory_mb} MB of memory"] if demand.memory_mb else []
    wants += [f"{demand.gpus:.3g} GPU{'s' * (demand.gpus > 1)}"] if demand.gpus else []
    wants += [f"the tag {tag}" for tag in group.options.needs]
    return f"no slave has {' and '.join(wants)}; start one that does, or ask for less"
