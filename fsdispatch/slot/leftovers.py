"""Waits for leftovers, which are the processes that a task's program leaves running.

They are part of the task, so they may run while any of them works. Once all have been idle for a
while, they are killed.
"""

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


def await_leftovers(
    ended: Child,
    spared: Collection[int],
    pause: Callable[[], object],
    tell: Callable[[str], None],
) -> None:
    """Return when nothing that `ended` started is left, outside the trees of `spared`.

    `pause` waits for a moment, and returns something true if the task has printed. If it raises,
    as at a timeout, the processes are killed too. `tell` gets a line that names those killed.
    """
    if not processes.has_leftovers(ended, spared):
        return
    timer = _IdleTimer(ended, spared)
    try:
        while timer.idle_seconds() < IDLE_SECONDS:
            if pause():
                timer.note_work()
            if not processes.has_leftovers(ended, spared):
                return
    except BaseException:
        _kill(ended, spared, tell, "before it had finished")
        raise
    _kill(ended, spared, tell, f"after {IDLE_SECONDS:g} s with no CPU or I/O")


class _IdleTimer:
    """Finds out how long it is since any of the processes did some work."""

    def __init__(self, ended: Child, spared: Collection[int]) -> None:
        self._ended, self._spared = ended, spared
        self._worked = self._sampled = time.monotonic()
        self._usage: dict[int, tuple[float, int]] = {}  # These are CPU seconds and bytes, by pid.

    def note_work(self) -> None:
        self._worked = time.monotonic()

    def idle_seconds(self) -> float:
        if time.monotonic() - self._sampled >= SAMPLE_SECONDS:
            self._sample()
        return self._sampled - self._worked

    def _sample(self) -> None:
        from fsdispatch.system.process_usage import usage_of  # Most tasks never need psutil.

        self._sampled = time.monotonic()
        found = usage_of(processes.leftovers(self._ended, self._spared))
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

    names = [repr(line[:100]) for line in command_lines(processes.leftovers(ended, spared))]
    if ended.pid in spared:  # It only forked the program that has ended, and serves on.
        processes.kill_leftovers(spared)
    else:
        ended.kill(spared)
    if more := names[_NAMES_SHOWN:]:
        names[_NAMES_SHOWN:] = [f"{len(more)} more"]
    if names:
        tell(f"fsdispatch: killed what the task left running, {when}: {', '.join(names)}")
