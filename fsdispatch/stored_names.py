"""The names by which pickles in a farm refer to our own classes and functions.

A pickle normally holds a module's path, which would make the layout of this package part of the
farm's format. Ours hold a call of `named` instead. A public class or function is stored under its
public name, and any other must declare a name with `stored_as`. So the format includes only those
names and `fsdispatch.stored_names.named`, and none of them may ever change.
"""

import sys
from collections.abc import Callable
from operator import attrgetter
from types import FunctionType
from typing import Any, TypeVar

T = TypeVar("T")

_DECLARED: dict[str, object] = {}
_NAMES_BY_ID: dict[int, str] = {}
_NAMED_KINDS = type, FunctionType
_PUBLIC = sys.modules["fsdispatch"]


def stored_as(name: str) -> Callable[[T], T]:
    """Declare the name. A process must import the declaration before it loads such a pickle."""

    def declare(value: T) -> T:
        _DECLARED[name], _NAMES_BY_ID[id(value)] = value, name
        return value

    return declare


def name_of(value: Any) -> str | None:
    """Return the stored name, or None unless the value is one of our classes or functions."""
    if not issubclass(type(value), _NAMED_KINDS):
        return None
    if declared := _NAMES_BY_ID.get(id(value)):
        return declared
    name: str = value.__qualname__
    is_ours = str(value.__module__).startswith("fsdispatch.") and "<" not in name
    is_public = is_ours and name.partition(".")[0] in _PUBLIC.__all__ and named(name) is value
    return name if is_public else None


def named(name: str) -> Any:
    return _DECLARED.get(name) or attrgetter(name)(_PUBLIC)
