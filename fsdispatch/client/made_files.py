"""Telling a job's products from new inputs, where both lie in the folder that it runs over."""

import os
import re
from typing import Literal

from fsdispatch.client.outdated import origins_of, present_for
from fsdispatch.client.task_words import TaskWords
from fsdispatch.commands.stamps import stamp_at
from fsdispatch.core.job import JobState
from fsdispatch.core.origin import Stamp
from fsdispatch.core.tasks import DONE, HELD
from fsdispatch.share.packs import Store

_STEM_END = re.compile(r"[._-]")


class MadeFiles:
    """It reads each of the job's records and listings once, however often it is asked."""

    def __init__(self, store: Store, job: JobState) -> None:
        self._store = store
        self._job = job
        self._folder = store.files(job).source
        self._present = present_for(store, job)
        self._words = TaskWords(store, job)
        self._batches = self._completions = 0
        self._inputs: set[str] = set()
        self._endings: set[str] = set()
        self._by_stem: dict[str, int] = {}
        self._made: dict[str, tuple[Stamp, list[int]]] = {}
        self._unwatched: set[int] = set()

    def catch_up(self) -> None:
        job, first, batches = self._job, self._completions, self._job.batches[self._batches :]
        self._batches, self._completions = self._batches + len(batches), len(job.completions)
        for inputs in batches:
            with self._store.unless_damaged():
                for task, raw in self._store.listed(inputs):
                    stem, ending = os.path.splitext(os.fsdecode(raw))
                    self._inputs.add(stem + ending)
                    self._endings.add(ending)
                    self._by_stem[stem] = task
        for _, origin in origins_of(self._store, job, first):
            self._unwatched.update(origin.tasks if origin.unwatched else ())
            for name, stamp in origin.written.items():
                path = self._present.path(name)
                self._made[path] = stamp, self._made.get(path, (stamp, []))[1] + origin.tasks[:8]

    def kind_of(self, name: str) -> Literal["input", "product", "unsure"]:
        """An event names no process, so a file that a user added meanwhile may seem to be made."""
        if name in self._inputs:
            return "input"
        path = os.path.normpath(os.path.join(self._folder, name))
        if path not in self._made:
            return "product" if self._may_be_left_over(name) else "input"
        stamp, tasks = self._made[path]
        if os.path.splitext(name)[1] not in self._endings or any(
            self._is_named_after(path, task) for task in tasks
        ):
            return "product"
        return "unsure" if stamp.has_same_size_and_time(stamp_at(path)) else "input"

    def _is_named_after(self, path: str, task: int) -> bool:
        words = self._words.words(task)
        if path in map(self._words.path, words.plain + words.replaced + words.appended):
            return True
        own = os.path.basename(self._words.values_as_paths(task)[0])
        stem = re.escape(os.path.splitext(own)[0])
        return bool(re.search(rf"(?<![^\W_]){stem}(?![^\W_])", os.path.basename(path)))

    def _may_be_left_over(self, name: str) -> bool:
        """Say whether a file is named after the input of a task whose writes were not recorded."""
        job = self._job
        stems = (name[: end.start()] for end in _STEM_END.finditer(name))
        for task in (self._by_stem[stem] for stem in stems if stem in self._by_stem):
            was_cut_off = job.tasks[task] != DONE and (job.earlier[task] or job.tasks[task] == HELD)
            is_unlike = os.path.splitext(name)[1] not in self._endings
            if was_cut_off or task in self._unwatched:
                path = os.path.normpath(os.path.join(self._folder, name))
                words = self._words.words(task)
                if is_unlike or path in map(self._words.path, words.plain + words.replaced):
                    return True
        return False
