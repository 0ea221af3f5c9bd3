"""Turns a step into tasks, one for each of its pieces.

A step's *axes* are the names that tell its pieces apart, such as a sample and then a chunk. The
pieces of its inputs are sorted by one axis after another, until each group is one task. That task
is the promise `STEP/PIECE`, so the next step of that piece can wait for it alone. Where an axis has
values that are not known yet, an `Expand` task takes the group's promise and goes on later. So a
sample that fails or is slow holds up no other.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import structs

from fsdispatch.errors import FarmError
from fsdispatch.steps.file_sets import FileSet, StampedPath
from fsdispatch.steps.names import is_plain, matches, spelled
from fsdispatch.steps.tasks import (
    GIVEN,
    Arguments,
    Copy,
    Expand,
    Piece,
    Pieces,
    PromisedPath,
    Run,
    Source,
    Step,
    StepResult,
    Value,
    is_unnamed,
)
from fsdispatch.steps.work import Inputs

Made = Mapping[str, StepResult]  # By promise.


class Layout:
    """Lays out a workflow's steps, each after those that it needs."""

    def __init__(self, given: dict[str, FileSet], pieces: Pieces, made: Made) -> None:
        """`pieces` are those of the tables and patterns among the `given` files."""
        self._given, self._given_pieces, self._made = given, pieces, made
        self._pieces: Pieces = {}

    def add(self, step: Step | Copy) -> list[Run | Expand]:
        """Return a step's tasks. Raises FarmError if its inputs do not go together."""
        inputs = {name: self._pieces_of(name, source) for name, source in step.inputs.items()}
        actions, self._pieces[step.name] = expand(Expand(step, inputs), self._made)
        return actions

    def _pieces_of(self, name: str, source: Source) -> list[Piece]:
        if source.step != GIVEN:
            return list(_outputs(source, self._pieces.get(source.step, [Piece()])))
        if source.depth:
            return self._given_pieces.get(source.name, [])
        files = self._given[source.name]
        return (
            _entries(name, source, Piece(), files) if source.split else [Piece(file=files.whole[0])]
        )


def expand(action: Expand, made: Made) -> tuple[list[Run | Expand], list[Piece]]:
    """Return the tasks for a group, given what earlier tasks have made, and their pieces."""
    step = action.step
    inputs = {
        name: list(_updated(name, step.inputs[name], pieces, made))
        for name, pieces in action.inputs.items()
    }
    found = list(_tasks(step, action.keys, inputs))
    return [task for task, _ in found], [piece for _, piece in found]


def promise_of(step: str, piece: str) -> str:
    # A piece's name may not be UTF-8.
    return f"{step}/{piece.encode('unicode_escape').decode()}" if piece else step


def resolved(arguments: Arguments, made: Made) -> Inputs:
    """Put in the files that earlier tasks have made."""
    return {
        name: {
            piece: file
            if isinstance(file, StampedPath)
            else made[file.promise].outputs[file.output].whole[0]
            for piece, file in pieces.items()
        }
        for name, pieces in arguments.items()
    }


