"""Decides what the braces in a command template stand for. `template` puts the values in."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from fsdispatch.commands.scanner import MarkContext
from fsdispatch.errors import FarmError

NUMBER, SLOT = -1, -2  # These are the positions of `{#}` and `{%}`.
# After a `$`, braces hold a variable's name, unless they have none, as in awk's `${}`.
BRACES = re.compile(r"(?:(?<!\$)|(?=\{[./]*\}))\{(-?\d*=.*?=|[^{}]*)\}", re.DOTALL)
_POSITION = re.compile(r"-?[1-9][0-9]{0,5} *")
LIKE_A_NAME = re.compile(r" *[^\W\d](?:[\w -]|\.\w)*(?:/\.|//|/|\.)?")

# These match GNU parallel's other placeholders, after an optional position. The second kind takes
# text, as ${v%text} does in a shell, and other languages have braces that look the same.
_PARALLEL_FIXED = r"=.*=|##|0?[#%]|/?\.\.\.?|\+/|\+\.{1,3}|\.\s*|/[/.]?"
_PARALLEL_WITH_TEXT = r":-.+|:\d+(?::\d+)?|[#%^]\S.*|,,?[^\d,].*|/[^\s,][^,]*/[^,]*"
_PARALLEL_NAMES = r"0\d*|slot|host|sshlogin|hgrp|agrp|uniq|choose_k"


def _without_extension(path: str) -> str:
    return os.path.splitext(path)[0]


def _base_name(path: str) -> str:
    return os.path.basename(path.rstrip("/")) or path


MODIFIERS: dict[str, Callable[[str], str]] = {
    "": str,
    "/.": lambda path: _without_extension(_base_name(path)),
    "//": lambda path: os.path.dirname(path.rstrip("/") or path) or ".",
    "/": _base_name,
    ".": _without_extension,
}


class Field(NamedTuple):
    position: int  # This is an index into the values, or NUMBER or SLOT.
    modifier: str


class Vocabulary(Protocol):
    """Knows the placeholders of one kind of template, and explains mistakes in them."""

    subject: str  # Messages call the template this.
    appends_values: bool  # A template with no placeholder gets `{}` at its end.
    has_arrays: bool  # The command's runner defines `Invocation.arrays`.

    def fields(self, inside: str) -> list[Field] | None:
        """Return the fields in braces: none for an unknown placeholder, and None for no such."""

    def why_unknown(self, braces: str) -> str: ...

    def why_several(self, count: int) -> str:
        """Explain that a placeholder has `count` values where only one fits."""


class Columns:
    """Knows the placeholders of `--command`, for a table's `names` or inputs of `width` values."""

    subject = "--command"
    has_arrays = False

    def __init__(self, names: Sequence[str] = (), width: int = 1) -> None:
        self._names = names
        self.width = len(names) or width
        self.appends_values = bool(self.width)  # The command of --pipe gets none.

    def fields(self, inside: str) -> list[Field] | None:
        if inside in ("#", "%"):
            return [Field(NUMBER if inside == "#" else SLOT, "")]
        if inside in MODIFIERS:
            return [Field(position, inside) for position in range(self.width)]
        for name, modifier in readings(inside):
            matches = positions_of(name, self._names)
            if len(matches) > 1:
                choices = " or ".join(f"{{{n + 1}}}" for n in matches)
                raise FarmError(
                    f"{{{name}}} in --command fits {len(matches)} columns of the table. "
                    f"Rename one, or write {choices}."
                )
            if matches:
                return [Field(matches[0], modifier)]
            if _POSITION.fullmatch(name):
                if abs(number := int(name)) > self.width:
                    return []
                return [Field(number - 1 if number > 0 else self.width + number, modifier)]
        is_mistyped = self._names and LIKE_A_NAME.fullmatch(inside)
        return [] if is_mistyped or self._is_from_parallel(inside) else None

    def _is_from_parallel(self, inside: str) -> bool:
        columns = "".join(f"|(?i:{re.escape(name)})" for name in self._names if name)
        edits = f"(?:{_PARALLEL_FIXED}|{_PARALLEL_WITH_TEXT})"
        pattern = rf"(?:-?\d*{columns}){edits}|{_PARALLEL_NAMES}"
        return bool(re.fullmatch(pattern, inside, re.DOTALL))

    def why_unknown(self, braces: str) -> str:
        if self._is_from_parallel(braces[1:-1]):
            return (
                "fsdispatch does not have that placeholder of GNU parallel. Use {}, {.}, {/}, "
                "{//}, {/.}, {#} or {%}, or edit the value in the shell, as in "
                'v={}; echo "${v%%.*}".'
            )
        if not self.width:
            return "with --pipe a task gets its chunk on standard input, and has only {#} and {%}."
        if _POSITION.match(braces[1:]):
            values = "1 value" if self.width == 1 else f"{self.width} values"
            return f"each input has only {values}. Use a lower number."
        names = ", ".join(f"{{{name}}}" for name in self._names if name)
        return f"the inputs have no such column. Use one of {names}."

    def why_several(self, count: int) -> str:
        return f"each input has {count} values. Name them singly, as in {{1}}-{{2}}."


def has_another_meaning(braces: str, context: MarkContext, before: str) -> bool:
    """Return whether braces that look like an unknown placeholder belong to some other code.

    `before` is the command up to them.
    """
    in_code = context.in_other_language
    inside = braces[1:-1]
    if re.fullmatch(rf"-?\d*(?:{_PARALLEL_FIXED})", inside, re.DOTALL):
        return False
    if "," in inside and not context.is_quoted:  # The shell expands them, as in a{,.bak}.
        return not re.match(r"-?\d*(,,|[^\w,])", inside)
    if inside.isdigit():  # It may be a count in a regular expression, or a format field.
        return before.endswith(("]", ")", r"\d", r"\w")) or (in_code and inside[0] == "0")
    if inside == "print" or before.endswith(("%", "@")):  # These are for awk, curl and git.
        return True
    if context.is_quoted and re.fullmatch(r"%[\d.]*[sdfg]", inside):  # It is a format of printf.
        return True
    if any(rule.is_in_string for rule in context.rules) and re.match(r"\d*([#%^/]|:-)", inside):
        return False
    return in_code and not _POSITION.fullmatch(inside)


def columns_named(command: str, header: Sequence[str]) -> set[int]:
    """Return the columns that the command's braces name. A number is a position, and names none."""
    names = (name for inside in BRACES.findall(command) for name, _ in readings(inside))
    return {
        at for name in names if not _POSITION.fullmatch(name) for at in positions_of(name, header)
    }


def columns_used(command: str, header: Sequence[str]) -> set[int]:
    """Return the columns that the command may be given. With no placeholder, that is all."""
    fields = map(Columns(header).fields, BRACES.findall(command))
    used = {field.position for each in fields for field in each or ()}
    return used or set(range(len(header)))


def readings(inside: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split the text between braces into a name and a modifier."""
    return ((inside.removesuffix(end), end) for end in MODIFIERS if inside.endswith(end))


def positions_of(name: str, names: Sequence[str]) -> list[int]:
    """Find the exact matches, or else those that differ only in case, spaces or a leading `#`."""
    wanted = name.strip().casefold()
    if not wanted:
        return []
    exact = [n for n, each in enumerate(names) if each == name]
    return exact or [
        n for n, each in enumerate(names) if each.lstrip("#").strip().casefold() == wanted
    ]
