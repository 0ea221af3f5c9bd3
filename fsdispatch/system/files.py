"""File calls that not every system has."""

import errno
import io
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

OPEN_FLAGS: int = getattr(os, "O_BINARY", 0)
SYNC_EACH_WRITE: int = getattr(os, "O_DSYNC", 0)
DIRECT: int = getattr(os, "O_DIRECT", 0)
NO_FOLLOW: int = getattr(os, "O_NOFOLLOW", 0)

_LOCAL_KINDS = frozenset(
    ["ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "apfs", "hfs"]
)

if sys.platform == "win32":
    from fsdispatch.system import windows_files

    open_file = windows_files.open_file
    with_posix_errors = windows_files.with_posix_errors
else:
    open_file = os.open

    def with_posix_errors(function: Callable[P, T]) -> Callable[P, T]:
        """Make a busy file, or a share that is away, raise the same error on every system."""
        return function


def drop_cached_pages(fd: int, offset: int = 0, size: int = 0) -> None:
    """Make the next read ask the server.

    Two changes in one tick of the server's clock leave an NFS client's cache stale for good.
    """
    if sys.platform == "linux":
        # The kernel keeps a page that the range covers only in part.
        start = offset - offset % (1 << 21)
        length = size and offset + size - start + (1 << 21)
        os.posix_fadvise(fd, start, length, os.POSIX_FADV_DONTNEED)


def read_up_to(fd: int, size: int = sys.maxsize) -> bytes:
    """Read `size` bytes or to the end. Unlike Python's file objects, this raises SMB's EAGAIN."""
    pieces, step = [], 1 << 16
    while size and (piece := os.read(fd, min(size, step))):
        pieces.append(piece)
        size -= len(piece)
        step = min(size, 1 << 24) if len(piece) == step else step
    return b"".join(pieces)


class PatientFile(io.FileIO):
    """A file that waits after EAGAIN, which a buffered reader would take for the end."""

    def readinto(self, buffer: Any) -> int:
        count: int | None
        while (count := super().readinto(buffer)) is None:
            time.sleep(0.01)
        return count


def widen_pipe(fd: int) -> None:
    """Let a pipe hold more where the system allows it, so that its two ends take fewer turns."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 1 << 20)


def list_afresh(path: str) -> list[os.DirEntry[str]]:
    _drop_cached_listing(path)
    with os.scandir(path) as entries:
        return list(entries)


def refresh_folder(path: str) -> None:
    """Make a share forget the names that it has cached in a folder, however large that is."""
    with suppress(OSError):
        _drop_cached_listing(path)
        with os.scandir(path) as entries:
            next(entries, None)


def _drop_cached_listing(path: str) -> None:
    if sys.platform == "linux":
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            drop_cached_pages(fd)
        finally:
            os.close(fd)


def clock_offset(folder: str) -> float:
    """Return how far the clock that dates a folder's files is ahead of ours, if we can tell."""
    path = os.path.join(folder, f".fsdispatch-{os.urandom(6).hex()}")
    with suppress(OSError):
        began = time.time()
        with open(path, "xb", buffering=0) as file:
            ended, dated = time.time(), os.fstat(file.fileno()).st_mtime
        os.unlink(path)
        return dated - min(max(dated, began), ended)
    return 0.0


def new_file_mode() -> int:
    """Return the mode that this process gives to new files. Call it only if it has one thread."""
    os.umask(mask := os.umask(0o077))
    return 0o666 & ~mask


def sync_data(fd: int) -> None:
    getattr(os, "fdatasync", os.fsync)(fd)


def sync_folder(path: str) -> None:
    """Make a new name on a local disk survive a power cut."""
    if sys.platform != "win32":
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def can_create_files_in(folder: str) -> bool:
    """Try to create a file, because a file server need not go by the modes that it shows."""
    path = os.path.join(folder, f".fsdispatch-{os.urandom(6).hex()}")
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)
    with suppress(OSError):
        os.unlink(path)
    return True


def set_mode(path: str, mode: int) -> None:
    with suppress(OSError):  # SMB and Windows have no modes to set.
        os.chmod(path, mode)


def path_from(start: str, path: str) -> str | None:
    """Return `path` relative to `start`, with forward slashes, if one file system holds both."""
    # Two drives or shares of one Windows volume have the same device number.
    is_one_drive = os.path.splitdrive(start)[0].lower() == os.path.splitdrive(path)[0].lower()
    nearest = next(each for each in (Path(path), *Path(path).parents) if each.exists())
    if nearest.stat().st_dev == os.stat(start).st_dev and is_one_drive:
        return os.path.relpath(path, start).replace(os.sep, "/")
    return None


def _mount_holding(path: str) -> tuple[str, str, str]:
    """The mount point, kind of file system and options for a resolved path."""
    import psutil

    inside = os.path.join(path, "")
    mounts = [
        (mount.mountpoint, mount.fstype, mount.opts)
        for mount in psutil.disk_partitions(all=True)
        if inside.startswith(os.path.join(mount.mountpoint, ""))
    ]
    return max(reversed(mounts), key=lambda mount: len(mount[0]), default=(os.sep, "unknown", ""))


def mount_point(path: str) -> str:
    """Where the file system that holds a resolved path is mounted. Empty for a missing drive."""
    if sys.platform == "win32":
        drive = os.path.splitdrive(path)[0] + os.sep
        return drive if os.path.exists(drive) else ""
    return _mount_holding(path)[0]


def mount_of(path: str) -> tuple[str, str]:
    """The kind of file system that holds `path`, and its mount options."""
    return _mount_holding(os.path.realpath(path))[1:]


def is_smb(path: str) -> bool:
    """Say whether a path may be on an SMB share. On Windows it is too slow to find out."""
    return sys.platform == "win32" or mount_of(path)[0] in ("cifs", "smb3", "smbfs")


def is_local_disk(path: str) -> bool:
    """Say whether it is certain that no cache stands between this machine and the files."""
    # Listing Windows's drives waits for every one that is disconnected.
    return sys.platform != "win32" and mount_of(path)[0] in _LOCAL_KINDS
