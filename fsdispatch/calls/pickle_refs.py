"""A farm's pickles can refer to promises, stored objects and classes.

`__reduce__` takes no arguments, so what it needs to know of the call is in `pickle_context`. A
pickle names one of the functions at the end of this file, which asks the loading thread's context.
"""

import io
import pickle
import re
import sys
import threading
from collections.abc import Callable
from enum import Enum
from functools import lru_cache, partial
from importlib import import_module
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import cloudpickle

from fsdispatch import stored_names
from fsdispatch.calls.standard_objects import is_cache_of_script, reduce_cache, reduce_proxy
from fsdispatch.core.messages import Load
from fsdispatch.core.spec import Location, PortablePath
from fsdispatch.share import format1
from fsdispatch.stored_names import stored_as
from fsdispatch.system.process_id import ProcessId

_FILLS_CLASS = "_class_setstate"
_NAMES_OUR_MODULE = re.compile(rb"fsdispatch\.(?!stored_names)")
_SMALLEST_CLASS_BYTES = 128
_SHORTEST_SEARCH_BYTES = 32
PROTOCOL = 5
_CACHES_KEPT = 64
_LONGEST_SEARCH_BYTES = 1 << 16


class Dependencies:
    """These promises and files were met while one call's function and arguments were pickled."""

    __slots__ = ("kept", "needs", "senders")

    def __init__(self) -> None:
        self.needs: dict[str, None] = {}
        self.senders: dict[str, None] = {}
        self.kept: dict[int, object] = {}  # By id, these keep the files that the call needs.

    def __bool__(self) -> bool:
        return bool(self.needs or self.senders)

    def add(self, other: "Dependencies") -> None:
        self.needs.update(other.needs)
        self.senders.update(other.senders)
        self.kept.update(other.kept)


def _cannot_load(*_: object) -> Any:
    raise pickle.UnpicklingError("Only a task, or the Executor of its job, can load this.")


class _PickleContext(threading.local):
    # It is None while a result is pickled, in which a promise stays a promise.
    dependencies: Dependencies | None = None
    job: str = ""  # This is the token of the job that the call belongs to.
    is_worker: bool = False
    load_stored: Callable[[Location], Any] = staticmethod(_cannot_load)
    read_file: Callable[[Any], memoryview] = staticmethod(_cannot_load)
    value_of: Callable[[str], Any] = staticmethod(_cannot_load)
    promise_named: Callable[[str], Any] = staticmethod(_cannot_load)


pickle_context = _PickleContext()
kept_by_worker: dict[int, object] = {}  # An initializer has set these values, which are here by id.


class LoadedAs:
    """It stands in a pickle for what a function returns when that pickle is loaded."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


# cloudpickle keeps one class object for all the pickles of a class, and sets its attributes anew.
_own_classes: WeakSet[type] = WeakSet()  # This process defined and sent them.
_first_names: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


def _reduce_class(kind: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Note that the class was sent. cloudpickle leaves out the attributes of an Enum's members."""
    if kind not in _first_names:
        _own_classes.add(kind)
        _first_names[kind] = frozenset(vars(kind))
    if not issubclass(kind, Enum):
        return reduced
    members = {name: _member_attributes(vars(it)) for name, it in kind.__members__.items()}
    return *reduced[:2], (reduced[2][0], members), *reduced[3:]


def _member_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out what `enum` notes for itself, except the member's value."""
    return {n: it for n, it in attributes.items() if n == "_value_" or not n[0] == n[-1] == "_"}


def _fill_class(fill: Callable[[type, Any], type], kind: Any, state: Any) -> Any:
    """Give a call the class as it was sent, but never overwrite a client's own class."""
    is_own = kind in _own_classes or vars(sys.modules["__main__"]).get(kind.__name__) is kind
    if (is_own and not pickle_context.is_worker) or id(kind) in kept_by_worker:
        return kind
    first = _first_names.setdefault(kind, frozenset(vars(kind)))
    for added in vars(kind).keys() - first - state[0].keys():
        delattr(kind, added)
    for name, attributes in state[1].items():  # These are the members of an Enum.
        own = vars(kind.__members__[name])
        for added in _member_attributes(own).keys() - attributes.keys():
            del own[added]
        own.update(attributes)
    return fill(kind, state)


