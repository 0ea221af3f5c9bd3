"""The mount that holds a farm on this machine, and what it says about paths and missing files."""

import os
import time
from functools import lru_cache

from fsdispatch.system import files

_MAX_STEPS = 256  # Links may form a circle.
DELETED_AFTER_SECONDS = 5.0  # A server that has just started may show an empty share at first.


def leaves_mount(folder: str, path: str, mount_point: str) -> bool:
    """Say whether a path from `folder` climbs out of the mount, by `..` or by a relative link."""
    parts = path.split("/")
    for _ in range(_MAX_STEPS):
        if not parts or os.path.isabs(path):
            return False
        part = parts.pop(0)
        if part == ".." and folder == mount_point:
            return True
        step = os.path.normpath(os.path.join(folder, part))
        if os.path.islink(step):
            path = os.readlink(step)
            parts[:0] = path.split("/")
        else:
            folder = step
    return False


class Mount:
    def __init__(self, root: str) -> None:
        self._root = root
        self._point = files.mount_point(root)
        self.missing_since: float | None = None
        self.holds = lru_cache(256)(self._holds)

    def _holds(self, relative: str) -> bool:
        """Whether a path from the farm stays on the share. What lies beyond differs by machine."""
        path = os.path.normpath(os.path.join(self._root, relative))
        is_inside = not leaves_mount(self._root, relative, self._point)
        return is_inside and files.mount_point(path) == self._point

    def has_lost_farm(self, *, is_missing: bool) -> bool:
        """Whether the farm has stayed missing for a while, although its share was mounted."""
        if not is_missing or files.mount_point(self._root) != self._point:
            self.missing_since = None
            return False
        self.missing_since = self.missing_since or time.monotonic()
        return time.monotonic() - self.missing_since >= DELETED_AFTER_SECONDS
