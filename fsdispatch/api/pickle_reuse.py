"""Telling, without pickling it again, that a function would pickle as it did before.

A function that travels by value takes along the globals and closure cells that it uses. While
those are the same immutable objects, so is its pickle.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_MISSING = object()

_Check = tuple[Callable[[], object], object]


def travels_by_name(function: object) -> bool:
    if not isinstance(function, FunctionType | BuiltinFunctionType | type):
        return False
    found: object = (
        None if function.__module__ == "__main__" else sys.modules.get(function.__module__)
    )
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function


def unchanged_test(function: object) -> Callable[[], bool] | None:
    """A call that is True for as long as the function's pickle, as of now, stays good.

    None if it takes along anything that can change unnoticed.
    """
    checks: list[_Check] = []
    if not _can_be_watched(function, checks, set()):
        return None
    if not checks:
        return lambda: True
    return lambda: all(look() is expected for look, expected in checks)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def _can_be_watched(value: Any, checks: list[_Check], seen: set[int]) -> bool:
    if (
        type(value) in IMMUTABLE
        or isinstance(value, ModuleType | CodeType)
        or travels_by_name(value)
    ):
        return True
    if type(value) in (tuple, frozenset):
        return len(value) < 100 and all(_can_be_watched(each, checks, seen) for each in value)
    if type(value) is not FunctionType or vars(value) or value.__kwdefaults__:
        return False
    if id(value) in seen:
        return True
    seen.add(id(value))
    for look in _dependencies(value):
        found = look()
        checks.append((look, found))
        if found is not _MISSING and not _can_be_watched(found, checks, seen):
            return False
    return True


def _dependencies(function: FunctionType) -> Iterator[Callable[[], object]]:
    names = {name for code in code_objects(function.__code__) for name in code.co_names}
    yield from (partial(function.__globals__.get, name, _MISSING) for name in names)
    yield from (partial(_contents, cell) for cell in function.__closure__ or ())
    yield partial(getattr, function, "__defaults__")
    yield partial(getattr, function, "__code__")  # A notebook's autoreload replaces it.


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
