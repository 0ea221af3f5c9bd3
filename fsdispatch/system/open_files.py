"""Asks the kernel whether any process on this machine has a file open for writing."""

import os
import signal
import sys
from functools import cache

# These refuse a lease whenever the server has not delegated the file, writer or no writer.
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "9p", "afs", "ceph", "fuse", "gfs", "gpfs", "lustre")


def is_open_for_writing(path: str, device: int) -> bool | None:
    """Say whether a process here is writing the file on this `st_dev`, or None if unknown."""
    if sys.platform != "linux" or not _is_local(f"{os.major(device)}:{os.minor(device)}"):
        return None
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        # A writer that arrives during the lease signals us, and the default, SIGIO, is fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False


@cache
def _is_local(device: str) -> bool:
    try:
        with open("/proc/self/mountinfo", errors="surrogateescape") as mounts:
            kinds = [line.partition(" - ")[2] for line in mounts if line.split()[2] == device]
    except OSError:
        return False
    return not any(kind.startswith(_NETWORK_FILESYSTEMS) for kind in kinds)
