"""Which files the processes of this machine open, as Linux's inotify(7) reports it.

A user gets only 128 inotify instances, so all the slots of a slave share one. Whichever slot asks
first moves the kernel's events into a ring of shared memory, where each slot reads them in turn.
A slot therefore has every event the moment that its task has ended. The threads of watchdog could
not promise that, and could not limit how many folders are watched.
"""

import errno
import marshal
import mmap
import os
import select
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from typing import Any, TypeVar

T = TypeVar("T")

CLOSED_AFTER_WRITE, CLOSED_AFTER_READ, OPENED = 0x8, 0x10, 0x20
APPEARED = 0x80 | 0x100  # It was moved in, or created.
REMOVED = 0x40 | 0x200  # It was moved away, or deleted.
WRITTEN_AGAIN = 1 << 17  # The kernel has no such bit. It is set when two writes are merged.
LOST, IS_FOLDER = 0x4000, 0x40000000
_WANTED = CLOSED_AFTER_WRITE | CLOSED_AFTER_READ | OPENED | APPEARED | REMOVED
_WRITTEN = CLOSED_AFTER_WRITE | APPEARED
_ONLY_FOLDERS = 0x01000000
_EVENT = struct.Struct("iIII")
_NUMBER = struct.Struct("Q")
_RING_BYTES = 1 << 23
_FLOOD_BYTES = 1 << 21  # A flood of events must not hold the lock for ever.
_ENCODING = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()

Event = tuple[int, str]  # These are a mask and a real path.
Claim = tuple[str, frozenset[str]]  # These are a job, and the paths that its running task names.

if sys.platform == "linux":
    from fcntl import LOCK_EX, LOCK_UN, flock
else:
    LOCK_EX = LOCK_UN = 0

    def flock(fd: int, operation: int) -> None:
        raise NotImplementedError


