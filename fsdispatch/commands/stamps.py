"""Short texts that change when a file does, so that an old answer never passes for a new one."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b

NO_FILES = "-"
PIECE_BYTES = 1 << 16


def content_stamp(content: bytes, rest: Iterable[bytes] = ()) -> str:
    """Return a digest of some content. What may not fit in memory comes in `rest`."""
    digest = blake2b(content, digest_size=12)
    for piece in rest:
        digest.update(piece)
    return digest.hexdigest()


def pieces_of(fd: int, size: int = PIECE_BYTES) -> Iterator[bytes]:
    while piece := os.read(fd, size):
        yield piece


def stat_stamp(status: os.stat_result) -> str:
    # SMB and NFS clients disagree about the digits below a microsecond.
    return f"{status.st_size}:{status.st_mtime_ns // 1000}"


def files_stamp(paths: Iterable[str]) -> str:
    """Return a stamp of the input files that a task names. Other values count for nothing."""
    stamps = []
    for path in paths:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                stamps.append(stat_stamp(status))
    return " ".join(stamps) or NO_FILES
