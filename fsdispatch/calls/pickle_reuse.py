"""A graph of a function's parts shows, without pickling it, that it is still as it was.

A function that is pickled by value takes along its globals, closure, defaults and attributes, and
all that those hold. While every place in that graph holds the very same object, nothing has
changed. A client then sends the same pickle again, and a worker calls the same copy again.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, is_
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from fsdispatch.calls import generators
from fsdispatch.calls.bytecode import names_in, uses_in
from fsdispatch.calls.pickle_refs import kept_by_worker
from fsdispatch.calls.standard_objects import CACHED_FUNCTION

IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
# These never change, or are pickled by name. They are named so that nothing has to be imported.
_CONSTANT_TYPES = frozenset(
    {
        *("builtins.code", "builtins.object", "builtins.ellipsis", "builtins.method_descriptor"),
        *("builtins.member_descriptor", "builtins.getset_descriptor", "_abc._abc_data"),
        *("_collections._tuplegetter", "collections._tuplegetter"),
        *("datetime.date", "datetime.time", "datetime.datetime", "datetime.timedelta"),
        *("decimal.Decimal", "fractions.Fraction", "re.Pattern"),
        *("dataclasses.Field", "dataclasses._DataclassParams"),
        *("logging.Logger", "logging.RootLogger"),
        *("numpy.ufunc", "numpy._ArrayFunctionDispatcher", "numpy.bool", "numpy.str_"),
        *("numpy.int32", "numpy.int64", "numpy.float32", "numpy.float64", "numpy.complex128"),
    }
)
_FIXED_PARTS: dict[type, Callable[[Any], Iterable[object]]] = {
    tuple: iter,
    frozenset: iter,
    MethodType: attrgetter("__func__", "__self__"),
    BuiltinFunctionType: lambda method: [method.__self__],
    property: attrgetter("fget", "fset", "fdel"),
    staticmethod: lambda method: [method.__func__],
    classmethod: lambda method: [method.__func__],
}
_CONTAINERS = (list, set, dict)
_METHODS = (MethodType, BuiltinFunctionType)
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__")
_flatten = chain.from_iterable
_MISSING = object()
_END = (_MISSING,)  # Without it, an item could move unseen from one list to the next.


def is_pickled_by_name(value: object) -> bool:
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value and not _is_sent_by_value(value.__name__)
    if not isinstance(value, FunctionType | BuiltinFunctionType | type):
        return False
    module = value.__module__
    if not module or module == "__main__" or _is_sent_by_value(module):
        return False
    found: object = sys.modules.get(module)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


class Variable:
    """This is a global of a function, or a cell of its closure, with the value that it had."""

    def __init__(self, name: str, value: object, setter: Callable[[object], None]) -> None:
        self.name, self.value, self.set = name, value, setter


class Graph:
    """It lists the places that can change among some objects, and what each held at first.

    With `is_copy` the objects were unpickled, so that only their own code can change them. What
    the graph `beside` watches is left out.
    """

    def __init__(self, *, is_copy: bool, beside: "Graph | None" = None) -> None:
        self.seen: dict[int, object] = {}
        self.variables: list[Variable] = []  # It lists them only for a copy.
        self._is_copy = is_copy
        self._seen_beside = beside.seen if beside else {}
        self._depths: dict[str, int] = {}
        self._has_open_namespace = False
        self._views: list[Iterable[object]] = []  # Each shows its container as it is at the time.
        self._holders: list[object] = []  # The garbage collector lists what these refer to.
        self._viewed: list[object] = []
        self._held: list[object] = []

    @property
    def size(self) -> int:
        return len(self._viewed) + len(self._held)

    def is_unchanged(self) -> bool:
        return (not self._views or _same([*_flatten(self._views)], self._viewed)) and (
            not self._holders or _same(gc.get_referents(*self._holders), self._held)
        )

    def lookup_depth(self, name: str) -> int:
        """Return how many look-ups begin every use of variables of this name, in all the code."""
        return 0 if self._has_open_namespace else self._depths.get(name, 0)

    def add_function(self, function: object, max_items: int = sys.maxsize) -> bool:
        if self._is_copy and type(function) is FunctionType and not is_pickled_by_name(function):
            return self.add([_VariablesOf(function)])  # Its attributes count if it reaches itself.
        return self.add([function], max_items)

    def add(self, pending: list[Any], max_items: int = sys.maxsize) -> bool:
        """Watch these objects. Return False if one cannot be, or if they have too many parts."""
        views, holders = len(self._views), len(self._holders)
        while pending:
            value = pending.pop()
            if type(value) in IMMUTABLE or id(value) in self.seen or id(value) in self._seen_beside:
                continue
            self.seen[id(value)] = value
            max_items -= len(value) if type(value) in _CONTAINERS else 1
            if max_items < 0 or (parts := self._watch(value)) is None:
                return False
            pending += parts
        self._viewed += _flatten(self._views[views:])
        self._held += gc.get_referents(*self._holders[holders:])
        return True

    def _watch(self, value: Any) -> Iterable[object] | None:
        """Return the objects that the value holds, or None if it cannot be watched."""
        kind = type(value)
        if self._is_copy and (kind is CACHED_FUNCTION or id(value) in kept_by_worker):
            return ()  # Its state is meant to last.
        if kind in _CONTAINERS:
            self._views += (value, value.values(), _END) if kind is dict else (value, _END)
            return _items(value)
        if kind is _VariablesOf:
            return self._watch_variables(value.function)
        if f"{kind.__module__}.{kind.__name__}" in _CONSTANT_TYPES or is_pickled_by_name(value):
            return ()
        if generators.name_of(value.__self__ if kind in _METHODS else value):
            return ()
        if kind in _FIXED_PARTS:
            return _FIXED_PARTS[kind](value)
        if kind is CellType:
            self._holders.append(value)
            return gc.get_referents(value)
        if kind is FunctionType:
            attributes, _ = vars(value), value.__annotations__  # Python makes both on first use.
            self._holders.append(value)
            return [attributes, *self._watch_variables(value)]
        if kind is partial:
            return value.func, value.args, value.keywords, vars(value)
        if isinstance(value, type):
            return self._watch_class(value)
        if isinstance(value, Enum):
            return kind, vars(value)
        if isinstance(value, PurePath):
            return [kind]
        if isinstance(value, tuple) and not hasattr(value, "__dict__"):  # It is a named tuple.
            return [kind, *value]
        return (kind, vars(value)) if _is_plain_instance(value) else None

    def _watch_variables(self, function: FunctionType) -> list[object]:
        """Return what the function's defaults, globals and closure hold."""
        code, namespace = function.__code__, function.__globals__
        parts: list[object] = [function.__defaults__, function.__kwdefaults__]
        names, cells = names_in(code), function.__closure__ or ()
        if not self._is_copy:
            self._views.append(used := _Lookups(namespace, names))
            return [*parts, *used, *cells]
        uses = uses_in(code)
        if uses.assigned_globals or uses.reaches_any:
            self._watch_mapping(namespace)
        if uses.reaches_any or "len" in namespace:
            self._has_open_namespace = True
            # cloudpickle adds the builtins, which belong to the process.
            return [*parts, *cells, *(it for n, it in namespace.items() if n != "__builtins__")]
        self._holders += cells
        variables = [
            Variable(name, namespace[name], partial(namespace.__setitem__, name))
            for name in names & namespace.keys()
            if id(namespace[name]) not in kept_by_worker
        ]
        for name, cell in zip(code.co_freevars, cells, strict=True):
            setter = partial(setattr, cell, "cell_contents")
            variables += (Variable(name, value, setter) for value in gc.get_referents(cell))
        for name, depth in uses.lookup_depths.items():
            self._depths[name] = min(depth, self._depths.get(name, depth))
        for each in variables:
            is_only_read = type(each.value) in _CONTAINERS and uses.lookup_depths.get(each.name, 1)
            parts += _items(each.value) if is_only_read else [each.value]
        self.variables += variables
        return parts

    def _watch_class(self, kind: type) -> Iterable[object]:
        """What Python and `dataclasses` note in a class under double underscores is no state."""
        self._watch_mapping(vars(kind))
        parts = [it for name, it in vars(kind).items() if callable(it) or not name.endswith("__")]
        return [*parts, type(kind), *kind.__bases__]

    def _watch_mapping(self, mapping: Any) -> None:
        self._views += mapping, mapping.values(), _END


class _VariablesOf(NamedTuple):
    function: FunctionType


class _Lookups:
    def __init__(self, namespace: dict[str, object], names: set[str]) -> None:
        self._get = namespace.get
        self._names = names

    def __iter__(self) -> Iterator[object]:
        return map(self._get, self._names, repeat(_MISSING))


def _same(now: list[object], before: list[object]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _items(container: Any) -> list[object]:
    return [*container, *container.values()] if type(container) is dict else [*container]


def _is_plain_instance(value: object) -> bool:
    """Say whether the value's pickle holds only its class and its `__dict__`."""
    kind = type(value)
    return (
        kind.__dictoffset__ != 0
        and not isinstance(value, list | dict | ModuleType)
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and not hasattr(kind, "__getnewargs__")
        and all(
            getattr(kind, hook, None) is getattr(object, hook, None) for hook in _PICKLING_HOOKS
        )
    )


def _is_sent_by_value(module: str) -> bool:
    return any(
        f"{module}.".startswith(f"{each}.") for each in cloudpickle.list_registry_pickle_by_value()
    )
