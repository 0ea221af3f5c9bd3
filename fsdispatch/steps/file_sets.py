"""The files that a step reads or makes, with the stamps that show whether they have changed."""

import os
from collections.abc import Iterator

from msgspec import Struct

from fsdispatch.commands.stamps import content_stamp, stat_stamp
from fsdispatch.core.natural_order import in_natural_order
from fsdispatch.system import files

FOLDER = "folder"  # A folder has this in place of a stamp.


class StampedPath(Struct, frozen=True, array_like=True, tag="path", gc=False):
    """A file or a folder. A relative path starts at the outermost workflow file's folder."""

    path: str
    stamp: str


class FileSet(Struct, array_like=True):
    """What an input or output stands for: as a whole, and as the pieces that `each` takes."""

    whole: list[StampedPath]
    pieces: dict[str, StampedPath]


def stamp_of(value: object) -> str:
    return content_stamp(ascii(value).encode())


def walk(folder: str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield every file and folder below `folder`, with its relative name."""
    for entry in files.list_afresh(folder):
        if entry.is_dir() or entry.is_file():
            yield prefix + entry.name, entry
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/")


def folder_files(path: str, stamps: dict[str, str]) -> FileSet:
    """Describe a folder, given the stamps of all below it. Its pieces are what `ls` shows."""
    below: dict[str, list[tuple[str, str]]] = {}
    for name, stamp in sorted(stamps.items()):
        below.setdefault(name.partition("/")[0], []).append((name, stamp))
    visible = in_natural_order(name for name in below if not name.startswith("."))
    pieces = {name: StampedPath(f"{path}/{name}", stamp_of(below[name])) for name in visible}
    return FileSet([StampedPath(path, stamp_of(below))], pieces)


def given_files(base: str, path: str) -> FileSet:
    """Describe a user's file or folder. It may be huge, so its size and time stand for it."""
    here = os.path.join(base, path)
    if not os.path.isdir(here):
        return FileSet([StampedPath(path, stamp_of((path, stat_stamp(os.stat(here)))))], {})
    stamps = {
        name: FOLDER if entry.is_dir() else f"{path} {stat_stamp(entry.stat())}"
        for name, entry in walk(here)
    }
    return folder_files(path, stamps)
