"""Command templates, in which a value is always one literal argument.

A template is compiled once. Each placeholder becomes a one-character mark, and `Scanner` reads
the text as a shell would, to learn which quotes, backticks and nested shells surround each mark.
A simple command then has its values put straight into its arguments. Anything else becomes a fixed
script that refers to environment variables, so no shell ever parses a value.
"""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fsdispatch.actions.scanner import (
    ARITHMETIC,
    FIRST_MARK,
    MARK,
    MAX_MARKS,
    Place,
    Scanner,
    single_quoted,
)
from fsdispatch.actions.scripts import POSIX_SHELLS, WINDOWS, program_name
from fsdispatch.actions.shell import Invocation, direct_words, line_invocation
from fsdispatch.errors import FarmError

_NUMBER = -1

_BRACES = re.compile(r"(?<!\$)\{([^{}]*)\}")
_LIKE_A_COLUMN = re.compile(r" *[^\W\d](?:[\w -]|\.\w)*(?:/\.|//|/|\.)?")
_PLAIN_VALUE = re.compile(r"[\w./-]+")


def _without_extension(path: str) -> str:
    return os.path.splitext(path)[0]


def _base_name(path: str) -> str:
    return os.path.basename(path.rstrip("/")) or path


_MODIFIERS: dict[str, Callable[[str], str]] = {
    "": str,
    "/.": lambda path: _without_extension(_base_name(path)),
    "//": lambda path: os.path.dirname(path.rstrip("/") or path) or ".",
    "/": _base_name,
    ".": _without_extension,
}


class _Field(NamedTuple):
    position: int  # among the input's values, or _NUMBER
    modifier: str


class _Braces(NamedTuple):
    text: str
    fields: list[_Field]  # empty if the braces name a value that does not exist


