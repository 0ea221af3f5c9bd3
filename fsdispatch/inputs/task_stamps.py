"""What a task's command takes from its place in the list, and the digests that a key calls for."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from fsdispatch.commands.declared import Declared
from fsdispatch.commands.programs import NamedDigests
from fsdispatch.commands.template import Template
from fsdispatch.commands.words import Words, words_of_line
from fsdispatch.core.messages import Batch
from fsdispatch.core.spec import JobSpec
from fsdispatch.errors import FarmError


class TaskStamps:
    def __init__(
        self,
        template: Template | None,
        columns: tuple[str, ...],
        values_of: Callable[[bytes], list[str]],
        version: str = "",
    ) -> None:
        """`version` ends each stamp, so that no result is kept once it has changed."""
        self._template = template
        self._columns = ascii(columns) if columns else version
        self._values_of = values_of
        self._keyed: tuple[JobSpec, NamedDigests, Declared] | None = None

    def add_digests(self, spec: JobSpec, cwd: str) -> None:
        if spec.action != "script":  # A script's own digest is always sent.
            self._keyed = spec, NamedDigests(cwd), Declared(spec)

    def exempt(self, paths: Iterable[str]) -> None:
        if self._keyed:
            self._keyed[1].exempt(paths)

    def stamp(self, batch: Batch) -> None:
        numbers = range(batch.first + 1, batch.first + 1 + len(batch.inputs))
        if self._template and self._template.uses_number:
            batch.stamps = [f"#{number}{self._columns}" for number in numbers]
        elif self._keyed and self._keyed[0].action != "filter":
            batch.stamps = [self._columns] * len(numbers)
        else:
            batch.version = self._columns
        if not self._keyed:
            return
        spec, digests, _ = self._keyed
        if spec.action == "filter":
            batch.version = digests.of(words_of_line(spec.command, os.environ)) + self._columns
            return
        words = list(map(self._words, batch.inputs, numbers))
        for each in words:  # One line may write what another reads.
            digests.exempt(each.replaced + each.appended)
        batch.stamps = [digests.of(w) + rest for w, rest in zip(words, batch.stamps, strict=True)]

    def _words(self, raw: bytes, number: int) -> Words:
        assert self._keyed is not None
        (spec, _, declared), values, words = self._keyed, self._values_of(raw), Words()
        with suppress(FarmError):  # Such a value fails its own task, and not the whole job.
            line = self._template.preview(values, number) if self._template else " ".join(values)
            words = words_of_line(line, {**os.environ, **spec.env})
            words.replaced += declared.filled(values, number)[1]
        return words