class FileWatch:
    """The supervisor makes it, and each slot calls `join` after the fork."""

    def __init__(self, scratch: str) -> None:
        """Raise OSError if this system cannot report reads, or has no instance left."""
        self._libc, self._fd, self._has_events = _start_inotify()
        self._folder = tempfile.mkdtemp(dir=scratch)  # A link here names each watch's folder.
        self._end = mmap.mmap(-1, _NUMBER.size)  # It counts the bytes that the ring has taken.
        self._ring = mmap.mmap(-1, _RING_BYTES)
        self._lock = self._position = 0
        self._claims: dict[int, Claim] = {}
        self.limit = 8192
        with suppress(OSError), open("/proc/sys/fs/inotify/max_user_watches") as setting:
            self.limit = int(setting.read())
        self.limit //= 2  # The user's editor and desktop need watches too.

    def join(self) -> None:
        self._lock = os.open(self._folder, os.O_RDONLY)  # A lock belongs to one open file.

    def close(self) -> None:
        os.close(self._fd)
        self._end.close()
        self._ring.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def add(self, folder: str) -> bool:
        """Watch the files in a folder, given by its real path. Return whether that is possible."""
        number = self._libc.inotify_add_watch(
            self._fd, os.fsencode(folder), _WANTED | _ONLY_FOLDERS
        )
        if number < 0:
            return False
        link = os.path.join(self._folder, str(number))
        if self._watched_folder(number) != folder:
            if number > self.limit:
                self._libc.inotify_rm_watch(self._fd, number)
                return False
            os.symlink(folder, draft := f"{link}.{os.getpid()}")
            os.replace(draft, link)
        return True

    def once(self, key: object, work: Callable[[], T]) -> T:
        """Let the first slot that comes with this key do the work, and share what it returns."""
        name = blake2b(ascii(key).encode(), digest_size=12).hexdigest()
        with (
            open(os.path.join(self._folder, f"once-{name}"), "a+b") as file,
            _locked(file.fileno()),
        ):
            file.seek(0)
            if not (stored := file.read()):
                file.write(stored := marshal.dumps(work()))  # type: ignore[arg-type]
                file.flush()
        result: T = marshal.loads(stored)
        return result

    def news(self, claim: Claim | None = None) -> Iterator[Event]:
        """Yield the events since the last call. With each, `is_claimed` is as it was then."""
        flock(self._lock, LOCK_EX)
        try:
            if events := self._take_from_kernel():
                self._append(events)
            if claim is not None:
                self._append((os.getpid(), claim))
            entries = self._unread()
        finally:
            flock(self._lock, LOCK_UN)
        for entry in entries:
            if isinstance(entry, list):
                yield from entry
            elif entry[0] != os.getpid():
                self._claims[entry[0]] = entry[1]

    def is_claimed(self, job: str, path: str) -> bool:
        """Say whether a task of this job that runs in another slot names the path."""
        return any(path in paths and owner == job for owner, paths in self._claims.values())

    def _watched_folder(self, number: int) -> str:
        try:
            return os.readlink(f"{self._folder}/{number}")
        except FileNotFoundError:
            return ""

    def _take_from_kernel(self) -> list[Event]:
        """Return each file's events as one, or as two if a read came before a write."""
        data = b""
        while len(data) < _FLOOD_BYTES and self._has_events(0):
            data += os.read(self._fd, 1 << 16)
        if not data:
            return []
        masks: dict[tuple[int, bytes], int] = {}
        read_first: list[tuple[tuple[int, bytes], int]] = []
        folders: dict[int, str] = {}
        at, unpack = 0, _EVENT.unpack_from
        while at < len(data):
            number, mask, _, size = unpack(data, at)
            at += _EVENT.size + size
            known = masks.get(key := (number, data[at - size : at]), 0)
            if mask & _WRITTEN and known & CLOSED_AFTER_READ and not known & _WRITTEN:
                read_first.append((key, known))
            masks[key] = merged(known, mask)
        events: list[Event] = [(LOST, "")] if len(data) >= _FLOOD_BYTES else []
        for (number, padded), mask in (*read_first, *masks.items()):
            name = padded.rstrip(b"\0")
            is_ours = name.startswith(b".fsdispatch-") or name.endswith(b".result.json")
            if not (is_ours and mask & _WRITTEN):  # A master writes many of these.
                folder = folders.get(number) or folders.setdefault(
                    number, self._watched_folder(number)
                )
                path = f"{folder.rstrip('/')}/{name.decode(*_ENCODING)}" if name else folder
                events.append((mask if name else mask & (OPENED | IS_FOLDER | LOST), path))
        return events

    def _append(self, entry: list[Event] | tuple[int, Claim]) -> None:
        payload = marshal.dumps(entry)
        if len(payload) > _RING_BYTES // 2:
            payload = marshal.dumps([(LOST, "")])
        data, (end,) = _NUMBER.pack(len(payload)) + payload, _NUMBER.unpack_from(self._end)
        start = end % _RING_BYTES
        first = min(len(data), _RING_BYTES - start)
        self._ring[start : start + first] = data[:first]
        self._ring[: len(data) - first] = data[first:]
        _NUMBER.pack_into(self._end, 0, end + len(data))

    def _unread(self) -> list[list[Event] | tuple[int, Claim]]:
        (end,) = _NUMBER.unpack_from(self._end)
        size, start, self._position = end - self._position, self._position % _RING_BYTES, end
        if not size:
            return []
        if size > _RING_BYTES:
            self._claims.clear()
            return [[(LOST, "")]]
        data = self._ring[start : start + size]
        data += self._ring[: size - len(data)]
        entries, at = [], 0
        while at < size:
            length = _NUMBER.size + _NUMBER.unpack_from(data, at)[0]
            entries.append(marshal.loads(data[at + _NUMBER.size : at + length]))
            at += length
        return entries


def merged(known: int, mask: int) -> int:
    return known | mask | (WRITTEN_AGAIN if known & mask & _WRITTEN else 0)


def _start_inotify() -> tuple[Any, int, Callable[[int], object]]:
    """Return the C library, a new instance, and a call that says whether that has events."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    import ctypes

    libc = ctypes.CDLL(None)
    if (fd := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return libc, fd, poll.poll


@contextmanager
def _locked(fd: int) -> Iterator[None]:
    flock(fd, LOCK_EX)
    try:
        yield
    finally:
        flock(fd, LOCK_UN)
