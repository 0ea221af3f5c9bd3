"""Waits for the processes that a task's program leaves running, since they are part of the task.

They are waited for as long as any of them works, and killed once all have been idle for a while.
"""

import sys
import time
from collections.abc import Callable, Collection

from fsdispatch.system import processes
from fsdispatch.system.processes import Child

IDLE_SECONDS = 10.0
SAMPLE_SECONDS = 0.5
# The timers of an idle Java or Node process use a little CPU.
IDLE_CPU_SECONDS = 0.1
# An idle daemon, such as Gradle's, also checks its health and logs that.
IDLE_DAEMON_BYTES = 1 << 18
_NAMES_SHOWN = 5


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def outwait_strays(
    ended: Child,
    spared: Collection[int],
    pause: Callable[[], object],
    tell: Callable[[str], None] = _to_stderr,
) -> None:
    """Return when nothing that `ended` started is left, outside the trees of `spared`.

    `pause` waits for a moment, and returns something true if the task has printed. If it raises,
    as at a timeout, the processes are killed too. `tell` gets a line that names those killed.
    """
    if not processes.has_strays(ended, spared):
        return
    watch = _Watch(ended, spared)
    try:
        while watch.idle_seconds() < IDLE_SECONDS:
            if pause():
                watch.note_work()
            if not processes.has_strays(ended, spared):
                return
    except BaseException:
        _kill(ended, spared, tell, "before it had finished")
        raise
    _kill(ended, spared, tell, f"after {IDLE_SECONDS:g} s with no CPU or I/O")


class _Watch:
    """Finds out how long it is since any of the processes did some work."""

    def __init__(self, ended: Child, spared: Collection[int]) -> None:
        self._ended, self._spared = ended, spared
        self._worked = self._sampled = time.monotonic()
        self._usage: dict[int, tuple[float, int]] = {}  # CPU seconds and bytes, at the last work.

    def note_work(self) -> None:
        self._worked = time.monotonic()

    def idle_seconds(self) -> float:
        if time.monotonic() - self._sampled >= SAMPLE_SECONDS:
            self._sample()
        return self._sampled - self._worked

    def _sample(self) -> None:
        from fsdispatch.system.process_usage import usage_of  # Most tasks never need psutil.

        self._sampled = time.monotonic()
        found = usage_of(processes.strays(self._ended, self._spared))
        for pid, now in found.items():
            cpu_seconds, io_bytes = self._usage.get(pid, (0.0, 0))
            if (
                now.is_running
                or pid not in self._usage
                or now.cpu_seconds - cpu_seconds > IDLE_CPU_SECONDS
                or now.io_bytes - io_bytes > (IDLE_DAEMON_BYTES if now.is_daemon else 0)
            ):
                self._usage = {each: (use.cpu_seconds, use.io_bytes) for each, use in found.items()}
                self._worked = self._sampled
                return


def _kill(ended: Child, spared: Collection[int], tell: Callable[[str], None], when: str) -> None:
    from fsdispatch.system.process_usage import command_lines

    names = [repr(line[:100]) for line in command_lines(processes.strays(ended, spared))]
    if ended.pid in spared:  # It only forked the program that has ended, and serves on.
        processes.kill_strays(spared)
    else:
        ended.kill(spared)
    if more := names[_NAMES_SHOWN:]:
        names[_NAMES_SHOWN:] = [f"{len(more)} more"]
    if names:
        tell(f"fsdispatch: killed what the task left running, {when}: {', '.join(names)}")
