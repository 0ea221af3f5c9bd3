"""What this machine has to offer."""

import glob
import os
from itertools import takewhile

from fsdispatch.errors import FarmError


def usable_cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def memory_mb() -> int:
    import psutil

    return psutil.virtual_memory().total >> 20


def gpu_names(count: int | None) -> tuple[str, ...]:
    """Name the first `count` of the GPUs that we were given, as CUDA_VISIBLE_DEVICES does."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        # CUDA ignores all from the first entry that names no GPU, such as -1 or NoDevFiles.
        entries = takewhile(_names_a_gpu, map(str.strip, visible.split(",")))
        names, source = tuple(dict.fromkeys(entries)), f"CUDA_VISIBLE_DEVICES={visible!r} gives"
    elif "SLURM_JOB_ID" in os.environ and "ROCR_VISIBLE_DEVICES" not in os.environ:
        # Slurm sets the first variable in a job that has NVIDIA's GPUs, and the second for AMD's.
        names, source = (), "this Slurm job, which sets no CUDA_VISIBLE_DEVICES, has"
    else:
        # Where there are no such files, as on Windows, the user's count is all that we know.
        found = len(glob.glob("/dev/nvidia[0-9]*")) or count or 0
        names, source = tuple(map(str, range(found))), "this machine has"
    if count is not None and count > len(names):
        raise FarmError(
            f"--gpus {count} offers more GPUs than the {len(names)} that {source}. Lower --gpus, "
            "or list the GPUs that are yours in CUDA_VISIBLE_DEVICES."
        )
    return names[:count]


def _names_a_gpu(entry: str) -> bool:
    return entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))
