"""What the braces in a command template stand for. `template` puts the values in safely."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from fsdispatch.errors import FarmError

NUMBER = -1  # The position of `{#}`.
LIKE_A_NAME = re.compile(r" *[^\W\d](?:[\w -]|\.\w)*(?:/\.|//|/|\.)?")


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
    position: int  # Among the values that fill the template, or NUMBER.
    modifier: str


class Vocabulary(Protocol):
    """The placeholders of one kind of template, and its words for a mistake in them."""

    subject: str  # What messages call the template.
    appends_values: bool  # A template with no placeholder gets `{}` at its end.

    def fields(self, inside: str) -> list[Field] | None:
        """For the text between braces. Empty for an unknown placeholder, and None for no such."""

    def why_unknown(self, braces: str) -> str: ...

    def why_several(self, count: int) -> str:
        """For a placeholder of `count` values where only one fits."""


class Columns:
    """For `--command`. `names` is a table's header, and `width` the values in each input."""

    subject = "--command"
    appends_values = True

    def __init__(self, names: Sequence[str] = (), width: int = 1) -> None:
        self._names = names
        self._width = len(names) or width

    def fields(self, inside: str) -> list[Field] | None:
        if inside == "#":
            return [Field(NUMBER, "")]
        if inside in MODIFIERS:
            return [Field(position, inside) for position in range(self._width)]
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
            if re.fullmatch(r"[1-9][0-9]{0,5}", name):
                return [Field(int(name) - 1, modifier)] if int(name) <= self._width else []
        return [] if self._names and LIKE_A_NAME.fullmatch(inside) else None

    def why_unknown(self, braces: str) -> str:
        if braces[1].isdigit():
            values = "1 value" if self._width == 1 else f"{self._width} values"
            return f"each input has only {values}. Use a lower number."
        names = ", ".join(f"{{{name}}}" for name in self._names if name)
        return f"the table has no such column. Use one of {names}."

    def why_several(self, count: int) -> str:
        return f"each input has {count} values. Name them singly, as in {{1}}-{{2}}."


def readings(inside: str) -> Iterator[tuple[str, str]]:
    """Each way to split the text between braces into a name and a modifier."""
    return ((inside.removesuffix(end), end) for end in MODIFIERS if inside.endswith(end))


def positions_of(name: str, names: Sequence[str]) -> list[int]:
    """Of the exact matches, else of those that differ only in case and in spaces around them."""
    wanted = name.strip().casefold()
    if not wanted:
        return []
    exact = [n for n, each in enumerate(names) if each == name]
    return exact or [n for n, each in enumerate(names) if each.strip().casefold() == wanted]
