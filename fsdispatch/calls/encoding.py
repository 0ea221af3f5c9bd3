"""Turns a call into a task's input: its name, its pickled function, and its pickled arguments.

What is large, or used again, is stored once in a file of the job, and the input points at it.
"""

import io
import logging
import pickle
import threading
from collections.abc import Callable
from hashlib import sha256
from operator import getitem
from types import FunctionType
from typing import Any, NamedTuple

from fsdispatch.calls import generators, memmaps
from fsdispatch.calls.pickle_refs import (
    PROTOCOL,
    Dependencies,
    Pickler,
    Stored,
    pickle_context,
)
from fsdispatch.calls.pickle_reuse import IMMUTABLE, Graph, is_pickled_by_name
from fsdispatch.core.messages import FIELD_SEPARATOR, Value
from fsdispatch.core.spec import Location
from fsdispatch.share.append_file import AppendFile
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.locate import explained
from fsdispatch.share.packs import JobFiles, Outcome

log = logging.getLogger("fsdispatch")
LARGE_BYTES = 1 << 14
REPEATED_BYTES = 256  # A function larger than this is stored once it is used twice.
LENGTH_BYTES = 4
_WATCHED_ITEMS = 10_000  # Watching a function keeps all that it holds alive.
_REMEMBERED = 256
_CONTAINER_ITEMS = 16
_CONTAINER_DEPTH = 3


class PickledFunction(NamedTuple):
    """The part of an input that is the same for every call of one function."""

    data: bytes
    dependencies: Dependencies


class _StoredValue(NamedTuple):
    value: object  # It is kept so that its id is not reused.
    stored: Stored
    dependencies: Dependencies


def pickle_result(value: object) -> bytes:
    if type(value) in IMMUTABLE:
        return pickle.dumps(value, PROTOCOL)
    return _Pickler.dumps(value)


def pickle_in(outcome: Outcome, value: Value) -> bytes:
    """Return what the task returned, or what it delivered to the promise that `value` names."""
    return outcome.detail.delivered[value.delivered] if value.delivered else outcome.value


def split_input(raw: bytes) -> tuple[int, int]:
    """Return where the function's pickle starts, and where the arguments' does."""
    start = raw.index(FIELD_SEPARATOR) + 1 + LENGTH_BYTES
    return start, start + int.from_bytes(raw[start - LENGTH_BYTES : start], "little")


class BlobWriter:
    """One writer's file of stored objects for one job."""

    def __init__(self, files: JobFiles, writer: str) -> None:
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


class _Pickler(Pickler):
    """A pickler with our own rules for random generators and arrays."""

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
            return NotImplemented
        why = memmaps.why_copy_is_read_only(array, whole, is_result=True)
        return memmaps.copy_for_call, (memmaps.plain_copy(array), type(array), why)


class _CallPickler(_Pickler):
    """A pickler that stores large arrays apart from the call, however deep they are."""

    farm: FarmFolder | None
    store_if_large: Callable[[object], object]
    root: object

    def _reduce_array(self, array: Any) -> Any:
        whole = memmaps.backing_map(array)
        if whole is None:
            if (record := memmaps.mapped_record(array)) is not None:
                return getitem, (record, ())
            stored = self._stored(array)
            return NotImplemented if stored is None else stored.__reduce__()
        if self.farm and (reference := memmaps.reduce_to_reference(array, whole, self.farm)):
            return reference
        if not memmaps.is_basic(array):
            return NotImplemented
        if array is self.root:  # It is being stored, for the reduction below.
            return memmaps.plain_copy(array).__reduce_ex__(PROTOCOL)
        why = memmaps.why_copy_is_read_only(array, whole, is_result=False)
        data = self._stored(array) or memmaps.plain_copy(array)
        return memmaps.copy_for_call, (data, type(array), why)

    def _stored(self, array: Any) -> Stored | None:
        if array is self.root or getattr(array, "nbytes", 0) < LARGE_BYTES:
            return None
        stored = self.store_if_large(array)
        return stored if isinstance(stored, Stored) else None


