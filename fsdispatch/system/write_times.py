"""When the descendants of this process were writing, by the counters in Linux's proc_pid_io(5).

An inotify event names no process. These times tell a task's own write from a user's edit.
"""

import os
import sys
import time
from functools import cached_property
from io import FileIO

from fsdispatch.system.process_tree import children, trees

_CLOCK_TICK_SECONDS = 0.02  # A file's time is taken from a clock that lags by up to one tick.
_STALE_SECONDS = 0.05


class WriteTimes:
    """`output_bytes` counts what they wrote to our own pipes, which is no write to a file."""

    def __init__(self) -> None:
        self.output_bytes = 0
        self._sampled = 0.0
        self._counts: tuple[int | None, int] = 0, 0
        self._spans: list[tuple[float, float]] = []
        self._bytes = 0.0

    @property
    def is_known(self) -> bool:
        """Say whether the counters could be read. If not, any write is taken to be possible."""
        return self._counts[0] is not None

    def start(self) -> None:
        if time.time() - self._sampled > _STALE_SECONDS:
            self.sample()
        self._spans, self._bytes = [], 0

    def sample(self) -> None:
        (before, output), total, now = self._counts, self._bytes_written(), time.time()
        unknown = total is None or before is None
        more = float("inf") if unknown else (total or 0) - (before or 0)
        if more != self.output_bytes - output:
            is_joined = self._spans and self._spans[-1][1] == self._sampled
            self._spans.append((self._spans.pop()[0] if is_joined else self._sampled, now))
            self._bytes += max(0, more)
        self._sampled, self._counts = now, (total, self.output_bytes)

    def could_have_written(self, size: int, moments: tuple[float, ...] | None) -> bool:
        """Say whether they wrote this much since `start`, and at one of these times if given."""
        if not self._spans or size > self._bytes:
            return False
        return moments is None or any(
            low - _CLOCK_TICK_SECONDS <= moment <= high
            for low, high in self._spans
            for moment in moments
        )

    def _bytes_written(self) -> int | None:
        if sys.platform != "linux":
            return None
        try:
            # A process's counter includes its own threads, and the children that it has waited for.
            whole, own = map(_counter, self._own_counters)
            total = whole - own
            for pid in trees(children(os.getpid())):
                with open(f"/proc/{pid}/io", "rb", buffering=0) as file:
                    total += _counter(file)
        except (OSError, ValueError):
            return None
        return total

    @cached_property
    def _own_counters(self) -> list[FileIO]:
        return [FileIO(f"/proc/{name}/io") for name in ("self", "thread-self")]


def _counter(file: FileIO) -> int:
    file.seek(0)
    return int(file.read(256).split()[3])
