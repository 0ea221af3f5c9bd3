"""Turns steps into tasks, and links each task to those that it needs.

A step is one task, or with `each` one task per piece. A piece's task is the promise `STEP/PIECE`,
so the next step of that piece can wait for it alone. If a step's tasks depend on pieces that are
not known yet, an `Expand` task takes the promise `STEP` and lays the step out later.
"""

import os
from collections.abc import Iterable, Iterator

from fsdispatch.commands.task_command import TaskCommand
from fsdispatch.core.messages import Link
from fsdispatch.errors import FarmError
from fsdispatch.share import codec
from fsdispatch.steps.file_sets import StampedPath
from fsdispatch.steps.tasks import (
    Arguments,
    Copy,
    Expand,
    Paths,
    PromisedPath,
    Run,
    Step,
    StepResult,
    StepTask,
)
from fsdispatch.steps.work import Inputs

Known = dict[str, StepResult]  # By step.


def lay_out(step: Step | Copy, known: Known) -> list[Run | Expand]:
    """Return a step's tasks, and add its pieces to `known`. Raises FarmError if they mismatch."""
    if _awaited_steps(step, known):
        return [Expand(step, _used_part(step, known))]
    arguments = _arguments(step, known)
    if not step.each:
        return [Run(step, arguments)]
    pieces = _paired_pieces(step.each, arguments)
    known[step.name] = StepResult(pieces=pieces)
    return [
        Run(step, arguments | {name: {piece: arguments[name][piece]} for name in step.each}, piece)
        for piece in pieces
    ]


def encode_tasks(actions: Iterable[Run | Expand], paths: Paths) -> tuple[list[bytes], list[Link]]:
    """Return the inputs and the links of a batch of tasks."""
    inputs, links = [], []
    for position, action in enumerate(actions):
        step, piece = action.step, action.piece if isinstance(action, Run) else ""
        command = step.command if isinstance(action, Run) and isinstance(step, Step) else ""
        task = codec.encode_text(StepTask(_used_paths(action, paths), action))
        name = f"{step.name} {piece}" if piece else step.name
        inputs.append(TaskCommand(command=os.fsencode(command), step=task).encode(name))
        promise = promise_of(step.name, piece)
        links.append(Link(position, promise, _needs(action), is_internal=not command))
    return inputs, links


def promise_of(step: str, piece: str) -> str:
    # A piece's name may not be UTF-8.
    return f"{step}/{piece.encode('unicode_escape').decode()}" if piece else step


def resolved(arguments: Arguments, made: dict[str, StepResult]) -> Inputs:
    """Put in the files that earlier tasks have made, given their results by promise."""
    return {
        name: {
            piece: file
            if isinstance(file, StampedPath)
            else made[file.promise].outputs[file.output].whole[0]
            for piece, file in pieces.items()
        }
        for name, pieces in arguments.items()
    }


def _awaited_steps(step: Step | Copy, known: Known) -> set[str]:
    """Return the steps whose pieces must be known before this one can be laid out."""
    return {
        source.step
        for name, source in step.inputs.items()
        if (source.is_per_piece or name in step.each) and source.step not in known
    }


def _used_part(step: Step | Copy, known: Known) -> Known:
    used: Known = {}
    for source in step.inputs.values():
        if result := known.get(source.step):
            part = used.setdefault(source.step, StepResult(pieces=result.pieces))
            if not source.is_per_piece:
                part.outputs[source.name] = result.outputs[source.name]
    return used


def _arguments(step: Step | Copy, known: Known) -> Arguments:
    arguments: Arguments = {}
    for name, source in step.inputs.items():
        result = known.get(source.step)
        if result is None:
            arguments[name] = {"": PromisedPath(source.step, source.name)}
        elif source.is_per_piece:
            arguments[name] = {
                piece: PromisedPath(promise_of(source.step, piece), source.name)
                for piece in result.pieces
            }
        else:
            files = result.outputs[source.name]
            is_several = name in step.each or len(files.whole) > 1
            arguments[name] = {**files.pieces} if is_several else {"": files.whole[0]}
    return arguments


def _paired_pieces(each: tuple[str, ...], arguments: Arguments) -> list[str]:
    first, *others = each
    for other in others:
        if unpaired := arguments[first].keys() ^ arguments[other].keys():
            raise FarmError(
                f"only one of {first} and {other} has a piece called {min(unpaired)}. "
                "Pieces are paired by name, so give both the same names"
            )
    if not arguments[first]:
        raise FarmError(f"its input {first} is an empty folder, so there are no pieces")
    return list(arguments[first])


def _files_of(action: Run | Expand) -> Iterator[StampedPath | PromisedPath]:
    if isinstance(action, Run):
        for pieces in action.arguments.values():
            yield from pieces.values()
    else:
        for result in action.known.values():
            for files in result.outputs.values():
                yield from files.whole


def _needs(action: Run | Expand) -> list[str]:
    if isinstance(action, Expand):
        return sorted(_awaited_steps(action.step, action.known))
    promised = (file for file in _files_of(action) if isinstance(file, PromisedPath))
    return list(dict.fromkeys(file.promise for file in promised))


def _used_paths(action: Run | Expand, paths: Paths) -> Paths:
    """Leave out the folders that only other tasks use, since there may be one for every piece."""
    if not paths.mounted:
        return paths
    used = [file.path for file in _files_of(action) if isinstance(file, StampedPath)]
    if isinstance(action.step, Step):
        used.append(action.step.folder)
    folders = filter(None, map(paths.mounted_folder_of, used))
    return Paths(paths.results, {folder: paths.mounted[folder] for folder in folders})
