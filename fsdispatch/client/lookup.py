"""The job or task that a user means by a name."""

import os
import re
from collections.abc import Iterator

from fsdispatch.core.job import JobState
from fsdispatch.core.lookup import job_named
from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.share.packs import Store, input_text

_LABEL = re.compile(r"([0-9]{1,9})\.([0-9]{1,12})")


def find_job(state: State, name: str | None) -> JobState:
    """Without a name, the one last submitted."""
    job = state.latest if name is None else job_named(state, name)
    if job is None and name is not None:
        job = job_named(state, os.path.basename(os.path.normpath(name)))
    if job is None:
        what = "no job yet" if name is None else f"no job called {name}"
        raise FarmError(f"This farm has {what}. `fsdispatch status` lists its jobs.")
    return job


def find_task(state: State, store: Store, name: str) -> tuple[JobState, int]:
    """By its id, such as 2.17, by its input or file, or by its number in the last job."""
    if found := next(_tasks_named(state, store, name), None):
        return found
    raise FarmError(
        f"This farm has no task {name}. Name one by its id, such as 1.3, or by its input; "
        "`fsdispatch results --format csv` lists both."
    )


def find_target(state: State, store: Store, name: str) -> tuple[JobState, int | None]:
    """A whole job if one has that name, else a task."""
    job = job_named(state, name)
    return (job, None) if job else find_task(state, store, name)


def _tasks_named(state: State, store: Store, name: str) -> Iterator[tuple[JobState, int]]:
    label = _LABEL.fullmatch(name)
    job = state.jobs.get(int(label[1])) if label else None
    if label and job and job.tasks.is_listed(int(label[2]) - 1):
        yield job, int(label[2]) - 1
    latest = state.latest
    for job in sorted(state.jobs.values(), key=lambda job: (job is not latest, -job.number)):
        wanted = {name}
        if job.spec.source == "folder":
            inside = os.path.relpath(os.path.realpath(name), store.files(job).source)
            wanted.add(inside.replace(os.sep, "/"))
        for inputs in job.listing:
            yield from (
                (job, task)
                for task, raw in store.listed(inputs)
                if input_text(job.spec, raw) in wanted
            )
        if job is latest and name.isdecimal() and job.tasks.is_listed(int(name) - 1):
            yield job, int(name) - 1
