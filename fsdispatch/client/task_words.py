"""The command of a task that is stored in a farm, and the files that it names."""

import os
from contextlib import suppress
from glob import iglob

from fsdispatch.commands.placeholders import Columns
from fsdispatch.commands.template import Template
from fsdispatch.commands.words import Words, words_of_arguments, words_of_line
from fsdispatch.core.job import JobState
from fsdispatch.errors import FarmError
from fsdispatch.share.packs import Store


class TaskWords:
    def __init__(self, store: Store, job: JobState) -> None:
        spec = job.spec
        self._store = store
        self._job = job
        self._source = store.files(job).source
        self._cwd = store.farm.find(spec.cwd)
        self._template = None
        if spec.action == "command":
            with suppress(FarmError):  # It may be for another system's shell.
                self._template = Template(spec.command, Columns(spec.columns, spec.width))

    def command(self, task: int) -> str:
        """Return the line that the task ran. A script has none."""
        spec, values = self._job.spec, self._values(task)
        if self._template:
            with suppress(FarmError):
                return self._template.preview(values, self._store.number_of(self._job, task))
        return {"shell": " ".join(values), "script": ""}.get(spec.action, spec.command)

    def words(self, task: int) -> Words:
        words = words_of_line(self.command(task), {**os.environ, **self._job.spec.env})
        if self._job.spec.action in ("script", "filter"):
            words.plain += words_of_arguments(self._values(task)).plain
        return words

    def files(self, task: int) -> list[str]:
        """Return the paths that the task's words may name, apart from those that it writes to."""
        words = self.words(task)
        matches = (path for each in words.patterns for path in iglob(each, root_dir=self._cwd))
        written = set(map(self.path, words.replaced + words.appended))
        return [path for path in map(self.path, (*words.plain, *matches)) if path not in written]

    def values_as_paths(self, task: int) -> list[str]:
        return list(map(self.path, self._values(task)))

    def may_be_a_task(self, path: str) -> bool:
        """Say whether a file may be a task of the job's folder, and no helper."""
        return path.startswith(self._source) and not os.path.basename(path).startswith("_")

    def path(self, word: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, word))

    def _values(self, task: int) -> list[str]:
        return self._job.spec.values_of(self._store.input_of(self._job, task), self._source)
