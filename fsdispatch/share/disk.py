"""The few file operations that the protocol is built on, made safe for NFS and SMB.

Every read reopens its file and drops cached pages, because nothing else shows another machine's
write at once. Every write goes to a stated offset, so a write that reported failure, and may
have happened all the same, can simply be repeated. A simulation replaces this one class.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeVar

from fsdispatch.system import files

T = TypeVar("T")
OpenMode = Literal["new", "keep", "replace"]

# The last two are what Linux's SMB client says of a failed send and of a dropped share.
_TRANSIENT_NAMES = (
    "ESTALE",
    "EAGAIN",
    "EHOSTDOWN",
    "ETIMEDOUT",
    "EBUSY",
    "ECONNABORTED",
    "EREMCHG",
)
TRANSIENT = frozenset(getattr(errno, name) for name in _TRANSIENT_NAMES if hasattr(errno, name))
FULL = frozenset({errno.ENOSPC, errno.EDQUOT})
UNWRITABLE = frozenset({errno.EACCES, errno.EPERM, errno.EROFS})
_RETRY_DELAYS = (0.0, 0.01, 0.05, 0.2)
_WRITING = os.O_RDWR | files.OPEN_FLAGS | files.NO_FOLLOW
_OPENING_FLAGS = {"new": os.O_EXCL, "keep": 0, "replace": os.O_TRUNC}


def reserved_bytes(total: int) -> int:
    """The room that dispatch and large outputs leave free, so that results can still be stored."""
    return min(64 << 20, total // 20)


def _retrying(call: Callable[[], T]) -> T:
    for delay in _RETRY_DELAYS:
        try:
            return files.with_posix_errors(call)()
        except OSError as error:
            if error.errno not in TRANSIENT:
                raise
        time.sleep(delay)
    return files.with_posix_errors(call)()


class Writer:
    """A file that is kept open for writing, which also stops NFSv4 from delegating it."""

    def __init__(self, path: str, fd: int, sync_flag: int = 0, *, syncs: bool = True) -> None:
        self.path = path
        self._syncs = syncs
        self._sync_flag = sync_flag
        self._fd: int | None = fd

    @files.with_posix_errors
    def write(self, offset: int, data: bytes | memoryview, *, sync: bool) -> None:
        try:
            if self._fd is None:
                self._fd = files.open_file(self.path, _WRITING | self._sync_flag)
            os.lseek(self._fd, offset, os.SEEK_SET)
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._fd, rest) :]
            if sync and self._syncs and not self._sync_flag:
                files.sync_data(self._fd)
        except OSError as error:
            if error.errno not in FULL:  # Reopening can block on a reader that is cut off.
                self.close()  # The descriptor may be dead for good, as after a remount.
            raise

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):
                os.close(fd)


class Disk:
    syncs = True  # It is false for a farm that nobody can resume after a crash.

    def __init__(self, *, local: bool, smb_mount: str = "") -> None:
        self.local = local
        # Samba tells no client of a write made on the server itself, so Linux would keep a file's
        # old size for as long as it is polled. A direct read always asks the server.
        self._direct_below = smb_mount and os.path.join(smb_mount, "")

    @classmethod
    def holding(cls, path: str) -> "Disk":
        """Return the disk that suits the file system of a resolved path."""
        if files.is_local_disk(path):
            return cls(local=True)
        return cls(local=False, smb_mount=files.mount_point(path) if files.is_smb(path) else "")

    def read(self, path: str, offset: int = 0, size: int = 1 << 16) -> bytes:
        """Read up to `size` bytes, as the server has them now."""

        def opener(path: str, flags: int) -> int:
            is_direct = self._direct_below and path.startswith(self._direct_below)
            return files.open_file(path, flags | (files.DIRECT if is_direct else 0))

        def read() -> bytes:
            with open(path, "rb", buffering=0, opener=opener) as file:
                if not self.local:
                    files.drop_cached_pages(file.fileno(), offset, size)
                file.seek(offset)
                return files.read_up_to(file.fileno(), size)

        return _retrying(read)

    def list(self, path: str) -> list[str]:
        """List a folder afresh, which also clears this machine's memory of missing names."""
        if self.local:
            return os.listdir(path)
        return [entry.name for entry in _retrying(lambda: files.list_afresh(path))]

    @files.with_posix_errors
    def open(
        self, path: str, opening: OpenMode, mode: int | None = None, *, durable: bool = False
    ) -> Writer:
        """Open a file for writing. With "new", all callers but one get FileExistsError.

        `mode` overrides the umask. `durable` is for a file that others act on as soon as they see
        it. On local disk it makes a write and its sync one call, so that no kill parts them.
        """
        sync_flag = files.SYNC_EACH_WRITE if durable and self.local and self.syncs else 0
        flags = _WRITING | os.O_CREAT | _OPENING_FLAGS[opening] | sync_flag
        fd = files.open_file(path, flags, 0o666 if mode is None else mode)
        if mode is not None and mode & 0o020:
            files.set_mode(path, mode)
        return Writer(path, fd, sync_flag, syncs=self.syncs)

    @files.with_posix_errors
    def make_folder(self, path: str, mode: int | None = None) -> None:
        """Make one folder. Making its parents could put a false farm under a mount point."""
        os.mkdir(path, 0o777 if mode is None else mode)
        if mode is not None and mode & 0o020:
            files.set_mode(path, mode)

    def recall(self, path: str) -> None:
        """Take a file back from other machines' caches, before it is removed or replaced.

        If NFSv4 has delegated it to a machine that is now cut off, this call waits alone, whereas
        a removal or rename would hold up every other call in the folder.
        """
        if not self.local:
            with suppress(OSError):
                os.close(files.open_file(path, _WRITING))

    def sync_folder(self, path: str) -> None:
        if self.local and self.syncs:  # A file server commits a new name before it answers.
            files.sync_folder(path)

    @files.with_posix_errors
    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    @files.with_posix_errors
    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def remove_folder(self, path: str) -> None:
        os.rmdir(path)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    @files.with_posix_errors
    def size(self, path: str) -> int:
        """Return a file's size. Opening it makes NFS ask the server, which stat alone does not."""
        with open(path, "rb", buffering=0, opener=files.open_file) as file:
            return file.seek(0, os.SEEK_END)

    def space(self, path: str) -> tuple[int, int]:
        """Return the free and total bytes of the file system that holds `path`."""
        usage = shutil.disk_usage(path)
        return usage.free, usage.total

    def put(
        self, path: str, data: bytes, opening: OpenMode, mode: int | None, *, sync: bool
    ) -> None:
        """Write a whole small file."""
        writer = self.open(path, opening, mode)
        try:
            writer.write(0, data, sync=sync)
        finally:
            writer.close()
