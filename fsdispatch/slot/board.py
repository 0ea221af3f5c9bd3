"""Memory that a slave shares with all of its slots.

Unlike the pipes, it needs no loop to serve it. So it works from a signal handler, and while the
slave's loop hangs on the share. Times are those of the machine's monotonic clock.
"""

import mmap
import tempfile
import time
from typing import IO, NamedTuple

_STALE_SECONDS = 3.0  # A slot that has been silent for this long is dead or stuck.
_NUMBER_BYTES = 8


class Notice(NamedTuple):
    """What a slot last said of its running task."""

    time: float
    used_mb: float
    excess_mb: float  # The task uses this much more than it has booked.


_WIDTH = len(Notice._fields)


def board_file(slots: int) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(bytes((slots + 1) * _WIDTH * _NUMBER_BYTES))  # A hole could raise SIGBUS later.
    file.flush()
    return file


class Board:
    """Row 0 is the slave's, and each other row belongs to the slot of that number."""

    def __init__(self, fd: int) -> None:
        self._numbers = memoryview(mmap.mmap(fd, 0)).cast("d")

    @property
    def stop_by(self) -> float:
        """The slave's tasks must be gone by this time. It is 0 until they are told to stop."""
        return self._numbers[0]

    @stop_by.setter
    def stop_by(self, moment: float) -> None:
        self._numbers[0] = moment

    def post(self, slot: int, used_mb: float, excess_mb: float) -> None:
        for column, number in enumerate(Notice(time.monotonic(), used_mb, excess_mb)):
            self._numbers[slot * _WIDTH + column] = number

    def clear(self, slot: int) -> None:
        self._numbers[slot * _WIDTH] = 0.0

    def notices(self) -> dict[int, Notice]:
        """Return a notice for each slot whose task has lasted for a tick, and still runs."""
        numbers, oldest = self._numbers, max(0.0, time.monotonic() - _STALE_SECONDS)
        return {
            slot: Notice(*numbers[slot * _WIDTH : (slot + 1) * _WIDTH])
            for slot, posted in enumerate(numbers[_WIDTH::_WIDTH], 1)
            if posted > oldest
        }
