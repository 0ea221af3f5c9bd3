"""Finding and starting a task's program, and seeing all that it starts to an end."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Collection, Mapping

from fsdispatch.slot import STRAY_GRACE_SECONDS
from fsdispatch.system import processes
from fsdispatch.system.processes import Child


class CannotStart(Exception):
    """This machine lacks something that the task needs."""


class ArgumentsTooLong(ValueError):
    pass


def find_program(name: str, search_path: str | None = None) -> str:
    if path := shutil.which(name, path=search_path):
        return path
    if os.path.dirname(name) and os.path.exists(name):
        raise CannotStart(f"{name} is not executable. Run `chmod +x {name}`")
    raise CannotStart(f"{name} was not found. Install it, or correct the name")


def start_program(
    program: str, argv: list[str], env: Mapping[str, str], streams: tuple[int | None, int, int]
) -> Child:
    """Raises ValueError for arguments that no machine could pass."""
    try:
        try:
            return Child(program, argv, env, streams)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, which any shell would run.
            return Child("/bin/sh", ["sh", program, *argv[1:]], env, streams)
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise ArgumentsTooLong(error.strerror) from None
        hint = ". Check its #! line" if error.errno == errno.ENOENT else ""
        raise CannotStart(f"cannot start {argv[0]}: {error.strerror}{hint}") from None


def outwait_strays(ended: Child, spared: Collection[int], pause: Callable[[], object]) -> None:
    """Give what it left running a moment to finish, and then kill that."""
    deadline = time.monotonic() + STRAY_GRACE_SECONDS
    while processes.has_strays(ended, spared):
        if time.monotonic() > deadline:
            ended.kill(spared)
            return
        pause()
