"""How promises and stored objects travel inside pickles.

`__reduce__` takes no arguments, so what it needs to know of the call is in `journey`. A pickle
names one of the functions at the end of this file, which asks the loading thread's `journey`.
"""

import io
import pickle
import sys
import threading
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fsdispatch.core.spec import Location

_FILLS_CLASS = "_class_setstate"
_FILLS_CLASS_BYTES = _FILLS_CLASS.encode()
_SMALLEST_CLASS_BYTES = 128
_LONGEST_SEARCH_BYTES = 1 << 16


class Dependencies:
    """The promises met while pickling one call's function and arguments."""

    __slots__ = ("needs", "senders")

    def __init__(self) -> None:
        self.needs: dict[str, None] = {}
        self.senders: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self.needs or self.senders)

    def add(self, other: "Dependencies") -> None:
        self.needs.update(other.needs)
        self.senders.update(other.senders)


def _nowhere(*_: object) -> Any:
    raise pickle.UnpicklingError("Only a task, or the Executor of its job, can load this.")


class _Journey(threading.local):
    dependencies: Dependencies | None = (
        None  # None while a result is pickled: a promise then stays a promise.
    )
    job: str = ""  # The token of the job that the call belongs to.
    is_worker: bool = False
    load_stored: Callable[[Location], Any] = staticmethod(_nowhere)
    value_of: Callable[[str], Any] = staticmethod(_nowhere)
    promise_named: Callable[[str], Any] = staticmethod(_nowhere)


pickle_context = _Journey()


class Stored:
    """Stands for an object that was pickled into a file, to be shared by many calls."""

    def __init__(self, at: Location) -> None:
        self.at = at

    def __reduce__(self) -> tuple[Any, ...]:
        return load_stored, (self.at.file, self.at.offset, self.at.size)


class Pickled:
    """Stands for an object as it was when it was pickled."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (self._pickled,)


# cloudpickle keeps one class object for all the pickles of a class, and sets its attributes anew.
_own_classes: WeakSet[type] = WeakSet()  # Defined in this process, and sent from here.
_first_names: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()


def note_sent_class(kind: type) -> None:
    if kind not in _first_names:
        _own_classes.add(kind)
        _first_names[kind] = frozenset(vars(kind))


def _fill_class(fill: Callable[[type, Any], type], kind: type, state: Any) -> type:
    """A call gets the class as it was sent. A client's own class is never overwritten."""
    is_own = kind in _own_classes or vars(sys.modules["__main__"]).get(kind.__name__) is kind
    if is_own and not pickle_context.is_worker:
        return kind
    first = _first_names.setdefault(kind, frozenset(vars(kind)))
    for added in vars(kind).keys() - first - state[0].keys():
        delattr(kind, added)
    if issubclass(kind, Enum) and not is_own:  # Its members travel without attributes.
        for member in kind.__members__.values():
            for added in [name for name in vars(member) if not (name[0] == name[-1] == "_")]:
                delattr(member, added)
    return fill(kind, state)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_fill_class, found) if name == _FILLS_CLASS else found


def unpickle(pickled: bytes) -> Any:
    """The plain unpickler starts sooner, so it loads the small pickles that define no class."""
    size = len(pickled)
    if size > _SMALLEST_CLASS_BYTES and (
        size > _LONGEST_SEARCH_BYTES or _FILLS_CLASS_BYTES in pickled
    ):
        return _Unpickler(io.BytesIO(pickled)).load()
    return pickle.loads(pickled)


def load_stored(file: str, offset: int, size: int) -> Any:
    return pickle_context.load_stored(Location(file, offset, size))


def value_of(name: str) -> Any:
    return pickle_context.value_of(name)


def promise_named(name: str) -> Any:
    return pickle_context.promise_named(name)


def itself(value: Any) -> Any:
    return value
