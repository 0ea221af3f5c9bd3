"""Checks for `doctor`, which try on a real folder what the protocol relies on."""

import os
import secrets
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import filelock

from fsdispatch.share.disk import Disk
from fsdispatch.system import files

ROUNDS = 9
_CONTENT = b"fsdispatch doctor\n"


class FsChecks:
    def __init__(self, disk: Disk, folder: str) -> None:
        self._disk = disk
        self._folder = folder

    def renames(self) -> bool:
        """Try a rename onto an existing name, by which a result replaces an older one."""
        old, new = self._put("old", _CONTENT), self._put("new", b"stale")
        self._disk.rename(old, new)
        return "old" not in self._disk.list(self._folder) and self._disk.read(new) == _CONTENT

    def creates_exclusively(self) -> bool:
        """Try to create one name twice, which is how only one of two masters wins."""
        self._put("once", _CONTENT)
        try:
            self._put("once", _CONTENT)
        except FileExistsError:
            return True
        return False

    def locks(self) -> bool:
        path = os.path.join(self._folder, "lock")
        lock = partial(filelock.FileLock, path, blocking=False, fallback_to_soft=False)
        try:
            with lock(), lock():
                return False
        except filelock.Timeout:
            return True
        except (OSError, NotImplementedError):
            return False

    def ticket_seconds(self) -> float:
        """The median time to write, sync, rename and read a small file."""
        times = []
        for number in range(ROUNDS):
            began = time.perf_counter()
            path = self._put(f"ticket{number}", _CONTENT)
            self._disk.rename(path, f"{path}.claimed")
            self._disk.read(f"{path}.claimed")
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    def space(self) -> tuple[int, int]:
        return self._disk.space(self._folder)

    def _put(self, name: str, content: bytes) -> str:
        path = os.path.join(self._folder, name)
        self._disk.put(path, content, "new", 0o600, sync=True)
        return path


@contextmanager
def fs_checks_in(parent: str) -> Iterator[FsChecks]:
    disk = Disk(local=files.is_local_disk(parent))
    folder = os.path.join(parent, f".doctor-{secrets.token_hex(6)}")
    disk.make_folder(folder, 0o700)
    try:
        yield FsChecks(disk, folder)
    finally:
        with suppress(OSError):
            for name in disk.list(folder):
                disk.remove(os.path.join(folder, name))
            disk.remove_folder(folder)
