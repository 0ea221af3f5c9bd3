"""Works out from a table's first lines what separates its columns, and where its header is."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, takewhile, tee
from typing import NamedTuple

from fsdispatch.commands.placeholders import columns_named
from fsdispatch.errors import FarmError
from fsdispatch.inputs.lines import NotText
from fsdispatch.inputs.table_rows import NUMBER, SEPARATORS, SPACES, Line, Row, Splitter

_SAMPLE_ROWS = 50
_MAX_TITLE_ROWS = 10
_SEPARATOR_LINE = re.compile(r'"?sep=([^\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_NO_NUMBER = re.compile(r"|-|n/?a|nan|none|null|[-+]?inf(inity)?|#\S+", re.IGNORECASE)
_FILE_NAME = re.compile(r"[./]\w")
_SETTING = re.compile("auto|default|true|false|off|all|full|unlimited", re.IGNORECASE)
_COLUMN_NAME = re.compile(
    r"(?<![a-z])(id|(file)?name|file|path|sample|subject|label|seed|model|method|param(eter)?|value"
    r"|dose|rate|size|date)s?$",
    re.IGNORECASE,
)
_AMOUNT = re.compile(rf"[<>=≤≥~≈$€£ ]*{NUMBER.pattern}\s*([%*€]|±.*)?")
_UNIT = re.compile(r"\[.+\]|\(.+\)|%|°\w|[a-zµμ]{1,4}/[a-zµμ]{1,3}[23²³]?", re.IGNORECASE)
_NO_UNIT = frozenset({"", "-", "unit", "units"})  # A row of units has these below the rows' names.
_ONE_COLUMN = "\0"  # No line holds this separator.


class Layout(NamedTuple):
    separator: str
    header: list[str]
    header_line: int  # The rows are below it. It is 0 in a table with no header.
    sample: list[Row]  # These are the first rows, without comments.
    may_be_a_row: bool = False  # Nothing but its place says that the header is one.


def two_readings(where: str, doubt: str, choices: dict[str, str]) -> FarmError:
    remedies = ", or ".join(f"--table-has {word} {effect}" for word, effect in choices.items())
    return FarmError(f"{where}: {doubt}. Add {remedies}.")


def misfit(name: str, layout: Layout, row: Row) -> FarmError:
    count, line = len(row.cells), layout.header_line or layout.sample[0].line
    return FarmError(
        f"{name}, line {row.line} has {count} cell{'s' * (count > 1)}, but line {line} has "
        f"{len(layout.header)}. Give each row one cell for each column, and put quotes around "
        f"cells that hold {SEPARATORS.get(layout.separator, layout.separator)}."
        + " If each line is one value, add --table-has one-column."
        * (len(layout.header) == 1)
    )


def fits(layout: Layout, row: Row) -> bool:
    """Return whether a row fits. It may lack its last cells, unless spaces separate them."""
    width = len(layout.header)
    return len(row.cells) == width if layout.separator == SPACES else not any(row.cells[width:])


def number_columns(rows: list[Row]) -> list[int]:
    return [at for at, cells in enumerate(_columns(rows)) if _are_numbers(cells)]


def _are_numbers(cells: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells)) and not any(map(is_word, cells))


def is_word(cell: str) -> bool:
    """Return whether a cell is neither a number nor a sign that one is missing."""
    return not (NUMBER.fullmatch(cell) or _NO_NUMBER.fullmatch(cell))


def looks_like_units(first: Row, rest: list[Row]) -> bool:
    """Return whether the first row has no amount where others do, or is marked as units are."""
    if any(map(_AMOUNT.fullmatch, first.cells)):
        return False
    for at, (cell, cells) in enumerate(zip(first.cells, _columns(rest), strict=False)):
        amounts = [each for each in cells if _AMOUNT.fullmatch(each)]
        words = [each for each in cells if is_word(each) and each not in amounts]
        if amounts and len(amounts) >= len(words) and (is_word(cell) or first.cells[0] in _NO_UNIT):
            return True
        if at == 0 and cell.lower() in _NO_UNIT and _NO_UNIT.isdisjoint(cells):
            return True
        if _UNIT.fullmatch(cell) and is_word(cell) and not re.search("[][(%°/]", "".join(cells)):
            return True
    return False


def find_layout(
    name: str, lines: Iterator[Line], has: Collection[str], command: str
) -> tuple[Layout, Iterator[Line]]:
    """Return the layout, and the lines again from the start."""
    separators = [separator for separator, word in SEPARATORS.items() if word in has]
    separators += [_ONE_COLUMN] * ("one-column" in has)
    first = next(lines, (1, ""))
    if declaration := _SEPARATOR_LINE.fullmatch(first[1]):
        separators = separators or [declaration[1]]
    else:
        lines = chain([first], lines)
    lines, *copies = tee(lines, 2 + len(SEPARATORS))
    finder = _Finder(name, has, command)
    layout = finder.choose(separators or list(SEPARATORS), copies)
    if layout.may_be_a_row and "header" not in has and not _looks_like_a_header(layout):
        raise two_readings(
            f"{name}, line {layout.header_line}",
            "the command names none of its cells, so it could be the header or the first row",
            {"header": "if it names the columns", "no-header": "if it is a task"},
        )
    return layout, lines


class _Finder:
    """Reads the first rows with each separator, guided by --table-has and the command."""

    def __init__(self, name: str, has: Collection[str], command: str) -> None:
        self._name, self._has, self._command = name, has, command

    def choose(self, separators: list[str], copies: list[Iterator[Line]]) -> Layout:
        """Try each separator on the first rows, and take the one that makes a regular table."""
        layouts: list[Layout] = []
        complaints: list[tuple[int, int, FarmError]] = []
        is_given = len(separators) == 1
        for separator, lines in zip(separators, copies, strict=False):
            rows: list[Row] = []
            layout = None
            try:
                rows.extend(_first_rows(Splitter(self._name, separator).rows(lines)))
                layout = self._with(separator, rows)
                if is_given or self._has_several_columns(layout, rows):
                    layouts.append(self._checked(layout))
            except FarmError as complaint:
                if is_given or isinstance(complaint, NotText):
                    raise
                first_row = next((row for row in rows if not row.is_comment), None)
                header = layout.header if layout else first_row.cells if first_row else []
                named = self._named(header)
                # Spaces and quoted cells upset separators that the table does not use.
                if named or (first_row and separator != SPACES):
                    complaints.append((named, len(header), complaint))
        named, _, likeliest = max(complaints, key=lambda each: each[:2], default=(0, 0, None))
        if likeliest and all(self._named(layout.header) < named for layout in layouts):
            raise likeliest
        if not layouts:
            separator = "\t" if self._name.lower().endswith(".tsv") else ","
            layout = self.choose([separator], copies[-1:])
            texts = [" ".join(layout.header), *(row.cells[0] for row in layout.sample)]
            if all(" " in text for text in texts) and not self._named(layout.header):
                raise self._spaces_or_one_column(layout)
            return layout
        layout = self._best(layouts)
        if layout.separator == SPACES and not is_given and self._is_one_column(layout):
            return self.choose([_ONE_COLUMN], copies[-1:])
        return layout

    def _named(self, header: list[str]) -> int:
        return len(columns_named(self._command, header))

    def _best(self, layouts: list[Layout]) -> Layout:
        def merit(layout: Layout) -> tuple[int, bool, bool, int, bool, bool]:
            return (
                self._named(layout.header),
                layout.separator != SPACES,
                not any(row.is_like_a_note for row in layout.sample),
                -(layout.header_line or layout.sample[0].line),
                all(len(row.cells) >= len(layout.header) for row in layout.sample),
                layout.separator == "\t" and self._name.lower().endswith(".tsv"),
            )

        best = [layout for layout in layouts if merit(layout) == max(map(merit, layouts))]
        if len(best) > 1:
            words = [SEPARATORS[layout.separator] for layout in best]
            raise two_readings(
                f"{self._name}, line {best[0].header_line or best[0].sample[0].line}",
                f"the columns could be separated by {' or '.join(words)}",
                {word: f"for {word}" for word in words},
            )
        return best[0]

    def _has_several_columns(self, layout: Layout, rows: list[Row]) -> bool:
        if layout.separator != SPACES:
            return len(layout.header) > 1
        # Spaces do not separate the columns of a header that has another separator between names.
        text = next(row.text for row in rows if row.line >= layout.header_line)
        by_tabs = text.strip().split("\t")
        has_other = len(by_tabs) > 1 and any(" " in cell.strip("# ") for cell in by_tabs)
        has_other = has_other or (bool(re.search(r"[,;]", text)) and text[0] not in '#"')
        return len(layout.header) > 1 and not has_other

    def _is_one_column(self, layout: Layout) -> bool:
        """Return whether what looks like a table of words is one column of names with spaces."""
        if all(layout.header) and self._named([" ".join(layout.header)]):
            return True
        is_aligned = any(re.search(r'"|\t|\S  +\S', row.text) for row in layout.sample)
        if self._named(layout.header) or is_aligned or number_columns(layout.sample):
            return False
        raise self._spaces_or_one_column(layout)

    def _spaces_or_one_column(self, layout: Layout) -> FarmError:
        return two_readings(
            f"{self._name}, line {layout.header_line or layout.sample[0].line}",
            "spaces could separate the columns, or be part of the cells",
            {"spaces": "if they separate columns", "one-column": "if each line is one value"},
        )

    def _checked(self, layout: Layout) -> Layout:
        for row in layout.sample:
            if not fits(layout, row):
                raise misfit(self._name, layout, row)
        return layout

    def _with(self, separator: str, all_rows: list[Row]) -> Layout:
        """Return the layout that the table has if this is its separator."""
        rows = [row for row in all_rows if not row.is_comment]
        if "no-comments" in self._has and ("no-header" in self._has or not rows):
            rows = all_rows
        if not rows:
            raise FarmError(f"{self._name} is empty. Give it a header, then a row for each task.")
        if "no-header" in self._has:
            width = max(len(row.filled) for row in rows)
            return Layout(separator, [str(n + 1) for n in range(width)], 0, rows)
        comments = takewhile(lambda row: row.line < rows[0].line, all_rows)
        if layout := self._header_in_comments(separator, list(comments), rows):
            return layout
        if self._has_row_names(separator, rows[0], rows[1:]):
            return Layout(separator, ["", *rows[0].cells], rows[0].line, rows[1:])
        at = self._below_titles(separator, rows)
        header = rows[at].filled
        body = [row for row in rows[at + 1 :] if row.cells != header or len(header) == 1]
        has_gaps = not all(rows[at].cells[1 : len(body[0].filled)]) if body else False
        names_follow = body and not self._named(header) and self._named(body[0].cells)
        if names_follow or (has_gaps and [_has_number(row) for row in body[:2]] == [False, True]):
            raise FarmError(
                f"{self._name}: the header seems to take two rows, from line {rows[at].line}. "
                "Keep one header row, with a name for every column."
            )
        return Layout(separator, header, rows[at].line, body, not self._named(header))

    def _header_in_comments(
        self, separator: str, comments: list[Row], rows: list[Row]
    ) -> Layout | None:
        """Find a header that has a `#` before it, as numpy and many formats of biology write."""
        layouts = []
        for comment in reversed(comments):
            # savetxt takes the header as one text, whose names may be separated in another way.
            for names in comment.filled, re.split(r"[,;\s]+", comment.text.lstrip("#").strip()):
                layout = Layout(separator, names, comment.line, rows)
                is_as_wide = max(len(row.cells) for row in rows) >= len(names)
                if is_as_wide and all(fits(layout, row) for row in rows):
                    layouts.append(layout)
        best = max(layouts, key=lambda layout: self._named(layout.header), default=None)
        if best and self._named(best.header) > self._named(rows[0].cells):
            return best
        if not best or self._named(rows[0].cells) or "header" in self._has:
            return None
        # Whether or not such a comment names the columns, every row below it is a task.
        is_words = not any(map(NUMBER.fullmatch, (name.lstrip("#") for name in best.header)))
        return best if is_words and (_has_number(rows[0]) or _looks_like_a_header(best)) else None

    def _has_row_names(self, separator: str, header: Row, body: list[Row]) -> bool:
        """Return whether the rows begin with names that the header leaves out, as R's do."""
        if "row-names" in self._has:
            return True
        is_one_wider = all(len(row.cells) == len(header.cells) + 1 for row in body)
        if not (is_one_wider and any(row.cells[-1] for row in body)):
            return False
        names = [row.cells[0] for row in body]
        if all(row.text.startswith('"') for row in [header, *body]):
            return header.text.count('"') == 2 * len(header.cells) > 2 or names[0].isdigit()
        if separator == "\t" and names == [str(n + 1) for n in range(len(body))]:
            return True
        is_set_apart = body[0].line > header.line + 1
        if len(header.cells) > 1 and len(set(names)) == len(names) and not is_set_apart:
            raise FarmError(
                f"{self._name}, line {body[0].line}: each row has one cell more than the header. "
                "If the first is the row's name, as R writes it, add --table-has row-names. If "
                f"cells hold {SEPARATORS.get(separator, separator)}, put quotes around them."
            )
        return False

    def _below_titles(self, separator: str, rows: list[Row]) -> int:
        """Return the index of the header among the rows."""
        top = rows[: _MAX_TITLE_ROWS + 1]
        if self._named(rows[0].cells):
            return 0
        for at in range(1, len(top)):
            if top[at].line > top[at - 1].line + 1 and self._named(top[at].cells):
                return at
        at = next((at for at, row in enumerate(top) if len(row.filled) > 1), 0)
        if at and not (self._named(top[at].cells) or _follows_title(*rows[at - 1 : at + 2])):
            raise FarmError(
                f"{self._name}: line {rows[0].line} could be a title or the header of one column, "
                f"since line {top[at].line} has {len(top[at].filled)} cells. Delete the title, or "
                "add --table-has one-column if each line is one value."
            )
        return at