class Template:
    """`columns` is a table's header, and `width` the number of values in each input."""

    def __init__(self, text: str, columns: Sequence[str] = (), width: int = 1) -> None:
        if not text.strip():
            raise FarmError("--command is empty. Give a command, as in --command 'gzip -k {}'.")
        self._columns = list(columns)
        self._width = len(columns) or width
        self._braces: dict[str, _Braces] = {}
        self._locate(text)
        if not self._places:
            self._append_values(text)
        self._fields = list(
            dict.fromkeys(field for mark in self._places for field in self._braces[mark].fields)
        )
        self.uses_number: bool = _Field(_NUMBER, "") in self._fields
        self._getters = [(field.position, _MODIFIERS[field.modifier]) for field in self._fields]
        self._variables = [f"FSDISPATCH_VALUE_{n + 1}" for n in range(len(self._fields))]
        self._argument_formats = self._compile_arguments()
        if not self._argument_formats:
            self._script = self._compile_script()

    def fill(self, values: Sequence[str], number: int) -> Invocation:
        texts = self._texts(values, number)
        if self._argument_formats:
            argv = [argument.format(*texts) for argument in self._argument_formats]
            return Invocation(argv, {}, argv[0])
        variables = dict(zip(self._variables, texts, strict=True))
        return Invocation(list(self._script.argv), variables, self._script.program)

    def preview(self, values: Sequence[str], number: int) -> str:
        """A line that does the same as the task when pasted into a shell."""
        if self._argument_formats:
            return shlex.join(self.fill(values, number).argv)
        texts = dict(zip(self._fields, self._texts(values, number), strict=True))

        def literal(mark: re.Match[str]) -> str:
            words = [texts[field] for field in self._braces[mark[0]].fields]
            before, after = self._marked[: mark.start()], self._marked[mark.end() :]
            would_merge = re.search(r"[$~]\w*$|\.\.$", before) or after.startswith(("<", ">"))
            is_plain = len(words) == 1 and _PLAIN_VALUE.fullmatch(words[0])
            place = self._places[mark[0]]
            if place.in_arithmetic or (is_plain and not would_merge):
                return words[0]
            return place.embed(" ".join(map(single_quoted, words)))

        return MARK.sub(literal, self._marked)

    def _texts(self, values: Sequence[str], number: int) -> list[str]:
        return [
            str(number) if position == _NUMBER else modify(values[position])
            for position, modify in self._getters
        ]

    def _locate(self, text: str) -> None:
        """Find the placeholders in the text, and where each one stands."""
        self._braces.clear()
        marked = _BRACES.sub(self._mark, text)
        places = {mark: Place() for mark in self._braces} if WINDOWS else Scanner(marked).scan()
        self._places: dict[str, Place] = {}
        for mark, braces in self._braces.items():
            place = places.get(mark)
            if place and braces.fields:
                _refuse_if_unsafe(braces, place)
                self._places[mark] = place
                continue
            if place:
                self._refuse_if_mistyped(braces.text, place, marked.partition(mark)[0])
            marked = marked.replace(mark, braces.text)
        self._marked = marked

    def _append_values(self, text: str) -> None:
        self._locate(text.rstrip() + " {}")
        if not self._places or any(place.is_command for place in self._places.values()):
            raise FarmError(
                "--command has no placeholder, and an argument cannot be added at its end. "
                "Write {} where the value belongs."
            )

    def _mark(self, match: re.Match[str]) -> str:
        fields = self._fields_named(match[1])
        if fields is None:
            return match[0]
        if len(self._braces) == MAX_MARKS:
            raise FarmError(f"--command has over {MAX_MARKS} placeholders. Move it to a script.")
        mark = chr(FIRST_MARK + len(self._braces))
        self._braces[mark] = _Braces(match[0], fields)
        return mark

    def _fields_named(self, inside: str) -> list[_Field] | None:
        """What the text between braces stands for; None if it is nothing like a placeholder."""
        if inside == "#":
            return [_Field(_NUMBER, "")]
        if inside in _MODIFIERS:
            return [_Field(position, inside) for position in range(self._width)]
        for modifier in filter(inside.endswith, _MODIFIERS):
            name = inside.removesuffix(modifier)
            if (position := self._column_position(name)) is not None:
                return [_Field(position, modifier)]
            if re.fullmatch(r"[1-9][0-9]{0,5}", name):
                return [_Field(int(name) - 1, modifier)] if int(name) <= self._width else []
        return [] if self._columns and _LIKE_A_COLUMN.fullmatch(inside) else None

    def _column_position(self, name: str) -> int | None:
        if not name.strip():
            return None
        for key in (str, lambda text: text.strip().casefold()):
            matches = [n for n, column in enumerate(self._columns) if key(column) == key(name)]
            if len(matches) > 1:
                choices = " or ".join(f"{{{n + 1}}}" for n in matches)
                raise FarmError(
                    f"{{{name}}} in --command fits {len(matches)} columns of the table. "
                    f"Rename one, or write {choices}."
                )
            if matches:
                return matches[0]
        return None

    def _refuse_if_mistyped(self, text: str, place: Place, before: str) -> None:
        as_text = f"For literal braces, break them up with empty quotes: {{''{text[1:]}."
        if text[1].isdigit():
            is_regex_count = before.endswith(("]", ")", r"\d", r"\w"))
            if not is_regex_count:
                values = "1 value" if self._width == 1 else f"{self._width} values"
                raise FarmError(
                    f"--command uses {text}, but each input has only {values}. "
                    f"Use a lower number. {as_text}"
                )
        elif not (place.in_other_language or text == "{print}" or before.endswith(("%", "@"))):
            columns = ", ".join(f"{{{column}}}" for column in self._columns if column)
            raise FarmError(
                f"--command uses {text}, but the table has no such column. "
                f"Use one of {columns}. {as_text}"
            )

    def _compile_arguments(self) -> list[str]:
        """A format string for each argument, or none if the values must travel as variables."""
        words = direct_words(self._marked)
        if not words or any(place.is_nested for place in self._places.values()):
            return []
        if WINDOWS and _reaches_a_shell(words):
            return []

        def slots(mark: re.Match[str]) -> str:
            fields = self._braces[mark[0]].fields
            return "\0".join(f"{{{self._fields.index(field)}}}" for field in fields)

        escaped = "\0".join(words).replace("{", "{{").replace("}", "}}")
        return MARK.sub(slots, escaped).split("\0")

    def _compile_script(self) -> Invocation:
        if WINDOWS:
            raise FarmError(
                "This --command needs a shell, and on Windows none can keep a value literal. "
                "Move the command to a script, and use --command 'python script.py {}'."
            )
        # With `?`, a nested shell that lost the variables stops, and never runs with empty values.
        references = {
            field: f"${{{name}?}}"
            for field, name in zip(self._fields, self._variables, strict=True)
        }

        def reference(mark: re.Match[str]) -> str:
            place = self._places[mark[0]]
            quote = "" if place.in_arithmetic else '"'
            fields = self._braces[mark[0]].fields
            return place.embed(" ".join(quote + references[field] + quote for field in fields))

        return line_invocation(MARK.sub(reference, self._marked))


def _reaches_a_shell(words: list[str]) -> bool:
    """Whether a shell among these words would take one of the later ones as its code."""
    for position, word in enumerate(words):
        program, rest = program_name(word), words[position + 1 :]
        first = next((n for n, each in enumerate(rest) if MARK.search(each)), None)
        if first is None:
            break
        options = [each.lower() for each in rest[:first]]
        is_code = any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in options)
        if (
            program in ("cmd", "ssh", "wsl")
            or (program in ("powershell", "pwsh") and "-file" not in options)
            or (program in POSIX_SHELLS and is_code)
        ):
            return True
    return False


def _refuse_if_unsafe(braces: _Braces, place: Place) -> None:
    is_harmless = braces.fields[0].position == _NUMBER and place.hazard == ARITHMETIC
    if place.hazard and not is_harmless:
        where, remedy = place.hazard
        raise FarmError(
            f"--command has {braces.text} {where}, where a value cannot be kept literal. "
            + remedy.replace("{}", braces.text)
        )
    if place.takes_one_word and len(braces.fields) > 1:
        raise FarmError(
            f"--command has {braces.text} in a redirection or assignment, which takes one word, "
            f"but each input has {len(braces.fields)} values. Name them singly, as in {{1}}-{{2}}."
        )
