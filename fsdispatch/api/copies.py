"""A worker's copies of functions and stored arguments. Each call gets them as they were sent."""

import gc
import mmap
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fsdispatch.api.pickle_reuse import IMMUTABLE, unchanged_test
from fsdispatch.api.travel import itself, unpickle
from fsdispatch.core.spec import Location

FUNCTIONS_KEPT = 256
STORED_CACHE_BYTES = 1 << 28
MAPPED_BYTES = 1 << 20  # A smaller array is as quick to copy as to map.
GARBAGE_BYTES = 1 << 27

Function = tuple[Callable[..., Any], Callable[[], bool]]


class Functions:
    """A function's copy serves call after call, until one of them changes anything in it."""

    def __init__(self) -> None:
        self._seen: set[bytes] = set()
        self._watched: dict[bytes, Function | None] = {}  # None if each call must load its own.

    def get(self, pickled: bytes) -> Function:
        """The function, and a test of whether it may serve one more call."""
        known = self._watched.get(pickled)
        if known and known[1]():
            return known
        function = unpickle(pickled)
        if pickled not in self._seen:  # Watching does not pay for a function that is used once.
            if len(self._seen) >= FUNCTIONS_KEPT:
                self.clear()
            self._seen.add(pickled)
        elif pickled not in self._watched and (test := unchanged_test(function, is_copy=True)):
            self._watched[pickled] = function, test
            return function, test
        else:
            self._watched[pickled] = None
        return function, never

    def clear(self) -> None:
        self._seen.clear()
        self._watched.clear()


class StoredValues:
    """Each use gets a copy of its own, unless no call could change the value."""

    def __init__(self, read: Callable[[Location], bytes], scratch: str) -> None:
        self.in_use: set[Location] = set()  # By the running call. The worker clears it.
        self._read = read
        self._scratch = scratch
        self._copiers: dict[Location, Callable[[], Any]] = {}  # The last used comes last.
        self._arrays: set[Location] = set()  # Large ones that have been used once.
        self._cached_bytes = 0
        self._copied_bytes = 0

    def load(self, at: Location) -> Any:
        self.in_use.add(at)
        if at not in self._copiers:
            return self._load_first(at)
        copier = self._copiers[at] = self._copiers.pop(at)
        if at in self._arrays:
            self._arrays.remove(at)
            with suppress(OSError):  # With no room for the file, the array is copied each time.
                copier = self._copiers[at] = _MappedArray(copier(), self._scratch)
        return copier()

    def clear(self) -> None:
        self._copiers.clear()
        self._arrays.clear()
        self._cached_bytes = 0

    def _load_first(self, at: Location) -> Any:
        pickled = self._read(at)
        value = self._copy(pickled)
        is_shared = type(value) in IMMUTABLE
        self._copiers[at] = partial(itself, value) if is_shared else partial(self._copy, pickled)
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

    def _copy(self, pickled: bytes) -> Any:
        # A function and its globals form a cycle, and Python collects those by count, not by size.
        if self._copied_bytes > GARBAGE_BYTES:
            self._copied_bytes = 0
            gc.collect()
        self._copied_bytes += len(pickled)
        return unpickle(pickled)


class _MappedArray:
    """Makes copy-on-write copies of an array, so that a call pays only for the pages it touches."""

    def __init__(self, array: Any, folder: str) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._header = pickle.dumps(array, 5, buffer_callback=self._write)
        self._file.flush()

    def __call__(self) -> Any:
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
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
