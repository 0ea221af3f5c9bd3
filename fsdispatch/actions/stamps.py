"""Short texts that change when a file does, so that an old answer never passes for a new one."""

import os
from hashlib import blake2b


def content_stamp(content: bytes) -> str:
    return blake2b(content, digest_size=12).hexdigest()


def stat_stamp(status: os.stat_result) -> str:
    # Whole microseconds, because SMB and NFS clients disagree about the digits below.
    return f"{status.st_size}:{status.st_mtime_ns // 1000}"
