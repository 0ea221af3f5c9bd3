"""The folders in which a job's reads are seen, and the names that its files are recorded under.

Looking at a folder afresh also makes NFS forget the names that it has cached. So the first task of
each submission sees the files as the submitter and the earlier jobs left them.
"""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fsdispatch.commands.environment import is_system_path
from fsdispatch.commands.folders import belongs_to_a_tool, is_skipped_folder
from fsdispatch.system import files
from fsdispatch.system.file_watch import FileWatch

# Each limit is a number of folders, and a number of entries that are listed to find them.
_LOCAL_LIMITS, _SHARE_LIMITS, _NAMED_LIMITS = (20_000, 500_000), (1_000, 50_000), (200, 10_000)
_SMALL_FOLDER_BYTES = 1 << 14
_MAX_UNWATCHED = 50
_REFRESH_SECONDS = 1.0
_MAX_CACHED = 10_000

_Scan = tuple[dict[str, str], list[str], int]


class Place(NamedTuple):
    """A folder that a word of a command leads to."""

    real: str  # Events give this path. It ends with a separator, as `name` does unless empty.
    name: str
    is_watched: bool


class WatchedFolders:
    def __init__(self, watch: FileWatch | None, base: str, roots: list[str], edition: str) -> None:
        self.base = base
        self.is_local = files.is_local_disk(base)
        self.unwatched: list[str] = []
        self._watch = watch
        self._roots = roots
        self._edition = edition
        self._has_link_counts = self.is_local or not files.is_smb(base)
        self._names: dict[str, str] = {}  # It names each root and link, by its real path.
        self._folder_names: dict[str, str | None] = {}
        self._places: dict[tuple[str, str], Place | None] = {}
        self._refreshed: dict[str, float] = {}
        self._size = 0
        self._clock_offset = 0.0
        limits = _LOCAL_LIMITS if self.is_local else _SHARE_LIMITS
        if watch:
            found = watch.once(
                (edition, roots), lambda: (self._scan(roots, limits), self._offset())
            )
            (self._names, unwatched, self._size), self._clock_offset = found
        else:
            unwatched, self._clock_offset = roots, self._offset()
            if not self.is_local:
                self._size = self._scan(roots, limits)[2]
        shown = unwatched if len(unwatched) <= _MAX_UNWATCHED else roots
        self.unwatched = [self.name_for(path, is_relative=True) for path in shown]

    @property
    def root_names(self) -> list[str]:
        return [self.name_for(root, is_relative=True) for root in self._roots]

    def now(self) -> float:
        """Return the time on the clock that dates the files."""
        return time.time() + self._clock_offset

    def name_for(self, path: str, *, is_relative: bool) -> str:
        """Return how a path is recorded. Machines may mount the job's folder in other places."""
        if is_relative or any(_is_below(path, root) for root in self._roots):
            with suppress(ValueError):  # Windows has no relative path to another drive.
                return os.path.relpath(path, self.base).replace(os.sep, "/")
        return path

    def name_of(self, real: str) -> str | None:
        """Return how an event's file is recorded, or None if it is outside the job's folders."""
        if name := self._names.get(real):
            return name
        folder, _, base = real.rpartition("/")
        if not folder:
            return None
        if folder not in self._folder_names:
            if len(self._folder_names) > _MAX_CACHED:
                self._folder_names.clear()
            is_skipped = folder not in self._names and is_skipped_folder(folder)
            self._folder_names[folder] = None if is_skipped else self.name_of(folder)
        name = self._folder_names[folder]
        return name and (base if name == "." else f"{name}/{base}")

    def place(self, cwd: str, folder: str) -> Place | None:
        """Watch the folder that a word names. None means that its files are not recorded."""
        key = cwd, folder
        if key not in self._places:
            if len(self._places) > _MAX_CACHED:
                self._places.clear()
            path = os.path.join(cwd, folder)
            real = os.path.realpath(path)
            if is_system_path(real):
                self._places[key] = None
                return None
            shown = real if ".." in folder else os.path.normpath(path)
            name = self.name_for(shown, is_relative=not os.path.isabs(folder))
            is_watched = bool(self._watch and self._watch.add(real))
            prefix = "" if name == "." else name.rstrip("/") + "/"
            place = Place(os.path.join(real, ""), prefix, is_watched)
            if not (is_watched or os.path.isdir(real)):  # The task may be about to make it.
                self._refresh(os.path.dirname(real))
                return place
            self._places[key] = place
        found = self._places[key]
        if found and not self.is_local:
            self._refresh(found.real)
        return found

    def add_named_folder(self, path: str, name: str) -> None:
        """Watch a small folder outside the job's own, such as that of a named script."""
        real = os.path.realpath(path)
        if self._watch is None or self.name_of(real) or is_skipped_folder(real):
            return
        is_shared = real in (os.path.expanduser("~"), "/tmp", "/var/tmp", "/dev/shm")
        if is_shared or _is_below(self.base, real):
            return
        key = self._edition, real
        self._watch.once(key, lambda: self._scan([real], _NAMED_LIMITS)[2])
        self._names[real] = name
        self._folder_names.clear()

    def add_new_folder(self, real: str) -> Iterator[str]:
        """Watch a folder that has just appeared, and yield the files that it already holds."""
        if is_skipped_folder(real) or not (self._watch and self._watch.add(real)):
            return
        with suppress(OSError):
            entries = _entries(real, _NAMED_LIMITS[1] + 1)
            for entry in () if belongs_to_a_tool([each.name for each in entries]) else entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self.add_new_folder(entry.path)
                else:
                    yield entry.path

    def refresh_all(self, *, is_deep: bool) -> None:
        """Let the next task see what a task on another machine has just written."""
        self._refreshed.clear()
        if is_deep and not self.is_local and self._size <= _NAMED_LIMITS[0]:
            self._scan(self._roots, _NAMED_LIMITS)

    def _refresh(self, folder: str) -> None:
        now = time.monotonic()
        if not self.is_local and now >= self._refreshed.get(folder, now):
            self._refreshed[folder] = now + _REFRESH_SECONDS
            files.refresh_folder(folder)

    def _offset(self) -> float:
        return 0.0 if self.is_local else files.clock_offset(self.base)

    def _scan(self, roots: list[str], limits: tuple[int, int]) -> _Scan:
        """Watch the nearest folders. Return names by real path, those left out, and the count."""
        watch, (max_folders, entries_left) = self._watch, limits
        names, unwatched, seen = dict[str, str](), list[str](), set[str]()
        for root in roots:
            names[os.path.realpath(root)] = self.name_for(root, is_relative=True)
            queue = deque([(os.path.realpath(root), root)])
            while queue:
                real, shown = queue.popleft()
                if real in seen:
                    continue
                if len(seen) >= max_folders or entries_left <= 0:
                    unwatched.append(shown)
                    continue
                seen.add(real)
                try:
                    entries = self._entries_to_follow(real, entries_left)
                except OSError:
                    continue
                entries_left -= len(entries)
                if shown != root and belongs_to_a_tool([each.name for each in entries]):
                    continue
                if not (watch and watch.add(real)) or entries_left <= 0:
                    unwatched.append(shown)
                for entry in (each for each in entries if each.is_symlink() or each.is_dir()):
                    path = os.path.join(shown, entry.name)
                    target = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                    if is_skipped_folder(path) or is_system_path(target):
                        continue
                    if entry.is_symlink() and not _is_below(root, target):
                        names.setdefault(target, self.name_for(path, is_relative=True))
                    if os.path.isdir(target) and not _is_below(root, target):
                        queue.append((target, path))
                    elif watch and os.path.isfile(target):
                        watch.add(os.path.dirname(target))
        return names, unwatched, len(seen)

    def _entries_to_follow(self, folder: str, limit: int) -> list[os.DirEntry[str]]:
        if not self.is_local:
            files.refresh_folder(folder)
        status = os.stat(folder)
        # A folder with only two links has no subfolder, so a large one need not be listed.
        if self._has_link_counts and status.st_nlink == 2 and status.st_size > _SMALL_FOLDER_BYTES:
            return []
        return _entries(folder, limit)


def _entries(folder: str, limit: int) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(islice(entries, limit))


def _is_below(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))
