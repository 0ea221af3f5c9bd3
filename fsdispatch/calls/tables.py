"""A worker need not check all of a large nested table after a call that used only a few rows.

If the bytecode proves that a variable is only looked into, a call can change only the items that
its look-ups return. So the variable gets a stand-in, which watches just those.
"""

from collections.abc import Callable
from typing import Any

from fsdispatch.calls.pickle_refs import itself
from fsdispatch.calls.pickle_reuse import IMMUTABLE, Graph, Variable

# Costs are counted in the time that it takes to check one place of a graph.
_LOOKUP_COST = 30
_WATCH_COST = 100  # This is for each part of an item.
_LEAST_COST = 1000  # A smaller graph is simply checked whole.
_TABLES = (list, tuple, dict)
_MISSING = object()


def copy_test(function: object) -> Callable[[], bool] | None:
    """Return a test that is true while a function's copy is as now, or None if there is none."""
    whole = Graph(is_copy=True)
    if not whole.add_function(function):
        return None
    tables = {
        variable: depth
        for variable in whole.variables
        if (depth := whole.lookup_depth(variable.name)) and _is_nested(variable.value)
    }
    if whole.size < _LEAST_COST or not tables:
        return whole.is_unchanged
    return _Watcher(function, whole, tables).is_unchanged


class _Watcher:
    """It checks the rows that a call took, or the whole graph once that would be quicker."""

    def __init__(self, function: object, whole: Graph, tables: dict[Variable, int]) -> None:
        self._whole = whole
        self._tables = tables
        self._allowance = whole.size
        self._rest = Graph(is_copy=True)
        self._used = Graph(is_copy=True, beside=self._rest)
        for variable, depth in tables.items():
            variable.set(stand_in := _StandIn(variable.value, depth, self))
            self._rest.seen[id(stand_in)] = stand_in
        self._rest.add_function(function)
        # Many rows may share a class, which would be slow to watch anew for each.
        self._rest.add([each for each in whole.seen.values() if isinstance(each, type)])

    def is_unchanged(self) -> bool:
        if not self._tables:
            return self._whole.is_unchanged()
        if not (self._rest.is_unchanged() and self._used.is_unchanged()):
            return False
        self._allowance = self._whole.size
        if self._used.seen:
            self._used = Graph(is_copy=True, beside=self._rest)
        return True

    def hand_out(self, item: Any, depth: int) -> Any:
        """Return an item to code that will look this many levels further into it, and no less."""
        self._allowance -= _LOOKUP_COST
        if self._allowance < 0:
            self.give_up()
        if type(item) in IMMUTABLE or not self._tables:
            return item
        if depth and type(item) in _TABLES:
            return _StandIn(item, depth, self)
        parts = len(self._used.seen)
        if not self._used.add([item], self._allowance // _WATCH_COST):
            self.give_up()
        self._allowance -= _WATCH_COST * (len(self._used.seen) - parts)
        return item

    def give_up(self) -> None:
        tables, self._tables = self._tables, {}
        for variable in tables:
            variable.set(variable.value)


class _StandIn:
    __slots__ = ("_depth", "_table", "_watcher")

    def __init__(self, table: Any, depth: int, watcher: _Watcher) -> None:
        self._table, self._depth, self._watcher = table, depth, watcher

    def __getitem__(self, key: Any) -> Any:
        found = self._table[key]
        if type(key) is not slice or type(self._table) is dict:
            return self._watcher.hand_out(found, self._depth - 1)
        for item in found:  # The slice itself is new, so a call is free to change it.
            self._watcher.hand_out(item, 0)
        return found

    def get(self, key: Any, default: Any = None, /) -> Any:
        found = self._table.get(key, _MISSING)
        return default if found is _MISSING else self._watcher.hand_out(found, 0)

    def __contains__(self, key: Any) -> bool:
        if type(self._table) is not dict:  # Every item may be passed to the key's `__eq__`.
            self._watcher.give_up()
        return key in self._table

    def __len__(self) -> int:
        return len(self._table)

    def __reduce__(self) -> tuple[Any, ...]:
        return itself, (self._table,)


def _is_nested(value: Any) -> bool:
    items = value.values() if type(value) is dict else value
    return type(value) in _TABLES and not IMMUTABLE.issuperset(map(type, items))
