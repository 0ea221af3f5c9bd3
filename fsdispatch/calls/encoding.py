"""A call becomes a task's input, which holds its name, its function and its arguments.

What is large, or used again, is stored once in a file of the job, and the input points at it.
"""

import io
import logging
import pickle
import sys
import threading
from collections.abc import Callable
from hashlib import sha256
from operator import getitem, is_
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

from fsdispatch.calls import generators, memmaps
from fsdispatch.calls.pickle_refs import (
    PROTOCOL,
    Dependencies,
    LoadedAs,
    Pickler,
    load_stored,
    pickle_context,
)
from fsdispatch.calls.pickle_reuse import IMMUTABLE, Graph, is_pickled_by_name
from fsdispatch.calls.value_files import (
    FILE_BYTES,
    ValueFile,
    ValueWriter,
    buffer_callback,
    pickle_naming,
)
from fsdispatch.core.messages import FIELD_SEPARATOR
from fsdispatch.core.spec import Location
from fsdispatch.share.append_file import AppendFile
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.locate import explained
from fsdispatch.share.packs import JobFiles

T = TypeVar("T")
log = logging.getLogger("fsdispatch")
LARGE_BYTES = 1 << 14
REPEATED_BYTES = 256  # A function larger than this is stored once it is used twice.
LENGTH_BYTES = 4
_WATCHED_ITEMS = 10_000  # Watching a function keeps all that it holds alive.
_REMEMBERED = 256
_CONTAINER_ITEMS = 16
_CONTAINER_DEPTH = 3


class PickledFunction(NamedTuple):
    """This part of an input is the same for every call of one function."""

    data: bytes
    dependencies: Dependencies


class _StoredValue(NamedTuple):
    value: object  # It is kept so that its id is not reused.
    stored: LoadedAs
    dependencies: Dependencies


class Reference(Generic[T]):
    """It stands for a value that `Executor.put` has stored. A call gets the value in its place."""

    _key = ""  # In a job with `resume`, its value has this key in every run.

    def __init__(self, job: str, stored: LoadedAs, dependencies: Dependencies) -> None:
        self._job = job
        self._stored = stored
        self._dependencies = dependencies

    def __reduce__(self) -> tuple[Any, ...]:
        if self._job != pickle_context.job or pickle_context.dependencies is None:
            raise pickle.PicklingError(
                "A reference works only in the calls of the Executor whose `put` made it."
            )
        pickle_context.dependencies.add(self._dependencies)
        return self._stored.__reduce__()


def pickle_result(value: object) -> bytes:
    if type(value) in IMMUTABLE:
        return pickle.dumps(value, PROTOCOL)
    return _Pickler.dumps(value)


def store_result(value: object, writer: ValueWriter) -> bytes:
    """Pickle a result, with its large buffers in files. The rest is a file too if it is large."""
    buffers: list[ValueFile] = []
    pickled = _Pickler.dumps(value, buffer_callback(writer.write, buffers))
    file = writer.write(memoryview(pickled)) if len(pickled) >= FILE_BYTES else None
    return pickle_naming(file or pickled, buffers) if file or buffers else pickled


def split_input(raw: bytes) -> tuple[int, int]:
    """Return where the function's pickle starts, and where the arguments' does."""
    start = raw.index(FIELD_SEPARATOR) + 1 + LENGTH_BYTES
    return start, start + int.from_bytes(raw[start - LENGTH_BYTES : start], "little")


class BlobWriter:
    """It appends one job's stored objects to a file that no other process writes."""

    def __init__(self, files: JobFiles, writer: str) -> None:
        self.values = ValueWriter(files, writer)
        self._files = files
        self._writer = writer
        self._log: AppendFile | None = None
        self._known: dict[bytes, Location] = {}
        self._lock = threading.Lock()

    def store(self, data: bytes) -> Location:
        digest = sha256(data).digest()
        with self._lock:
            if digest not in self._known:
                try:
                    self._log = self._log or self._files.create_log(self._writer, "data")
                except OSError as error:  # It must not pass for an error of the user's pickling.
                    raise explained(error, self._files.folder) from None
                self._known[digest] = self._log.add_frame(data)
            return self._known[digest]

    def stand_in(self, pickled: bytes) -> LoadedAs:
        """Store a pickle, and return what stands for its object in other pickles."""
        at = self.store(pickled)
        return LoadedAs(load_stored, at.file, at.offset, at.size)

    @property
    def unflushed_bytes(self) -> int:
        return self._log.size - self._log.flushed if self._log else 0

    def flush(self) -> None:
        """Write the objects out. No input that points to one may be sent before this succeeds."""
        with self._lock:
            if self._log:
                self._log.flush()

    def close(self) -> None:
        if self._log:
            self._log.close()


