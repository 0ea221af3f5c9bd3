"""A task that was stopped for lack of memory runs again with more booked, if a slave has that."""

from collections.abc import Iterable

from msgspec import structs

from fsdispatch.core import attempts
from fsdispatch.core.groups import Group
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Failure, Link
from fsdispatch.core.slaves import Slave
from fsdispatch.core.state_base import StateBase


def verdict(failure: Failure, job: JobState, group: Group, slaves: Iterable[Slave]) -> Failure:
    """Turn the memory that a failed task used into its next booking, which is 0 if it gets none.

    It gets twice what it used. The largest slave's memory will do instead, if that is more than it
    used and twice what it had booked.
    """
    used_mb, booked_mb = failure.memory_mb, group.options.demand.memory_mb
    if not used_mb:
        return failure
    able = (slave for slave in slaves if slave.could_run(job, group))
    most_mb = max((slave.profile.capacity.memory_mb for slave in able), default=0)
    next_mb = 2 * max(used_mb, booked_mb)
    if most_mb > used_mb and most_mb >= 2 * booked_mb:
        next_mb = min(next_mb, most_mb)
    if job.spec.options.at_most_once:
        next_mb, sequel = 0, "--at-most-once forbids another try"
    elif next_mb > most_mb:
        next_mb, sequel = 0, f"No slave has {next_mb:,} MB; start one that does"
    else:
        sequel = f"It runs again with {next_mb:,} MB"
    return structs.replace(failure, reason=f"{failure.reason}. {sequel}", memory_mb=next_mb)


def rebook(state: StateBase, job: JobState, failure: Failure) -> None:
    """Move a task to the group for its next booking. A ticket holds tasks of one group only."""
    task, group = failure.task, job.groups.of(failure.task)
    attempts.revoke(state, job, [(task, task + 1)])  # It may have speculative copies.
    options = group.options
    demand = structs.replace(options.demand, memory_mb=failure.memory_mb)
    link = Link(
        0, demand=demand, tags=options.needs, retries=options.retries, is_internal=group.is_internal
    )
    link.timeout_seconds = options.timeout_seconds or 0.0
    job.tasks.set_needs(task, link)
