"""What happened to each file while a task ran, and what that makes the file to the task.

An event names no process, so it is charged to every task that the slave was running. That errs
toward running a task again. Only a file that another task of the job names is left to that task.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from glob import escape, has_magic
from typing import NamedTuple

from fsdispatch.commands.folders import is_by_product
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
    REMOVED,
    WRITTEN_AGAIN,
    merged,
)
from fsdispatch.system.write_times import WriteTimes

MAX_FILES = 20_000
_WRITTEN = CLOSED_AFTER_WRITE | APPEARED
_READ_FIRST = 1 << 16  # No event has this bit.
_CLOCK_MARGIN_SECONDS = 0.02
_LAST_ACT_SECONDS = 1.0
_FILE_NAME = re.compile(r".*[^./]\.[A-Za-z]\w*")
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


class _Use(NamedTuple):
    """All that is known of one file when a task has ended."""

    before: Stamp
    now: Stamp
    events: int
    naming: Naming | None
    is_seen: bool  # No event for it can have been missed.
    is_code: bool

    @property
    def is_word(self) -> bool:
        return self.naming in (Naming.WORD, Naming.TARGET)

    @property
    def is_still_open(self) -> bool:
        return self.events & (OPENED | CLOSED_AFTER_READ | CLOSED_AFTER_WRITE) == OPENED

    @property
    def was_read(self) -> bool:
        return bool(self.events & CLOSED_AFTER_READ) or self.is_still_open or not self.is_seen

    @property
    def was_read_before_change(self) -> bool:
        was_there = self.before != GONE or not (self.is_word or self.events & APPEARED)
        return bool(self.events & _READ_FIRST) or (was_there and not self.is_seen)


class FileUses:
    """The events of one task. All paths are real ones."""

    def __init__(self, folders: WatchedFolders, writes: WriteTimes, started: float) -> None:
        self.named: dict[str, Named] = {}
        self.started = started
        self.runs_a_script = False  # The task is a script, so it does not edit scripts as data.
        self.named_folders: list[str] = []
        self.mentioned_patterns: list[str] = []  # They count if the task lists their folder.
        self.new_folders: dict[str, None] = {}
        self.has_lost_events = False
        self.left_to_others: dict[str, int] = {}
        self._folders = folders
        self._writes = writes
        self._events: dict[str, int] = {}
        self._listed: set[str] = set()
        self._has_sampled = False
        self._edits: dict[bytes, _Use] = {}  # These files were read, and then changed.

    @property
    def is_empty(self) -> bool:
        is_active = self._events or self._listed or self.new_folders or self.has_lost_events
        return not (self.named or is_active)

    def note(self, mask: int, path: str, is_claimed: Callable[[str], bool]) -> None:
        if mask & LOST:
            self.has_lost_events = True
        elif mask & IS_FOLDER:
            if mask & OPENED:
                self._listed.add(path)
            if mask & APPEARED and self._folders.name_of(path):
                self.new_folders[path] = None
        elif mask == CLOSED_AFTER_READ and not (
            path in self._events or path in self.left_to_others
        ):
            return  # It was opened before this task began, so the reader is another process.
        elif mask & REMOVED:
            # A new folder is watched late, so this may be the only sign of a temporary file in it.
            if rest := (mask & ~REMOVED) | (APPEARED if self._is_in_new_folder(path) else 0):
                self.note(rest, path, is_claimed)
        elif "__pycache__" in path and (module := _COMPILED_MODULE.fullmatch(path)):
            # A second import opens only this copy.
            self.note(OPENED | CLOSED_AFTER_READ, f"{module[1]}{module[2]}.py", lambda _: False)
        elif path in self.named or self._folders.name_of(path):
            events = self.left_to_others if path not in self.named and is_claimed(path) else None
            events = self._events if events is None else events
            if (known := events.get(path, 0)) or len(events) < MAX_FILES:
                is_first = mask & CLOSED_AFTER_READ and not (known | mask) & _WRITTEN
                events[path] = merged(known, mask) | (_READ_FIRST if is_first else 0)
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

    def names(self, name: str) -> bool:
        return any(each.name == name for each in self.named.values())

    def unstamped_reads(self) -> list[str]:
        """Return the files that were read, apart from those that the command names."""
        read = (path for path, mask in self._events.items() if mask & (OPENED | _READ_FIRST))
        return [path for path in read if path not in self.named or self.named[path].before == GONE]

    def record(self, origin: Origin, with_digest: Callable[[str, Stamp], Stamp]) -> None:
        """Sort the files into those that the task read, and those that it wrote."""
        if self._listed:
            origin.patterns += map(os.fsencode, dict.fromkeys(self._patterns()))
        unseen = self._folders.unwatched or self.has_lost_events
        named = (
            path
            for path, each in self.named.items()
            if each.naming is not Naming.MENTION or unseen or not each.is_watched
        )
        for path in dict.fromkeys([*named, *self._events]):
            use, key = self._use_of(path), os.fsencode(self._name_of(path))
            if use.events & _WRITTEN and not use.is_word and _is_incidental(path):
                continue
            if use.now == GONE:
                _record_missing(origin, key, use)
            elif use.naming is Naming.TARGET:
                origin.written[key] = use.now
            elif self._has_changed(use) and not self._is_neighbours_script(path, use):
                self._record_change(origin, key, use)
            else:
                stamp = use.before
                if not stamp.digest:
                    stamp = with_digest(path, use.now) if use.is_code or use.is_word else use.now
                (origin.read if use.was_read else origin.maybe_read)[key] = stamp
        if len(self._edits) == 1:
            ((key, use),) = self._edits.items()
            if use.naming and use.is_seen and not use.events & WRITTEN_AGAIN:
                origin.sole_edit = key

    def _is_in_new_folder(self, path: str) -> bool:
        while self.new_folders and (path := path.rpartition("/")[0]):
            if path in self.new_folders:
                return True
        return False

    def _name_of(self, path: str) -> str:
        return self.named[path].name if path in self.named else self._folders.name_of(path) or path

    def _use_of(self, path: str) -> _Use:
        named = self.named.get(path)
        before = named.before if named else GONE
        return _Use(
            before,
            stamp_at(path),
            self._events.get(path, 0),
            named.naming if named else None,
            is_seen=named is None or (named.is_watched and not self.has_lost_events),
            is_code=before.is_code or is_script(path, b""),
        )

    def _record_change(self, origin: Origin, key: bytes, use: _Use) -> None:
        earlier = UNSTEADY if use.before == GONE else use.before
        if use.was_read_before_change:
            self._edits[key] = use
        if self._is_own_change(use, origin.ended):
            origin.written[key] = use.now
            if use.was_read_before_change:
                origin.read[key] = earlier
            elif use.events & CLOSED_AFTER_READ:
                origin.read[key] = use.now
        elif use.was_read:
            origin.read[key] = earlier
        elif use.before != GONE:
            origin.maybe_read[key] = earlier

    def _is_own_change(self, use: _Use, ended: float) -> bool:
        """Tell the task's own write from an edit that a user made while the task ran."""
        before, now = use.before, use.now
        if use.is_seen and not (use.events & _WRITTEN or use.is_still_open):
            return False
        if use.is_code and (use.was_read_before_change or use.is_still_open):
            # Users often edit a script that is running. A formatter rewrites all of it, and ends.
            is_last_act = ended - now.modified / 1e6 < _LAST_ACT_SECONDS
            may_format = is_last_act and now.size > 0 and not self.runs_a_script
            may_format = may_format and not self._has_written_data()
            return may_format and self._could_have_written(now.size, now) and self._writes.is_known
        if use.is_word and (before == GONE or not use.was_read):
            return True
        # A program is written as a whole, whereas data may only have grown.
        size = now.size if before.is_code else now.size - before.size
        return self._could_have_written(size if before != GONE else 0, now)

    def _has_written_data(self) -> bool:
        since = (self.started - _CLOCK_MARGIN_SECONDS) * 1e6
        written = (path for path, mask in self._events.items() if mask & _WRITTEN)
        data = (path for path in written if not (is_script(path, b"") or _is_incidental(path)))
        return any(stamp_at(path).modified > since for path in data)

    def _is_neighbours_script(self, path: str, use: _Use) -> bool:
        """Another task's script is judged by its content, since SMB's times of it are unsteady."""
        is_like_a_task = self.runs_a_script and use.is_code and os.path.basename(path)[0] != "_"
        is_only_read = use.naming is None and not use.events & _WRITTEN
        return is_like_a_task and is_only_read and not self._folders.is_local

    def _has_changed(self, use: _Use) -> bool:
        now, is_local = use.now, self._folders.is_local
        if use.before != GONE:
            return not use.before.has_same_size_and_time(now)
        if use.events & APPEARED or (use.is_word and (is_local or not use.is_seen)):
            return True
        # Some programs open an input for writing too, so only its time shows a change.
        margin = -_CLOCK_MARGIN_SECONDS if use.events & _WRITTEN else _CLOCK_MARGIN_SECONDS
        return max(now.changed, 0 if is_local else now.modified) / 1e6 > self.started + margin

    def _could_have_written(self, size: int, now: Stamp) -> bool:
        if not self._has_sampled:
            self._has_sampled = True
            self._writes.sample()
        # A share dates a write when it arrives there, which may be much later.
        moments = (now.modified / 1e6, now.changed / 1e6) if self._folders.is_local else None
        return not now.size or self._writes.could_have_written(size, moments)

    def _patterns(self) -> Iterator[str]:
        """Yield the patterns that the task may have chosen files by, in the folders it listed."""
        # Python lists each folder that it imports from, so there a listing proves nothing.
        opened = self.left_to_others | self._events
        with_code = {os.path.dirname(path) for path in opened if is_script(path, b"")}
        named = tuple(os.path.join(folder, "") for folder in self.named_folders)
        for folder in sorted(self._listed - with_code):
            if f"{folder}/".startswith(named) and (name := self._folders.name_of(folder)):
                yield from () if name == "." else [f"{escape(name)}/*"]
        for pattern in self.mentioned_patterns:
            folder, base = os.path.split(pattern)
            name = None if has_magic(folder) else self._folders.name_of(os.path.realpath(folder))
            is_vague = base.startswith(".") or (name == "." and not _FILE_NAME.fullmatch(base))
            if name and not is_vague and os.path.realpath(folder) in self._listed:
                yield f"{escape(name)}/{base}".removeprefix("./")
        yield from self._patterns_of_reads(with_code)

    def _patterns_of_reads(self, with_code: set[str]) -> Iterator[str]:
        """If the task listed a folder and read each file of one type, a new one matters too."""

        def kinds(events: dict[str, int]) -> Counter[tuple[str, str]]:
            read = (p for p, mask in events.items() if mask & _READ_FIRST and not mask & _WRITTEN)
            return Counter(map(_kind, read))

        unnamed = kinds({p: mask for p, mask in self._events.items() if p not in self.named})
        everything = kinds(self.left_to_others | self._events)
        for kind in unnamed:
            (folder, ending), count = kind, everything[kind]
            name = self._folders.name_of(folder)
            fewest = 2 if folder in with_code or name == "." else 1
            if name and folder in self._listed and count >= fewest and not is_script(ending, b""):
                self.take_back([path for path in self.left_to_others if _kind(path) == kind])
                if count >= self._count_old_files(folder, ending, count + 1):
                    yield f"{escape(name)}/*{escape(ending)}".removeprefix("./")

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


def _record_missing(origin: Origin, key: bytes, use: _Use) -> None:
    if use.before != GONE or use.events:
        if use.is_code and not use.events & APPEARED:
            origin.read[key] = UNSTEADY
        else:
            origin.written[key] = GONE
            if use.before != GONE or use.events & _READ_FIRST:  # It was used up, and may come back.
                origin.read[key] = UNSTEADY if use.before == GONE else use.before
    elif use.naming is Naming.WORD and _FILE_NAME.fullmatch(os.fsdecode(key)):
        origin.maybe_read[key] = GONE  # The task may have looked for it.


def _kind(path: str) -> tuple[str, str]:
    return os.path.dirname(path), os.path.splitext(path)[1]


def _is_incidental(path: str) -> bool:
    """Say whether a file that was written is an editor's, NFS's or a master's own."""
    return os.path.basename(path).startswith(".") or is_by_product(path)
