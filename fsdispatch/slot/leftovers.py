"""A slot waits for leftovers, which are the processes that a task's program leaves running.

They are part of the task, so they may run while any of them works. Once all have been idle for a
while, they are killed. While one holds the task's output, the least activity counts as work. After
that only heavy work counts, because a monitor or a daemon keeps a little active for ever.
"""

import time
from collections.abc import Callable, Collection

from fsdispatch.system import processes
from fsdispatch.system.processes import Child

IDLE_SECONDS = 10.0
SAMPLE_SECONDS = 0.5
IDLE_CPU_SECONDS = 0.1  # The timers of an idle Java or Node process use a little CPU.
HEAVY_CPU_SECONDS, HEAVY_BYTES = 1.0, 16 << 20
_NAMES_SHOWN = 5


class Leftovers:
    """These are the processes that an ended program left, outside the trees of `spared`."""

    def __init__(self, ended: Child, spared: Collection[int]) -> None:
        self._ended, self._spared = ended, spared
        self.signalled = ""  # This names those that got SIGTERM, which may be gone by now.

    def note_signalled(self) -> None:
        self.signalled = names_of(self.pids())

    def exist(self) -> bool:
        return processes.has_leftovers(self._ended, self._spared)

    def pids(self) -> list[int]:
        return processes.leftovers(self._ended, self._spared)

    def kill(self) -> None:
        if self._ended.pid in self._spared:  # It only forked the program, and serves on.
            processes.kill_leftovers(self._spared)
        else:
            self._ended.kill(self._spared)


def await_leftovers(
    leftovers: Leftovers,
    output_pipes: Collection[int],
    pause: Callable[[], object],
    tell: Callable[[str], None],
) -> None:
    """Return when none of the leftovers is running.

    `pause` waits for a moment, and returns something true if the task has printed. If it raises,
    as at a timeout, the processes are killed too. `tell` gets a line that names those killed.
    """
    if not leftovers.exist():
        return
    timer = _IdleTimer(leftovers, output_pipes)
    try:
        while timer.idle_seconds() < IDLE_SECONDS:
            if pause():
                timer.note_work()
            if not leftovers.exist():
                return
    except BaseException:
        _kill(leftovers, tell, "before it had finished")
        raise
    amount = "no" if timer.holds_output else "little"
    _kill(leftovers, tell, f"after {IDLE_SECONDS:g} s with {amount} CPU or I/O")


class _IdleTimer:
    """It finds out how long it is since any of the processes did some work."""

    def __init__(self, leftovers: Leftovers, output_pipes: Collection[int]) -> None:
        self._leftovers, self._output_pipes = leftovers, output_pipes
        self._was_running = False
        self.holds_output = True
        self._worked = self._sampled = time.monotonic()
        self._usage: dict[int, tuple[float, int]] = {}  # These are CPU seconds and bytes, by pid.

    def note_work(self) -> None:
        self._worked = time.monotonic()

    def idle_seconds(self) -> float:
        if time.monotonic() - self._sampled >= SAMPLE_SECONDS:
            self._sample()
        return self._sampled - self._worked

    def _sample(self) -> None:
        from fsdispatch.system import process_usage  # Most tasks never need psutil.

        self._sampled = time.monotonic()
        found = process_usage.usage_of(self._leftovers.pids())
        self.holds_output = process_usage.any_holds(found, self._output_pipes)
        cpu_seconds = io_bytes = 0.0
        for pid, now in found.items():
            before = self._usage.get(pid, (0.0, 0))
            cpu_seconds += now.cpu_seconds - before[0]
            io_bytes += now.io_bytes - before[1]
        is_running = any(now.is_running for now in found.values())
        if self.holds_output:
            is_new = not found.keys() <= self._usage.keys()
            works = is_running or is_new or cpu_seconds > IDLE_CPU_SECONDS or io_bytes > 0
        else:  # On a busy machine, a process that always wants the CPU may get very little.
            is_heavy = cpu_seconds > HEAVY_CPU_SECONDS or io_bytes > HEAVY_BYTES
            works = is_heavy or (is_running and self._was_running)
        self._was_running = is_running
        if works:
            self._usage = {pid: (now.cpu_seconds, now.io_bytes) for pid, now in found.items()}
            self._worked = self._sampled


def names_of(pids: Collection[int]) -> str:
    """Quote the first few command lines of those that are running. It is empty if none is."""
    if not pids:
        return ""
    from fsdispatch.system.process_usage import command_lines

    names = [repr(line[:100]) for line in command_lines(pids)]
    if more := names[_NAMES_SHOWN:]:
        names[_NAMES_SHOWN:] = [f"{len(more)} more"]
    return ", ".join(names)


def _kill(leftovers: Leftovers, tell: Callable[[str], None], when: str) -> None:
    names = leftovers.signalled or names_of(leftovers.pids())
    leftovers.kill()
    if names:
        tell(f"fsdispatch: killed what the task left running, {when}: {names}")
