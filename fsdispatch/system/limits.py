"""The limits that `ulimit` sets: staying within them, and naming the one that was reached."""

import errno
import os
import sys
import threading
from bisect import bisect
from collections.abc import Callable
from functools import cache

from fsdispatch.errors import FarmError

if sys.platform != "win32":
    import resource

SLOTS_PER_SUPERVISOR = 256
_THREAD_STACK_BYTES = 4 << 20
_M_ARENA_MAX = -8  # See mallopt(3).
_OWN_FILES, _OWN_THREADS = 32, 12  # What `fsdispatch run` needs before it has any slot.

_FILES = "the limit on open files (`ulimit -n`) is reached. Raise it, or lower -j"
_PROCESSES = "the limit on processes and threads (`ulimit -u`) is reached. Raise it, or lower -j"
_MEMORY = "memory has run out. Raise its limit (`ulimit -v`), or free some"
_THREADS = (
    "no thread can start. Raise the limit on processes (`ulimit -u`) or on memory (`ulimit -v`), "
    "or lower -j"
)
_BY_ERRNO = {
    errno.EMFILE: _FILES,
    errno.ENOMEM: _MEMORY,
    errno.EFBIG: "the limit on a file's size (`ulimit -f`) is reached. Raise it",
}


def limit_behind(error: BaseException, *, starting_process: bool = False) -> str:
    """The limit that caused the error and the remedy, or nothing if it has another cause."""
    if isinstance(error, OSError):
        if starting_process and error.errno == errno.EAGAIN:  # From a file it means "wait".
            return _PROCESSES
        return _BY_ERRNO.get(error.errno or 0, "")
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return _THREADS
    is_unmapped = isinstance(error, ImportError) and "failed to map segment" in str(error)
    return _MEMORY if is_unmapped or isinstance(error, MemoryError) else ""


def economize_on_threads() -> None:
    """Shrink each thread's stack and heap, which would otherwise use up a low `ulimit -v`."""
    threading.stack_size(_THREAD_STACK_BYTES)
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] >= 0:
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 1)


def check_room_for_slots(slots: int) -> None:
    """Refuse a number of slots that could never all run a task."""
    if sys.platform != "win32" and slots:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # A slave raises its soft limit.
        _check(slots, "open files", "-n", files, _files_for)
        if os.geteuid():  # The limit on processes does not bind root.
            processes = resource.getrlimit(resource.RLIMIT_NPROC)[0]
            _check(slots, "processes", "-u", processes, _processes_for)


def _files_for(slots: int) -> int:
    """Count the open files: two pipes to each slot, and their other ends while it starts."""
    return _OWN_FILES + 2 * slots + 2 * min(slots, SLOTS_PER_SUPERVISOR)


def _processes_for(slots: int) -> int:
    """Count the processes: one for each slot, and one for its task."""
    return _OWN_THREADS + 2 * slots


def _check(slots: int, what: str, option: str, limit: int, needs: Callable[[int], int]) -> None:
    if 0 <= limit < needs(slots):
        most = bisect(range(1, slots), limit, key=needs)
        fewer = f", or give -j {most}" if most else ""
        raise FarmError(
            f"-j {slots} needs {needs(slots)} {what}, and `ulimit {option}` allows {limit}. "
            f"Raise that limit{fewer}."
        )


@cache
def reuse_large_buffers() -> None:
    """Stop glibc from returning each buffer of a few megabytes to the kernel, which is slow.

    It keeps buffers up to the size of the largest that it has freed, so one is made and freed.
    """
    bytes(1 << 24)
