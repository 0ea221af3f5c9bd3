"""How promises and stored objects travel inside pickles.

`__reduce__` takes no arguments, so what it needs to know of the call is in `journey`. A pickle
names one of the functions at the end of this file, which asks the loading thread's `journey`.
"""

import io
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

from fsdispatch.core.spec import Location

_FILLS_CLASS = "_class_setstate"
_SMALLEST_CLASS_BYTES = 128


class Ties:
    """The promises met while pickling one call's function and arguments."""

    __slots__ = ("needs", "senders")

    def __init__(self) -> None:
        self.needs: dict[str, None] = {}
        self.senders: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self.needs or self.senders)

    def add(self, other: "Ties") -> None:
        self.needs.update(other.needs)
        self.senders.update(other.senders)


def _nowhere(*_: object) -> Any:
    raise pickle.UnpicklingError("Only a task, or the Executor of its job, can load this.")


class _Journey(threading.local):
    ties: Ties | None = None  # None while a result is pickled: a promise then stays a promise.
    job: str = ""  # The token of the job that the call belongs to.
    load_stored: Callable[[Location], Any] = staticmethod(_nowhere)
    value_of: Callable[[str], Any] = staticmethod(_nowhere)
    promise_named: Callable[[str], Any] = staticmethod(_nowhere)


journey = _Journey()


class Stored:
    """Stands for an object that was pickled into a file, to be shared by many calls."""

    def __init__(self, at: Location) -> None:
        self.at = at

    def __reduce__(self) -> tuple[Any, ...]:
        return load_stored, (self.at.file, self.at.offset, self.at.size)


class _Unpickler(pickle.Unpickler):
    """cloudpickle would overwrite the main script's own classes with the copies that come back.

    Their methods would then see the script's globals as they were when the call was made.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != _FILLS_CLASS:
            return found
        main = vars(sys.modules["__main__"])
        return lambda kind, state: kind if main.get(kind.__name__) is kind else found(kind, state)


def unpickle(pickled: bytes) -> Any:
    if len(pickled) > _SMALLEST_CLASS_BYTES and _FILLS_CLASS.encode() in pickled:
        return _Unpickler(io.BytesIO(pickled)).load()
    return pickle.loads(pickled)


def load_stored(file: str, offset: int, size: int) -> Any:
    return journey.load_stored(Location(file, offset, size))


def value_of(name: str) -> Any:
    return journey.value_of(name)


def promise_named(name: str) -> Any:
    return journey.promise_named(name)


def itself(value: Any) -> Any:
    return value
