"""Reads a table as spreadsheets and people save it. Cells stay text; doubt is an error."""

import csv
import os
import re
import stat
from collections.abc import Iterable, Iterator
from io import BufferedReader, TextIOWrapper
from itertools import dropwhile, islice
from typing import NamedTuple, TextIO

from fsdispatch.client.inputs.lines import MAX_LINE_BYTES
from fsdispatch.errors import FarmError
from fsdispatch.system.files import PatientFile

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_SAMPLE_ROWS = 50
_MAX_TITLE_ROWS = 5
_SEPARATOR_LINE = re.compile(r'"?sep=([^\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_NUMERIC = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Layout(NamedTuple):
    separator: str
    header: list[str]
    header_line: int
    spaced: bool  # typed with a space after each separator


def read_table(path: str) -> tuple[list[str], Iterator[list[str]]]:
    """The header and the rows. The whole file is checked before this returns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    layout = _find_layout(path)
    if not sum(1 for _ in _body(path, layout)):
        raise FarmError(f"{path} has a header but no rows. Add a row for each task below it.")
    return layout.header, _body(path, layout)


def _find_layout(path: str) -> _Layout:
    """Try each separator on the first rows, and take the only one that makes a regular table."""
    declared = _declared_separator(path)
    layouts: list[_Layout] = []
    complaints: list[tuple[int, FarmError]] = []
    for separator in declared or _SEPARATORS:
        sample: list[_Row] = []
        try:
            sample.extend(islice(_rows(path, separator), _SAMPLE_ROWS))
            if layout := _several_columns(path, separator, sample):
                for _ in islice(_body(path, layout), _SAMPLE_ROWS):
                    pass
                layouts.append(layout)
        except FarmError as complaint:
            complaints.append((len(sample[0].cells) if sample else 0, complaint))
    if layouts:
        return _only_layout(path, layouts)
    # Quoted cells upset every separator but their own, which proves nothing about one column.
    widest, likeliest = max(complaints, key=lambda entry: entry[0], default=(0, None))
    if likeliest and widest:
        raise likeliest
    return _one_column(path, declared or ("\t" if path.lower().endswith(".tsv") else ","))


def _only_layout(path: str, layouts: list[_Layout]) -> _Layout:
    first_line = min(layout.header_line for layout in layouts)
    layouts = [layout for layout in layouts if layout.header_line == first_line]
    if len(layouts) == 1 or (path.lower().endswith(".tsv") and layouts[-1].separator == "\t"):
        return layouts[-1]
    readings = " or ".join(_SEPARATORS[layout.separator] for layout in layouts)
    raise FarmError(
        f"{path}, line {first_line}: the columns could be separated by {readings}. "
        f"Say which on a new first line, such as sep={layouts[0].separator}"
    )


def _several_columns(path: str, separator: str, sample: list[_Row]) -> _Layout | None:
    for at, row in enumerate(sample[: _MAX_TITLE_ROWS + 1]):
        header = _names(row)
        if len(header) < 2 or (at + 1 < len(sample) and _is_comment(row, sample[at + 1])):
            continue
        if at and not _follows_title(sample[at - 1], row, sample[at + 1 :]):
            raise FarmError(
                f"{path}: line {sample[0].line} could be a title or the header of one column, "
                f"since line {row.line} has {len(header)} cells. Delete the title, "
                f"or put quotes around cells that hold {_SEPARATORS.get(separator, separator)}."
            )
        if not all(header[1:]) and _continues_header(sample[at + 1 : at + 3]):
            raise FarmError(
                f"{path}: the header seems to take two rows, from line {row.line}. "
                "Keep one header row, with a name for every column."
            )
        spaced = all(cell.startswith(" ") for cell in row.cells[1 : len(header)])
        return _Layout(separator, header, row.line, spaced)
    return None


def _is_comment(row: _Row, below: _Row) -> bool:
    """A `#` also starts some headers, but those are as wide as the rows below."""
    return row.cells[0].startswith("#") and len(row.cells) != len(below.cells)


def _continues_header(rows: list[_Row]) -> bool:
    """Whether a row of words comes before a row with numbers."""
    return [any(map(_NUMERIC.fullmatch, row.cells)) for row in rows] == [False, True]


def _follows_title(title: _Row, header: _Row, body: list[_Row]) -> bool:
    if not body or any(map(_NUMERIC.fullmatch, header.cells)):
        return False
    is_set_apart = header.line > title.line + 1 or title.cells[0].startswith("#")
    is_padded = len(title.cells) > 2
    return is_set_apart or is_padded or any(map(_NUMERIC.fullmatch, body[0].cells))


def _one_column(path: str, separator: str) -> _Layout:
    below_comments = dropwhile(lambda row: row.cells[0].startswith("# "), _rows(path, separator))
    rows = list(islice(below_comments, 3))
    if not rows:
        raise FarmError(f"{path} is empty. Give it a header line, then a row for each task.")
    header = _names(rows[0])
    if len(rows) == 3 and rows[0].line + 1 < rows[1].line == rows[2].line - 1 and " " in header[0]:
        raise FarmError(
            f"{path}: line {rows[0].line} could be a title or the header. "
            "Delete it if it is a title, or else the empty rows below it."
        )
    return _Layout(separator, header, rows[0].line, spaced=False)


def _names(row: _Row) -> list[str]:
    names = [cell.strip() for cell in row.cells]
    while not names[-1]:
        names.pop()
    return names


def _body(path: str, layout: _Layout) -> Iterator[list[str]]:
    width = len(layout.header)
    for line, cells in _rows(path, layout.separator, spaced=layout.spaced):
        if line <= layout.header_line:
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise FarmError(
                f"{path}, line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, but the "
                f"header on line {layout.header_line} names {width}. Give each row one cell for "
                "each column, and put quotes around cells that hold "
                f"{_SEPARATORS.get(layout.separator, layout.separator)}."
            )
        yield cells[:width]


def _rows(path: str, separator: str, *, spaced: bool = False) -> Iterator[_Row]:
    """The rows that are not empty, each with the line it starts on."""
    with _open(path) as file:
        lines = _checked_lines(file, path)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
        line = 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield _Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise FarmError(
                f"{path}, line {line}: a quoted cell does not end where it should ({error}). "
                'Close its quote, and write a quote inside a cell as "".'
            ) from None


def _checked_lines(file: TextIO, path: str) -> Iterable[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 2), ""), start=1):
        if "\0" in line:
            raise FarmError(
                f"{path}, line {number} holds a NUL byte, as UTF-16 text and workbooks do. "
                'Save it as "CSV UTF-8".'
            )
        if len(line) > MAX_LINE_BYTES and len(line.rstrip("\r\n")) > MAX_LINE_BYTES:
            raise FarmError(
                f"{path}, line {number} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                "Put large values in files, and name those in the table."
            )
        yield "\n" if number == 1 and _SEPARATOR_LINE.fullmatch(line) else line


def _declared_separator(path: str) -> str:
    with _open(path) as file:
        declaration = _SEPARATOR_LINE.fullmatch(file.readline(MAX_LINE_BYTES))
    return declaration[1] if declaration else ""


def _open(path: str) -> TextIO:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FarmError(f"{path} is not a regular file. Save the table to a file and name it.")
        return TextIOWrapper(
            BufferedReader(PatientFile(path)), "utf-8-sig", "surrogateescape", newline=""
        )
    except OSError as error:
        raise FarmError(
            f"Cannot read the table {path}: {error.strerror}. Check its path and permissions."
        ) from None
