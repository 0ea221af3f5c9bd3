"""What a command says when a job begins, and when it ends."""

import os
import shlex
from collections.abc import Iterator
from itertools import islice

from fsdispatch.client.status import count_tasks, label_or_blank
from fsdispatch.core import health, ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.tasks import CANCELLED, FAILED
from fsdispatch.share.locate import FARM_VARIABLE, KEY_VARIABLE
from fsdispatch.share.session import Session
from fsdispatch.views.text import duration, escape_controls, first_few, plural

SKIPPED_NAMED = 4
FAILURES_NAMED = 50


def first_line(job: JobState) -> str:
    total, name = job.tasks.total, escape_controls(job.spec.name)
    return (
        f"Job {job.number} ({name}): {plural(total, 'task')}: {job.kept:,} already done, "
        f"{job.adopted:,} still running, {total - job.kept - job.adopted:,} to run."
    )


def skipped_lines(skipped: dict[str, list[str]]) -> Iterator[str]:
    for reason, names in skipped.items():
        yield escape_controls(f"Skipped ({reason}): {first_few(names, SKIPPED_NAMED)}")


def farm_options(flags: str | None, key_file: str | None) -> str:
    """Return what the user must add to a command to reach the same farm again."""
    typed = ("--flags", flags, FARM_VARIABLE), ("--key-file", key_file, KEY_VARIABLE)
    return "".join(
        f" {option} {shlex.quote(value)}"
        for option, value, variable in typed
        if value and value != os.environ.get(variable)
    )


def summary(session: Session, job: JobState, seconds: float, farm: str) -> Iterator[str]:
    """Say how a job has ended. `farm` is added to each command that is suggested."""
    state, counts = session.state, count_tasks([job])
    yield f"Job {job.number} ({escape_controls(job.spec.name)}): {counts} in {duration(seconds)}."
    for task in islice(ranges.each(job.tasks.find(FAILED)), FAILURES_NAMED):
        name = escape_controls(label_or_blank(session.store, job, task), 80)
        yield f"  {name} failed: {escape_controls(job.failures[task].reason)}"
        yield f"    fsdispatch show {job.label(task)}{farm}"
    if counts.failed > FAILURES_NAMED:
        yield f"  To list all {counts.failed:,}: fsdispatch results {job.number} --failed{farm}"
    if (
        job.spec.path
        and job.spec.results == "farm"
        and job.spec.action not in ("filter", "call", "graph")
    ):
        yield f"The inputs are in a read-only folder. See: fsdispatch results {job.number}{farm}"
    if job.paused == "interrupted" and job.tasks.unfinished:
        yield "Interrupted. Type the same command again to go on."
    elif job.tasks.unfinished:
        yield f"The rest wait: {escape_controls(health.why_waiting(state, job))}."
    elif not job.complete and not job.tasks.counts[CANCELLED]:
        yield "Its submitter stopped before all the inputs were in. Submit it again."
    if counts.failed:
        yield f"To run the failed tasks again: fsdispatch retry {job.number}{farm}"
