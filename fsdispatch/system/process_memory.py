"""How much memory processes hold, in megabytes."""

import mmap
import sys
from contextlib import suppress


def resident_mb(pid: int) -> float:
    """Return what a process has in memory, which is 0 once it has ended. It never blocks."""
    if sys.platform == "linux":
        with suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[1]) * mmap.PAGESIZE / (1 << 20)
        return 0.0
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss / (1 << 20)
    return 0.0


def proportional_mb(pid: int) -> float:
    """Like `resident_mb`, but on Linux a page that n processes share counts as 1/n of a page.

    It is slow, and it blocks while the process is mapping a file on a share that hangs.
    """
    with suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        return next((int(line.split()[1]) for line in file if line.startswith(b"Pss:")), 0) / 1024
    return resident_mb(pid)


def free_and_total_mb() -> tuple[int, int]:
    """Return what programs could still get without swapping, and all that the machine has."""
    import psutil

    memory = psutil.virtual_memory()
    return memory.available >> 20, memory.total >> 20
