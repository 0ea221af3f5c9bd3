"""Naming a process so that another on the same machine can prove it dead."""

import os
import socket
import sys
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
def _host() -> str:
    return socket.gethostname()


@cache
def _realm() -> str:
    if sys.platform == "linux":
        with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read(8)}-{os.stat('/proc/self/ns/pid').st_ino}"
    if sys.platform == "darwin":  # A room of Macs may well have one host name.
        import ctypes

        text, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
        read = ctypes.CDLL(None).sysctlbyname
        if not read(b"kern.bootsessionuuid", text, ctypes.byref(size), None, ctypes.c_size_t(0)):
            return text.value[:8].decode()
    return "host"


def _stat_fields(pid: int) -> list[bytes]:
    """Return the fields of proc_pid_stat(5) from the third on."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()


def _birth(pid: int) -> str | None:
    """Return the process's start in a form that no change of the clock alters, or None if gone."""
    if sys.platform == "linux" and _realm() != "host":
        try:
            fields = _stat_fields(pid)
        except (FileNotFoundError, ProcessLookupError):
            return None if not _exists(pid) else ""  # hidepid hides other users' processes.
        return None if fields[0] == b"Z" else fields[19].decode()
    import psutil

    try:
        process = psutil.Process(pid)
        if sys.platform == "win32":  # Elsewhere psutil moves this time along with the clock.
            return f"{process.create_time():.3f}"
        return None if process.status() == psutil.STATUS_ZOMBIE else ""
    except psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied:
        return ""


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except ProcessLookupError:
        return False
    return True


def this_process() -> ProcessId:
    return ProcessId(_host(), _realm(), os.getpid(), _birth(os.getpid()) or "")


def is_local(process: ProcessId) -> bool:
    return process.host == _host() and process.realm == _realm()


def is_proven_dead(process: ProcessId) -> bool:
    return is_local(process) and _birth(process.pid) not in ("", process.birth)


def is_being_killed(pid: int) -> bool:
    """Say whether a process has been killed, though a hung share may keep its pipes open."""
    if sys.platform != "linux":
        return False
    try:
        fields = _stat_fields(pid)
    except OSError:
        return False
    return bool(int(fields[6]) & _PF_EXITING or int(fields[28]) & _SIGKILL_BIT)
