"""A job's failures, with the equal ones told once."""

from collections import defaultdict
from collections.abc import Iterator

from fsdispatch.client.status import label_or_blank
from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.tasks import FAILED
from fsdispatch.share.packs import Store
from fsdispatch.views.text import escape_controls

GROUPS_NAMED = 20
TASKS_NAMED = 4


def failure_lines(store: Store, job: JobState, farm: str = "") -> Iterator[str]:
    """Tell the commonest failures first. `farm` is added to each command that is suggested."""
    groups = sorted(_groups(store, job).items(), key=lambda group: (-len(group[1]), group[1][0]))
    for reason, tasks in groups[:GROUPS_NAMED]:
        names = [escape_controls(label_or_blank(store, job, t), 80) for t in tasks[:TASKS_NAMED]]
        if len(tasks) == 1:
            yield f"  {names[0]} failed: {escape_controls(job.failures[tasks[0]].reason)}"
        else:
            more = len(tasks) - len(names)
            yield f"  {len(tasks):,} tasks failed: {escape_controls(reason)}"
            yield f"    {', '.join(names)}{f' and {more:,} more' if more else ''}"
        yield f"    fsdispatch show {job.label(tasks[0])}{farm}"
    if len(groups) > GROUPS_NAMED or (groups and len(groups[0][1]) > TASKS_NAMED):
        count = job.tasks.counts[FAILED]
        yield f"  To list all {count:,}: fsdispatch results {job.number} --failed{farm}"


def without_input(reason: str, label: str) -> str:
    """Put `{}` where a task's message names its input, so that it equals those of the others."""
    status, colon, message = reason.partition(": ")
    return status + colon + message.replace(label, "{}") if label else reason


def _groups(store: Store, job: JobState) -> dict[str, list[int]]:
    equal, groups = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for task in ranges.each(job.tasks.find(FAILED)):
        equal[job.failures[task].reason].append(task)
    for reason, tasks in equal.items():
        # A message that several tasks share can hold an input only by chance.
        label = label_or_blank(store, job, tasks[0]) if len(tasks) == 1 else ""
        groups[without_input(reason, label)] += tasks
    return groups
