"""Stamping inputs with the programs and files behind them, so that a change runs them again."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress

from fsdispatch.commands.programs import ProgramStamps
from fsdispatch.commands.shell import line_invocation, named_programs
from fsdispatch.commands.template import Template
from fsdispatch.core.messages import Batch
from fsdispatch.errors import FarmError


class ProgramStamper:
    def __init__(
        self,
        command: str,
        template: Template | None,
        columns: tuple[str, ...],
        values_of: Callable[[bytes], list[str]],
    ) -> None:
        self._template = template
        self._columns = columns
        self._values_of = values_of
        self._programs = ProgramStamps()
        named = named_programs(command)
        self._version = self._programs.of([*named, *_own_program_on_path(command)])
        self._inputs_name_programs = any("{" in program for program in named)

    def stamp(self, batch: Batch, *, as_shell_lines: bool) -> None:
        template, inputs = self._template, batch.inputs
        batch.version = self._version
        if as_shell_lines:
            by_line = {raw: self._of_line(os.fsdecode(raw)) for raw in set(inputs)}
            shared = set(by_line.values())
            if len(shared) == 1:
                batch.version = shared.pop()
            else:
                batch.stamps = [by_line[raw] for raw in inputs]
        elif template and (template.uses_number or self._inputs_name_programs):
            numbered = enumerate(inputs, batch.first + 1)
            batch.stamps = [self._of_filled(template, raw, number) for number, raw in numbered]
        if self._columns:
            columns = ascii(self._columns)
            batch.stamps = [stamp + columns for stamp in batch.stamps or [""] * len(inputs)]

    def _of_line(self, line: str) -> str:
        return self._programs.of(named_programs(line))

    def _of_filled(self, template: Template, raw: bytes, number: int) -> str:
        line = ""
        if self._inputs_name_programs:
            with suppress(FarmError):  # Such a value fails its own task, and not the whole job.
                line = template.preview(self._values_of(raw), number)
        return self._of_line(line) + f"#{number}" * template.uses_number


def _own_program_on_path(command: str) -> list[str]:
    """Find the user's own program. The system's programs differ between machines."""
    program = line_invocation(command).program
    path = shutil.which(program) if program and not os.path.dirname(program) else None
    if path is None or os.path.basename(path).startswith("python"):
        return []
    return [path] if os.stat(path).st_uid or path.startswith(os.path.expanduser("~")) else []