def _reduce_scattered(array: Any) -> Any:
    """numpy hands pickle a buffer only for an array whose items lie side by side."""
    numpy = sys.modules.get("numpy")
    is_large = numpy is not None and type(array) is numpy.ndarray and array.nbytes >= FILE_BYTES
    if is_large and not (array.flags.forc or array.dtype.hasobject):
        return array.copy().__reduce_ex__(PROTOCOL)
    return NotImplemented


class _Pickler(Pickler):
    """It adds our own rules for random generators and arrays."""

    has_copied_generator = False

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "__array_interface__"):
            return self._reduce_array(value)
        if generators.is_generator(value):
            if name := generators.name_of(value):
                return generators.named, name
            self.has_copied_generator = True
        return super().reducer_override(value)

    def _reduce_array(self, array: Any) -> Any:
        whole = memmaps.backing_map(array)
        if whole is None or not memmaps.is_basic(array):
            return _reduce_scattered(array)
        why = memmaps.why_copy_is_read_only(array, whole, is_result=True)
        return memmaps.copy_for_call, (memmaps.plain_copy(array), type(array), why)


class _CallPickler(_Pickler):
    """It pickles a part of one call, and stores large values apart, so that calls share them."""

    def __init__(self, encoder: "Encoder", large: dict[int, _StoredValue]) -> None:
        self._file = io.BytesIO()
        self.buffers: list[ValueFile] = []
        write = encoder.blobs.values.write_once
        super().__init__(self._file, PROTOCOL, buffer_callback(write, self.buffers))
        self.dependencies = Dependencies()
        self._encoder = encoder
        self._large = large

    def pickle(self, value: object) -> bytes:
        """Pickle one value. Each value needs a new pickler."""
        outer = pickle_context.dependencies, pickle_context.job
        pickle_context.dependencies, pickle_context.job = self.dependencies, self._encoder.job
        self._root = value
        try:
            self.dump(value)
            if not self.buffers:
                return self._file.getvalue()
            self.dependencies.kept.update((id(each), each) for each in self.buffers)
            return pickle_naming(self._file.getvalue(), self.buffers)
        finally:
            pickle_context.dependencies, pickle_context.job = outer

    def store_large_parts(self, value: Any, depth: int = 0) -> Any:
        """Replace the large parts of a value. Small containers are often made for each call."""
        kind = type(value)
        is_small = kind in (tuple, list, dict) and len(value) <= _CONTAINER_ITEMS
        if is_small and depth < _CONTAINER_DEPTH:
            parts = list(value.values() if kind is dict else value)
            smaller = [self.store_large_parts(part, depth + 1) for part in parts]
            if all(map(is_, smaller, parts)):
                return value
            return dict(zip(value, smaller, strict=True)) if kind is dict else kind(smaller)
        if memmaps.backing_map(value) is not None:  # `_reduce_array` decides how it is sent.
            return value
        return self._stored_if_large(value) or value

    def _stored_if_large(self, value: object) -> LoadedAs | None:
        encoder = self._encoder
        cache = encoder.immutables if type(value) in IMMUTABLE else self._large
        entry = cache.get(id(value))
        if entry is None:
            pickler = _CallPickler(encoder, self._large)
            if len(pickled := pickler.pickle(value)) < LARGE_BYTES and not pickler.buffers:
                return None
            entry = _StoredValue(value, encoder.blobs.stand_in(pickled), pickler.dependencies)
        with encoder.cache_lock:
            if cache.pop(id(value), None) is None and len(cache) >= _CONTAINER_ITEMS:
                del cache[next(iter(cache))]
            cache[id(value)] = entry
        self.dependencies.add(entry.dependencies)
        return entry.stored

    def _reduce_array(self, array: Any) -> Any:
        whole = memmaps.backing_map(array)
        if whole is None:
            if (record := memmaps.mapped_record(array)) is not None:
                return getitem, (record, ())
            stored = self._stored_array(array)
            return stored.__reduce__() if stored else _reduce_scattered(array)
        if reference := memmaps.reduce_to_reference(array, whole, self._encoder.farm):
            return reference
        if not memmaps.is_basic(array):
            return NotImplemented
        if array is self._root:  # It is being stored, for the reduction below.
            return memmaps.plain_copy(array).__reduce_ex__(PROTOCOL)
        why = memmaps.why_copy_is_read_only(array, whole, is_result=False)
        data = self._stored_array(array) or memmaps.plain_copy(array)
        return memmaps.copy_for_call, (data, type(array), why)

    def _stored_array(self, array: Any) -> LoadedAs | None:
        is_large = array is not self._root and getattr(array, "nbytes", 0) >= LARGE_BYTES
        return self._stored_if_large(array) if is_large else None


