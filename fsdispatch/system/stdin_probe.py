"""Whether a program has dealt with all its input, where the system shows that."""

import sys
from collections.abc import Collection
from typing import NamedTuple


class Look(NamedTuple):
    listening: bool  # Input would wake some thread.
    may_act: bool  # Some thread runs, or may wake without more input.
    piped: frozenset[str]  # The threads that read from an earlier stage of a pipeline.


class StdinProbe:
    """This one sees nothing."""

    is_simple = False  # At the last look it was one thread, reading its standard input.

    def look(self) -> Look | None:
        """None where the system does not tell."""
        return None

    def is_simply_starved(self) -> bool:
        """A quick look at a program that `is_simple`. False means only that it takes a full one."""
        return False

    def close(self) -> None:
        pass


def stdin_probe_of(pid: int, input_fd: int, others: Collection[int]) -> StdinProbe:
    """Watches a child, and every other descendant of ours outside the trees of `others`."""
    if sys.platform == "linux":
        from fsdispatch.system.linux_stdin_probe import LinuxAppetite

        return LinuxAppetite(pid, input_fd, others)
    return StdinProbe()