def _first_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """Yield the rows of the sample, and all the comments before and among them."""
    count = 0
    for row in rows:
        yield row
        if (count := count + (not row.is_comment)) == _SAMPLE_ROWS:
            return


def _has_number(row: Row) -> bool:
    return any(map(NUMBER.fullmatch, row.cells))


def _follows_title(title: Row, header: Row, first_row: Row | None = None) -> bool:
    if not first_row or _has_number(header):
        return False
    is_set_apart, is_padded = header.line > title.line + 1, len(title.cells) > 2
    return is_set_apart or is_padded or _has_number(first_row)


def _columns(rows: list[Row]) -> list[list[str]]:
    width = max((len(row.cells) for row in rows), default=0)
    return [[row.cells[at] for row in rows if at < len(row.cells)] for at in range(width)]


def _looks_like_a_header(layout: Layout) -> bool:
    """Return whether the header is so unlike the rows that it cannot be one of them.

    One word above numbers is not enough, since `ridge,auto` may stand above `lasso,0.1`.
    """
    differs = []
    for name, cells in zip(layout.header, _columns(layout.sample), strict=False):
        if name := name.lstrip("# "):
            holds_files = any(cells) and all(_FILE_NAME.search(cell) for cell in cells if cell)
            is_value = not is_word(name) or _SETTING.fullmatch(name) or name in cells
            if is_value or (holds_files and not _are_numbers(cells) and _FILE_NAME.search(name)):
                return False
            differs.append(holds_files or _are_numbers(cells))
    if any(map(_COLUMN_NAME.search, layout.header)):
        return any(differs)
    return len(layout.header) > 1 and bool(differs) and all(differs)
