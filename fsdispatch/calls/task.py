"""What a running task can do: make tasks and promises, post news, and look at the farm."""

import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

from fsdispatch.calls.encoding import pickle_result
from fsdispatch.calls.pickle_refs import Dependencies, Pickled, pickle_context
from fsdispatch.calls.pickle_reuse import IMMUTABLE
from fsdispatch.calls.promise import OpenPromise, Promise
from fsdispatch.core.messages import AttemptId, Effect, Fields, Link, Load
from fsdispatch.core.slaves import slave_id
from fsdispatch.stored_names import stored_as
from fsdispatch.system import progress_file

if TYPE_CHECKING:
    from fsdispatch.calls.space import Space
    from fsdispatch.calls.worker import Worker

T = TypeVar("T")
LOAD_FRESH_SECONDS = 1.0

worker: "Worker | None" = None  # Set in a worker process.


@stored_as("TaskInfo")
class TaskInfo(NamedTuple):
    id: str
    attempt: int
    slave: str


class Call:
    """What the running call has created. None of it counts unless this attempt is accepted."""

    def __init__(self, owner: "Worker", task: int) -> None:
        self.worker = owner
        self.effect = Effect(task)
        self.children: list[bytes] = []
        self.delivered: dict[str, bytes] = {}

    @property
    def attempt(self) -> AttemptId:
        chunk = self.worker.chunk
        return AttemptId(chunk.setup.job, self.effect.task, chunk.setup.slave, chunk.ticket)

    def spawn(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Promise[Any]:
        encoder, name = self.worker.encoder, self.worker.new_name()
        raw, dependencies = encoder.encode(encoder.head(function), args, kwargs)
        self.effect.children.append(
            Link(len(self.children), name, list(dependencies.needs), list(dependencies.senders))
        )
        self.children.append(raw)
        return Promise(encoder.job, name, None)

    def promise(self) -> OpenPromise[Any]:
        self.effect.promises.append(self.worker.new_name())
        return OpenPromise(self.worker.chunk.setup.token, self.effect.promises[-1], None)

    def deliver(self, name: str, value: object) -> None:
        if name not in self.delivered:
            self.delivered[name] = pickle_result(value)
            self.effect.delivers.append(name)

    def put(self, space: str, fields: Fields) -> None:
        self.effect.puts.append((space, fields))


def running_call(what: str, *, in_any_thread: bool = False) -> Call:
    if worker is None:
        raise RuntimeError(f"{what} works only inside a call that an Executor runs.")
    # Another thread can outlast its call, and what it did would then count for the next one.
    if not in_any_thread and threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            f"{what} works only in a call's own thread. Hand the values to that one."
        )
    return worker.call


class Batch:
    """Several calls that run as one task. Each has its own copies, as if it had come alone."""

    def __init__(self, inputs: list[bytes], dependencies: Dependencies) -> None:
        self._inputs = inputs
        self._ties = dependencies

    def __reduce__(self) -> tuple[Any, ...]:
        if pickle_context.dependencies is not None:
            pickle_context.dependencies.add(self._ties)
        return partial, (run_batch, self._inputs)


@stored_as("run_batch")
def run_batch(inputs: list[bytes]) -> list[object]:
    """Each result is pickled at once, because a later call could change what it refers to."""
    assert worker is not None
    results: list[object] = []
    for raw in inputs:
        value = worker.run_call(raw)
        results.append(value if type(value) in IMMUTABLE else Pickled(pickle_result(value)))
    return results


@overload
def spawn(function: Callable[..., Promise[T]], /, *args: Any, **kwargs: Any) -> Promise[T]: ...
@overload
def spawn(function: Callable[..., T | Promise[T]], /, *args: Any, **kwargs: Any) -> Promise[T]: ...
def spawn(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Promise[Any]:
    """Add a call to this task's job. It starts once this task has returned."""
    return running_call("fsdispatch.spawn").spawn(function, args, kwargs)


def promise() -> OpenPromise[Any]:
    """A promise for the tasks that this one spawns to race for."""
    return running_call("fsdispatch.promise").promise()


def space(name: str = "default") -> "Space":
    """A tuple space. What a task takes and writes is a transaction that ends with it."""
    from fsdispatch.calls.space import Space

    return Space(running_call("fsdispatch.space").worker.link_to_spaces, name)


def current_task() -> TaskInfo:
    call = running_call("fsdispatch.current_task", in_any_thread=True)
    chunk, task = call.worker.chunk, call.effect.task
    slave = slave_id(chunk.setup.slave)
    return TaskInfo(f"{chunk.setup.job}.{task + 1}", chunk.earlier.get(task, 0) + 1, slave)


def load() -> Load:
    """How busy the farm is: its `slots`, and how many tasks are `running` and `waiting`."""
    from fsdispatch.share import masters

    if worker is None:
        from fsdispatch.share.locate import open_farm

        farm, known = open_farm(None), Load()
    else:
        farm, known = worker.farm, worker.chunk.load
        if time.monotonic() - worker.chunk_arrived < LOAD_FRESH_SECONDS:
            return known
    beat = masters.look_for_master(farm)[2]
    return beat.load if beat else known


def progress(news: float | str) -> None:
    """Say how far this task has come, in words or as a fraction. `top` and `show` display it."""
    _draw_attention()
    progress_file.post_progress(news if isinstance(news, str) else f"{news:.0%}")


def emit(value: object) -> None:
    """Post an intermediate result, for `Executor.emitted` and `show`.

    If the task runs again, as many of its results are skipped as had already been posted.
    """
    _draw_attention()
    text = value if isinstance(value, str) else repr(value)
    if not progress_file.post_result(text[:1000], pickle_result(value)):
        print(f"emitted: {text}", file=sys.stderr)


def _draw_attention() -> None:
    if worker is not None:
        worker.needs_attention = True
