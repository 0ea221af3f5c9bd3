"""What tasks and jobs used, in words."""

from math import ceil

from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Usage
from fsdispatch.views.text import duration, size

_HEADROOM = 1.1  # Samples can miss a brief peak.
_UNSEEN_MB = 32  # A brief task that is smaller than its slot goes unmeasured.


def task_usage(usage: Usage) -> str:
    parts = [] if usage.cpu_seconds is None else [f"{duration(usage.cpu_seconds)} of CPU"]
    parts += [f"{_memory(usage.max_rss_mb)} of memory at its peak"] if usage.max_rss_mb else []
    return ", and ".join(parts)


def job_usage(job: JobState) -> str:
    """Sum up the CPU time of all ended attempts, and give the peak among the present results."""
    cpu_seconds = sum(each.cpu_seconds for each in job.completions)
    if not cpu_seconds:
        return ""
    seconds = sum(each.seconds for each in job.completions)
    words = f"Its tasks ran for {duration(seconds)} and used {duration(cpu_seconds)} of CPU."
    if peak_mb := max((each.max_rss_mb for each in job.present_completions), default=0):
        words += f" The largest took {_memory(peak_mb)}, so --memory {_enough(peak_mb)} would do."
    return words


def _memory(megabytes: float) -> str:
    return f"{ceil(megabytes):,} MB" if megabytes < 1024 else size(int(megabytes * (1 << 20)))


def _enough(peak_mb: int) -> str:
    wanted = max(peak_mb, _UNSEEN_MB) * _HEADROOM
    return f"{ceil(wanted / 10) * 10}M" if wanted <= 1000 else f"{ceil(wanted / 102.4) / 10:g}G"
