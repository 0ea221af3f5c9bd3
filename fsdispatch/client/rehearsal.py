"""Listing a job's inputs again in a private copy of the state, for `--dry-run`."""

from collections.abc import Iterator
from copy import copy

from fsdispatch.core import apply_requests, ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Batch
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import JobOpened, TasksListed
from fsdispatch.core.spec import JobSpec, Location
from fsdispatch.core.state import State
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.master.input_matcher import InputMatcher
from fsdispatch.share.packs import Store


def listed_again(
    state: State, store: Store, source: JobSource, spec: JobSpec, job: JobState, outdated: Ranges
) -> Iterator[tuple[Batch, Iterator[int]]]:
    """Do to `state` what a master would do, and yield each batch with its tasks."""
    unsent: dict[Location, Batch] = {}
    read_batch, store = store.batch, copy(store)
    store.batch = lambda at: unsent.get(at) or read_batch(at)  # type: ignore[assignment]
    job.reopen(JobOpened(job=job.number, token=job.token, spec=spec, outdated=outdated))
    matcher = InputMatcher(store, job)
    for batch in source.batches():
        tasks, rerun = matcher.match(batch)
        unsent[at := Location("", len(unsent), 0)] = batch
        record = TasksListed(job=job.number, at=at, tasks=tasks, rerun=rerun)
        apply_requests.tasks_listed(state, job, record)
        yield batch, ranges.each(tasks)
