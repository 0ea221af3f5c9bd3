"""These functions find and kill the descendants of a process, on every system."""

import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress

_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # On Windows, any signal ends a process at once.


def children(pid: int) -> list[int]:
    if sys.platform == "linux" and os.path.exists("/proc/thread-self/children"):
        found: list[int] = []
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/children", "rb") as children:
                    found += map(int, children.read().split())
        return found
    import psutil

    with suppress(psutil.Error):
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def trees(roots: Iterable[int]) -> list[int]:
    """Return these processes and all their descendants, each after its parent."""
    found = list(roots)
    for pid in found:
        found += children(pid)
    return list(dict.fromkeys(found))


def kill_trees(roots: Iterable[int]) -> None:
    for pid in trees(roots):
        with suppress(OSError):  # It has ended, or it belongs to another user.
            os.kill(pid, _KILL)
