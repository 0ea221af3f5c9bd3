"""What happened to each file while a task ran, and what that makes the file to the task.

An event names no process, so it is charged to every task that the slave was running. That errs
toward running a task again. Only a file that another task of the job names is left to that task.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from enum import Enum
from glob import escape
from typing import NamedTuple

from fsdispatch.commands.folders import is_result_file
from fsdispatch.commands.scripts import is_script
from fsdispatch.commands.stamps import stamp_at
from fsdispatch.core.origin import GONE, UNSTEADY, Origin, Stamp
from fsdispatch.slot.watched_folders import WatchedFolders
from fsdispatch.system.file_watch import (
    APPEARED,
    CLOSED_AFTER_READ,
    CLOSED_AFTER_WRITE,
    IS_FOLDER,
    LOST,
    OPENED,
)
from fsdispatch.system.write_times import WriteTimes

MAX_FILES = 20_000
_WRITTEN = CLOSED_AFTER_WRITE | APPEARED
_READ_FIRST = 1 << 16  # No event has this bit.
_CLOCK_MARGIN_SECONDS = 0.02
_COMPILED_MODULE = re.compile(r"(.*/)__pycache__/([^/]+?)\.[^/]+")


class Naming(Enum):
    WORD = "a word of the command"
    TARGET = "only written, as after `>`"
    MENTION = "in the text of a script, so it counts only if it is opened"


class Named(NamedTuple):
    name: str  # It is recorded under this path.
    naming: Naming
    is_watched: bool
    before: Stamp = GONE  # Only a word is stamped before the task starts.
    is_read_first: bool = False  # The recorder reads it before the task starts.


class FileUses:
    """The events of one task. All paths are real ones."""

    def __init__(self, folders: WatchedFolders, writes: WriteTimes, started: float) -> None:
        self.named: dict[str, Named] = {}
        self.started = started
        self.new_folders: list[str] = []
        self.has_lost_events = False
        self.left_to_others: dict[str, int] = {}
        self._folders = folders
        self._writes = writes
        self._events: dict[str, int] = {}
        self._listed: set[str] = set()
        self._has_sampled = False

    @property
    def is_empty(self) -> bool:
        return not (self.named or self._events or self.new_folders or self.has_lost_events)

    def note(self, mask: int, path: str, is_claimed: Callable[[str], bool]) -> None:
        if mask & LOST:
            self.has_lost_events = True
        elif mask & IS_FOLDER:
            if mask & OPENED:
                self._listed.add(path)
            if mask & APPEARED and self._folders.name_of(path):
                self.new_folders.append(path)
        elif "__pycache__" in path and (module := _COMPILED_MODULE.fullmatch(path)):
            # A second import opens only this copy.
            self.note(CLOSED_AFTER_READ, f"{module[1]}{module[2]}.py", lambda _: False)
        elif path in self.named or self._folders.name_of(path):
            events = self.left_to_others if path not in self.named and is_claimed(path) else None
            events = self._events if events is None else events
            if (known := events.get(path, 0)) or len(events) < MAX_FILES:
                is_first = mask & CLOSED_AFTER_READ and not (known | mask) & _WRITTEN
                events[path] = known | mask | (_READ_FIRST if is_first else 0)
            else:
                self.has_lost_events |= events is self._events

    def without_named(self) -> "FileUses":
        rest = FileUses(self._folders, self._writes, self.started)
        words = {path for path, each in self.named.items() if each.naming is not Naming.MENTION}
        rest._events = {path: mask for path, mask in self._events.items() if path not in words}
        rest.named = {path: self.named[path] for path in rest._events.keys() & self.named}
        rest.new_folders = self.new_folders
        return rest

    def take_back(self, paths: Iterable[str]) -> None:
        """Charge these files after all, though another task names them."""
        for path in self.left_to_others.keys() & paths:
            self._events[path] = self._events.get(path, 0) | self.left_to_others.pop(path)

    def scripts_read(self) -> list[str]:
        read = (path for path, mask in self._events.items() if mask & OPENED or mask & _READ_FIRST)
        return [path for path in read if path not in self.named and is_script(path, b"")]

    def record(self, origin: Origin, with_digest: Callable[[str, Stamp], Stamp]) -> None:
        """Sort the files into those that the task read, and those that it wrote."""
        if self._listed:
            origin.patterns += map(os.fsencode, self._patterns())
        unseen = self._folders.unwatched or self.has_lost_events
        named = (
            path
            for path, each in self.named.items()
            if each.before != GONE or unseen or not each.is_watched
        )
        paths = dict.fromkeys([*named, *self._events])
        for path in paths:
            self._record(origin, path, with_digest)

    def _record(
        self, origin: Origin, path: str, with_digest: Callable[[str, Stamp], Stamp]
    ) -> None:
        named, mask = self.named.get(path), self._events.get(path, 0)
        is_word = named is not None and named.naming is not Naming.MENTION
        if mask & _WRITTEN and not is_word and _is_incidental(path):
            return
        now = stamp_at(path)
        key = os.fsencode(named.name if named else self._folders.name_of(path) or path)
        before = named.before if named else GONE
        is_seen = named is None or (named.is_watched and not self.has_lost_events)
        is_target = named is not None and named.naming is Naming.TARGET
        is_still_open = mask & OPENED and not mask & (CLOSED_AFTER_READ | CLOSED_AFTER_WRITE)
        was_read = bool(mask & CLOSED_AFTER_READ or is_still_open or not is_seen) and not is_target
        is_code = before.is_code or is_script(path, b"")
        if now == GONE:
            if is_code and not mask & APPEARED and (before != GONE or mask):
                origin.read[key] = UNSTEADY
            elif before != GONE or mask:
                origin.written[key] = GONE
        elif is_target:
            origin.written[key] = now
        elif not self._has_changed(before, now, mask, is_seen=is_seen, is_word=is_word):
            stamp = (
                before if before.digest else with_digest(path, now) if is_code or is_word else now
            )
            (origin.read if was_read else origin.maybe_read)[key] = stamp
        else:
            earlier = UNSTEADY if before == GONE else before
            was_there = before != GONE or not (is_word or mask & APPEARED)
            used_earlier = mask & _READ_FIRST or (was_read and was_there and not is_seen)
            is_script_edit = is_code and (used_earlier or is_still_open)
            may_be_own = (mask & _WRITTEN or is_still_open or not is_seen) and not is_script_edit
            is_sure = is_word and (before == GONE or not was_read)
            if may_be_own and (is_sure or self._could_have_written(before, now)):
                origin.written[key] = now
                is_read_back = mask & CLOSED_AFTER_READ
                if used_earlier or (is_read_back and 0 <= before.size < now.size):
                    origin.read[key] = earlier
                elif is_read_back:
                    origin.read[key] = now
            elif was_read or before != GONE:
                (origin.read if was_read else origin.maybe_read)[key] = earlier

    def _has_changed(
        self, before: Stamp, now: Stamp, mask: int, *, is_seen: bool, is_word: bool
    ) -> bool:
        if before != GONE:
            return not before.has_same_size_and_time(now)
        if mask & APPEARED or (is_word and (self._folders.is_local or not is_seen)):
            return True
        # Some programs open an input for writing too, so only its time shows a change.
        margin = -_CLOCK_MARGIN_SECONDS if mask & _WRITTEN else _CLOCK_MARGIN_SECONDS
        return max(now.changed, 0 if self._folders.is_local else now.modified) / 1e6 > (
            self.started + margin
        )

    def _could_have_written(self, before: Stamp, now: Stamp) -> bool:
        if not self._has_sampled:
            self._has_sampled = True
            self._writes.sample()
        growth = now.size - before.size if before != GONE else 0
        # A share dates a write when it arrives there, which may be much later.
        moments = (now.modified / 1e6, now.changed / 1e6) if self._folders.is_local else None
        return not now.size or self._writes.could_have_written(growth, moments)

    def _patterns(self) -> list[str]:
        """If the task listed a folder and read each file of one type, a new one matters too."""

        def kinds(events: dict[str, int]) -> Counter[tuple[str, str]]:
            read = (p for p, mask in events.items() if mask & _READ_FIRST and not mask & _WRITTEN)
            return Counter(map(_kind, read))

        unnamed = kinds({p: mask for p, mask in self._events.items() if p not in self.named})
        everything = kinds(self.left_to_others | self._events)
        with_code = {folder for folder, ending in everything if is_script(ending, b"")}
        patterns = []
        for kind in unnamed:
            (folder, ending), count = kind, everything[kind]
            name = self._folders.name_of(folder)
            # Python lists each folder that it imports from, so there one file proves nothing.
            fewest = 2 if folder in with_code or name == "." else 1
            if name and folder in self._listed and count >= fewest and not is_script(ending, b""):
                self.take_back([path for path in self.left_to_others if _kind(path) == kind])
                if count >= self._count_old_files(folder, ending, count + 1):
                    patterns.append(f"{escape(name)}/*{escape(ending)}".removeprefix("./"))
        return patterns

    def _count_old_files(self, folder: str, ending: str, limit: int) -> int:
        count = 0
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    is_like = os.path.splitext(entry.name)[1] == ending and entry.name[0] != "."
                    is_old = not self._events.get(entry.path, 0) & _WRITTEN
                    count += is_like and is_old and entry.is_file()
                    if count == limit:
                        break
        except OSError:
            return limit
        return count


def _kind(path: str) -> tuple[str, str]:
    return os.path.dirname(path), os.path.splitext(path)[1]


def _is_incidental(path: str) -> bool:
    """Say whether a file that was written is an editor's, NFS's or a master's own."""
    return os.path.basename(path).startswith(".") or is_result_file(path)