def _import_module(name: str) -> object:
    """cloudpickle names any submodule that a function might use, and ours may have been renamed."""
    try:
        return import_module(name)
    except ModuleNotFoundError:
        if not name.startswith("fsdispatch."):
            raise
        return None


def _reduce_code(code: CodeType) -> tuple[Any, tuple[Any, ...]]:
    """Keep the file's name for tracebacks, which cloudpickle 3.1.3 replaces with a fixed text."""
    make, fields = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return make, tuple(code.co_filename if each == "<dynamic-code>" else each for each in fields)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Every pickle in a farm that can name one of our classes or functions is made by this."""

    def reducer_override(self, value: Any) -> Any:
        if name := stored_names.name_of(value):
            return stored_names.named, (name,)
        if value is stored_names.named:  # This spares cloudpickle's slow search for its module.
            return NotImplemented
        if isinstance(value, CodeType):
            return _reduce_code(value)
        if is_cache_of_script(value):
            return self._reduce_cache(value)
        reduced = reduce_proxy(value) or super().reducer_override(value)
        is_class_by_value = isinstance(value, type) and reduced is not NotImplemented
        return _reduce_class(value, reduced) if is_class_by_value and reduced[2:] else reduced

    @classmethod
    def dumps(cls, value: object, buffer_callback: Callable[[Any], bool] | None = None) -> bytes:
        file = io.BytesIO()
        cls(file, PROTOCOL, buffer_callback).dump(value)
        return file.getvalue()

    def _reduce_cache(self, cached: object) -> tuple[Any, ...]:
        return _load_cache, (_CachePickler.dumps(cached),)


class _CachePickler(Pickler):
    """It pickles a cached function by itself, so that equal pickles can share one cache."""

    def _reduce_cache(self, cached: object) -> tuple[Any, ...]:
        return reduce_cache(cached)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if renamed := format1.stored_name(module, name):
            return stored_names.named(renamed)
        found = super().find_class(module, name)
        if found is cloudpickle.cloudpickle.subimport:
            return _import_module
        return partial(_fill_class, found) if name == _FILLS_CLASS else found


@stored_as("unpickle")
def unpickle(pickled: bytes | memoryview, buffers: list[memoryview] | None = None) -> Any:
    """Load a pickle from a farm. The plain unpickler starts sooner, so it loads those it can."""
    size = len(pickled)
    if size > _SHORTEST_SEARCH_BYTES and (
        size > _LONGEST_SEARCH_BYTES
        or (size > _SMALLEST_CLASS_BYTES and _FILLS_CLASS.encode() in bytes(pickled))
        or _NAMES_OUR_MODULE.search(pickled)
    ):
        return _Unpickler(io.BytesIO(pickled), buffers=buffers).load()
    return pickle.loads(pickled, buffers=buffers) if buffers else pickle.loads(pickled)


_unpickle_once = lru_cache(_CACHES_KEPT)(unpickle)


@stored_as("load_cache")
def _load_cache(pickled: bytes) -> Any:
    return _unpickle_once(pickled)


@stored_as("load_stored")
def load_stored(file: str, offset: int, size: int) -> Any:
    return pickle_context.load_stored(Location(file, offset, size))


@stored_as("value_of")
def value_of(name: str) -> Any:
    return pickle_context.value_of(name)


@stored_as("promise_named")
def promise_named(name: str) -> Any:
    return pickle_context.promise_named(name)


@stored_as("itself")
def itself(value: Any) -> Any:
    return value


# Pickles also hold these classes of the lower layers.
stored_as("Load")(Load)
stored_as("PortablePath")(PortablePath)
stored_as("ProcessId")(ProcessId)
