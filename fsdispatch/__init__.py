"""A task farm that needs only a shared folder.

The names here are the whole public API. Each is imported on first use, so that the command
line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsdispatch.calls.encoding import Reference
    from fsdispatch.calls.errors import BrokenPromise, TaskError, TransactionError
    from fsdispatch.calls.promise import Promise
    from fsdispatch.calls.racing import OpenPromise, Sender
    from fsdispatch.calls.space import Space, space
    from fsdispatch.calls.task import (
        checkpoint_folder,
        current_task,
        emit,
        load,
        progress,
        promise,
        spawn,
    )
    from fsdispatch.client.graph import Graph
    from fsdispatch.client.job import Job, Task
    from fsdispatch.client.results import Result
    from fsdispatch.client.status import Status
    from fsdispatch.errors import FarmError
    from fsdispatch.executor.executor import Executor
    from fsdispatch.executor.with_options import WithOptions
    from fsdispatch.farm import Farm
    from fsdispatch.swarm.swarm import Swarm

__all__ = [
    "BrokenPromise",
    "Executor",
    "Farm",
    "FarmError",
    "Graph",
    "Job",
    "OpenPromise",
    "Promise",
    "Reference",
    "Result",
    "Sender",
    "Space",
    "Status",
    "Swarm",
    "Task",
    "TaskError",
    "TransactionError",
    "WithOptions",
    "checkpoint_folder",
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
    "farm": ["Farm"],
    "swarm.swarm": ["Swarm"],
    "client.graph": ["Graph"],
    "client.job": ["Job", "Task"],
    "client.results": ["Result"],
    "client.status": ["Status"],
    "calls.encoding": ["Reference"],
    "calls.errors": ["BrokenPromise", "TaskError", "TransactionError"],
    "executor.executor": ["Executor"],
    "executor.with_options": ["WithOptions"],
    "calls.promise": ["Promise"],
    "calls.racing": ["OpenPromise", "Sender"],
    "calls.space": ["Space", "space"],
    "calls.task": [
        "checkpoint_folder",
        "current_task",
        "emit",
        "load",
        "progress",
        "promise",
        "spawn",
    ],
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
