"""Reading a farm's state, and finding the job or task that a user means by a name."""

import os
import re
import threading
from collections.abc import Iterator
from itertools import islice

from fsdispatch.core.job import JobState
from fsdispatch.core.lookup import job_named
from fsdispatch.core.spec import JobSpec
from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Store, input_text
from fsdispatch.share.replica import Replica

_TASK_ID = re.compile(r"([0-9]{1,9})\.([0-9]{1,12})")
_MATCHES_NAMED = 5


class FarmReader:
    """A reader needs no master and writes nothing. Each call reads what the ledger has gained."""

    def __init__(self, folder: FarmFolder) -> None:
        self.folder = folder
        self.store = Store(folder)
        self.replica = Replica(folder)
        self._lock = threading.Lock()

    def state(self) -> State:
        with self._lock:
            return self.replica.catch_up()

    def job_named(self, name: str) -> JobState | None:
        return job_named(self.state(), name)

    def find_task(self, name: str) -> tuple[JobState, int]:
        """Find a task by its id such as 2.17, its input, a cell, or its number in the last job."""
        if found := next(self._tasks_named(name), None):
            return found
        raise FarmError(
            f"This farm has no task {name}. Name one by its id, such as 1.3, or by its input; "
            "`fsdispatch results --format csv` lists both."
        )

    def find_job_or_task(self, name: str) -> tuple[JobState, int | None]:
        job = self.job_named(name)
        return (job, None) if job else self.find_task(name)

    def _tasks_named(self, name: str) -> Iterator[tuple[JobState, int]]:
        state, store = self.state(), self.store
        task_id = _TASK_ID.fullmatch(name)
        job = state.jobs.get(int(task_id[1])) if task_id else None
        if task_id and job and job.tasks.is_listed(int(task_id[2]) - 1):
            yield job, int(task_id[2]) - 1
        latest = state.latest
        for job in sorted(state.jobs.values(), key=lambda job: (job is not latest, -job.number)):
            wanted = {name}
            if job.spec.source == "folder":
                inside = os.path.relpath(os.path.realpath(name), store.files(job).source)
                wanted.add(inside.replace(os.sep, "/"))
            has_cells, with_cell = job.spec.width > 1 or job.spec.columns, list[int]()
            for task, raw in (pair for inputs in job.listing for pair in store.listed(inputs)):
                if input_text(job.spec, raw) in wanted and not job.tasks.is_hidden(task):
                    yield job, task
                elif has_cells and _has_cell(job.spec, raw, name):
                    with_cell.append(task)
            if len(with_cell) > 1:
                some = (f"{job.label(task)} ({store.label(job, task):.60})" for task in with_cell)
                raise FarmError(
                    f"{len(with_cell):,} tasks of job {job.number} have {name}, among them "
                    f"{', '.join(islice(some, _MATCHES_NAMED))}. Name one by its id."
                )
            yield from ((job, task) for task in with_cell)
            # A lower number is that of a job, even if `clean` has removed it.
            is_position = job is latest and name.isdecimal() and int(name) > state.last_job
            if is_position and job.tasks.is_listed(int(name) - 1):
                yield job, int(name) - 1


def _has_cell(spec: JobSpec, raw: bytes, name: str) -> bool:
    """Say whether an input has this value, which may be written as COLUMN=VALUE."""
    cells, (column, _, value) = spec.values_of(raw, ""), name.partition("=")
    return name in cells or (
        "=" in name and (column, value) in zip(spec.columns, cells, strict=False)
    )


def find_job(state: State, name: str | None) -> JobState:
    """Find a job by its number, name or path. With no name, find the last one submitted."""
    job = state.latest if name is None else job_named(state, name)
    if job is None and name is not None:
        job = job_named(state, os.path.basename(os.path.normpath(name)))
    if job is None:
        what = "no job yet" if name is None else f"no job called {name}"
        raise FarmError(f"This farm has {what}. `fsdispatch jobs` lists them.")
    return job
