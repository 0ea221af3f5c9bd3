"""Matching the inputs of a command typed again to the tasks that its job already has.

A list may come in any order, so no step reads a stored batch or frame once for each task.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache
from hashlib import blake2b
from itertools import repeat

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Batch, Inputs
from fsdispatch.core.ranges import Numbers
from fsdispatch.core.records import Completed
from fsdispatch.core.spec import Location
from fsdispatch.core.tasks import DONE, STATES
from fsdispatch.share.packs import Store
from fsdispatch.share.result_files import is_intact

LONG_INPUT_BYTES = 48  # The index holds only a digest of a longer input.
# These are the tasks of a batch that the job already has, each with its position in the batch.
Known = dict[int, int]


class InputMatcher:
    """A task is known by its input and by which repeat of that input it is, never by position."""

    def __init__(self, store: Store, job: JobState) -> None:
        self._store = store
        self._job = job
        self._names_are_unique = job.spec.source == "folder"
        self._index: dict[bytes, int] | None = None  # It has each input's first task not yet taken.
        self._next_repeat = dict[int, int]()  # It has the next task with the same input, by task.
        # While the inputs come exactly as they did last time, no index is needed.
        last_feed = job.batches[job.listing_start - 1].at.file if job.listing_start else None
        self._last_listing = [b for b in job.batches[: job.listing_start] if b.at.file == last_feed]
        self._in_step = not job.listing
        self._matched = 0
        self._outdated = set(ranges.each(job.outdated))
        # These two have what each task was last listed with, if its batch is among `_recalled`.
        self._stamps: list[str] = []
        self._files: list[str] = []
        self._recalled: set[Location] = set()
        self._shared_stamp_at = cache(lambda at: _shared_stamp(job, store.batch(at)))
        self._readable: dict[Location, bool] = {}  # The keys are frames of results.

    def match(self, batch: Batch) -> tuple[Numbers, Numbers]:
        """Return each input's task, and those among them that must run again."""
        tasks = self._as_last_time(batch) or self._by_index(batch)
        self._matched += 1
        size = len(self._job.tasks)
        known = {task: at for at, task in enumerate(ranges.each(tasks)) if task < size}
        if self._job.spec.again:
            return tasks, ranges.compact(sorted(known))
        stale = {
            *self._named_by_client(known),
            *self._listed_otherwise(batch, known),
            *self._lost(known),
            *self._lacking_files_beside(batch, known),
        }
        return tasks, ranges.compact(sorted(stale))

    # ---- Which task each input is

    def _as_last_time(self, batch: Batch) -> Numbers | None:
        if self._in_step and self._matched < len(self._last_listing):
            earlier = self._last_listing[self._matched]
            if self._has_inputs(earlier) and self._store.batch(earlier.at).inputs == batch.inputs:
                return earlier.tasks
        self._in_step = False
        return None

    def _by_index(self, batch: Batch) -> Numbers:
        index = self._index = self._build_index() if self._index is None else self._index
        next_new = len(self._job.tasks)
        tasks = []
        for key in _keys(batch):
            task = index.pop(key, next_new)
            if task == next_new:
                next_new += 1
            if self._names_are_unique:
                index[key] = task
            elif task in self._next_repeat:
                index[key] = self._next_repeat.pop(task)
            tasks.append(task)
        return ranges.compact(tasks)

    def _build_index(self) -> dict[bytes, int]:
        job, size = self._job, len(self._job.tasks)
        key_of: list[bytes | None] = [None] * size
        for inputs in job.inputs_of(range(size)):  # A task's latest listing comes last.
            keys = _keys(self._store.batch(inputs.at)) if self._has_inputs(inputs) else repeat(None)
            for task, key in zip(ranges.each(inputs.tasks), keys, strict=False):
                key_of[task] = key
        for task in () if self._names_are_unique else ranges.each(job.tasks.find(*STATES)):
            key_of[task] = None  # This listing has taken it.
        index: dict[bytes, int] = {}
        for task in reversed(range(size)):
            if (known := key_of[task]) is not None:
                if known in index:
                    self._next_repeat[task] = index[known]
                index[known] = task
        return index

    # ---- Which of them must run again

    def _named_by_client(self, known: Known) -> set[int]:
        return (
            set() if self._job.complete else known.keys() & self._outdated
        )  # Late ones are newer.

    def _listed_otherwise(self, batch: Batch, known: Known) -> list[int]:
        earlier = self._job.inputs_of(known)
        shared = _shared_stamp(self._job, batch)
        if shared is not None and all(self._shared_stamp_at(b.at) == shared for b in earlier):
            return []
        for inputs in earlier:
            self._recall(inputs)
        return [*self._with_other_stamps(batch, known), *self._with_other_scripts(batch, known)]

    def _recall(self, inputs: Inputs) -> None:
        if inputs.at in self._recalled:
            return
        job, batch = self._job, self._store.batch(inputs.at)
        for column in (self._stamps, self._files):
            column += [""] * (len(job.tasks) - len(column))
        files = batch.files if job.spec.action == "script" else []
        for at, task in enumerate(ranges.each(inputs.tasks)):
            if job.batch_of(task) is inputs:
                self._stamps[task] = batch.stamp(at)
                if files:
                    self._files[task] = files[at]
        self._recalled.add(inputs.at)

    def _with_other_stamps(self, batch: Batch, known: Known) -> Iterator[int]:
        for task, at in known.items():
            before, now = self._stamps[task], batch.stamp(at)
            if before != now and self._job.tasks[task] == DONE:  # Its record covers the digests.
                before, now = before.rpartition("\n")[2], now.rpartition("\n")[2]
            if before != now:
                yield task

    def _with_other_scripts(self, batch: Batch, known: Known) -> Iterator[int]:
        """The client has judged the finished scripts, unless they were saved again since."""
        job = self._job
        for task, at in known.items() if job.spec.action == "script" else ():
            is_judged = job.tasks[task] == DONE and not job.complete
            if not is_judged and self._files[task] != batch.files[at]:
                yield task

    def _lost(self, known: Known) -> list[int]:
        """Find the tasks whose stored results cannot be read."""
        completions = self._job.completions_of(known)
        distinct = dict(zip(map(id, completions), completions, strict=True))
        lost = {key for key, each in distinct.items() if each and not self._is_stored(each)}
        pairs = zip(known, completions, strict=True) if lost else ()
        return [task for task, completion in pairs if id(completion) in lost]

    def _lacking_files_beside(self, batch: Batch, known: Known) -> Iterator[int]:
        job, store = self._job, self._store
        for task in sorted(known) if job.spec.results == "beside" else ():
            completion, name = job.completion_of(task), os.fsdecode(batch.inputs[known[task]])
            if task in job.unpublished:  # It may have ended while an earlier one was looked at.
                continue
            if completion and not is_intact(store.farm, store.files(job), name, completion):
                yield task

    def _has_inputs(self, inputs: Inputs) -> bool:
        """Say whether a batch can be read. If not, new tasks take the place of its tasks."""
        return self._can(lambda: self._store.batch(inputs.at))

    def _is_stored(self, completion: Completed) -> bool:
        if (at := completion.at) not in self._readable:
            self._readable[at] = self._can(lambda: self._store.files(self._job).read_frame(at))
        return self._readable[at]

    def _can(self, read: Callable[[], object]) -> bool:
        try:
            read()
        except OSError as error:
            if self._store.farm.will_pass(error):
                raise
            return False
        return True


def _keys(batch: Batch) -> list[bytes]:
    return [
        raw if len(raw) <= LONG_INPUT_BYTES else blake2b(raw, digest_size=16).digest()
        for raw in batch.inputs
    ]


def _shared_stamp(job: JobState, batch: Batch) -> str | None:
    """Return the stamp that all of a batch's tasks have, or None if each must be compared."""
    return None if batch.stamps or job.spec.action == "script" else batch.version
