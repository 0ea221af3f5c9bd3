"""Finds the task files in a folder, at the start and as more are dropped in.

Each name is judged once. A file that may still be being copied is then watched until it settles,
so a later look costs one listing, and a stat only for the files that came late.
"""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from typing import NamedTuple

from fsdispatch.commands.scripts import SCRIPT_EXTENSIONS, is_script
from fsdispatch.commands.stamps import content_stamp, pieces_of, stat_stamp
from fsdispatch.core.natural_order import in_natural_order
from fsdispatch.errors import FarmError
from fsdispatch.share.result_files import SUMMARY_SUFFIXES, parse_summary
from fsdispatch.system.files import is_local_disk, read_up_to
from fsdispatch.system.open_files import is_open_for_writing
from fsdispatch.system.shells import word_set

SETTLE_SECONDS = 2.0
SECOND_LOOK_SECONDS = 0.05
# Someone's log may stay open for days, and must not keep a finished job waiting.
WRITER_PATIENCE_SECONDS = 60.0

_MAX_SCRIPT_BYTES = 1 << 30
_HEAD_BYTES = 5  # a BOM and "#!"
_RESULT_ENDING = re.compile(r"\.(out|err|stdout|stderr|(fsdispatch\.)?result\.json)$")
_LEFTOVER_ENDINGS = ("~", ".swp", ".swo", ".bak", ".orig", ".tmp", ".part", ".crdownload")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_DATA_EXTENSIONS = word_set(
    """txt md rst pdf doc docx html log out err csv tsv xls xlsx json jsonl xml yaml yml toml ini
    cfg dat bin npy npz pkl h5 hdf5 mat rds parquet db png jpg jpeg gif svg tif tiff wav mp3 mp4
    zip tar gz bz2 xz zst pyc o so"""
)

_DATA = "not a script"
_EMPTY = "empty"
_OPEN = "still being written"
_UNREADABLE = "unreadable"
_HUGE = "over 1 GiB, the limit for a script"


class NoTasks(FarmError):
    """The folder holds nothing to run."""


class FoundFile(NamedTuple):
    name: str  # relative to the folder, with forward slashes
    stamp: str


class _Watch(NamedTuple):
    state: tuple[int, ...]
    since: float | None  # when `later` first saw this state
    pending: bool  # it looks like a task, so the job should wait for it
    settled: bool = False


