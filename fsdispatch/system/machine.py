"""What this machine has to offer."""

import glob
import os


def usable_cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def memory_mb() -> int:
    import psutil

    return psutil.virtual_memory().total >> 20


def gpu_names(count: int | None) -> tuple[str, ...]:
    """As CUDA_VISIBLE_DEVICES knows them. A scheduler that sets it has chosen for us."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        names = tuple(name for name in visible.split(",") if name.strip() not in ("", "-1"))
        if count is None or count <= len(names):
            return names[:count]
    return tuple(map(str, range(len(glob.glob("/dev/nvidia[0-9]*")) if count is None else count)))
