"""A step, or one piece of it, once the files of all its inputs are known."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property

from fsdispatch.commands.words import Words, words_of_line
from fsdispatch.steps.file_sets import StampedPath, stamp_of
from fsdispatch.steps.names import file_names
from fsdispatch.steps.placeholders import filled_line
from fsdispatch.steps.tasks import GIVEN, Step, Value

Inputs = dict[str, dict[str, StampedPath]]  # By input, and then by piece.


class Work:
    """`env` and `setup` are the job's. `find` returns where this machine has a workflow's path."""

    def __init__(
        self,
        step: Step,
        piece: str,
        inputs: Inputs,
        env: dict[str, str],
        find: Callable[[str], str],
        setup: str = "",
        values: Mapping[str, list[Value]] = {},
    ) -> None:
        self.step, self.piece, self.inputs, self.find = step, piece, inputs, find
        setup = step.options.setup.line if step.options.setup else setup
        self.env = env | {"": setup} if setup else env  # No variable has an empty name.
        self._values: dict[str, list[Value]] = {
            **values,
            **{name: [text] for name, text in step.params.items()},
        }
        self._cells = [v for each in values.values() for v in each if isinstance(v, StampedPath)]

    @cached_property
    def outputs(self) -> dict[str, str]:
        """These are the names of the files and folders to make."""
        return file_names(self.step.outputs, self.arguments())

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
        values = {
            name: [getattr(v, "path", v) for v in each] for name, each in self._values.items()
        }
        tables = [sorted(table.items()) for table in (inputs | values, self.step.outputs, self.env)]
        return stamp_of((self.step.command, self.step.folder, tables))

    @cached_property
    def given(self) -> str:
        """This is a stamp of the user's own files. It is no part of the key, for `--keep`."""
        names = sorted(filter(self._is_given, self.inputs))
        files = [file for name in names for file in self.inputs[name].values()]
        return stamp_of([file.stamp for file in files + self._cells])

    def arguments(self) -> dict[str, list[str]]:
        """Return what each input and value stands for. A table's row is no argument."""
        named: dict[str, list[Value]] = {
            name: [*files.values()] for name, files in self.inputs.items() if files
        }
        return {
            name: [each if isinstance(each, str) else self.find(each.path) for each in values]
            for name, values in (named | self._values).items()
        }

    def words(self, results: str, variables: Mapping[str, str]) -> Words:
        """Return what the step names outside the results folder, whose files the key covers."""
        outputs = {name: [os.path.join(results, name)] for name in self.step.outputs}
        words = words_of_line(filled_line(self.step.command, self.arguments() | outputs), variables)
        files = [file for pieces in self.inputs.values() for file in pieces.values()]
        words.plain += (self.find(file.path) for file in files + self._cells)
        for found in (words.plain, words.patterns, words.replaced, words.appended):
            found[:] = (word for word in dict.fromkeys(found) if results not in word)
        return words

    def _is_given(self, name: str) -> bool:
        return self.step.inputs[name].step == GIVEN
