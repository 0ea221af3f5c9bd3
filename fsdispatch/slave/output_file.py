"""One stream of one attempt, on its way to a file of its own.

A task that prints without end must not fill the share for everyone. But a share that others have
filled is no fault of this task, which should wait for room. So a stream gives up after a time that
is shorter the more of the lost room it has taken itself: at once if it took it all.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from fsdispatch.share.disk import FULL, Writer, reserved_bytes
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system.limits import limit_behind

LARGE_BYTES = 1 << 20  # Less than this is never blamed for a full disk, and may use its reserve.
PATIENCE_SECONDS = 2.0  # A stream that has taken half of the lost room waits this long.


class OutputFile:
    def __init__(self, farm: FarmFolder, create: Callable[[], Writer]) -> None:
        self.check = farm.checksum.running_check()
        self.unsynced = bytearray()  # A full share may refuse these bytes only at the sync.
        self.ended = False
        self.error = ""  # It says why the output is lost, which fails its task.
        self._farm, self._create = farm, create
        self._path = ""
        self._writer: Writer | None = None
        self._size = 0
        self._free_at_first: int | None = None
        self._full_since: float | None = None

    def write(self, now: float) -> None:
        """Write what has been added. After an OSError, call it again."""
        try:
            while self.unsynced and not self.error:
                self._write_what_fits()
                self._full_since = None
        except OSError as error:
            if error.errno in FULL and self._has_filled_the_disk(now):
                size = f"{self._size >> 20:,} MB"
                self._give_up(f"its output filled the disk at {size}, and was removed")
            elif self._farm.will_pass(error):
                raise
            else:
                path, why = error.filename or self._path, limit_behind(error) or error.strerror
                self._give_up(f"its output could not be stored in {path}: {why}")
        self.unsynced.clear()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def remove(self) -> None:
        if self._writer:
            self._writer.close()
            with suppress(OSError):
                self._farm.disk.remove(self._path)

    def _write_what_fits(self) -> None:
        writer = self._writer = self._writer or self._create()
        self._path = writer.path
        count = len(self.unsynced)
        if self._size + count > LARGE_BYTES:
            free, total = self._farm.disk.space(os.path.dirname(self._path))
            if self._free_at_first is None:
                self._free_at_first = free + self._size
            if total:  # Some file systems do not say how large they are.
                count = min(count, max(free - reserved_bytes(total), LARGE_BYTES - self._size))
            if count <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._path)
        data = bytes(self.unsynced[:count])
        writer.write(self._size, data, sync=True)
        self._size += count
        self.check.update(data)
        del self.unsynced[:count]

    def _has_filled_the_disk(self, now: float) -> bool:
        if self._free_at_first is None or self._size <= LARGE_BYTES:
            return False
        self._full_since = self._full_since or now
        lost_room = self._free_at_first - self._farm.disk.space(os.path.dirname(self._path))[0]
        return now - self._full_since >= PATIENCE_SECONDS * (lost_room / self._size - 1)

    def _give_up(self, reason: str) -> None:
        self.error = reason.encode(errors="backslashreplace").decode()
        self.remove()