class FolderScan:
    def __init__(
        self,
        folder: str,
        *,
        scripts_only: bool,
        interpreter_given: bool,
        globs: Sequence[str],
        recursive: bool,
        list_folder: Callable[[str], list[os.DirEntry[str]]],
    ) -> None:
        self._folder = folder
        self._scripts_only = scripts_only
        self._interpreter_given = interpreter_given
        self._globs = globs
        self._recursive = recursive
        self._list_folder = list_folder
        self._judged: dict[str, set[str]] = {}  # by subfolder
        self._candidates: set[str] = set()
        self._watched: dict[str, _Watch] = {}
        self._late_stamps: dict[str, str] = {}
        self._skip_reasons: dict[str, str] = {}
        self._own_output = _own_output_files()
        self._on_share = not is_local_disk(folder)

    @property
    def pending(self) -> bool:
        """Whether a new file is still settling."""
        return any(watch.pending for watch in self._watched.values())

    @property
    def skipped(self) -> dict[str, list[str]]:
        """The names that are not tasks, by reason."""
        names_by_reason: dict[str, list[str]] = {}
        for name in in_natural_order(self._skip_reasons):
            names_by_reason.setdefault(self._skip_reasons[name], []).append(name)
        return names_by_reason

    def is_candidate(self, name: str) -> bool:
        name = name.replace(os.sep, "/")
        return name in self._candidates and name not in self._skip_reasons

    def first(self, allow_empty: bool = False) -> list[FoundFile]:
        try:
            names = in_natural_order(self._new_candidates(""))
        except OSError as error:
            raise FarmError(
                f"Cannot list the folder {self._folder}: {error.strerror}. "
                "Check its path and permissions, and that the share is mounted."
            ) from None
        states = {}
        for name in names:
            with suppress(OSError):
                states[name] = _state(os.stat(self._path(name)))
        if names:
            time.sleep(SECOND_LOOK_SECONDS)
        found = [file for name in names if (file := self._first_take(name, states.get(name, ())))]
        if not (found or self.pending or allow_empty):
            raise NoTasks(self._no_tasks_message())
        return found

    def later(self, now: float) -> list[FoundFile]:
        """The files that have settled since the last call. `now` is in monotonic seconds."""
        with suppress(OSError):  # a share that is away for a moment has no news
            for name in self._new_candidates(""):
                self._watched[name] = _Watch((), None, pending=False)
        found = {}
        for name, watch in list(self._watched.items()):
            try:
                if file := self._late_take(name, watch, now):
                    found[name] = file
            except FileNotFoundError:
                self._forget(name)
            except OSError:
                self._skip_reasons[name] = _UNREADABLE
                self._watched[name] = _Watch((), None, pending=False)
        return [found[name] for name in in_natural_order(found)]

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name) if name else self._folder

    def _forget(self, name: str) -> None:
        self._watched.pop(name, None)
        self._skip_reasons.pop(name, None)
        folder, slash, base = name.rpartition("/")
        self._judged[folder + slash].discard(base)

    def _new_candidates(self, prefix: str) -> list[str]:
        """The files, not seen before, whose names allow them to be tasks."""
        entries = {entry.name: entry for entry in self._list_folder(self._path(prefix[:-1]))}
        if "farm.json" in entries:
            if prefix:
                return []
            if not self._judged:
                raise FarmError(
                    f"{self._folder} is a farm, not a folder of tasks. "
                    "Name the folder of tasks, and give the farm with --flags."
                )
        judged = self._judged.setdefault(prefix, set())
        candidates = []
        for base in sorted(entries.keys() - judged):  # sorted puts X before X.out
            name, entry = prefix + base, entries[base]
            if entry.is_dir() and self._enters(name, entry):
                try:
                    candidates += self._new_candidates(name + "/")
                except OSError:
                    self._skip_reasons[name + "/"] = _UNREADABLE
                continue
            judged.add(base)
            if entry.is_dir() or self._is_result(name, base, entries):
                continue
            if reason := self._reason_to_skip(name, entry):
                self._skip_reasons[name] = reason
            else:
                self._candidates.add(name)
                candidates.append(name)
        return candidates

    def _enters(self, name: str, folder: os.DirEntry[str]) -> bool:
        if folder.name.endswith(".results") or folder.name == "__pycache__":
            return False
        if folder.name.startswith("."):
            reason = "hidden"
        elif not self._recursive:
            reason = "a folder, without --recursive"
        elif folder.is_symlink():
            reason = "a link to a folder"
        elif self._scripts_only and folder.name.startswith("_"):
            reason = "a helper"
        else:
            return True
        self._skip_reasons[name + "/"] = reason
        return False

    def _is_result(self, name: str, base: str, neighbours: dict[str, os.DirEntry[str]]) -> bool:
        """Say whether a file is a task's result. One that is only named like one is an input."""
        if not (ending := _RESULT_ENDING.search(base)):
            return False
        task = name.removesuffix(ending[0])
        if task in self._candidates:
            return True
        summaries = (f"{task}.{suffix}" for suffix in SUMMARY_SUFFIXES)
        present = [each for each in summaries if each.rpartition("/")[2] in neighbours]
        if self._scripts_only or self._reason_to_skip(name, neighbours[base]):
            return bool(present)
        return any(map(self._is_summary, present))

    def _is_summary(self, name: str) -> bool:
        with suppress(OSError), open(self._path(name), "rb") as file:
            return parse_summary(file.read(1 << 16)) is not None
        return False

    def _reason_to_skip(self, name: str, entry: os.DirEntry[str]) -> str | None:
        base = entry.name.lower()
        if base.startswith(".") or base in _SYSTEM_FILES:
            return "hidden"
        if base.endswith(_LEFTOVER_ENDINGS) or base.startswith("~$") or base[0] == base[-1] == "#":
            return "an editor's or download's leftover"
        # Cameras start the names of data files with an underscore too.
        if base.startswith("_") and (self._scripts_only or base.endswith(SCRIPT_EXTENSIONS)):
            return "a helper"
        if self._globs and not any(
            fnmatch(name if "/" in glob else entry.name, glob)
            or fnmatch(name, glob.replace("**/", ""))
            for glob in self._globs
        ):
            return "not matched by --glob"
        return None if entry.is_file() else "not a regular file"

    def _first_take(self, name: str, earlier_state: tuple[int, ...]) -> FoundFile | None:
        try:
            status, head = self._look(name)
            is_task = self._is_task(name, status, head)
            is_still = _state(status) == earlier_state
            if not is_task:
                self._skip_reasons[name] = _DATA if self._scripts_only else _OPEN
                # A copy can begin as an empty or zero-filled file.
                if is_still and len(head) == _HEAD_BYTES and any(head):
                    return None
            elif (obstacle := self._obstacle(name, status)) == _HUGE:
                raise FarmError(
                    f"{self._path(name)} is {_HUGE}. Keep its data in a file of its own, "
                    "or run it with --command 'sh {}' or the like."
                )
            elif is_still and not obstacle:
                file = self._stamped(name, status)
                if file:
                    return file
            self._watched[name] = _Watch(_state(status), None, pending=is_task)
        except FileNotFoundError:
            self._forget(name)
        except OSError as error:
            if self._scripts_only and self._is_script(name, b""):
                raise FarmError(
                    f"Cannot read the script {self._path(name)}: {error.strerror}. "
                    "Make it readable, or move it out of the folder."
                ) from None
            self._skip_reasons[name] = _UNREADABLE
        return None

    def _late_take(self, name: str, watch: _Watch, now: float) -> FoundFile | None:
        if watch.settled and _state(os.stat(self._path(name))) == watch.state:
            return None
        # A slave charges our reads to the tasks that are running, so we open no more than we must.
        if self._is_plainly_data(name):
            self._skip_reasons[name] = _DATA
            del self._watched[name]
            return None
        status, head = self._look(name, fresh=self._on_share)
        is_task = self._is_task(name, status, head)
        if _state(status) != watch.state or watch.since is None:
            self._watched[name] = _Watch(_state(status), now, pending=is_task)
            return None
        if now - watch.since < SETTLE_SECONDS:
            return None
        if reason := self._obstacle(name, status) if is_task else _DATA:
            self._skip_reasons[name] = reason
            waiting = reason == _OPEN and now - watch.since < WRITER_PATIENCE_SECONDS
            self._watched[name] = watch._replace(pending=waiting, settled=reason != _OPEN)
            if reason == _DATA and any(head) and name not in self._late_stamps:
                del self._watched[name]
            return None
        file = self._stamped(name, status)
        if file is None:
            return None
        self._skip_reasons.pop(name, None)
        self._watched[name] = watch._replace(pending=False, settled=True)
        if not self._scripts_only:
            del self._watched[name]
        is_news = self._late_stamps.get(name) != file.stamp
        self._late_stamps[name] = file.stamp
        return file if is_news else None

    def _look(self, name: str, *, fresh: bool = False) -> tuple[os.stat_result, bytes]:
        if not (self._scripts_only or fresh):
            return os.stat(self._path(name)), b""
        # Opening makes NFS ask the server, where stat alone may answer from its cache.
        with open(self._path(name), "rb", buffering=0) as file:
            return os.fstat(file.fileno()), read_up_to(file.fileno(), _HEAD_BYTES)

    def _is_task(self, name: str, status: os.stat_result, head: bytes) -> bool:
        if (status.st_dev, status.st_ino) in self._own_output:
            return False
        return not self._scripts_only or self._is_script(name, head)

    def _is_script(self, name: str, head: bytes) -> bool:
        if is_script(name, head):
            return True
        is_data = os.path.splitext(name)[1][1:].lower() in _DATA_EXTENSIONS
        return self._interpreter_given and (bool(self._globs) or not is_data)

    def _is_plainly_data(self, name: str) -> bool:
        """Say whether a file has an extension that is no script's, and cannot be executed."""
        if not self._scripts_only or not os.path.splitext(name)[1] or self._is_script(name, b""):
            return False
        return not os.access(self._path(name), os.X_OK)

    def _obstacle(self, name: str, status: os.stat_result) -> str | None:
        if is_open_for_writing(self._path(name), status.st_dev):
            return _OPEN
        # An --interpreter may be given data, which can have any size.
        if (
            self._scripts_only
            and not self._interpreter_given
            and status.st_size > _MAX_SCRIPT_BYTES
        ):
            return _HUGE
        return _EMPTY if self._scripts_only and not status.st_size else None

    def _stamped(self, name: str, status: os.stat_result) -> FoundFile | None:
        """Return the file with its stamp, or None if it changed while it was read."""
        if not self._scripts_only:
            return FoundFile(name, stat_stamp(status))
        with open(self._path(name), "rb", buffering=0) as file:
            stamp = content_stamp(b"", pieces_of(file.fileno()))
            unchanged = _state(os.fstat(file.fileno())) == _state(status)
        return FoundFile(name, stamp) if unchanged else None

    def _no_tasks_message(self) -> str:
        skipped = "; ".join(
            f"{', '.join(names[:3])}{f' and {len(names) - 3} more' * (len(names) > 3)} ({reason})"
            for reason, names in self.skipped.items()
        )
        remedy = (
            "A script needs a #! line or an extension such as .py or .sh; "
            "for other files use --interpreter or --command."
            if self._scripts_only
            else "Put the input files there, or check --glob and --recursive."
        )
        return f"{self._folder} holds no tasks. {f'Skipped: {skipped}. ' * bool(skipped)}{remedy}"


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns


def _own_output_files() -> set[tuple[int, int]]:
    """Where our output is redirected, as in `fsdispatch run . > log`. That file never settles."""
    files = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            files.add((status.st_dev, status.st_ino))
    return files
