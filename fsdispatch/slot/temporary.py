"""The private TMPDIR of a slot's running task."""

import os
import sys
from contextlib import suppress
from tempfile import TemporaryDirectory

VARIABLES = ("TMPDIR", "TEMP", "TMP") if sys.platform == "win32" else ("TMPDIR",)


class TaskTemporary:
    """Making a folder would slow down short tasks, so one left empty passes to the next in line."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._folder: TemporaryDirectory[str] | None = None

    def path(self) -> str:
        if self._folder is None:
            self._folder = TemporaryDirectory("", "t", self._scratch, ignore_cleanup_errors=True)
        return self._folder.name

    def task_ended(self) -> None:
        with suppress(OSError):
            if self._folder is None or not os.listdir(self._folder.name):
                return
        self.remove()

    def remove(self) -> None:
        folder, self._folder = self._folder, None
        if folder:
            with suppress(OSError, RecursionError):  # The supervisor tries again as it ends.
                folder.cleanup()
