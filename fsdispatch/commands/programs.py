"""Stamps of the script and program files that a command names.

A stamp has a line `DIGEST PATH` for each, so a slave can also check that none was altered.
"""

import os
import stat
from collections.abc import Iterable
from hashlib import blake2b, file_digest

from fsdispatch.errors import FarmError


def _digest(path: str) -> str | None:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(path, "rb") as file:
            return file_digest(file, lambda: blake2b(digest_size=12)).hexdigest()
    except (OSError, ValueError):
        return None


class ProgramStamps:
    """Reads each file once, however many tasks name it."""

    def __init__(self, folder: str = "") -> None:
        self._folder = folder
        self._lines: dict[str, str] = {}

    def of(self, paths: Iterable[str]) -> str:
        return "".join(map(self._line, paths))

    def _line(self, path: str) -> str:
        line = self._lines.get(path)
        if line is None:
            digest = _digest(os.path.join(self._folder, path)) if path.isprintable() else None
            line = f"{digest} {path}\n" if digest else ""
            if len(self._lines) < 100_000:
                self._lines[path] = line
        return line


def verify_programs(stamp: str) -> None:
    """Raise FarmError if a program was altered. One with an absolute path is trusted."""
    for line in stamp.split("\n")[:-1]:
        digest, _, path = line.partition(" ")
        if not os.path.isabs(path) and _digest(path) != digest:
            raise altered(path)


def altered(path: str) -> FarmError:
    return FarmError(
        f"{path} is not what was submitted, and this farm has a key. "
        "If the change is yours, submit it again"
    )
