"""A workflow with its includes unfolded and its names resolved.

A relative path starts at the folder of the outermost file, so it holds on every machine.
"""

from typing import NamedTuple

from fsdispatch.core.spec import PortablePath

GIVEN = ""  # Stands where a step's name would, for the files that [inputs] tables name.


class Item(NamedTuple):
    """A file or a folder."""

    path: str
    stamp: str


class Product(NamedTuple):
    """What a name stands for: as a whole, and as the pieces that `each` goes through."""

    whole: list[Item]
    pieces: dict[str, Item]


Products = dict[str, Product]


class Source(NamedTuple):
    step: str
    name: str


class Step(NamedTuple):
    name: str
    folder: str  # Where the command runs.
    command: str
    programs: str  # Their stamp when the file was read.
    inputs: dict[str, Source]
    each: tuple[str, ...]  # The inputs that give one piece to each task.
    outputs: dict[str, str]  # A file's name, or a folder's with a slash after it.


class Plan(NamedTuple):
    path: str  # As it was typed.
    given: Products
    steps: list[Step]  # Each comes after those that it needs.
    outputs: dict[str, Source]  # By their names in the results folder.


class Setting(NamedTuple):
    """What a task needs to find the workflow's files on its own machine."""

    results: str  # The results folder's name.
    places: dict[str, PortablePath]  # Of the folders that the plan names by absolute paths.
