"""A worker keeps functions and stored arguments, and each call gets them as they were sent."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

from fsdispatch.calls.pickle_refs import itself, unpickle
from fsdispatch.calls.pickle_reuse import IMMUTABLE
from fsdispatch.calls.tables import copy_test
from fsdispatch.calls.value_files import maps
from fsdispatch.core.spec import Location

FUNCTIONS_KEPT = 256
STORED_CACHE_BYTES = 1 << 28
GARBAGE_MAPS = 64
GARBAGE_BYTES = 1 << 27
_BYTES_BETWEEN_LOOKS = 1 << 22

Function = tuple[Callable[..., Any], Callable[[], bool]]


class Functions:
    """A loaded function serves call after call, until one of them changes anything in it."""

    def __init__(self) -> None:
        self._seen: set[bytes] = set()
        self._watched: dict[bytes, Function | None] = {}  # With None, each call loads its own.

    def get(self, pickled: bytes) -> Function:
        """Return the function, and a test of whether it may serve one more call."""
        known = self._watched.get(pickled)
        if known and known[1]():
            return known
        function = unpickle(pickled)
        if pickled not in self._seen:  # Watching does not pay for a function that is used once.
            if len(self._seen) >= FUNCTIONS_KEPT:
                self._seen, self._watched = set(), {}
            self._seen.add(pickled)
        elif pickled not in self._watched and (test := copy_test(function)):
            self._watched[pickled] = function, test
            return function, test
        else:
            self._watched[pickled] = None
        return function, never


class StoredValues:
    """Each use of a stored argument gets its own copy, unless no call could change the value."""

    def __init__(self, read: Callable[[Location], bytes]) -> None:
        self.in_use: set[Location] = set()  # The worker clears it before each call.
        self._read = read
        self._copiers: dict[Location, Callable[[], Any]] = {}  # The last used comes last.
        self._cached_bytes = 0
        self.garbage = _Garbage()

    def load(self, at: Location) -> Any:
        self.in_use.add(at)
        self.garbage.make_room_for(at.size)
        if at not in self._copiers:
            return self._load_first(at)
        copier = self._copiers[at] = self._copiers.pop(at)
        return copier()

    def _load_first(self, at: Location) -> Any:
        pickled = self._read(at)
        value = unpickle(pickled)
        is_shared = type(value) in IMMUTABLE
        self._copiers[at] = partial(itself, value) if is_shared else partial(unpickle, pickled)
        self._cached_bytes += at.size
        while self._cached_bytes > STORED_CACHE_BYTES:
            oldest = next(iter(self._copiers))
            if oldest in self.in_use:
                break
            del self._copiers[oldest]
            self._cached_bytes -= oldest.size
        return value


class _Garbage:
    """It frees the copies of earlier calls before they use up memory or file descriptors.

    A function and its globals often form a cycle. Python collects cycles by the number of objects,
    however large they are.
    """

    def __init__(self) -> None:
        self._unchecked_bytes = 0
        self._maps_kept = self._bytes_kept = 0

    def make_room_for(self, size: int) -> None:
        self._unchecked_bytes += size
        if self._unchecked_bytes < _BYTES_BETWEEN_LOOKS:
            return
        import psutil

        self._unchecked_bytes, memory = 0, psutil.Process().memory_info
        used = memory().rss
        self._bytes_kept = min(self._bytes_kept, used)
        if used > self._bytes_kept + GARBAGE_BYTES or len(maps) > self._maps_kept + GARBAGE_MAPS:
            gc.collect()
            self._maps_kept, self._bytes_kept = len(maps), memory().rss


def never() -> bool:
    return False
