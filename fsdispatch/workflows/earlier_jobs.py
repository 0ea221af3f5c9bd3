"""The jobs that the same workflow file has had before, which a new command adopts or stops."""

import os
from collections.abc import Callable

from fsdispatch.client.connection import Connection
from fsdispatch.client.job_run import Mode
from fsdispatch.client.outdated import judge
from fsdispatch.commands.stamps import read_version, stamp_at
from fsdispatch.commands.words import words_of_line
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control
from fsdispatch.core.spec import JobSpec
from fsdispatch.errors import FarmError
from fsdispatch.views.text import escape_controls
from fsdispatch.workflows.plan import Plan


def unfinished_jobs(
    connection: Connection, spec: JobSpec, before: float = float("inf")
) -> list[JobState]:
    """Return the jobs of the same workflow file that have not ended, in whatever version."""
    state = connection.session.state
    with connection.session.changed:
        return [
            job
            for job in state.active.values()
            if job.number < before
            and job.spec.is_workflow
            and _location(job.spec) == _location(spec)
            if job.has_work_left or (state.is_listing(job) and not job.cancelled)
        ]


def is_up_to_date(connection: Connection, job: JobState, plan: Plan) -> bool:
    """Say whether nothing has changed that the job's finished or running steps are known to use."""
    # A step that is still running has no record yet, so only the times of its scripts can tell.
    for step in plan.steps:
        for word in words_of_line(step.command, os.environ).plain:
            stamp = stamp_at(path := os.path.join(os.path.dirname(plan.path), step.folder, word))
            if stamp.changed / 1e6 > job.opened_time and read_version(path, stamp).stamp.is_code:
                return False
    state, store = connection.session.state, connection.session.store
    return not judge(
        state, store, job, knows_variables=True, runs_here=bool(connection.slave)
    ).reasons


def stop_earlier_jobs(
    connection: Connection, job: JobState, mode: Mode, may_adopt: Callable[[JobState], bool]
) -> JobState | None:
    """Cancel the workflow's earlier jobs. If one of them can be adopted, return it instead."""
    state = connection.session.state
    while earlier := next(iter(unfinished_jobs(connection, job.spec, job.number)), None):
        connection.wait(lambda: earlier.complete or not state.is_listing(earlier))
        if may_adopt(earlier):
            return earlier
        if earlier.running and not job.spec.again:
            _await_running_tasks(connection, earlier, mode)
        connection.ask(Control("cancel", earlier.number))
    return None


def _await_running_tasks(connection: Connection, earlier: JobState, mode: Mode) -> None:
    cancel = f"`fsdispatch cancel {earlier.number}`"
    if mode == "submit":
        raise FarmError(
            f"Job {earlier.number} is running another version of "
            f"{escape_controls(earlier.spec.name)}. Let it end, or stop it with {cancel}."
        )
    connection.say(
        f"Job {earlier.number} has another version of this workflow. Waiting for its running "
        f"tasks, whose results may still be good; {cancel} stops them."
    )
    connection.ask(Control("interrupt", earlier.number))
    connection.wait(lambda: not earlier.running)


def _location(spec: JobSpec) -> tuple[str, str | None]:
    return spec.cwd.key, spec.path.key if spec.path else None
