"""Finds the user's own files, which an [inputs] table names, and their pieces."""

import glob
import os
import re
from collections import Counter

from fsdispatch.core.natural_order import in_natural_order
from fsdispatch.errors import FarmError
from fsdispatch.inputs.table import read_table
from fsdispatch.steps.file_sets import StampedPath, given_files
from fsdispatch.steps.names import NAME, matches, spelled
from fsdispatch.steps.tasks import Piece, Value
from fsdispatch.workflows.document import Sheet, choices


def matched_paths(base: str, folder: str, pattern: str) -> list[str]:
    wanted = os.path.join(glob.escape(folder), re.sub(rf"\**(?:{NAME.pattern}\**)+", "*", pattern))
    paths = map(os.path.normpath, glob.glob(wanted, root_dir=base, recursive=True))
    return in_natural_order(paths)


def matched_pieces(base: str, folder: str, pattern: str, paths: list[str]) -> list[Piece]:
    """Without names in braces, a match is called by the part of its path that sets it apart."""
    if NAME.search(pattern):
        whole = os.path.normpath(os.path.join(glob.escape(folder), pattern))
        slashed = (path.replace(os.sep, "/") for path in paths)
        found = matches(whole.replace(os.sep, "/"), slashed).items()
        return _in_order([Piece((*v.values(),), {**v}, _stamped(base, path)) for path, v in found])
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = (path.removeprefix(common).lstrip(os.sep).replace(os.sep, "/") for path in paths)
    return [Piece((n,), {}, _stamped(base, path)) for n, path in zip(names, paths, strict=True)]


def table_pieces(
    base: str, folder: str, sheet: Sheet, commands: str
) -> tuple[tuple[str, ...], list[Piece]]:
    """Return the columns that tell a table's rows apart, and a piece for each row."""
    path = os.path.join(folder, sheet.table)
    try:
        header, body = read_table(os.path.join(base, path), ["header", *sheet.has], commands)
    except FarmError as error:
        advice = re.sub(r"--table-has ([a-z-]+)", r'has = "\1"', str(error))
        raise FarmError(advice) from None
    cells = list(body)
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise FarmError(f"{path} has two columns called {twice[0]}. Rename one")
    if not (columns := [name for name in header if name]):
        raise FarmError(f"{path} has no header. Add a first line that names its columns")
    key = tuple(sheet.key or columns[:1])
    if unknown := [name for name in key if name not in columns]:
        raise FarmError(f"{path} has no column {unknown[0]}. {choices(unknown[0], columns)}")
    rows = [dict(zip(header, row, strict=True)) for row in cells]
    pieces = [Piece(tuple(row[name] for name in key), {}) for row in rows]
    keys, count = Counter(piece.keys for piece in pieces).most_common(1)[0]
    if count > 1:
        raise FarmError(
            f"{count} rows of {path} have {spelled(dict(zip(key, keys, strict=True)))}. Correct "
            'that, or list the columns that tell rows apart, as in key = ["sample", "lane"]'
        )
    for name in columns:
        column = [row[name] for row in rows]
        files = {} if name in key else _files_in(column, base, (os.path.dirname(path), folder))
        kinds = {os.path.splitext(cell)[1] for cell in files} - {""}
        for piece, cell in zip(pieces, column, strict=True):
            if files and cell not in files and ("/" in cell or os.path.splitext(cell)[1] in kinds):
                lack = f"no such file, though {path} gives it as the {name} of {piece.name}"
                raise FileNotFoundError(0, lack, os.path.join(os.path.dirname(path), cell))
            value: Value = files.get(cell, cell)
            piece.values[name] = value
    return key, _in_order(pieces)


def _files_in(cells: list[str], base: str, folders: tuple[str, ...]) -> dict[str, StampedPath]:
    """Return the cells that name files. A bare word stays text, whatever has that name."""
    files = {}
    for cell in {cell for cell in cells if cell.strip("./") and ("." in cell or "/" in cell)}:
        for folder in dict.fromkeys(folders):
            path = os.path.normpath(os.path.join(folder, os.path.expanduser(cell)))
            if (os.path.exists if "/" in cell else os.path.isfile)(os.path.join(base, path)):
                files[cell] = _stamped(base, path)
                break
    return files


def _stamped(base: str, path: str) -> StampedPath:
    return given_files(base, path).whole[0]


def _in_order(pieces: list[Piece]) -> list[Piece]:
    by_name = {"\0".join(piece.keys): piece for piece in pieces}
    return [by_name[name] for name in in_natural_order(by_name)]
