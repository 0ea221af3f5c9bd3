"""A large value is a file, which is written once and mapped copy-on-write by all that need it.

Pickle's protocol 5 hands over the memory of an array as a buffer. Each large buffer becomes a file
of the job, and the pickle holds only its name. A file never changes once a pickle names it.

A file is mapped where it lies only on a local disk, in a farm without a key. A share can fail under
a map, and in a farm with a key a stranger could change the file after it was checked. There a slave
maps a checked copy on its own disk, and a client reads the file into its memory.
"""

import errno
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import closing, suppress
from dataclasses import astuple, dataclass
from itertools import count
from weakref import WeakSet, WeakValueDictionary
from zlib import crc32

from fsdispatch.calls.errors import TaskError
from fsdispatch.calls.pickle_refs import LoadedAs, Pickler, pickle_context, unpickle
from fsdispatch.share.append_file import read_pieces
from fsdispatch.share.disk import reserved_bytes
from fsdispatch.share.farm import FarmFolder, confined
from fsdispatch.share.packs import JobFiles
from fsdispatch.stored_names import stored_as

FILE_BYTES = 1 << 18  # A smaller buffer is as quick to copy as to map.
MAPS = 128  # Each takes a file descriptor, so any further values are read into memory.
CACHE_SHARE = 0.25  # A slave's copies may take this much of the room that its own disk has.
_PIECE_BYTES = 1 << 18  # It fits in a core's cache.
_SAMPLES = 1024
_REMEMBERED = 4096

maps: WeakSet[mmap.mmap] = WeakSet()


@dataclass(frozen=True)
class ValueFile:
    name: str
    size: int
    check: str  # It is empty in a private farm without a key, which no crash outlasts.


def pickle_naming(pickled: bytes | ValueFile, buffers: list[ValueFile]) -> bytes:
    """Return a pickle that loads the given one with its buffers."""
    main = astuple(pickled) if isinstance(pickled, ValueFile) else pickled
    return Pickler.dumps(LoadedAs(_load_files, main, list(map(astuple, buffers))))


@stored_as("load_files")
def _load_files(main: bytes | tuple[str, int, str], buffers: list[tuple[str, int, str]]) -> object:
    read = pickle_context.read_file
    pickled = main if isinstance(main, bytes) else read(ValueFile(*main))
    return unpickle(pickled, [read(ValueFile(*each)) for each in buffers])


