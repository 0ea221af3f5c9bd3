"""Finds and starts a task's program."""

import errno
import os
import shutil
from collections.abc import Mapping

from fsdispatch.system.limits import limit_behind
from fsdispatch.system.processes import Child


class CannotStart(Exception):
    """This machine lacks something that the task needs."""


def find_program(name: str, search_path: str | None = None) -> str:
    if path := shutil.which(name, path=search_path):
        return path
    if os.path.dirname(name) and os.path.exists(name):
        raise CannotStart(f"{name} is not executable. Run `chmod +x {name}`")
    raise CannotStart(f"{name} was not found. Install it, or correct the name")


def start_program(
    program: str, argv: list[str], env: Mapping[str, str], streams: tuple[int | None, int, int]
) -> Child:
    """Start a program. Arguments that no machine could pass raise ValueError."""
    try:
        try:
            return Child(program, argv, env, streams)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # It is a script with no #! line, which any shell would run.
            return Child("/bin/sh", ["sh", program, *argv[1:]], env, streams)
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise ValueError(error.strerror) from None
        hint = ". Check its #! line" if error.errno == errno.ENOENT else ""
        why = limit_behind(error, starting_process=True) or f"{error.strerror}{hint}"
        raise CannotStart(f"cannot start {argv[0]}: {why}") from None
