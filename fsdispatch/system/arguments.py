"""The limit on the size of a program's arguments and environment."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

ONE_ARGUMENT_BYTES = 1 << 17  # Linux allows no single argument this long.
_POINTER_BYTES = 8
_WINDOWS_LIMIT = 32_767
# Linux allows a quarter of the limit on the stack, and never more than this. See execve(2).
_LINUX_LIMIT = 6 << 20


def arguments_size(*groups: Iterable[str]) -> int:
    """Return how many bytes of the limit these texts take."""
    return sum(len(os.fsencode(text)) + 1 + _POINTER_BYTES for group in groups for text in group)


@contextmanager
def room_for_arguments(size: int) -> Iterator[int]:
    """Yield the limit. If `size` is near it, raise it for the programs that the block starts."""
    if sys.platform == "win32":
        yield _WINDOWS_LIMIT
    elif sys.platform != "linux":
        yield os.sysconf("SC_ARG_MAX")
    else:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
        if soft == resource.RLIM_INFINITY or soft >= 4 * _LINUX_LIMIT or 2 * size < soft // 4:
            yield min(os.sysconf("SC_ARG_MAX"), _LINUX_LIMIT)
            return
        raised = 4 * _LINUX_LIMIT if hard == resource.RLIM_INFINITY else min(4 * _LINUX_LIMIT, hard)
        resource.setrlimit(resource.RLIMIT_STACK, (raised, hard))
        try:
            yield raised // 4
        finally:
            resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))
