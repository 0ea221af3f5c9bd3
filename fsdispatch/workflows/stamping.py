"""Stamps of files and folders, which decide whether an earlier result still holds."""

import os
from collections.abc import Iterator
from hashlib import blake2b, file_digest

from fsdispatch.commands.stamps import content_stamp, stat_stamp
from fsdispatch.inputs.folder import in_natural_order
from fsdispatch.system import files
from fsdispatch.workflows.plan import Item, Product

FOLDER = "folder"


def stamp_of(value: object) -> str:
    return content_stamp(ascii(value).encode())


def walk(folder: str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Every file and folder below, by its relative name."""
    for entry in files.list_afresh(folder):
        if entry.is_dir() or entry.is_file():
            yield prefix + entry.name, entry
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/")


def digest(path: str) -> str:
    with open(path, "rb") as file:
        return file_digest(file, lambda: blake2b(digest_size=12)).hexdigest()


def folder_product(path: str, stamps: dict[str, str]) -> Product:
    """`stamps` has all that is below the folder. Its pieces are the entries that `ls` shows."""
    below: dict[str, list[tuple[str, str]]] = {}
    for name, stamp in sorted(stamps.items()):
        below.setdefault(name.partition("/")[0], []).append((name, stamp))
    visible = in_natural_order(name for name in below if not name.startswith("."))
    pieces = {name: Item(f"{path}/{name}", stamp_of(below[name])) for name in visible}
    return Product([Item(path, stamp_of(below))], pieces)


def given_product(base: str, path: str) -> Product:
    """A user's own files may be huge, so they are known by path, size and time, not content."""
    here = os.path.join(base, path)
    if not os.path.isdir(here):
        return Product([Item(path, stamp_of((path, stat_stamp(os.stat(here)))))], {})
    stamps = {
        name: FOLDER if entry.is_dir() else f"{path} {stat_stamp(entry.stat())}"
        for name, entry in walk(here)
    }
    return folder_product(path, stamps)


def matches_product(base: str, paths: list[str]) -> Product:
    """A piece's name is as much of its path as tells it from the others."""
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    pieces = {
        path.removeprefix(common).lstrip(os.sep).replace(os.sep, "/"): item
        for path in in_natural_order(paths)
        for item in given_product(base, path).whole
    }
    return Product(list(pieces.values()), pieces)
