"""A task farm that needs only a shared folder.

The names here are the whole public API. Each is imported on first use, so that the command
line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsdispatch.api.errors import BrokenPromise, TaskError, TransactionError
    from fsdispatch.api.executor import Executor
    from fsdispatch.api.promise import OpenPromise, Promise, Sender
    from fsdispatch.api.space import Space
    from fsdispatch.api.task import current_task, emit, load, progress, promise, space, spawn
    from fsdispatch.errors import FarmError

__all__ = [
    "BrokenPromise",
    "Executor",
    "FarmError",
    "OpenPromise",
    "Promise",
    "Sender",
    "Space",
    "TaskError",
    "TransactionError",
    "current_task",
    "emit",
    "load",
    "progress",
    "promise",
    "space",
    "spawn",
]

_MODULES = {
    "errors": ["FarmError"],
    "api.errors": ["BrokenPromise", "TaskError", "TransactionError"],
    "api.executor": ["Executor"],
    "api.promise": ["OpenPromise", "Promise", "Sender"],
    "api.space": ["Space"],
    "api.task": ["current_task", "emit", "load", "progress", "promise", "space", "spawn"],
}

if not TYPE_CHECKING:  # A type checker would take any name at all for an attribute.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                found = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
