"""Short texts that change when a file does, so that an old answer never passes for a new one."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b

NO_FILES = "-"
PIECE_BYTES = 1 << 16


def content_stamp(content: bytes, rest: Iterable[bytes] = ()) -> str:
    """A file that may not fit in memory passes its `rest` in pieces."""
    digest = blake2b(content, digest_size=12)
    for piece in rest:
        digest.update(piece)
    return digest.hexdigest()


def pieces_of(fd: int) -> Iterator[bytes]:
    while piece := os.read(fd, PIECE_BYTES):
        yield piece


def stat_stamp(status: os.stat_result) -> str:
    # Whole microseconds, because SMB and NFS clients disagree about the digits below.
    return f"{status.st_size}:{status.st_mtime_ns // 1000}"


def files_stamp(paths: Iterable[str]) -> str:
    """For the input files that a task names. Values that name no file count for nothing."""
    stamps = []
    for path in paths:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                stamps.append(stat_stamp(status))
    return " ".join(stamps) or NO_FILES
