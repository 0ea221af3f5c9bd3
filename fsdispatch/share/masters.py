"""The master's heartbeat and lock: how others tell whether one is serving."""

from collections.abc import Callable
from contextlib import suppress

from fsdispatch.core.messages import MasterBeat
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.flags import read_heartbeat
from fsdispatch.share.ledger import list_terms

BEAT_SECONDS = 0.25


def heartbeat_name(term: int) -> str:
    return f"masters/{term:06}"


def terms_with_heartbeats(farm: FarmFolder) -> list[int]:
    return [int(name) for name in farm.list("masters") if name.isascii() and name.isdecimal()]


def remove_heartbeat(farm: FarmFolder, term: int) -> None:
    with suppress(OSError):
        farm.disk.remove(farm.path(heartbeat_name(term)))


def look_for_master(farm: FarmFolder) -> tuple[int, bool, MasterBeat | None]:
    """Return the newest term, whether its heartbeat is still there, and what that says."""
    term = max(list_terms(farm), default=0)
    name = heartbeat_name(term)
    if name.partition("/")[2] not in farm.list("masters"):
        return term, False, None
    return term, True, read_heartbeat(farm, name, MasterBeat)


def try_lock(farm: FarmFolder) -> Callable[[], None] | None:
    """Take the master's lock, and return the call that releases it, or None if it is held.

    The lock only saves time. Some mounts ignore locks, and others keep a dead holder's. So would
    filelock's soft lock, which it otherwise falls back on where the mount has no flock.
    """
    import filelock

    lock = filelock.FileLock(
        farm.path("master.lock"), mode=farm.file_mode, thread_local=False, fallback_to_soft=False
    )

    def release() -> None:
        with suppress(OSError):
            lock.release()

    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return None
    except (OSError, NotImplementedError):
        return lambda: None
    return release
