"""Stores a workflow's tasks, and links each to those that it needs."""

import os
from collections.abc import Iterable, Iterator

from msgspec import structs

from fsdispatch.commands.task_command import TaskCommand
from fsdispatch.core.messages import Link
from fsdispatch.core.spec import Resources
from fsdispatch.share import codec
from fsdispatch.steps.file_sets import StampedPath
from fsdispatch.steps.layout import promise_of
from fsdispatch.steps.tasks import Expand, Paths, PromisedPath, Run, Step, StepOptions, StepTask


def encode_tasks(
    actions: Iterable[Run | Expand], paths: Paths, demand: Resources
) -> tuple[list[bytes], list[Link]]:
    """Return the inputs and the links of a batch of tasks. `demand` is that of the job."""
    inputs, links = [], []
    for position, action in enumerate(actions):
        step, piece = action.step, action.piece
        command, own = "", StepOptions()
        if isinstance(action, Run) and isinstance(step, Step):
            command, own = step.command, step.options
        task = TaskCommand(
            command=os.fsencode(command),
            timeout_seconds=own.timeout_seconds,
            setup=own.setup,
            step=codec.encode_text(StepTask(_used_paths(action, paths), action)),
        )
        inputs.append(task.encode(f"{step.name} {piece}" if piece else step.name))
        link = Link(position, promise_of(step.name, piece), _needs(action), is_internal=not command)
        link.tags, link.retries = own.needs, own.retries
        if own.demand:
            link.demand = structs.replace(demand, **own.demand)
        links.append(link)
    return inputs, links


def _contents(action: Run | Expand) -> Iterator[object]:
    """Yield the files and values that a task holds."""
    if isinstance(action, Run):
        for files in action.arguments.values():
            yield from files.values()
        for values in action.values.values():
            yield from values
    else:
        for pieces in action.inputs.values():
            for piece in pieces:
                yield from (piece.file, *piece.values.values())


def _needs(action: Run | Expand) -> list[str]:
    if isinstance(action, Expand):
        needs = (p.awaits for pieces in action.inputs.values() for p in pieces if p.awaits)
    else:
        needs = (each.promise for each in _contents(action) if isinstance(each, PromisedPath))
    return list(dict.fromkeys(needs))


def _used_paths(action: Run | Expand, paths: Paths) -> Paths:
    """Leave out the folders that only other tasks use, since there may be one for every piece."""
    if not paths.mounted:
        return paths
    used = [each.path for each in _contents(action) if isinstance(each, StampedPath)]
    if isinstance(action.step, Step):
        used.append(action.step.folder)
    folders = filter(None, map(paths.mounted_folder_of, used))
    return Paths(paths.results, {folder: paths.mounted[folder] for folder in folders})