class ValueWriter:
    """It writes one process's files for one job. Any thread may use it."""

    def __init__(self, files: JobFiles, writer: str) -> None:
        self._farm = files.farm
        self._files = files
        self._names = map(f"{files.token}-{writer}-{{}}.data".format, count(1))
        self._by_sample: MutableMapping[tuple[int, int], ValueFile] = {}
        self._on_new: Callable[[ValueFile], None] = lambda _: None

    def hand_files_to(self, owner: Callable[[ValueFile], None]) -> None:
        """Give each new file of `write_once` to an owner, and reuse it only while it is held."""
        self._on_new, self._by_sample = owner, WeakValueDictionary()

    def write(self, data: memoryview) -> ValueFile | None:
        """Return None if that fails. The data then stays in its pickle, which can wait for room."""
        farm, base = self._farm, next(self._names)
        file = ValueFile(f"jobs/{self._files.token}/{base}", len(data), _check_of(farm, data))
        try:
            free, total = farm.disk.space(farm.root)
            if total and len(data) > free - reserved_bytes(total):
                return None
            with closing(self._files.create_in_farm(base)) as writer:
                writer.write(0, data, sync=True)
        except OSError:
            remove(farm, file.name)
            return None
        return file

    def write_once(self, data: memoryview) -> ValueFile | None:
        """Reuse a file that holds the very same bytes. A sample only says which one to compare."""
        key = len(data), crc32(data[:: len(data) // _SAMPLES | 1].tobytes())
        known = self._by_sample.get(key)
        if known and self._holds(known, data):
            return known
        if file := self.write(data):
            if len(self._by_sample) >= _REMEMBERED:
                self._by_sample.clear()
            self._by_sample[key] = file
            self._on_new(file)
        return file

    def _holds(self, file: ValueFile, data: memoryview) -> bool:
        if self._farm.manifest.key_check:
            return file.check == _check_of(self._farm, data)
        piece = bytearray(_PIECE_BYTES)  # Only a bytearray compares with a buffer at full speed.
        with suppress(OSError), open(self._farm.path(file.name), "rb", buffering=0) as stored:
            for start in range(0, len(data), _PIECE_BYTES):
                del piece[stored.readinto(piece) :]
                if piece != data[start : start + _PIECE_BYTES]:
                    return False
            return True
        return False


def remove(farm: FarmFolder, name: str) -> None:
    with suppress(OSError):
        farm.disk.remove(farm.path(name))


def buffer_callback(
    write: Callable[[memoryview], ValueFile | None], written: list[ValueFile]
) -> Callable[[pickle.PickleBuffer], bool]:
    """Return what a pickler needs to put large buffers in files, which are added to `written`."""

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        with buffer.raw() as data:
            file = write(data) if len(data) >= FILE_BYTES else None
        written.extend([file] if file else [])
        return file is None

    return stays_in_pickle


class ValueReader:
    """Each `read` gives memory that no other sees. A slave's slots share the folder `cache`."""

    def __init__(self, farm: FarmFolder, cache: str | None = None) -> None:
        self._farm = farm
        self._cache = cache
        self._checked: set[str] = set()

    def read(self, file: ValueFile) -> memoryview:
        try:
            return self._read(file)
        except FileNotFoundError:
            if not (self._farm.disk.local and self._farm.is_mounted()):
                raise
        raise TaskError(
            f"The large value in {file.name} is gone. In a job without a name, it goes once its "
            "future or reference has been dropped. Keep that, or give the Executor a name."
        )

    def _read(self, file: ValueFile) -> memoryview:
        # On Windows, a client's map would keep the farm from being removed.
        if len(maps) < MAPS and (self._cache or sys.platform != "win32"):
            if _is_safe_to_map(self._farm):
                return self._map_in_place(file)
            if self._cache:
                with suppress(OSError):  # If the fault is the share's, it is raised again below.
                    return self._map_copy(file, self._cache)
        data, end = memoryview(bytearray(file.size)), 0
        for piece in self._checked_pieces(file):
            data[end : end + len(piece)] = piece
            end += len(piece)
        return data

    def _map_in_place(self, file: ValueFile) -> memoryview:
        path = self._farm.path(file.name)
        if file.check and file.name not in self._checked:
            for _ in self._checked_pieces(file):
                pass
            if len(self._checked) >= _REMEMBERED:
                self._checked.clear()
            self._checked.add(file.name)
        return _map(path, file.size)

    def _map_copy(self, file: ValueFile, cache: str) -> memoryview:
        from filelock import FileLock

        os.makedirs(cache, exist_ok=True)
        path = os.path.join(cache, confined(os.path.basename(file.name)))
        with suppress(FileNotFoundError):
            os.utime(path)  # The copies that were used longest ago go first.
            return _map(path, file.size)
        # Slots that want the same file wait for one copy. Few locks serve for all the files.
        with FileLock(f"{cache}.{crc32(file.name.encode()) % 64}.lock"):
            if not os.path.exists(path):
                self._make_room(cache, file.size)
                with open(f"{path}.part", "wb") as copy:
                    copy.writelines(self._checked_pieces(file))
                os.replace(copy.name, path)
            return _map(path, file.size)

    def _make_room(self, cache: str, size: int) -> None:
        copies = []
        for entry in os.scandir(cache):
            with suppress(FileNotFoundError):
                copies.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        used, free = sum(each[1] for each in copies), self._farm.disk.space(cache)[0]
        excess = used + size - CACHE_SHARE * (used + free)
        if excess > used:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), cache)
        for _, freed, path in sorted(copies):
            if excess > 0:
                with suppress(OSError):
                    os.unlink(path)
                excess -= freed

    def _checked_pieces(self, file: ValueFile) -> Iterator[bytes]:
        """Yield the content, which may be used only if the iteration then ends with no error."""
        farm, size = self._farm, 0
        path, check = farm.path(file.name), farm.checksum.running_check()
        for piece in read_pieces(farm, path):
            if (size := size + len(piece)) > file.size:
                break
            if file.check:
                check.update(piece)
            yield piece
        if size != file.size or (file.check and check.hexdigest() != file.check):
            raise _damaged(path)


def _is_safe_to_map(farm: FarmFolder) -> bool:
    return farm.disk.local and not farm.manifest.key_check


def _check_of(farm: FarmFolder, data: memoryview) -> str:
    if farm.manifest.temporary and _is_safe_to_map(farm):
        return ""
    check = farm.checksum.running_check()
    check.update(data)
    return check.hexdigest()


def _map(path: str, size: int) -> memoryview:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size != size:
            raise _damaged(path)
        maps.add(pages := mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
    return memoryview(pages)


def _damaged(path: str) -> OSError:
    return OSError(errno.EBADMSG, "Damaged or altered", path)
