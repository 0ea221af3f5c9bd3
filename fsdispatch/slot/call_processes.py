"""A process that a Python call leaves running is either kept by its worker or a leftover.

A process is kept if the worker still holds its handle, as a module does with a cached pool, or if
an import started it. Later calls may need it, so it runs until the worker ends. Any other is a
leftover, and is treated like those of any task.
"""

import gc
import os
import subprocess
import sys
import weakref
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from fsdispatch.calls import running
from fsdispatch.calls.pickle_refs import Pickler, unpickle
from fsdispatch.calls.pickle_reuse import is_pickled_by_name
from fsdispatch.calls.standard_objects import is_cache_of_script
from fsdispatch.slot.process_state import ProcessState, before_each_use
from fsdispatch.system.process_tree import children

_STARTERS = (
    *("os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.posix_spawnp"),
    "subprocess.Popen.__init__",
    "_winapi.CreateProcess" if sys.platform == "win32" else "_posixsubprocess.fork_exec",
)


class StartedProcesses:
    """It finds the processes that a worker keeps, at no cost to a call that starts none."""

    def __init__(self, state: ProcessState) -> None:
        self._state = state
        self._has_started = False
        self._kept: set[int] = set()
        self._before_import: set[int] | None = None  # These ran before an import started one.
        for name in _STARTERS:
            before_each_use(name, self._note_start)

    def kept(self) -> set[int] | None:
        """Return all the kept processes, or None if none has been started since the last time."""
        if not self._has_started:
            return None
        self._has_started = False
        self._keep_those_of_import()
        if new := set(children(os.getpid())) - self._kept:
            self._kept |= new - _without_handle()
        self._kept &= _family()
        return self._kept

    def _note_start(self) -> None:
        self._has_started = True
        running.note_output()  # The slot must look at this call before the next one runs.
        self._keep_those_of_import()
        if self._state.is_lasting:
            self._before_import = _family()

    def _keep_those_of_import(self) -> None:
        before, self._before_import = self._before_import, None
        if before is not None:
            self._kept |= _family() - before


def let_pools_send_scripts() -> None:
    """Make `multiprocessing` send a script's functions whole, since no process can import them."""

    def reduce(_: object, value: object) -> Any:
        is_code = isinstance(value, FunctionType | type) and value.__module__ != "builtins"
        if (is_code and not is_pickled_by_name(value)) or is_cache_of_script(value):
            return unpickle, (Pickler.dumps(value),)
        return NotImplemented

    ForkingPickler.reducer_override = reduce  # type: ignore[method-assign]


def _family() -> set[int]:
    """List this worker's children and its slot's, which on Linux include the orphans."""
    return {*children(os.getpid()), *children(os.getppid())}


def _without_handle() -> set[int]:
    """Return the processes of `subprocess` and `multiprocessing` that no code refers to."""
    module = sys.modules.get("multiprocessing.process")
    registry = module._children if module else set()
    handles = {each.pid: weakref.ref(each) for each in registry.copy()}
    registry.clear()
    gc.collect()
    registry.update(filter(None, (handle() for handle in handles.values())))
    dropped = {pid for pid, handle in handles.items() if handle() is None}
    return dropped | {each.pid for each in vars(subprocess)["_active"] or ()}
