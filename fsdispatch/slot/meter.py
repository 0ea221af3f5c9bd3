"""Measures the CPU time and the memory of all the processes of a slot's running task.

The system tells the CPU time of each process as it ends, and the peak of the largest. The sum over
a pipeline or a pool can only be sampled while it runs.
"""

import threading
import time
from collections.abc import Collection
from contextlib import suppress

from fsdispatch.core.messages import Usage
from fsdispatch.system import processes
from fsdispatch.system.process_memory import proportional_mb, resident_mb

_TIME_PER_COST = 50  # Sampling takes at most one part in so many of a core.
_LONGEST_PAUSE_SECONDS = 1.0
_MAY_COUNT_TWICE_MB = 32  # If a plain sum could be too high by more, shared pages are sought out.
_QUICK_SECONDS = 0.02


class Meter:
    def __init__(self) -> None:
        self.others: Collection[int] = ()  # These long-lived programs serve other jobs.
        self.memory_mb = 0.0  # This is the latest sample.
        self._cpu_seconds: float | None = None
        self._peak_mb = 0.0
        self._next_sample = 0.0
        self._survey: _Survey | None = None
        self._surveyed_mb = 0.0

    def pids(self) -> list[int]:
        return processes.descendants(self.others)

    def add(self, cpu_seconds: float, peak_mb: float = 0.0) -> None:
        """Count processes of the task that have ended."""
        self._cpu_seconds = (self._cpu_seconds or 0.0) + cpu_seconds
        self._peak_mb = max(self._peak_mb, peak_mb)

    def sample(self, now: float) -> None:
        if now < self._next_sample:
            return
        began = time.thread_time()
        sizes = {pid: resident_mb(pid) for pid in self.pids()}
        total, largest = sum(sizes.values()), max(sizes.values(), default=0.0)
        if total - largest > _MAY_COUNT_TWICE_MB:
            total = min(total, max(largest, self._without_repeats(sizes, now)))
        self.memory_mb, self._peak_mb = total, max(self._peak_mb, total)
        cost = time.thread_time() - began
        self._next_sample = now + min(cost * _TIME_PER_COST, _LONGEST_PAUSE_SECONDS)

    def take(self) -> Usage | None:
        """Return what is known of the task that has just ended, and start afresh."""
        cpu_seconds, peak_mb = self._cpu_seconds, self._peak_mb
        if cpu_seconds is None and not peak_mb:
            return None
        self._cpu_seconds, self._survey = None, None
        self.memory_mb = self._peak_mb = self._surveyed_mb = 0.0
        return Usage(cpu_seconds, peak_mb or None)

    def _without_repeats(self, pids: Collection[int], now: float) -> float:
        """Return the latest sum in which the pages that forked processes share count once."""
        survey = self._survey
        if survey is None or now >= survey.next_due:
            if survey:
                self._surveyed_mb = survey.total_mb
            survey = self._survey = _Survey(pids)
            with suppress(RuntimeError):  # The limit on threads may be reached.
                survey.start()
                survey.join(_QUICK_SECONDS)
        return survey.total_mb or self._surveyed_mb


class _Survey(threading.Thread):
    """It has a thread of its own, so that a share that hangs cannot hold up a timeout."""

    def __init__(self, pids: Collection[int]) -> None:
        super().__init__(daemon=True)
        self.total_mb = 0.0
        self.next_due = float("inf")
        self._pids = pids

    def run(self) -> None:
        self.total_mb = sum(map(proportional_mb, self._pids))
        self.next_due = time.monotonic() + _TIME_PER_COST * time.thread_time()
