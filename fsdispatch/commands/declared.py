"""The files that `--depends` and `--creates` name, for what cannot be seen."""

import glob
import os
import shlex
from collections.abc import Callable, Sequence

from fsdispatch.core.spec import JobSpec

_Filler = Callable[[Sequence[str], int], list[str]]


class Declared:
    """Each path may hold the placeholders of a command. A mistaken one raises FarmError."""

    def __init__(self, spec: JobSpec) -> None:
        self._depends = [_filler(text, spec) for text in spec.depends]
        self._creates = [_filler(text, spec) for text in spec.creates]

    def __bool__(self) -> bool:
        return bool(self._depends or self._creates)

    def filled(self, values: Sequence[str], number: int) -> tuple[list[str], list[str]]:
        """Return the paths that one task depends on, and those that it creates."""
        return (
            [path for fill in self._depends for path in fill(values, number)],
            [path for fill in self._creates for path in fill(values, number)],
        )


def as_pattern(path: str, cwd: str) -> str:
    """Return the pattern for a file, for all the files below a folder, or for itself."""
    if os.path.isdir(here := os.path.join(cwd, path)):
        return os.path.join(glob.escape(path), "**")
    return glob.escape(path) if os.path.exists(here) else path


def _filler(text: str, spec: JobSpec) -> _Filler:
    if "{" not in text:
        return lambda *_: [text]
    from fsdispatch.commands.placeholders import Columns
    from fsdispatch.commands.template import Template

    template = Template(f"ls {shlex.quote(text)}", Columns(spec.columns, spec.width))
    return lambda values, number: template.fill(values, number).argv[1:]