def _outputs(source: Source, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Yield a step's pieces as a later step takes them."""
    for piece in pieces:
        promise = promise_of(source.step, piece.name)
        if source.split or len(piece.keys) < source.depth:
            yield Piece(piece.keys, piece.values, awaits=promise)
        else:
            yield Piece(piece.keys, piece.values, PromisedPath(promise, source.name))


def _updated(name: str, source: Source, pieces: Iterable[Piece], made: Made) -> Iterator[Piece]:
    """Replace each group whose task has ended with the pieces that it has found."""
    for piece in pieces:
        if not (piece.awaits and (result := made.get(piece.awaits))):
            yield piece
        elif len(piece.keys) < source.depth:
            yield from _updated(name, source, _outputs(source, result.pieces), made)
        else:
            yield from _entries(name, source, piece, result.outputs[source.name])


def _entries(name: str, source: Source, folder: Piece, files: FileSet) -> list[Piece]:
    if not (found := matches(source.split, files.pieces)):
        what = f"has nothing that matches {source.split}" if files.pieces else "is an empty folder"
        raise FarmError(f"its input {name} {what}, so there are no pieces")
    return [
        Piece(
            (*folder.keys, *(values.values() or [entry])),
            folder.values | values,
            files.pieces[entry],
        )
        for entry, values in found.items()
    ]


def _tasks(
    step: Step | Copy, keys: tuple[str, ...], inputs: Pieces
) -> Iterator[tuple[Run | Expand, Piece]]:
    """Yield the tasks of the group that has these values on the step's first axes."""
    is_one_task = len(keys) == len(step.axes)
    if not is_one_task and (groups := _groups(step, keys, inputs)):
        for key, group in groups.items():
            yield from _tasks(step, (*keys, key), inputs | group)
        return
    own = Piece(keys, _values(step, keys, inputs))
    if not is_one_task or any(piece.awaits for pieces in inputs.values() for piece in pieces):
        yield Expand(step, inputs, keys), own
        return
    arguments: Arguments = {
        name: {piece.name: piece.file for piece in pieces if piece.file}
        for name, pieces in inputs.items()
    }
    values: dict[str, list[Value]] = {}
    if isinstance(step, Step) and (step.uses or step.follows):
        for name, source in step.uses.items():
            joined = (piece.values[name] for piece in inputs[source])
            values[name] = [own.values[name]] if name in own.values else list(joined)
        step = structs.replace(step, uses={}, follows={})  # A wide table would swell each task.
    yield Run(step, arguments, own.name, values), own


def _groups(step: Step | Copy, keys: tuple[str, ...], inputs: Pieces) -> dict[str, Pieces]:
    """Sort the inputs by the next axis. Return nothing if some piece's value is not known yet."""
    axis, earlier = step.axes[len(keys)], step.axes[: len(keys)]
    sources = {name: source for name, source in step.inputs.items() if axis in source.matched}
    by_key: dict[str, Pieces] = {}
    for name, source in sources.items():
        for piece in inputs[name]:
            key = dict(zip(source.axes, piece.keys, strict=False)).get(axis, piece.values.get(axis))
            if key is None:
                return {}
            if not (isinstance(key, str) and (is_unnamed(axis) or is_plain(key))):
                raise FarmError(
                    f"{axis} is {getattr(key, 'path', key)!r} in {name}, which cannot name a "
                    "piece. Use a value that could be a file's name"
                )
            by_key.setdefault(key, {}).setdefault(name, []).append(piece)
    # An input that earlier axes have not narrowed down also holds the pieces of other groups.
    narrowed = [name for name, source in sources.items() if set(earlier) <= set(source.matched)]
    groups = {
        key: group for key, group in by_key.items() if not narrowed or group.keys() & narrowed
    }
    for key, group in groups.items():
        if lacking := [name for name in sources if name not in group]:
            pair = " and ".join(name for name in sources if name in (lacking[0], next(iter(group))))
            names = spelled(dict(zip(step.axes, (*keys, key), strict=False)))
            what = f"called {'/'.join((*keys, key))}" if is_unnamed(axis) else f"with {names}"
            raise FarmError(
                f"only one of {pair} has a piece {what}: {lacking[0]} lacks it. "
                "Pieces are paired by name, so give both the same names"
            )
    return groups


def _values(step: Step | Copy, keys: tuple[str, ...], inputs: Pieces) -> dict[str, Value]:
    """Return the values that all the pieces of a group share."""
    known = set(step.axes[: len(keys)])
    return {
        name: inputs[source][0].values[name]
        for name, (source, axes) in (step.follows.items() if isinstance(step, Step) else ())
        if known.issuperset(axes) and inputs[source] and name in inputs[source][0].values
    }
