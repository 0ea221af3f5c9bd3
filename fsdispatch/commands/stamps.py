"""Telling one version of a file from another, so that an old answer never passes for a new one."""

import os
import stat
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import NamedTuple

from fsdispatch.commands.scripts import is_script
from fsdispatch.core.origin import GONE, Stamp
from fsdispatch.system.files import OPEN_FLAGS, read_up_to

PIECE_BYTES = 1 << 16
SMALL_DATA_BYTES = 1 << 14
MAX_PROGRAM_BYTES = 1 << 26
_COMPILED = (b"\x7fELF", b"MZ\x90", b"\xcf\xfa\xed\xfe")


class Version(NamedTuple):
    stamp: Stamp
    head: bytes = b""  # This is the start of a file that was small enough to read.
    mode: int = 0


def content_stamp(content: bytes, rest: Iterable[bytes] = ()) -> str:
    """Return a digest of some content. What may not fit in memory comes in `rest`."""
    digest = blake2b(content, digest_size=12)
    for piece in rest:
        digest.update(piece)
    return digest.hexdigest()


def pieces_of(fd: int, size: int = PIECE_BYTES) -> Iterator[bytes]:
    while piece := os.read(fd, size):
        yield piece


def digest_of(path: str) -> str:
    """Return the digest of a file, or an empty text if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return content_stamp(b"", pieces_of(file.fileno()))
    except OSError:
        return ""


def stat_stamp(status: os.stat_result) -> str:
    # SMB and NFS clients disagree about the digits below a microsecond.
    return f"{status.st_size}:{status.st_mtime_ns // 1000}"


def stamp_from(status: os.stat_result, digest: str = "", *, is_code: bool = False) -> Stamp:
    if not stat.S_ISREG(status.st_mode):
        return GONE
    times = status.st_mtime_ns // 1000, status.st_ctime_ns // 1000
    return Stamp(status.st_size, *times, digest, is_code)


def stamp_at(path: str, *, on_share: bool = False) -> Stamp:
    """Stamp a file without reading it. On a share it is opened, since `stat` may be cached."""
    try:
        stamp = stamp_from(os.stat(path))
    except (OSError, ValueError):
        return GONE
    if on_share and stamp != GONE:
        try:
            with open(path, "rb", buffering=0) as file:
                return stamp_from(os.fstat(file.fileno()))
        except FileNotFoundError:
            return GONE
        except OSError:
            pass
    return stamp


def read_version(path: str, stamp: Stamp) -> Version:
    """Add a digest to the stamp of a program or a small file, which sees what times may hide."""
    try:
        fd = os.open(path, os.O_RDONLY | OPEN_FLAGS)
    except OSError:
        return Version(stamp)
    try:
        status, head = os.fstat(fd), read_up_to(fd, SMALL_DATA_BYTES)
        is_code = is_script(path, head) or head.startswith(_COMPILED)
        if status.st_size > (MAX_PROGRAM_BYTES if is_code else SMALL_DATA_BYTES):
            return Version(stamp_from(status, is_code=is_code))
        if status.st_size > len(head):
            head += read_up_to(fd, 1 << 20)
        digest = content_stamp(head, pieces_of(fd) if status.st_size > len(head) else ())
        return Version(stamp_from(status, digest, is_code=is_code), head, status.st_mode)
    except OSError:
        return Version(stamp)
    finally:
        os.close(fd)
