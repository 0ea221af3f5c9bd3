"""A worker keeps functions and stored arguments, and each call gets them as they were sent."""

import gc
import mmap
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from fsdispatch.calls.pickle_refs import itself, unpickle
from fsdispatch.calls.pickle_reuse import IMMUTABLE
from fsdispatch.calls.tables import copy_test
from fsdispatch.core.spec import Location

FUNCTIONS_KEPT = 256
STORED_CACHE_BYTES = 1 << 28
MAPPED_BYTES = 1 << 20  # A smaller array is as quick to copy as to map.
MAPPED_FILES = 32  # Each takes a file descriptor, and so does each copy that is alive.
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

    def __init__(self, read: Callable[[Location], bytes], scratch: str) -> None:
        self.in_use: set[Location] = set()  # The worker clears it before each call.
        self._read = read
        self._scratch = scratch
        self._copiers: dict[Location, Callable[[], Any]] = {}  # The last used comes last.
        self._arrays: set[Location] = set()  # These large arrays have been used once.
        self._cached_bytes = 0
        self._mapped: WeakSet[_MappedArray] = WeakSet()
        self._garbage = _Garbage()

    def load(self, at: Location) -> Any:
        self.in_use.add(at)
        self._garbage.make_room_for(at.size)
        if at not in self._copiers:
            return self._load_first(at)
        copier = self._copiers[at] = self._copiers.pop(at)
        if at in self._arrays and len(self._mapped) < MAPPED_FILES:
            self._arrays.remove(at)
            with suppress(OSError):  # With no room for the file, the array is copied each time.
                copier = self._copiers[at] = _MappedArray(copier(), self._scratch, self._garbage)
                self._mapped.add(copier)
        return copier()

    def _load_first(self, at: Location) -> Any:
        pickled = self._read(at)
        value = unpickle(pickled)
        is_shared = type(value) in IMMUTABLE
        self._copiers[at] = partial(itself, value) if is_shared else partial(unpickle, pickled)
        self._cached_bytes += at.size
        if _is_worth_mapping(value):
            self._arrays.add(at)
        while self._cached_bytes > STORED_CACHE_BYTES:
            oldest = next(iter(self._copiers))
            if oldest in self.in_use:
                break
            del self._copiers[oldest]
            self._arrays.discard(oldest)
            self._cached_bytes -= oldest.size
        return value


class _Garbage:
    """It frees the copies of earlier calls before they use up memory or file descriptors.

    A function and its globals often form a cycle. Python collects cycles by the number of objects,
    however large they are.
    """

    def __init__(self) -> None:
        self.maps: WeakSet[mmap.mmap] = WeakSet()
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
        if (
            used > self._bytes_kept + GARBAGE_BYTES
            or len(self.maps) > self._maps_kept + GARBAGE_MAPS
        ):
            gc.collect()
            self._maps_kept, self._bytes_kept = len(self.maps), memory().rss


class _MappedArray:
    """It makes copy-on-write copies of an array, so a call pays only for the pages it touches."""

    def __init__(self, array: Any, folder: str, garbage: _Garbage) -> None:
        self._garbage = garbage
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._header = pickle.dumps(array, 5, buffer_callback=self._write)
        self._file.flush()

    def __call__(self) -> Any:
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._garbage.maps.add(pages)
        return pickle.loads(self._header, buffers=[pages])

    def _write(self, buffer: pickle.PickleBuffer) -> None:
        self._file.write(buffer.raw())


def _is_worth_mapping(value: Any) -> bool:
    """numpy hands pickle the memory of a contiguous array of numbers or text as one buffer."""
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and type(value) is numpy.ndarray
    return is_array and value.nbytes >= MAPPED_BYTES and value.dtype.kind in "biufcSU"


def never() -> bool:
    return False
