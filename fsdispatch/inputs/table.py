"""Reads a table as spreadsheets, R, numpy and people save it. Cells stay text.

Where a line has two readings, the user chooses one with --table-has before anything runs.
"""

import pickle
import re
from collections.abc import Collection, Iterator
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import IO

from fsdispatch.commands.placeholders import columns_used
from fsdispatch.errors import FarmError
from fsdispatch.inputs.lines import BATCH_BYTES, name_of, opened
from fsdispatch.inputs.sweeps import check_count
from fsdispatch.inputs.table_layout import (
    Layout,
    find_layout,
    fits,
    is_word,
    looks_like_units,
    misfit,
    number_columns,
    two_readings,
)
from fsdispatch.inputs.table_rows import NUMBER, SPACES, Row, Splitter, numbered_lines

# These are the words of --table-has. Those in one group rule each other out.
CHOICES = (
    ("header", "no-header"),
    ("comments", "no-comments"),
    ("totals", "no-totals"),
    ("units", "no-units"),
    ("decimal-commas", "thousands-commas", "text-numbers"),
    ("commas", "semicolons", "tabs", "spaces", "one-column"),
    ("row-names",),
)

_TOTALS = {"total", "totals", "grand total", "subtotal", "sub-total"}
_TOTALS |= {"totaal", "totale", "gesamt", "summe", "итого", "合計", "合计", "总计", "합계"}
_SUMS = {"sum", "summa", "suma", "somme"}  # These may also be values, such as a method's name.
_ENDS_IN_COMMENT = re.compile(r"\s+#\s.*")
_BEGINS_WITH_TOTAL = re.compile(rf"(?:{'|'.join(_TOTALS)})(?:[ :(]|$)", re.IGNORECASE).match
_IS_STATISTIC = re.compile(
    r"(?:sum|summ?a|somme|mean|average|avg|median|overall|all|count|std|stdev|sd)[.:]?", re.I
).fullmatch
_LAST_ROWS = 50  # So many are held back, to tell whether the table ends in a summary.
_WIDE_NUMBER = re.compile("[\uff0d-\uff19][\uff0c-\uff19]*")
_COMMA_NUMBERS = {
    "decimal-commas": re.compile(
        r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[.\s']\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?\s?%?"
    ),
    "thousands-commas": re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?"),
}


def read_table(
    path: str, has: Collection[str] = (), command: str = ""
) -> tuple[list[str], Iterator[list[str]]]:
    """Check the whole table, then return its header and its rows.

    The columns that `command` names help to find the header.
    """
    _check_choices(has)
    name = name_of(path)
    checked = SpooledTemporaryFile(32 * BATCH_BYTES)  # noqa: SIM115  (The rows' reader closes it.)
    try:
        with opened(path) as stream:
            layout, lines = find_layout(name, numbered_lines(stream, name), has, command)
            body, count = _Body(name, layout, has, command), 0
            for rows in filter(None, body.batches(Splitter(name, layout.separator).rows(lines))):
                check_count(count := count + len(rows), name)
                pickle.dump(body.joined(rows), checked)
        if not count:
            raise FarmError(f"{name} has a header but no rows. Add a row for each task below it.")
    except BaseException:
        checked.close()
        raise
    return layout.header, chain.from_iterable(map(body.rows_of, _stored_batches(checked)))


def _check_choices(has: Collection[str]) -> None:
    known = [word for group in CHOICES for word in group]
    if unknown := [word for word in has if word not in known]:
        raise FarmError(f"--table-has {unknown[0]} is not known. Use one of {', '.join(known)}.")
    for group in CHOICES:
        if len(both := [word for word in group if word in has]) > 1:
            raise FarmError(f"--table-has cannot be both {both[0]} and {both[1]}. Give one.")


def _stored_batches(file: IO[bytes]) -> Iterator[str]:
    with file:
        end = file.tell()
        file.seek(0)
        while file.tell() < end:
            yield pickle.load(file)


class _Body:
    """Decides which rows below the header are tasks."""

    def __init__(self, name: str, layout: Layout, has: Collection[str], command: str) -> None:
        self._name = name
        self._layout = layout
        self._has = has
        self._used = columns_used(command, layout.header)
        self._comma_columns: set[int] = set()
        self._commas = next((word for word in _COMMA_NUMBERS if word in has), "")
        self._has_totals = False

    def batches(self, rows: Iterator[Row]) -> Iterator[list[Row]]:
        layout = self._layout
        width = len(layout.header)
        # Tables that were joined with `cat` repeat their header.
        repeated_header = layout.header if layout.header_line and width > 1 else None
        above = layout.sample[0].line if self._has_units() else layout.header_line
        totals = _TOTALS | _SUMS if "totals" in self._has else _TOTALS
        # A spreadsheet pads a note with empty cells. It stands out only if most rows are fuller.
        pads_notes = 2 * sum(len(row.filled) > 2 for row in layout.sample) >= len(layout.sample)
        batch: list[Row] = []
        size = 0
        for row in rows:
            cells = row.cells
            if row.line <= above or cells == repeated_header:
                continue
            is_odd = len(cells) != width or "#" in cells[0] or (pads_notes and not cells[-1])
            if is_odd and not self._is_task(row):
                continue
            if cells[0].lower().rstrip(" :") in totals and self._is_left_out_as_totals(row):
                continue
            if "#" in cells[-1]:
                self._cut_comment(row)
            batch.append(row)
            size += len(row.text)
            if size > BATCH_BYTES and len(batch) > _LAST_ROWS:
                yield batch[:-_LAST_ROWS]
                batch, size = batch[-_LAST_ROWS:], 0
        while (
            batch and _is_summary(batch[-1], batch[:-1]) and self._is_left_out_as_totals(batch[-1])
        ):
            batch.pop()
        if "totals" in self._has and not self._has_totals:
            del batch[-1:]
        yield batch

    def joined(self, rows: list[Row]) -> str:
        """Check the rows' numbers, and return all their cells as one text."""
        text = "\0".join(chain.from_iterable([row.cells for row in rows]))
        is_suspect = "," in text or (not text.isascii() and _WIDE_NUMBER.search(text))
        if is_suspect and "text-numbers" not in self._has:
            for row in rows:
                for at, cell in enumerate(row.cells):
                    if "," in cell:
                        self._note_comma(row.line, at, cell)
                    elif at in self._used and _WIDE_NUMBER.fullmatch(cell):
                        raise FarmError(
                            f"{self._name}, line {row.line}: {cell} has full-width digits, which "
                            "few programs read as a number. Type it with plain digits, or add "
                            "--table-has text-numbers to pass it unchanged."
                        )
        return text

    def rows_of(self, joined: str) -> list[list[str]]:
        """Return the rows again, with their numbers as programs read them."""
        flat, width = joined.split("\0"), len(self._layout.header)
        rows = [flat[at : at + width] for at in range(0, len(flat), width)]
        for at in self._comma_columns:
            for cells in rows:
                if _COMMA_NUMBERS[self._commas].fullmatch(cell := cells[at]):
                    if self._commas == "decimal-commas":
                        cells[at] = re.sub(r"[.\s']", "", cell).replace(",", ".")
                    else:
                        cells[at] = cell.replace(",", "")
        return rows

    def _is_left_out(self, row: Row, word: str, doubt: str) -> bool:
        if word not in self._has and f"no-{word}" not in self._has:
            raise two_readings(
                f"{self._name}, line {row.line}",
                f"{row.text.strip()[:40]!r} could be {doubt} or a task",
                {word: "to leave it out", f"no-{word}": "to run it"},
            )
        return word in self._has

    def _cut_comment(self, row: Row) -> None:
        """Cut off a remark that follows an unquoted ` # ` in the last cell, if the user says so."""
        remark = _ENDS_IN_COMMENT.search(row.cells[-1])
        if not remark or row.text.rstrip().endswith('"') or "no-comments" in self._has:
            return
        if "comments" in self._has:
            row.cells[-1] = row.cells[-1][: remark.start()]
        elif len(row.cells) - 1 in self._used:
            raise two_readings(
                f"{self._name}, line {row.line}",
                f"{remark[0].strip()[:40]!r} could be a comment or part of the last cell",
                {"comments": "to leave it out", "no-comments": "to keep it"},
            )

    def _is_left_out_as_totals(self, row: Row) -> bool:
        self._has_totals = True
        return self._is_left_out(row, "totals", "a row of totals")

    def _has_units(self) -> bool:
        if not (self._layout.header_line and self._layout.sample):
            return False
        first, *rest = self._layout.sample
        if looks_like_units(first, rest):
            return self._is_left_out(first, "units", "a row of units")
        return "units" in self._has

    def _is_task(self, row: Row) -> bool:
        """Judge a row that has a `#` or an unusual number of cells, and fit it to the header."""
        layout, width = self._layout, len(self._layout.header)
        if row.is_comment:
            if not self._is_like_a_row(row) or self._is_left_out(row, "comments", "a comment"):
                return False
        elif not fits(layout, row):
            raise misfit(self._name, layout, row)
        elif width > 1 and row.is_like_a_note and self._is_left_out(row, "comments", "a comment"):
            return False
        row.cells[:] = (row.cells + [""] * width)[:width]
        return True

    def _is_like_a_row(self, comment: Row) -> bool:
        layout, first = self._layout, comment.cells[0]
        if not fits(layout, comment):
            return False
        if not re.match(r"#+(\s|$)", first):
            return len(comment.cells) >= min(2, len(layout.header))
        if layout.separator == SPACES:
            return False
        cells = [first.lstrip("# "), *comment.filled[1:]]
        if len(layout.header) == 1:
            return bool(NUMBER.fullmatch(cells[0]))
        return len(cells) == len(layout.header) and not any(
            is_word(cells[at]) for at in number_columns(layout.sample)
        )

    def _note_comma(self, line: int, at: int, cell: str) -> None:
        readings = [word for word, pattern in _COMMA_NUMBERS.items() if pattern.fullmatch(cell)]
        if self._commas in readings:
            self._comma_columns.add(at)
        elif readings and at in self._used:
            effects = {
                "decimal-commas": "to pass 0,5 as 0.5",
                "thousands-commas": "to pass 1,500 as 1500",
            }
            raise two_readings(
                f"{self._name}, line {line}",
                f"{cell} could be a number, which few programs would read as it is written",
                {word: effects[word] for word in readings}
                | {"text-numbers": "to pass it unchanged"},
            )


def _is_summary(last: Row, above: list[Row]) -> bool:
    """Return whether the last row sums up the others. A label that they use too is a value."""
    words = [(at, cell) for at, cell in enumerate(last.cells) if is_word(cell)]
    if not above or any(row.cells[at] == cell for row in above for at, cell in words[:1]):
        return False
    if any(_BEGINS_WITH_TOTAL(cell) for _, cell in words[:1]):
        return True
    if not any(map(NUMBER.fullmatch, last.cells)):
        return False
    if words:
        return len(words) == 1 and bool(_IS_STATISTIC(words[0][1]))
    return not last.cells[0] and all(row.cells[0] for row in above)
