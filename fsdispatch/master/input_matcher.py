"""Matching the inputs of a command typed again to the tasks that its job already has."""

import os
from collections.abc import Callable

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Batch, Inputs
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import Completed
from fsdispatch.core.tasks import DONE
from fsdispatch.share.packs import Store
from fsdispatch.share.result_files import is_intact


class InputMatcher:
    """A task is known by its input and by which repeat of that input it is, never by position."""

    def __init__(self, store: Store, job: JobState) -> None:
        self._store = store
        self._job = job
        self._names_are_unique = job.spec.source == "folder"
        self._index: dict[bytes, list[int]] | None = None
        # While the inputs come exactly as they did last time, no index is needed.
        last_feed = job.batches[job.listing_start - 1].at.file if job.listing_start else None
        self._last_listing = [b for b in job.batches[: job.listing_start] if b.at.file == last_feed]
        self._in_step = not job.listing
        self._matched = 0

    def match(self, batch: Batch) -> tuple[Ranges, Ranges]:
        """Each input's task, and those among them that must run again."""
        tasks = self._as_last_time(batch) or self._by_index(batch)
        self._matched += 1
        known = ranges.overlap(sorted(tasks), 0, len(self._job.tasks))
        if self._job.spec.again:
            return tasks, known
        stale = {
            *self._named_by_client(known),
            *self._changed_programs(batch, tasks),
            *self._lost_or_outdated(batch, tasks, known),
        }
        return tasks, ranges.of(sorted(stale))

    def _as_last_time(self, batch: Batch) -> Ranges | None:
        if self._in_step and self._matched < len(self._last_listing):
            earlier = self._last_listing[self._matched]
            if self._has_inputs(earlier) and self._store.batch(earlier.at).inputs == batch.inputs:
                return earlier.tasks
        self._in_step = False
        return None

    def _by_index(self, batch: Batch) -> Ranges:
        index = self._index = self._build_index() if self._index is None else self._index
        next_new = len(self._job.tasks)
        tasks = []
        for raw in batch.inputs:
            candidates = index.get(raw)
            if candidates:
                tasks.append(candidates[-1] if self._names_are_unique else candidates.pop())
                continue
            if self._names_are_unique:
                index[raw] = [next_new]
            tasks.append(next_new)
            next_new += 1
        return ranges.of(tasks)

    def _build_index(self) -> dict[bytes, list[int]]:
        job, index = self._job, dict[bytes, list[int]]()
        for inputs in filter(self._has_inputs, job.inputs_of([(0, len(job.tasks))])):
            for task, raw in self._store.listed(inputs):
                taken = job.tasks.is_listed(task) and not self._names_are_unique
                if job.batch_of(task) is inputs and not taken:
                    index.setdefault(raw, []).append(task)
        for candidates in index.values():
            candidates.sort(reverse=True)
        return index

    def _named_by_client(self, known: Ranges) -> list[int]:
        outdated = [] if self._job.complete else self._job.outdated  # A late batch is newer.
        return [task for span in known for task in ranges.each(ranges.overlap(outdated, *span))]

    def _changed_programs(self, batch: Batch, tasks: Ranges) -> list[int]:
        job, changed = self._job, []
        is_script = job.spec.action == "script"
        inputs, earlier, positions = None, batch, {}
        for position, task in enumerate(ranges.each(tasks)):
            if task >= len(job.tasks):
                continue
            if job.batch_of(task) is not inputs:
                inputs = job.batch_of(task)
                earlier = self._store.batch(inputs.at)
                is_as_before = inputs.tasks == tasks and _same_stamps(earlier, batch)
                if is_as_before and job.inputs_of(tasks) == [inputs]:  # None was listed since.
                    return []
                positions = {each: at for at, each in enumerate(ranges.each(inputs.tasks))}
            at = positions[task]
            if earlier.stamp(at) != batch.stamp(position) or (
                is_script and job.tasks[task] != DONE and earlier.files[at] != batch.files[position]
            ):
                changed.append(task)
        return changed

    def _lost_or_outdated(self, batch: Batch, tasks: Ranges, known: Ranges) -> list[int]:
        job, stale = self._job, list[int]()
        files = dict(zip(ranges.each(tasks), batch.files, strict=False))
        for span in known:
            for start, stop, completion in job.result_runs(*span):
                if completion is None:
                    continue
                if not self._is_stored(completion):
                    stale += range(start, stop)
                elif files:
                    stale += (
                        t for t in range(start, stop) if self._is_outdated(t, completion, files[t])
                    )
        return stale

    def _has_inputs(self, inputs: Inputs) -> bool:
        """Say whether a batch can be read. If not, new tasks take the place of its tasks."""
        return self._can(lambda: self._store.batch(inputs.at))

    def _is_stored(self, completion: Completed) -> bool:
        return self._can(lambda: self._store.frame(self._job, completion.at))

    def _can(self, read: Callable[[], object]) -> bool:
        try:
            read()
        except OSError as error:
            if self._store.farm.will_pass(error):
                raise
            return False
        return True

    def _is_outdated(self, task: int, completion: Completed, files_now: str) -> bool:
        job, store = self._job, self._store
        seen = store.outcome(job, completion, task).detail.seen
        if seen and files_now and seen != files_now:
            return True
        if job.spec.results != "beside" or task in job.unpublished:
            return False
        name = os.fsdecode(store.input_of(job, task))
        return not is_intact(store.farm, store.files(job), name, completion)


def _same_stamps(one: Batch, other: Batch) -> bool:
    return (one.version, one.stamps, one.files) == (other.version, other.stamps, other.files)