class Encoder:
    """Encodes one job's calls. Use `pickle_function` for a function, then `encode` for a call."""

    def __init__(
        self,
        job: str,
        blobs: BlobWriter,
        farm: FarmFolder | None = None,  # Without it, every memmap is sent as a copy.
        on_new_function: Callable[[object], None] = lambda _: None,
    ) -> None:
        self._farm = farm
        self.job = job
        self.blobs = blobs
        self._on_new_function = on_new_function
        self._functions: dict[int, tuple[object, PickledFunction, Callable[[], bool]]] = {}
        self._functions_seen: set[int] = set()
        self._immutables: dict[int, _StoredValue] = {}
        self._cache_lock = threading.Lock()
        self._has_warned = False

    def pickle_function(
        self, function: Callable[..., Any], *, repeated: bool = False
    ) -> PickledFunction:
        """Pickle a function, unless its last pickle still holds. `repeated` expects many calls."""
        known = self._functions.get(id(function))
        if known and known[2]():
            return known[1]
        self._on_new_function(function)
        dependencies, graph = Dependencies(), Graph(is_copy=False)
        # Bound methods and partials are mostly made anew for each call.
        is_lasting = type(function) is FunctionType or is_pickled_by_name(function)
        is_watched = is_lasting and graph.add_function(function, _WATCHED_ITEMS)
        pickled, pickler = self._run_pickler(function, dependencies, {})
        repeated = repeated or hash(pickled) in self._functions_seen
        _clear_if_full(self._functions_seen)
        self._functions_seen.add(hash(pickled))
        if repeated and pickler.has_copied_generator and not self._has_warned:
            self._has_warned = True
            log.warning(generators.COPIED, _label(function).decode())
        is_final = repeated or len(pickled) <= REPEATED_BYTES
        if len(pickled) > (REPEATED_BYTES if repeated else LARGE_BYTES):
            pickled = Pickler.dumps(Stored(self.blobs.store(pickled)))
        length = len(pickled).to_bytes(LENGTH_BYTES, "little")
        result = PickledFunction(
            _label(function) + FIELD_SEPARATOR + length + pickled, dependencies
        )
        if is_final and is_watched:
            _clear_if_full(self._functions)
            self._functions[id(function)] = function, result, graph.is_unchanged
        return result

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
        dependencies, large = Dependencies(), {} if unchanging is None else unchanging
        dependencies.add(function.dependencies)
        values = (*args, *kwargs.values()) if kwargs else args
        any_known = any(id(value) in large or id(value) in self._immutables for value in values)
        whole = [args, kwargs] if kwargs else args
        pickled = b"" if any_known else self._pickle(whole, dependencies, large)
        if any_known or len(pickled) >= LARGE_BYTES:
            args = tuple(self._store_large_parts(value, dependencies, large) for value in args)
            kwargs = kwargs and {
                k: self._store_large_parts(v, dependencies, large) for k, v in kwargs.items()
            }
            pickled = self._pickle([args, kwargs] if kwargs else args, dependencies, large)
        return function.data + pickled, dependencies

    def _pickle(
        self, value: object, dependencies: Dependencies, large: dict[int, _StoredValue]
    ) -> bytes:
        return self._run_pickler(value, dependencies, large)[0]

    def _run_pickler(
        self, value: object, dependencies: Dependencies, large: dict[int, _StoredValue]
    ) -> tuple[bytes, _Pickler]:
        outer = pickle_context.dependencies, pickle_context.job
        pickle_context.dependencies, pickle_context.job = dependencies, self.job
        try:
            file = io.BytesIO()
            pickler = _CallPickler(file, PROTOCOL)
            pickler.farm = self._farm
            pickler.root, pickler.store_if_large = (
                value,
                lambda v: self._store_if_large(v, dependencies, large),
            )
            pickler.dump(value)
            return file.getvalue(), pickler
        finally:
            pickle_context.dependencies, pickle_context.job = outer

    def _store_large_parts(
        self, value: Any, dependencies: Dependencies, large: dict[int, _StoredValue], depth: int = 0
    ) -> object:
        """Replace the large parts of a value. Small containers are often made for each call."""
        kind = type(value)
        if (
            kind in (tuple, list, dict)
            and len(value) <= _CONTAINER_ITEMS
            and depth < _CONTAINER_DEPTH
        ):
            parts = list(value.values() if kind is dict else value)
            smaller = [
                self._store_large_parts(part, dependencies, large, depth + 1) for part in parts
            ]
            if all(new is old for new, old in zip(smaller, parts, strict=True)):
                return value
            return dict(zip(value, smaller, strict=True)) if kind is dict else kind(smaller)
        if memmaps.backing_map(value) is not None:  # The pickler decides how it is sent.
            return value
        return self._store_if_large(value, dependencies, large)

    def _store_if_large(
        self, value: object, dependencies: Dependencies, large: dict[int, _StoredValue]
    ) -> object:
        cache = self._immutables if type(value) in IMMUTABLE else large
        entry = cache.get(id(value))
        if entry is None:
            own = Dependencies()
            pickled = self._pickle(value, own, large)
            if len(pickled) < LARGE_BYTES:
                return value
            entry = _StoredValue(value, Stored(self.blobs.store(pickled)), own)
        with self._cache_lock:
            if cache.pop(id(value), None) is None and len(cache) >= _CONTAINER_ITEMS:
                del cache[next(iter(cache))]
            cache[id(value)] = entry
        dependencies.add(entry.dependencies)
        return entry.stored


def _label(function: object) -> bytes:
    named = getattr(function, "func", function)  # Of a partial.
    name = getattr(named, "__name__", None) or type(named).__name__
    return str(name)[:80].replace("\0", "").encode(errors="replace")


def _clear_if_full(cache: set[int] | dict[int, Any]) -> None:
    if len(cache) >= _REMEMBERED:
        cache.clear()
