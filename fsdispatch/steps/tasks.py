"""What the tasks of a workflow are given, and what they return.

These travel as JSON, because MessagePack cannot hold a file name that is not UTF-8.
"""

import os

from msgspec import Struct

from fsdispatch.core.spec import PortablePath
from fsdispatch.steps.file_sets import FileSet, StampedPath

GIVEN = ""  # This stands for a step's name where a file comes from an [inputs] table.


class Source(Struct, frozen=True, array_like=True):
    """One output of a step, or one entry of an [inputs] table."""

    step: str
    name: str
    is_per_piece: bool = False  # The step has `each`, so every piece makes this output.


class Step(Struct, frozen=True, tag="step"):
    """A step of a workflow whose includes have been unfolded."""

    name: str
    inputs: dict[str, Source]
    each: tuple[str, ...]  # These inputs give one piece to each task.
    outputs: dict[str, str]  # Each is a file's name, or a folder's with a slash after it.
    command: str
    folder: str  # The command runs here.
    programs: str = ""  # In a farm with a key, it has the digests of the files that it names.


class Copy(Struct, frozen=True, tag="copy"):
    """The copying of one of the workflow's outputs to the top of the results folder."""

    file: str
    source: Source

    @property
    def name(self) -> str:
        return f"output {self.file}"

    @property
    def inputs(self) -> dict[str, Source]:
        return {self.file: self.source}

    @property
    def each(self) -> tuple[str, ...]:
        return ()


class StepResult(Struct, omit_defaults=True):
    """What a task returns: the files that it made, or the names of the pieces that it found."""

    outputs: dict[str, FileSet] = {}
    pieces: list[str] = []
    is_kept: bool = False  # An earlier run made the files.


class PromisedPath(Struct, frozen=True, array_like=True, tag="promise", gc=False):
    """An output of a task that may not have run yet."""

    promise: str
    output: str


Arguments = dict[str, dict[str, StampedPath | PromisedPath]]  # By input, and then by piece.


class Run(Struct, tag="run"):
    """A task that runs a step, one piece of a step, or a copy."""

    step: Step | Copy
    arguments: Arguments
    piece: str = ""


class Expand(Struct, tag="expand"):
    """An internal task that waits until a step's pieces are known, and then adds its tasks."""

    step: Step | Copy
    known: dict[str, StepResult]  # By step, this is what the submitter knew of the inputs.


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
