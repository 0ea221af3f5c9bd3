"""Whether programs other than this slave and its tasks are using the machine."""

import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import psutil

WINDOW_SECONDS = 5.0
FIRST_WINDOW_SECONDS = 1.5
CALM_SECONDS = 30.0  # A person who pauses to think has not left.

if sys.platform == "win32":
    from fsdispatch.system.windows_jobs import job_of_this_process

    _FAMILY = job_of_this_process(dies_with_us=False)  # Before the slave starts any process.


def own_cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, including those that have ended."""
    if sys.platform == "win32":
        return _FAMILY.cpu_seconds
    this, seconds = psutil.Process(), 0.0
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def others_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0.0) - own_cpu_seconds()


class IdleDetector:
    def __init__(
        self,
        tolerated_cores: float,
        measure: Callable[[], float] = others_cpu_seconds,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._tolerated = tolerated_cores
        self._measure = measure
        self._clock = clock
        self._samples: deque[tuple[float, float]] = deque()
        self._was_over = False
        self._busy_until = float("-inf")

    def why_resting(self) -> str:
        now, used, samples = self._clock(), self._measure(), self._samples
        samples.append((now, used))
        while len(samples) > 1 and now - samples[1][0] >= WINDOW_SECONDS:
            samples.popleft()
        span = now - samples[0][0]
        if span < FIRST_WINDOW_SECONDS:
            return "it is measuring the machine's load"
        over = (used - samples[0][1]) / span > self._tolerated
        # It takes two busy counts in a row, since one can miss a task that ends during it.
        if over and (self._was_over or span < WINDOW_SECONDS):
            self._busy_until = now + CALM_SECONDS
        self._was_over = over
        return "other programs are using the machine" if now < self._busy_until else ""
