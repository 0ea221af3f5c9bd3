"""Cuts a table's text into rows of cells.

The csv module will not do: it cannot leave comments alone, tell a quoted space from one that only
aligns the columns, or read the quotes that R escapes with a backslash.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from fsdispatch.errors import FarmError
from fsdispatch.inputs.lines import MAX_LINE_BYTES, numbered_blocks

SPACES = " "  # As a separator, it stands for any run of spaces and tabs.
SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", SPACES: "spaces"}
# This matches dates and times too.
NUMBER = re.compile(r"[-+]?[.,]?\d(?:[-\d.,:/\s]*\d)?\.?(?:[eE][-+]?\d+)?")

_RULED_LINE = re.compile(r"(?=[-=#_*+|~,;\s]*+\Z).*?(?:---|===|###|___|\*\*\*)|```\w*\s*\Z")

Line = tuple[int, str]


@dataclass(slots=True)
class Row:
    line: int  # The row starts on this line.
    cells: list[str]
    text: str  # This is its first line.

    @property
    def is_comment(self) -> bool:
        return self.text.lstrip(" ").startswith("#")

    @property
    def is_like_a_note(self) -> bool:
        """Return whether it is one cell of prose, or of cells that something else separates."""
        return not any(self.cells[1:]) and bool(re.search(r"[\s,;]", self.cells[0]))

    @property
    def filled(self) -> list[str]:
        """Return the cells, without the empty ones at the end."""
        cells = self.cells.copy()
        while cells and not cells[-1]:
            cells.pop()
        return cells


def numbered_lines(stream: BinaryIO, name: str) -> Iterator[Line]:
    for first, lines, _ in numbered_blocks(stream, name):
        yield from enumerate([line.decode("utf-8", "surrogateescape") for line in lines], first)


class Splitter:
    """Splits lines into cells, and drops the spaces around each that are outside its quotes."""

    def __init__(self, name: str, separator: str) -> None:
        self._name = name
        self._separator = None if separator == SPACES else separator
        end = r"\s" if separator == SPACES else re.escape(separator)
        padding, after = (r"\s*", r"\s+(?=\S)") if separator == SPACES else (rf"[^\S{end}]*", end)
        self._cell = re.compile(
            rf"""{padding}(?:"((?:[^"]|"")*)"|"((?:\\"|[^"])*)"|([^"\s{end}][^{end}]*|))"""
            rf"(?:[^\S{end}]*({after})|\s*\Z)"
        )
        plain = rf'(?:"(?!\s)[^"{end}]++(?<!\s)"|[^"{end}]*+)'
        self._needs_no_quotes = re.compile(rf"{plain}(?:{end}{plain})*\s*").fullmatch

    def rows(self, lines: Iterable[Line]) -> Iterator[Row]:
        """Yield the rows that are neither empty nor ruled lines."""
        lines, separator, strip = iter(lines), self._separator, str.strip
        for number, text in lines:
            if '"' not in text:
                cells = [*map(strip, text.split(separator))]
                if not text[:1].isalnum() and _RULED_LINE.match(text):
                    continue
            elif self._needs_no_quotes(text):
                cells = [*map(strip, text.replace('"', "").split(separator))]
            elif text.lstrip(" ").startswith("#"):
                try:
                    cells = self._quoted_cells(number, text, iter(()))
                except FarmError:  # A comment's quotes need not be closed.
                    cells = [*map(strip, text.split(separator))]
            else:
                cells = self._quoted_cells(number, text, lines)
            if any(cells):
                yield Row(number, cells, text)

    def _quoted_cells(self, number: int, text: str, more: Iterator[Line]) -> list[str]:
        cells, at = [], 0
        while True:
            match = self._cell.match(text, at)
            if not match:
                text, at = self._up_to_closing_quote(number, text[at:], more), 0
                continue
            if match[3] is not None:
                cells.append(match[3].strip())
            elif match[1] is not None:
                cells.append(match[1].replace('""', '"'))
            else:
                cells.append(match[2].replace('\\"', '"'))
            if match[4] is None:
                return cells
            at = match.end()

    def _up_to_closing_quote(self, number: int, text: str, more: Iterator[Line]) -> str:
        lines, size = [text], len(text)
        if re.fullmatch(r'\s*"(?:[^"]|"")*', text):
            for _, line in more:
                lines.append(line)
                if '"' in line.replace('""', ""):
                    return "\n".join(lines)
                if (size := size + len(line)) > MAX_LINE_BYTES:
                    break
        raise FarmError(
            f"{self._name}, line {number}: a quoted cell does not end where it should. "
            'Close its quote, and write a quote inside a cell as "".'
        )
