"""Whether a program has dealt with all its input, where the system shows that."""

from typing import NamedTuple


class Look(NamedTuple):
    listening: bool  # Input would wake some thread.
    may_act: bool  # Some thread runs, or may wake without more input.
    piped: frozenset[str]  # The threads that read from an earlier stage of a pipeline.


class StdinProbe:
    """A probe for systems that do not show what a program is waiting for."""

    is_simple = False  # At the last look it was one thread, reading its standard input.

    def look(self) -> Look | None:
        """Return what the program's threads are doing, or None if the system does not tell."""
        return None

    def is_simply_starved(self) -> bool:
        """Check quickly that a simple program waits for input. After False, use `look`."""
        return False

    def close(self) -> None:
        pass
