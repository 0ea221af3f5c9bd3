"""Running a step's program from inside a Python call."""

import os
import sys
import tempfile
from contextlib import suppress

from fsdispatch.calls.errors import StepFailed
from fsdispatch.commands.shell import Invocation
from fsdispatch.commands.strict_shell import FAILURE_FILE_VARIABLE, strict
from fsdispatch.slot.background import outwait_strays
from fsdispatch.slot.chunk_run import REASON_CHARACTERS
from fsdispatch.slot.spawn import ArgumentsTooLong, find_program, start_program
from fsdispatch.system import processes
from fsdispatch.system.processes import Child

POLL_SECONDS = 0.02


def run_program(invocation: Invocation, variables: dict[str, str]) -> tuple[int, str]:
    """Its exit code and last line of stderr, once all that it started has ended."""
    with tempfile.TemporaryDirectory(prefix="fsdispatch-step-") as folder:
        failures = os.path.join(folder, "failures")
        variables = {**variables, FAILURE_FILE_VARIABLE: failures}
        exit_code, last_line = _run(strict(invocation), variables)
        with suppress(FileNotFoundError), open(failures) as file:
            exit_code = exit_code or int(file.readline() or 1)
    return exit_code, last_line


def _run(invocation: Invocation, variables: dict[str, str]) -> tuple[int, str]:
    processes.become_parent_of_orphans()
    reader, writer = processes.make_pipe()
    tail = b""

    def relay(fds: list[int], seconds: float) -> bool:
        nonlocal tail
        processes.wait_for([reader, *fds], seconds)
        if data := processes.read_now(reader):
            sys.stderr.buffer.write(data)
            sys.stderr.flush()
            tail = (tail + data)[-4 * REASON_CHARACTERS :]
        return bool(data)

    try:
        child = _start(invocation, variables, writer)
        while (exit_code := child.poll()) is None:
            relay([] if child.exit_fd is None else [child.exit_fd], POLL_SECONDS)
        outwait_strays(child, (), lambda: relay([], POLL_SECONDS))
        while relay([], 0):
            pass
    finally:
        os.close(reader)
        os.close(writer)
    lines = tail.decode(errors="replace").strip().splitlines()
    return exit_code, lines[-1].strip() if lines else ""


def _start(invocation: Invocation, variables: dict[str, str], stderr: int) -> Child:
    argv, env = invocation.argv, {**os.environ, **variables, **invocation.env}
    find_program(invocation.program or argv[0])
    try:
        return start_program(find_program(argv[0]), argv, env, (None, sys.stdout.fileno(), stderr))
    except ArgumentsTooLong:
        raise StepFailed(
            "its pieces are too many for one command line. Split into fewer, larger ones"
        ) from None