class Encoder:
    """It encodes one job's calls. Use `pickle_function` first, and then `encode` for each call."""

    def __init__(
        self,
        job: str,
        blobs: BlobWriter,
        farm: FarmFolder,
        on_new_function: Callable[[object], None] = lambda _: None,
    ) -> None:
        self.farm = farm
        self.job = job
        self.blobs = blobs
        self._on_new_function = on_new_function
        self._functions: dict[int, tuple[object, PickledFunction, Callable[[], bool]]] = {}
        self._functions_seen: set[int] = set()
        self.immutables: dict[int, _StoredValue] = {}
        self.cache_lock = threading.Lock()
        self._has_warned = False

    def pickle_function(
        self, function: Callable[..., Any], *, repeated: bool = False
    ) -> PickledFunction:
        """Pickle a function, unless its last pickle still holds. `repeated` expects many calls."""
        known = self._functions.get(id(function))
        if known and known[2]():
            return known[1]
        self._on_new_function(function)
        pickler, graph = _CallPickler(self, {}), Graph(is_copy=False)
        # Bound methods and partials are mostly made anew for each call.
        is_lasting = type(function) is FunctionType or is_pickled_by_name(function)
        is_watched = is_lasting and graph.add_function(function, _WATCHED_ITEMS)
        pickled = pickler.pickle(function)
        repeated = repeated or hash(pickled) in self._functions_seen
        _clear_if_full(self._functions_seen)
        self._functions_seen.add(hash(pickled))
        if repeated and pickler.has_copied_generator and not self._has_warned:
            self._has_warned = True
            log.warning(generators.COPIED, _label(function).decode())
        is_final = repeated or len(pickled) <= REPEATED_BYTES
        if len(pickled) > (REPEATED_BYTES if repeated else LARGE_BYTES):
            pickled = Pickler.dumps(self.blobs.stand_in(pickled))
        length = len(pickled).to_bytes(LENGTH_BYTES, "little")
        data = _label(function) + FIELD_SEPARATOR + length + pickled
        result = PickledFunction(data, pickler.dependencies)
        if is_final and is_watched:
            _clear_if_full(self._functions)
            self._functions[id(function)] = function, result, graph.is_unchanged
        return result

    def put(self, value: T) -> Reference[T]:
        pickler = _CallPickler(self, {})
        return Reference(self.job, self.blobs.stand_in(pickler.pickle(value)), pickler.dependencies)

    def encode(
        self,
        function: PickledFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        unchanging: dict[int, _StoredValue] | None = None,
    ) -> tuple[bytes, Dependencies]:
        """Return a call's input. Calls whose arguments cannot change may share `unchanging`."""
        if not kwargs:
            for value in args:
                kind = type(value)
                if kind not in IMMUTABLE or (kind in (str, bytes) and len(value) >= LARGE_BYTES):
                    break
            else:
                return function.data + pickle.dumps(args, PROTOCOL), function.dependencies
        large = {} if unchanging is None else unchanging
        values = (*args, *kwargs.values()) if kwargs else args
        any_known = any(id(value) in large or id(value) in self.immutables for value in values)
        pickler = _CallPickler(self, large)
        pickled = b"" if any_known else pickler.pickle([args, kwargs] if kwargs else args)
        if any_known or len(pickled) >= LARGE_BYTES:
            pickler = _CallPickler(self, large)
            args = tuple(map(pickler.store_large_parts, args))
            kwargs = {name: pickler.store_large_parts(it) for name, it in (kwargs or {}).items()}
            pickled = pickler.pickle([args, kwargs] if kwargs else args)
        pickler.dependencies.add(function.dependencies)
        return function.data + pickled, pickler.dependencies


def _label(function: object) -> bytes:
    named = getattr(function, "func", function)  # Of a partial.
    name = getattr(named, "__name__", None) or type(named).__name__
    return str(name)[:80].replace("\0", "").encode(errors="replace")


def _clear_if_full(cache: set[int] | dict[int, Any]) -> None:
    if len(cache) >= _REMEMBERED:
        cache.clear()
