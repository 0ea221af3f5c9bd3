"""Naming a process so that another on the same machine can prove it dead."""

import os
import platform
from contextlib import suppress
from functools import cache
from typing import NamedTuple

_PF_EXITING = 0x4
_SIGKILL_BIT = 1 << 8


class ProcessId(NamedTuple):
    host: str
    realm: str  # Process numbers mean the same to all who share this: one boot, one namespace.
    pid: int
    birth: str


@cache
def _realm() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read(8)}-{os.stat('/proc/self/ns/pid').st_ino}"
    return "host"


def _stat_fields(pid: int) -> list[bytes]:
    """Those of proc_pid_stat(5) from the third on."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()


def _birth(pid: int) -> str | None:
    """When the process began, in terms that a change of the clock leaves alone. None: it ended."""
    if _realm() != "host":
        try:
            fields = _stat_fields(pid)
        except (FileNotFoundError, ProcessLookupError):
            return None if not _exists(pid) else ""  # hidepid hides other users' processes.
        return None if fields[0] == b"Z" else fields[19].decode()
    import psutil

    return "" if psutil.pid_exists(pid) else None


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except ProcessLookupError:
        return False
    return True


def this_process() -> ProcessId:
    return ProcessId(platform.node(), _realm(), os.getpid(), _birth(os.getpid()) or "")


def is_local(process: ProcessId) -> bool:
    return process.host == platform.node() and process.realm == _realm()


def is_proven_dead(process: ProcessId) -> bool:
    return is_local(process) and _birth(process.pid) not in ("", process.birth)


def is_being_killed(pid: int) -> bool:
    """A killed process keeps its pipes open for as long as one of its files hangs on a share."""
    try:
        fields = _stat_fields(pid)
    except OSError:
        return False
    return bool(int(fields[6]) & _PF_EXITING or int(fields[28]) & _SIGKILL_BIT)
