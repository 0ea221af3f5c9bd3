"""What the tasks of a workflow are given, and what they return.

These travel as JSON, because MessagePack cannot hold a file name that is not UTF-8.
"""

import os
from typing import Any

from msgspec import Struct

from fsdispatch.core.spec import PortablePath, SetupLine
from fsdispatch.steps.file_sets import FileSet, StampedPath

GIVEN = ""  # This stands for a step's name where a file comes from an [inputs] table.
UNNAMED = "*"  # With a number, this is the axis of pieces that have only a file's name.

Value = str | StampedPath  # A table's cell may name a file.


def is_unnamed(axis: str) -> bool:
    return axis.startswith(UNNAMED)


class Source(Struct, frozen=True, array_like=True):
    """One output of a step, or one entry of an [inputs] table."""

    step: str
    name: str
    axes: tuple[str, ...] = ()  # The step that takes it has these names for its pieces' keys.
    depth: int = 0  # So many of the axes are the source's own. The others come from `split`.
    split: str = ""  # The pieces are the entries of its folders that match this pattern.
    matched: tuple[str, ...] = ()  # A task gets only the pieces that agree with it on these.


class StepOptions(Struct, frozen=True, omit_defaults=True):
    """What a step asks for. Whatever it leaves out comes from the job."""

    demand: dict[str, Any] = {}  # These are fields of `Resources`.
    needs: tuple[str, ...] | None = None
    timeout_seconds: float | None = None
    retries: int | None = None
    setup: SetupLine | None = None


class Step(Struct, frozen=True, tag="step", omit_defaults=True):
    """A step of a workflow whose includes have been unfolded."""

    name: str
    inputs: dict[str, Source]
    each: tuple[str, ...]  # These inputs give one piece to each task.
    outputs: dict[str, str]  # Each is a file's name, or a folder's with a slash after it.
    command: str
    folder: str  # The command runs here.
    programs: str = ""  # In a farm with a key, it has the digests of the files that it names.
    axes: tuple[str, ...] = ()  # It has one task for each combination of their values.
    params: dict[str, str] = {}  # These are the parameters that it uses.
    uses: dict[str, str] = {}  # It uses these values of pieces, each from that input.
    # Its own pieces have these values, each from that input and fixed by those axes.
    follows: dict[str, tuple[str, tuple[str, ...]]] = {}
    beside: dict[str, str] = {}  # Each of these inputs must lie in one folder with that one.
    options: StepOptions = StepOptions()


class Copy(Struct, frozen=True, tag="copy"):
    """The copying of one of the workflow's outputs to the top of the results folder."""

    file: str
    inputs: dict[str, Source]  # These are the output, and then the files that belong with it.
    axes: tuple[str, ...] = ()
    is_named: bool = False  # A file's name tells it apart on the last axis, so it needs no folder.

    @property
    def name(self) -> str:
        return f"output {self.file}"


class PromisedPath(Struct, frozen=True, array_like=True, tag="promise", gc=False):
    """An output of a task that may not have run yet."""

    promise: str
    output: str


class Piece(Struct, array_like=True):
    """A piece of an input or a step. With fewer keys than there are axes, it is a group of them."""

    keys: tuple[str, ...] = ()
    values: dict[str, Value] = {}
    file: StampedPath | PromisedPath | None = None  # A table's row has none.
    awaits: str = ""  # This promise tells which pieces the group has.

    @property
    def name(self) -> str:
        return "/".join(self.keys)


class StepResult(Struct, omit_defaults=True):
    """What a task returns: the files that it made, or the pieces that it found."""

    outputs: dict[str, FileSet] = {}
    pieces: list[Piece] = []
    is_kept: bool = False  # An earlier run made the files.
    attempt: str = ""  # The files are in this folder of the results.


Pieces = dict[str, list[Piece]]
Arguments = dict[str, dict[str, StampedPath | PromisedPath]]  # By input, and then by piece.


class Run(Struct, tag="run", omit_defaults=True):
    """A task that runs a step, one piece of a step, or a copy."""

    step: Step | Copy
    arguments: Arguments
    piece: str = ""
    values: dict[str, list[Value]] = {}


class Expand(Struct, tag="expand"):
    """An internal task that waits until a group's pieces are known, and then adds their tasks."""

    step: Step | Copy
    inputs: Pieces
    keys: tuple[str, ...] = ()

    @property
    def piece(self) -> str:
        return "/".join(self.keys)


class Paths(Struct, omit_defaults=True):
    """What a task needs to find the workflow's files on its own machine."""

    results: str  # This is the results folder's name.
    mounted: dict[str, PortablePath] = {}  # These folders were named by absolute paths.

    def mounted_folder_of(self, path: str) -> str | None:
        """Return the innermost of the `mounted` folders that holds the path."""
        while path not in self.mounted:
            if (parent := os.path.dirname(path)) == path:
                return None
            path = parent
        return path


class StepTask(Struct):
    """The content of `TaskCommand.step`."""

    paths: Paths
    action: Run | Expand
