"""What a command says when a job begins, and when it ends."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from fsdispatch.client.status import count_tasks, label_or_blank
from fsdispatch.core import health
from fsdispatch.core.job import JobState
from fsdispatch.core.tasks import CANCELLED
from fsdispatch.share.locate import FARM_VARIABLE, KEY_VARIABLE
from fsdispatch.share.session import Session
from fsdispatch.views.failures import failure_lines
from fsdispatch.views.text import duration, escape_controls, first_few, plural

if TYPE_CHECKING:
    from fsdispatch.client.submission import Submission

SKIPPED_NAMED = 4
REASONS_NAMED = 5


def opening_lines(job: JobState | None, submission: "Submission") -> list[str]:
    """Say what is to run and why, and which files were left out."""
    skipped = list(skipped_lines(submission.source.skipped))
    if job is None:
        return ["The job is stored, for the next master.", *skipped]
    total, start = job.tasks.total, f"Job {job.number} ({escape_controls(job.spec.name)})"
    if job.awaits_start:
        earlier = first_few([f"job {number}" for number in job.after], SKIPPED_NAMED)
        line = f"{plural(total, 'task')} so far. Its inputs are listed and checked after {earlier}."
        return [f"{start}: {line}", *skipped]
    line = (
        f"{start}: {plural(total, 'task')}: {job.kept:,} already done, "
        f"{job.adopted:,} still running, {total - job.kept - job.adopted:,} to run"
    )
    reasons = submission.reasons(job)
    return [f"{line}: {counted_reasons(reasons)}." if reasons else f"{line}.", *skipped]


def counted_reasons(reasons: Counter[str]) -> str:
    commonest = reasons.most_common(REASONS_NAMED)
    parts = [f"{escape_controls(reason, 200)} ({count:,})" for reason, count in commonest]
    rest = reasons.total() - sum(count for _, count in commonest)
    return ", ".join(parts + [f"other reasons ({rest:,})"] * bool(rest))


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
    yield from failure_lines(session.store, job, farm)
    if (
        job.spec.path
        and job.spec.results == "farm"
        and job.spec.action not in ("filter", "call", "graph")
    ):
        yield f"The inputs are in a read-only folder. See: fsdispatch results {job.number}{farm}"
    yield from _out_of_date(session, job)
    if job.paused == "interrupted" and job.has_work_left:
        yield "Interrupted. Type the same command again to go on."
    elif job.has_work_left:
        yield f"The rest wait: {escape_controls(health.why_waiting(state, job))}."
    elif not job.complete and not job.tasks.counts[CANCELLED]:
        yield "Its submitter stopped before all the inputs were in. Submit it again."
    if counts.failed:
        yield f"To run the failed tasks again: fsdispatch retry {job.number}{farm}"


def _out_of_date(session: Session, job: JobState) -> Iterator[str]:
    if job.spec.action == "call" or job.spec.keep or not job.completions:
        return
    from fsdispatch.client.outdated import judge

    with suppress(OSError):
        found = judge(session.state, session.store, job, knows_variables=False).reasons
        reasons = {task: why for task, why in found.items() if job.tasks.is_listed(task)}
        if reasons:
            tasks = sorted(reasons)[: SKIPPED_NAMED + 1]
            names = [escape_controls(label_or_blank(session.store, job, t), 80) for t in tasks]
            names[SKIPPED_NAMED:] = ["..."] * (len(names) > SKIPPED_NAMED)
            yield (
                f"{plural(len(reasons), 'result')} went out of date during the run: "
                f"{counted_reasons(Counter(reasons.values()))}."
            )
            yield f"  Type the same command again to redo {', '.join(names)}"
