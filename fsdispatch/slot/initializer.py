"""A worker runs its job's initializer once, and keeps the globals of the script that it sets.

Each pickle of a script's function has its own copy of the script's globals. So as a function is
loaded, the worker's values take the place of those that the client sent.
"""

from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from functools import wraps
from types import FunctionType
from typing import Any

from cloudpickle import cloudpickle

from fsdispatch.calls.bytecode import uses_in
from fsdispatch.calls.errors import one_line
from fsdispatch.calls.pickle_refs import kept_by_worker, unpickle
from fsdispatch.calls.pickle_reuse import Graph
from fsdispatch.slot.process_state import ProcessState

Namespace = dict[str, Any]


class Initializer:
    def __init__(self, pickled: bytes, state: ProcessState) -> None:
        self._pickled = pickled  # It is empty once the initializer has succeeded.
        self._state = state
        # For each module, this has the initializer's globals, and the names of those that last.
        self._kept: dict[str, tuple[Namespace, set[str]]] = {}
        # The functions loaded for this call may assign to these globals, which began as the second.
        self._assignable: list[tuple[Namespace, Namespace]] = []
        self._loaded: list[FunctionType] = []  # These came with the initializer.
        fill = cloudpickle._function_setstate  # cloudpickle has no public hook for this.

        @wraps(fill)
        def fill_and_note(function: FunctionType, function_state: object) -> None:
            fill(function, function_state)
            self._note_loaded(function)

        cloudpickle._function_setstate = fill_and_note

    def run_once(self) -> None:
        """Run the initializer, unless it has succeeded before."""
        if not self._pickled:
            return
        self._state.reset()
        try:
            with self._state.lasting():
                self._run()
        except Exception as error:
            raise BrokenProcessPool(f"The initializer failed: {one_line(error)}") from error
        finally:
            self._loaded.clear()
        self._pickled = b""

    def keep_assignments(self) -> bool:
        """Keep what a call assigned. Return True if no loaded function may serve another call."""
        assignable, self._assignable = self._assignable, []
        for namespace, before in assignable:
            self._kept[namespace["__name__"]][0].update(
                (name, namespace[name])
                for name, value in before.items()
                if namespace.get(name, value) is not value
            )
        if assignable:
            self._list_kept_values()
        return bool(assignable)

    def _run(self) -> None:
        initializer = unpickle(self._pickled)
        namespaces = {it.__globals__.get("__name__", ""): it.__globals__ for it in self._loaded}
        before = {
            (module, name): (value, _watch(value))
            for module, namespace in namespaces.items()
            for name, value in namespace.items()
        }
        initializer()
        for module, namespace in namespaces.items():
            functions = (it for it in self._loaded if it.__globals__ is namespace)
            names = {name for it in functions for name in uses_in(it.__code__).assigned_globals}
            for name in (each for each in namespace if not each.startswith("__")):
                value, is_unchanged = before.get((module, name), (None, bool))
                if namespace[name] is not value or not is_unchanged():
                    names.add(name)
            self._kept[module] = namespace, names
        self._list_kept_values()

    def _note_loaded(self, function: FunctionType) -> None:
        namespace = function.__globals__
        if self._pickled:
            self._loaded.append(function)
        elif values := self._values_in(namespace.get("__name__", "")):
            namespace.update(values)
            uses = uses_in(function.__code__)
            if uses.reaches_any or not uses.assigned_globals.isdisjoint(values):
                self._assignable.append((namespace, values))

    def _values_in(self, module: str) -> Namespace:
        namespace, names = self._kept.get(module, ({}, set()))
        return {name: namespace[name] for name in names if name in namespace}

    def _list_kept_values(self) -> None:
        kept_by_worker.clear()
        for module in self._kept:
            kept_by_worker.update((id(it), it) for it in self._values_in(module).values())


def _watch(value: object) -> Callable[[], bool]:
    """Return a test of whether a value is as now. One that cannot be watched counts as changed."""
    if isinstance(value, FunctionType):  # The globals that it uses are watched by themselves.
        return lambda: True
    graph = Graph(is_copy=False)
    return graph.is_unchanged if graph.add([value]) else lambda: False
