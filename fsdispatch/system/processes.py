"""Starting, waiting for and killing tasks' processes: the one interface for every system."""

from fsdispatch.system.posix import (
    CAN_FORK,
    Child,
    adopt_fd,
    become_keeper,
    become_parent_of_orphans,
    has_strays,
    kill_strays,
    make_pipe,
    read_now,
    start_detached,
    wait_for,
    write_now,
)

__all__ = [
    "CAN_FORK",
    "Child",
    "adopt_fd",
    "become_keeper",
    "become_parent_of_orphans",
    "has_strays",
    "kill_strays",
    "make_pipe",
    "read_now",
    "start_detached",
    "wait_for",
    "write_now",
]
