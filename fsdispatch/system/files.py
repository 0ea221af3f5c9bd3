"""File calls that not every system has."""

import os
import sys
from contextlib import suppress

OPEN_FLAGS: int = getattr(os, "O_BINARY", 0)
NO_FOLLOW: int = getattr(os, "O_NOFOLLOW", 0)

_LOCAL_KINDS = frozenset(
    ["ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "apfs", "hfs"]
)


def drop_cached_pages(fd: int, offset: int = 0, size: int = 0) -> None:
    """Two changes in one tick of the server's clock leave an NFS client's cache stale for good."""
    if sys.platform == "linux":
        # The kernel keeps a page that the range covers only in part.
        start = offset - offset % (1 << 21)
        length = size and offset + size - start + (1 << 21)
        os.posix_fadvise(fd, start, length, os.POSIX_FADV_DONTNEED)


def list_afresh(path: str) -> list[os.DirEntry[str]]:
    if sys.platform == "linux":
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            drop_cached_pages(fd)
        finally:
            os.close(fd)
    with os.scandir(path) as entries:
        return list(entries)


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


def set_mode(path: str, mode: int) -> None:
    with suppress(OSError):  # SMB and Windows have no modes to set.
        os.chmod(path, mode)


def mount_of(path: str) -> tuple[str, str]:
    """The kind of file system that holds `path`, and its mount options."""
    import psutil

    inside = os.path.join(os.path.realpath(path), "")
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if inside.startswith(os.path.join(mount.mountpoint, ""))
    ]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (mount.fstype, mount.opts) if mount else ("unknown", "")


def is_local_disk(path: str) -> bool:
    """True only when it is certain that no cache stands between this machine and the files."""
    return mount_of(path)[0] in _LOCAL_KINDS
