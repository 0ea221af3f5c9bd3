"""A step, or one piece of it, once the files of all its inputs are known."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property

from fsdispatch.commands.words import Words, words_of_line
from fsdispatch.steps.file_sets import StampedPath, stamp_of
from fsdispatch.steps.placeholders import filled_line
from fsdispatch.steps.tasks import GIVEN, Step

Inputs = dict[str, dict[str, StampedPath]]  # By input, and then by piece.


class Work:
    """`env` is what the job adds, and `find` returns where this machine has a workflow's path."""

    def __init__(
        self,
        step: Step,
        piece: str,
        inputs: Inputs,
        env: dict[str, str],
        find: Callable[[str], str],
        setup: str = "",
    ) -> None:
        self.step, self.piece, self.inputs, self.find = step, piece, inputs, find
        self.env = env | {"": setup} if setup else env  # No variable has an empty name.

    @cached_property
    def key(self) -> str:
        """This is a stamp of the command, of what earlier steps made, and of the user's paths."""
        inputs = {
            name: [
                (piece, file.path)
                if self._is_given(name)
                else (piece, os.path.basename(file.path), file.stamp)
                for piece, file in pieces.items()
            ]
            for name, pieces in self.inputs.items()
        }
        tables = [sorted(table.items()) for table in (inputs, self.step.outputs, self.env)]
        return stamp_of((self.step.command, self.step.folder, tables))

    @cached_property
    def given(self) -> str:
        """This is a stamp of the user's own files. It is no part of the key, for `--keep`."""
        names = sorted(filter(self._is_given, self.inputs))
        return stamp_of([file.stamp for name in names for file in self.inputs[name].values()])

    def paths(self) -> dict[str, list[str]]:
        """Return the paths that each input stands for."""
        return {
            name: [self.find(file.path) for file in pieces.values()]
            for name, pieces in self.inputs.items()
        }

    def words(self, results: str, variables: Mapping[str, str]) -> Words:
        """Return what the step names outside the results folder, whose files the key covers."""
        paths = self.paths()
        outputs = {name: [os.path.join(results, name)] for name in self.step.outputs}
        words = words_of_line(filled_line(self.step.command, paths | outputs), variables)
        words.plain += (path for each in paths.values() for path in each)
        for found in (words.plain, words.patterns, words.replaced, words.appended):
            found[:] = (word for word in dict.fromkeys(found) if results not in word)
        return words

    def _is_given(self, name: str) -> bool:
        return self.step.inputs[name].step == GIVEN
