"""What other processes are, and how much work they have done."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    cpu_seconds: float  # With that of the children that it has waited for.
    io_bytes: int  # Read and written. It is 0 where the system does not tell, as on macOS.
    is_running: bool  # It wants the CPU or waits for a disk at this moment.


def usage_of(pids: Iterable[int]) -> dict[int, Usage]:
    """Return the work done by each of these processes that has not ended."""
    found = {}
    for pid in pids:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            cpu_seconds = sum(process.cpu_times()[:4])
            found[pid] = Usage(cpu_seconds, _io(process), _is_running(process))
    return found


def tree_of(pid: int) -> list[int]:
    """Return a process and all its descendants."""
    pids = [pid]
    with suppress(psutil.Error):
        pids += (each.pid for each in psutil.Process(pid).children(recursive=True))
    return pids


def any_has_threads(pids: Iterable[int]) -> bool:
    with suppress(psutil.Error):
        return any(psutil.Process(pid).num_threads() > 1 for pid in pids)
    return True


def command_lines(pids: Iterable[int]) -> list[str]:
    lines = []
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                lines.append(" ".join(process.cmdline()).strip() or process.name())
    return lines


def _io(process: psutil.Process) -> int:
    with suppress(psutil.AccessDenied):  # A process such as ssh-agent hides its counters.
        if sys.platform == "linux":
            counters = process.io_counters()
            return counters.read_chars + counters.write_chars
        if sys.platform == "win32":
            counters = process.io_counters()
            return counters.read_bytes + counters.write_bytes
    return 0


def _is_running(process: psutil.Process) -> bool:
    # Windows and macOS also call a process that waits "running".
    busy = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return sys.platform == "linux" and process.status() in busy


def any_holds(pids: Iterable[int], pipes: Iterable[int]) -> bool:
    """Say whether one of the processes may have one of our pipes open. Only Linux can say no."""
    if sys.platform != "linux":
        return True
    names = {os.readlink(f"/proc/self/fd/{fd}") for fd in pipes}
    for pid in pids:
        with suppress(OSError):  # It has ended, or it hides its files as ssh-agent does.
            if any(os.readlink(fd) in names for fd in Path(f"/proc/{pid}/fd").iterdir()):
                return True
    return False
