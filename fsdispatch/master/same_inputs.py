"""Finding the jobs whose results would go beside the same files, so that they take turns."""

import os

from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Batch
from fsdispatch.share.packs import Store


def folders_overlap(store: Store, one: JobState, other: JobState) -> bool:
    first, second = (os.path.join(store.files(job).source, "") for job in (one, other))
    return first.startswith(second) or second.startswith(first)


def jobs_with_same_inputs(
    store: Store, job: JobState, batch: Batch, others: list[JobState]
) -> list[int]:
    nearby = [other for other in others if folders_overlap(store, job, other)]
    paths = {_path(store, job, raw) for raw in batch.inputs} if nearby else set()
    return [other.number for other in nearby if _has_any(store, other, paths)]


def _has_any(store: Store, job: JobState, paths: set[str]) -> bool:
    try:
        inputs = (raw for each in job.listing for raw in store.batch(each.at).inputs)
        return any(_path(store, job, raw) in paths for raw in inputs)
    except OSError as error:
        if store.farm.will_pass(error):
            raise
        return False  # Its inputs are damaged, so its tasks cannot run.


def _path(store: Store, job: JobState, raw: bytes) -> str:
    return os.path.normpath(store.files(job).task_file(os.fsdecode(raw)))
