"""Running a step's program from inside a Python call."""

import errno
import os
import shutil
import sys
import time

from fsdispatch.actions.shell import Invocation
from fsdispatch.api.errors import StepFailed
from fsdispatch.slot import STRAY_GRACE_SECONDS
from fsdispatch.slot.runner import CannotStart
from fsdispatch.slot.turn import REASON_CHARACTERS
from fsdispatch.system import processes
from fsdispatch.system.processes import Child

POLL_SECONDS = 0.02


def run_program(invocation: Invocation, variables: dict[str, str]) -> tuple[int, str]:
    """Its exit code and last line of stderr, once all that it started has ended."""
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
        deadline = time.monotonic() + STRAY_GRACE_SECONDS
        while processes.has_strays(child, ()):
            if time.monotonic() > deadline:
                child.kill()
                break
            relay([], POLL_SECONDS)
        while relay([], 0):
            pass
    finally:
        os.close(reader)
        os.close(writer)
    lines = tail.decode(errors="replace").strip().splitlines()
    return exit_code, lines[-1].strip() if lines else ""


def _start(invocation: Invocation, variables: dict[str, str], stderr: int) -> Child:
    argv, env = invocation.argv, {**os.environ, **variables, **invocation.env}
    _find(invocation.program or argv[0])
    program, streams = _find(argv[0]), (None, sys.stdout.fileno(), stderr)
    try:
        return Child(program, argv, env, streams)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A script with no #! line, which any shell would run.
            return Child("/bin/sh", ["sh", program, *argv[1:]], env, streams)
        if error.errno == errno.E2BIG:
            raise StepFailed(
                "its pieces are too many for one command line. Split into fewer, larger ones"
            ) from None
        raise CannotStart(f"cannot start {argv[0]}: {error.strerror}. Check its #! line") from None


def _find(name: str) -> str:
    if path := shutil.which(name):
        return path
    if os.path.dirname(name) and os.path.exists(name):
        raise CannotStart(f"{name} is not executable. Run `chmod +x {name}`")
    raise CannotStart(f"{name} was not found. Install it, or correct the name")
