"""A worker's standard output and error notice their use, and survive a call's misuse."""

import io
import sys
from typing import Any

from fsdispatch.calls import running


class _WatchedFile(io.FileIO):
    def write(self, data: Any) -> int:
        running.note_output()
        return super().write(data)


class _LastingBuffer(io.BufferedWriter):
    def close(self) -> None:
        """Stay open, since a call's own wrapper closes this whenever it is freed."""
        self.flush()


def open_anew() -> None:
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            _LastingBuffer(_WatchedFile(fd, "w", closefd=False)),
            "utf-8",
            "backslashreplace",
            line_buffering=True,
        )
        for fd in (1, 2)
    )


def flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:
        open_anew()


def put_back(streams: tuple[Any, Any, Any]) -> None:
    sys.stdin, sys.stdout, sys.stderr = streams
    flush()  # A call may have detached them.
