"""Waking early when another process on this machine writes to a farm on a local disk.

A share reports no other machine's write, and a full queue drops events, so polling goes on.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from fsdispatch.share.farm import FarmFolder


def watch(farm: FarmFolder, names: dict[str, bool]) -> Callable[[], None]:
    """Pass changes to `farm.changed`. `names` says, per file or folder, whether to look below it.

    Returns the call that stops watching.
    """
    if not farm.disk.local:
        return lambda: None
    from watchdog import events, observers

    class Relay(events.FileSystemEventHandler):
        def dispatch(self, event: events.FileSystemEvent) -> None:
            farm.changed(os.fsdecode(event.src_path)[len(farm.root) + 1 :].replace(os.sep, "/"))

    observer = observers.Observer()
    kinds: list[type[events.FileSystemEvent]] = [events.FileModifiedEvent, events.FileCreatedEvent]
    observer.start()
    for name, recursive in names.items():
        with suppress(OSError):  # Each user gets only so many instances and watches.
            path = farm.path(name) if name else farm.root
            observer.schedule(Relay(), path, recursive=recursive, event_filter=kinds)
            if sys.platform == "linux":  # Elsewhere events come late, or not at all.
                farm.signalled.add(name)

    def stop() -> None:
        farm.signalled.difference_update(names)
        observer.stop()

    return stop
