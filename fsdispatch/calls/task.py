"""A running task can add tasks and promises, report on itself, and look at the farm."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from fsdispatch.calls import running
from fsdispatch.calls.encoding import pickle_result
from fsdispatch.calls.pickle_refs import Dependencies, LoadedAs, pickle_context, unpickle
from fsdispatch.calls.pickle_reuse import IMMUTABLE
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.racing import OpenPromise
from fsdispatch.calls.running import running_call
from fsdispatch.core.messages import Load
from fsdispatch.core.slaves import slave_id
from fsdispatch.share.checkpoints import CHECKPOINT_VARIABLE
from fsdispatch.share.locate import open_farm
from fsdispatch.stored_names import stored_as
from fsdispatch.system import progress_file

T = TypeVar("T")


@stored_as("TaskInfo")
class TaskInfo(NamedTuple):
    """It holds a task's `id`, such as "2.17", its `attempt`, from 1, and its `slave`'s id."""

    id: str
    attempt: int
    slave: str


@overload
def spawn(function: Callable[..., Promise[T]], /, *args: Any, **kwargs: Any) -> Promise[T]: ...
@overload
def spawn(function: Callable[..., T | Promise[T]], /, *args: Any, **kwargs: Any) -> Promise[T]: ...
def spawn(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Promise[Any]:
    """Add a call to the running task's job, and return its promise.

    The call starts once this task has returned, and never if this task raises. Pass the promise
    to another `spawn` as an argument, or return it to make its value this task's own.
    """
    call = running_call("fsdispatch.spawn")
    return Promise(pickle_context.job, call.spawn(function, args, kwargs), None)


def promise() -> OpenPromise[Any]:
    """Make a promise for the calls that this task spawns to race for. Pass them its `sender`."""
    call = running_call("fsdispatch.promise")
    call.effect.promises.append(name := call.worker.new_name())
    return OpenPromise(pickle_context.job, name, None)


def current_task() -> TaskInfo:
    """Return the running task's `id`, the number of this `attempt`, and the id of its `slave`."""
    call = running_call("fsdispatch.current_task", in_any_thread=True)
    job, task, slave = call.attempt.job, call.attempt.task, call.attempt.slave
    return TaskInfo(f"{job}.{task + 1}", call.attempt_number, slave_id(slave))


def checkpoint_folder() -> Path:
    """Make and return the folder in which the running task may save state for its next attempt.

    It is removed when the task succeeds. It also works in a Python script that runs as a task.
    """
    if running.worker is None and CHECKPOINT_VARIABLE in os.environ:
        folder = Path(os.environ[CHECKPOINT_VARIABLE])
    else:
        call = running_call("fsdispatch.checkpoint_folder")
        folder, call.has_checkpoint = Path(call.worker.checkpoint(), str(call.part)), True
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def load() -> Load:
    """Return how busy the farm is. It also works in a Python script that runs as a task.

    The result counts the farm's `slots` and those that are `idle`, and the tasks that are
    `running` and `waiting`.
    """
    worker = running.worker
    known, is_fresh = worker.known_load() if worker else (Load(), False)
    if is_fresh:
        return known
    from fsdispatch.share import masters  # It is slow to import.

    beat = masters.look_for_master(worker.farm if worker else open_farm(None))[2]
    return beat.load if beat else known


def progress(news: float | str) -> None:
    """Say how far the running task has come, in words or as a fraction from 0 to 1.

    `fsdispatch top` and `show` display it. It also works in a Python script that runs as a task.
    """
    running.note_output()
    progress_file.post_progress(news if isinstance(news, str) else f"{news:.0%}")


def emit(value: object) -> None:
    """Post an intermediate result at once, for `Executor.emitted` and `fsdispatch show`.

    If the task runs again, as many of its results are skipped as had already been posted.
    It also works in a Python script that runs as a task.
    """
    running.note_output()
    text = value if isinstance(value, str) else repr(value)
    if not progress_file.post_result(text[:1000], pickle_result(value)):
        print(f"emitted: {text}", file=sys.stderr)


class CallGroup:
    """These calls run as one task. Each has its own copies, as if it had come alone."""

    def __init__(self, inputs: list[bytes], dependencies: Dependencies) -> None:
        self._inputs = inputs
        self._dependencies = dependencies

    def __reduce__(self) -> tuple[Any, ...]:
        if pickle_context.dependencies is not None:
            pickle_context.dependencies.add(self._dependencies)
        return partial, (_run_group, self._inputs)


@stored_as("run_batch")
def _run_group(inputs: list[bytes]) -> list[object]:
    """Each result is pickled at once, because a later call could change what it refers to."""
    worker = running.worker
    assert worker is not None
    call, results = worker.call, list[object]()
    for value in map(worker.run_call, inputs):
        is_fixed = type(value) in IMMUTABLE
        results.append(value if is_fixed else LoadedAs(unpickle, worker.pickle_result(value)))
        call.part += 1
    return results
