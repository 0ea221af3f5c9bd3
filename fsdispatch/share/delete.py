"""Deleting files, and counting what that frees. It needs no room on the share."""

import errno
import os
import stat
from collections.abc import Callable, Iterable

from fsdispatch.share.farm import FarmFolder

# Already gone, or a folder that still holds a stranger's file or an `.nfs*` entry.
_HARMLESS = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY}
)


class Deleter:
    def __init__(self, farm: FarmFolder, preview: Callable[[str], None] | None = None) -> None:
        """With `preview`, each file's path is passed to that and nothing is deleted."""
        self.files = 0
        self.bytes = 0
        self.errors: dict[str, OSError] = {}
        self._disk = farm.disk
        self._preview = preview

    def remove(self, paths: Iterable[str]) -> bool:
        """Remove files and empty folders. Return False if one could not be removed."""
        clean = True
        for path in paths:
            try:
                self._remove(path)
                self.errors.pop(path, None)
            except OSError as error:
                if error.errno not in _HARMLESS:
                    self.errors[path], clean = error, False
        return clean

    def _remove(self, path: str) -> None:
        # fsdispatch stores resolved paths and makes no links, so a link is someone else's doing.
        if os.path.realpath(path) != path:
            return
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode):
            (self._preview or self._disk.remove)(path)
            self.files += 1
            self.bytes += status.st_size
        elif stat.S_ISDIR(status.st_mode) and not self._preview:
            self._disk.remove_folder(path)
