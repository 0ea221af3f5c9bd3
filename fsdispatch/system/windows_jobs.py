"""Job objects. Whatever a process in one starts is in it too, and cannot leave."""

import _winapi
import ctypes
import sys
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

_ACCOUNTING, _PROCESS_LIST, _EXTENDED_LIMITS = 1, 3, 9
_DIE_ON_UNHANDLED_EXCEPTION, _KILL_ON_JOB_CLOSE = 0x400, 0x2000
_TICKS_PER_SECOND = 10_000_000
KILLED = 1  # The exit code, since Windows has none for that.

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
kernel32.CreateJobObjectW.restype = wintypes.HANDLE


def call(function: str, handle: int, *arguments: Any) -> int:
    """Call a Windows function that takes a handle first and returns zero when it fails."""
    result: int = getattr(kernel32, function)(wintypes.HANDLE(handle), *arguments)
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_sizes", ctypes.c_size_t * 2),
        ("process_limit", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
    )


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (
        ("basic", _BasicLimits),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory_sizes", ctypes.c_size_t * 4),
    )


class _Accounting(ctypes.Structure):
    _fields_ = (
        ("user_ticks", ctypes.c_int64),
        ("kernel_ticks", ctypes.c_int64),
        ("ticks_this_period", ctypes.c_int64 * 2),
        ("page_faults", wintypes.DWORD),
        ("processes_ever", wintypes.DWORD),
        ("processes_now", wintypes.DWORD),
        ("processes_over_limit", wintypes.DWORD),
    )


class _ProcessList(ctypes.Structure):
    _fields_ = (
        ("assigned", wintypes.DWORD),
        ("listed", wintypes.DWORD),
        ("pids", ctypes.c_size_t * 16384),
    )


class JobObject:
    def __init__(self, *, dies_with_us: bool) -> None:
        self._handle: int = call("CreateJobObjectW", 0, None)
        if dies_with_us:
            limits = _ExtendedLimits()
            # The second keeps a crashed task from waiting for someone to close a dialog.
            limits.basic.flags = _KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION
            size = ctypes.sizeof(limits)
            call(
                "SetInformationJobObject",
                self._handle,
                _EXTENDED_LIMITS,
                ctypes.byref(limits),
                size,
            )

    def add(self, process: int) -> None:
        call("AssignProcessToJobObject", self._handle, wintypes.HANDLE(process))

    @property
    def is_empty(self) -> bool:
        return not self._accounts().processes_now

    @property
    def pids(self) -> list[int]:
        found = _ProcessList()
        self._query(_PROCESS_LIST, found)
        return list(found.pids[: found.listed])

    @property
    def cpu_seconds(self) -> float:
        """Return the CPU time of the job's processes, including those that have ended."""
        accounts = self._accounts()
        return float(accounts.user_ticks + accounts.kernel_ticks) / _TICKS_PER_SECOND

    def terminate(self) -> None:
        call("TerminateJobObject", self._handle, KILLED)

    def close(self) -> None:
        _winapi.CloseHandle(self._handle)

    def _accounts(self) -> _Accounting:
        found = _Accounting()
        self._query(_ACCOUNTING, found)
        return found

    def _query(self, kind: int, into: ctypes.Structure) -> None:
        size = ctypes.sizeof(into)
        call("QueryInformationJobObject", self._handle, kind, ctypes.byref(into), size, None)


def job_of_this_process(*, dies_with_us: bool) -> JobObject:
    job = JobObject(dies_with_us=dies_with_us)
    job.add(_winapi.GetCurrentProcess())
    return job
