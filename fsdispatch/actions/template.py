"""Command templates, in which a value is always one literal argument.

A template is compiled once. Each placeholder becomes a one-character mark, and `_Scanner` reads
the text as a shell would, to learn which quotes, backticks and nested shells surround each mark.
A simple command then has its values put straight into its arguments. Anything else becomes a fixed
script that refers to environment variables, so no shell ever parses a value.
"""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fsdispatch.actions.scripts import POSIX_SHELLS, WINDOWS
from fsdispatch.actions.shell import KEYWORDS, Invocation, direct_words, line_invocation, word_set
from fsdispatch.errors import FarmError

# Marks are high surrogates, which no decoded text holds, even with surrogateescape.
_FIRST_MARK, _MAX_MARKS = 0xD800, 1024
_MARK = re.compile("[\ud800-\udbff]")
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
            return place.embed(" ".join(map(_single_quoted, words)))

        return _MARK.sub(literal, self._marked)

    def _texts(self, values: Sequence[str], number: int) -> list[str]:
        return [
            str(number) if position == _NUMBER else modify(values[position])
            for position, modify in self._getters
        ]

    def _locate(self, text: str) -> None:
        """Find the placeholders in the text, and where each one stands."""
        self._braces.clear()
        marked = _BRACES.sub(self._mark, text)
        places = {mark: _Place() for mark in self._braces} if WINDOWS else _Scanner(marked).scan()
        self._places: dict[str, _Place] = {}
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
        if len(self._braces) == _MAX_MARKS:
            raise FarmError(f"--command has over {_MAX_MARKS} placeholders. Move it to a script.")
        mark = chr(_FIRST_MARK + len(self._braces))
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

    def _refuse_if_mistyped(self, text: str, place: "_Place", before: str) -> None:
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

        def slots(mark: re.Match[str]) -> str:
            fields = self._braces[mark[0]].fields
            return "\0".join(f"{{{self._fields.index(field)}}}" for field in fields)

        escaped = "\0".join(words).replace("{", "{{").replace("}", "}}")
        return _MARK.sub(slots, escaped).split("\0")

    def _compile_script(self) -> Invocation:
        if WINDOWS:
            raise FarmError(
                "This --command needs cmd.exe, which cannot keep a value literal. "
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

        return line_invocation(_MARK.sub(reference, self._marked))


def _refuse_if_unsafe(braces: _Braces, place: "_Place") -> None:
    is_harmless = braces.fields[0].position == _NUMBER and place.hazard == _ARITHMETIC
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


# Places that no quoting makes safe, each with its remedy.
_Hazard = tuple[str, str]
_ARITHMETIC = "in shell arithmetic", "Use $(expr {} + 1) to compute, or [ {} -gt 1 ] to compare."
_EVAL = "in text that the shell evaluates again", "Write the command without eval, trap or alias."
_PARAMETER = "inside ${...}", 'Set a variable first, as in v={}; echo "${OTHER:-$v}".'
_HERE_DOCUMENT = "in a here-document", "Pipe it in, as in printf '%s\\n' {} | program."
_EXPANDED_EARLY = "in a substitution that becomes a shell's code", "Put that code in single quotes."
_FOREIGN_SHELL = (
    "in code for a shell that would not receive it",
    """Pass it as an argument, as in sh -c 'program "$1"' sh {}.""",
)
_REMOTE_SHELL = (
    "in a command that ssh hands to a remote shell",
    "Pipe it in, as in printf '%s\\0' {} | ssh HOST xargs -0 program.",
)

_SHELLS = POSIX_SHELLS | {"$SHELL", "${SHELL}", "$BASH"}
_FOREIGN_SHELLS = word_set("csh tcsh fish pwsh su runuser flock script")
_DROP_VARIABLES = word_set("sudo doas docker podman kubectl -i --cleanenv")
_BRACE_LANGUAGES = word_set("awk gawk mawk nawk jq yq sed")
_COMPARISONS = word_set("-eq -ne -lt -le -gt -ge")
_ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=", re.DOTALL)
_REDIRECTION = re.compile(r"<<<|<<-?|&>>?|[<>][>&|]?")


# A layer turns shell words into text that has their meaning one level further out.
_Layer = Callable[[str], str]


def _single_quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _between(closer: str, opener: str) -> _Layer:
    return lambda words: closer + words + opener


def _escaping(characters: str) -> _Layer:
    return lambda words: "".join("\\" + c if c in characters else c for c in words)


_AFTER_BACKSLASH = _between("\\", "")


class _Place:
    """Where a mark stands in a script."""

    def __init__(self, *layers: _Layer) -> None:
        self.layers = list(layers)  # innermost first
        self.hazard: _Hazard | None = None
        self.in_arithmetic = False
        self.in_other_language = False
        self.is_command = False
        self.is_nested = False
        self.takes_one_word = False

    def embed(self, words: str) -> str:
        for layer in self.layers:
            words = layer(words)
        return words


class _Word(NamedTuple):
    source: str
    text: str  # without quotes, and with "_" for the output of each substitution


class _Scanner:
    """Reads a script closely enough to place its marks. Escaped and commented ones get no place."""

    def __init__(self, script: str) -> None:
        self._script = script
        self._at = 0
        self._places: dict[str, _Place] = {}

    def scan(self) -> dict[str, _Place]:
        self._commands(closer="")
        return self._places

    def _take(self, expected: str) -> bool:
        found = self._script.startswith(expected, self._at)
        self._at += len(expected) * found
        return found

    def _peek(self) -> str:
        return self._script[self._at : self._at + 1]

    def _next(self, opener: str) -> str:
        character = self._peek()
        if not character:
            raise FarmError(f"--command has a {opener} that is never closed. Close it.")
        self._at += 1
        return character

    def _rest_of_line(self) -> str:
        line = self._script[self._at :].partition("\n")[0]
        self._at += len(line)
        return line

    def _endanger(self, text: str, hazard: _Hazard) -> None:
        for mark in _MARK.findall(text):
            self._places.setdefault(mark, _Place()).hazard = hazard

    def _limit_to_one_word(self, word: _Word) -> None:
        for place in self._places_in(word.text):
            place.takes_one_word = True

    def _commands(self, closer: str) -> None:
        words: list[_Word] = []
        here_document_ends: list[str] = []
        open_cases = 0
        while closer or self._peek():
            if self._take(" ") or self._take("\t") or self._take("\\\n"):
                continue
            if self._peek() == "#":
                self._rest_of_line()
            elif self._take("(("):
                self._arithmetic("(", ")", depth=2)
            elif redirection := _REDIRECTION.match(self._script, self._at):
                self._at = redirection.end()
                while self._take(" "):
                    pass
                target = self._word()
                self._limit_to_one_word(target)
                if redirection[0] in ("<<", "<<-"):
                    self._endanger(target.source, _HERE_DOCUMENT)
                    here_document_ends.append(target.text)
            elif self._peek() not in ";&|()\n":
                words.append(self._word())
                if all(word.source in KEYWORDS for word in words[:-1]):
                    open_cases += {"case": 1, "esac": -1}.get(words[-1].source, 0)
            else:
                separator = self._next("(")
                self._inspect(words)
                words = []
                if separator == "(":
                    self._commands(closer=")")
                elif separator == closer and not open_cases:
                    return
                while separator == "\n" and here_document_ends:
                    self._here_document(here_document_ends.pop(0))
        self._inspect(words)

    def _here_document(self, end: str) -> None:
        while self._peek():
            line = self._rest_of_line()
            self._take("\n")
            self._endanger(line, _HERE_DOCUMENT)
            if line.lstrip("\t") == end:
                return

    def _word(self) -> _Word:
        start, text = self._at, ""
        while self._peek() not in " \t\n;&|()<>":
            if self._take("\\"):
                text += self._next("final backslash").strip("\n")
            elif self._take("'"):
                text += self._single_quotes()
            elif self._take("$'"):
                text += self._escaping_quotes("$'", escapable="\\'")
            elif self._take('"'):
                text += self._escaping_quotes('"', escapable='\\"$`')
            else:
                text += self._substitution(quoted=False) or self._character("word")
        return _Word(self._script[start : self._at], text)

    def _character(self, opener: str, *layers: _Layer) -> str:
        character = self._next(opener)
        if _MARK.match(character):
            self._places[character] = _Place(*layers)
        return character

    def _single_quotes(self) -> str:
        text = ""
        while not self._take("'"):
            text += self._character("'", _between("'", "'"))
        return text

    def _escaping_quotes(self, opener: str, escapable: str) -> str:
        closer, text = opener[-1], ""
        leave_quotes = _between(closer, opener)
        while not self._take(closer):
            if self._take("\\"):
                character = self._character(opener, leave_quotes, _AFTER_BACKSLASH)
                text += character if character in escapable else "\\" + character
            else:
                output = self._substitution(quoted=True) if closer == '"' else ""
                text += output or self._character(opener, leave_quotes)
        return text

    def _substitution(self, *, quoted: bool) -> str:
        """Read a substitution, if one starts here, and return a stand-in for its output."""
        start = self._at
        if self._take("$(("):
            self._arithmetic("(", ")", depth=2)
        elif self._take("$["):
            self._arithmetic("[", "]", depth=1)
        elif self._take("$("):
            self._commands(closer=")")
        elif self._take("`"):
            self._backticks(escapable='\\`$"' if quoted else "\\`$")
        elif self._take("${"):
            while not self._take("}"):
                self._take("\\")
                _ = self._substitution(quoted=quoted) or self._next("${")
            self._endanger(self._script[start : self._at], _PARAMETER)
        return "_" if self._at > start else ""

    def _arithmetic(self, opener: str, closer: str, depth: int) -> None:
        start = self._at
        while depth:
            character = self._substitution(quoted=False) or self._next(opener)
            depth += (character == opener) - (character == closer)
        source = self._script[start : self._at]
        self._endanger(source, _ARITHMETIC)
        for mark in _MARK.findall(source):
            self._places[mark].in_arithmetic = not self._places[mark].layers

    def _backticks(self, escapable: str) -> None:
        script, after_backslash = "", set()
        while not self._take("`"):
            escaped = self._take("\\")
            character = self._next("`")
            if escaped and character not in escapable:
                script += "\\"
                after_backslash.add(character)
            script += character
        for mark, place in _Scanner(script).scan().items():
            place.layers.append(_escaping(escapable))
            if mark in after_backslash:
                place.layers.append(_AFTER_BACKSLASH)
            self._places[mark] = place

    def _inspect(self, words: list[_Word]) -> None:
        """Note what one simple command does with the marks in its words."""
        while words and (words[0].source in KEYWORDS or _ASSIGNMENT.match(words[0].source)):
            assignment = _ASSIGNMENT.match(words[0].source)
            self._limit_to_one_word(words[0])
            self._endanger((assignment and assignment[1]) or "", _ARITHMETIC)
            words = words[1:]
        while len(words) > 1 and words[0].text in ("command", "builtin"):
            words = words[1:]
        if not words:
            return
        for place in self._places_in(words[0].text):
            place.is_command = True
        names = ["$SHELL" if "${SHELL" in w.source else w.text.rpartition("/")[2] for w in words]
        arguments = " ".join(word.source for word in words[1:])
        if names[0] in ("eval", "trap", "alias"):
            self._endanger(arguments, _EVAL)
        elif names[0] == "let":
            self._endanger(arguments, _ARITHMETIC)
        elif names[0] not in ("[", "test", "echo", "printf", "grep"):
            self._inspect_arguments(words, names)

    def _inspect_arguments(self, words: list[_Word], names: list[str]) -> None:
        for n, name in enumerate(names):
            rest = words[n + 1 :]
            if name in _COMPARISONS and n and rest and "[[" in self._script:
                self._endanger(words[n - 1].source + rest[0].source, _ARITHMETIC)
            elif name == "ssh" and not any(word.text.startswith("-") for word in words[:n]):
                remote = " ".join(word.source for word in _ssh_command(rest))
                if not _MARK.fullmatch(remote.strip("'\"")):
                    self._endanger(remote, _REMOTE_SHELL)
            elif name in _SHELLS and (code := _shell_code(rest)):
                self._nested_shell(code, reachable=_DROP_VARIABLES.isdisjoint(names[:n]))
                return
            elif name in _FOREIGN_SHELLS and n == 0 and "-c" in names[:-1]:
                self._nested_shell(words[names.index("-c") + 1], reachable=False)
                return
            elif name in _BRACE_LANGUAGES:
                self._other_language(rest)
            elif re.fullmatch(r"python[\d.]*|perl|ruby|node|Rscript|julia", name) and rest:
                self._other_language(rest[1:2] if re.fullmatch(r"-\w*[ce]", rest[0].text) else [])

    def _other_language(self, words: list[_Word]) -> None:
        for word in words:
            if word.source.startswith(("'", '"')):
                for place in self._places_in(word.text):
                    place.in_other_language = True

    def _nested_shell(self, code: _Word, *, reachable: bool) -> None:
        # In `sh -c {}` the value is the code, as the user asked, and is still one argument.
        if _MARK.fullmatch(code.text) or not _MARK.search(code.source):
            return
        inner_places = _Scanner(code.text).scan() if reachable else {}
        for mark in _MARK.findall(code.source):
            if mark not in self._places:
                continue
            if not reachable:
                self._endanger(mark, _FOREIGN_SHELL)
            elif mark not in code.text:
                self._endanger(mark, _EXPANDED_EARLY)
            elif inner := inner_places.get(mark):
                inner.layers += [_single_quoted, *self._places[mark].layers]
                inner.is_nested = True
                self._places[mark] = inner
            else:
                del self._places[mark]

    def _places_in(self, text: str) -> list[_Place]:
        return [self._places[mark] for mark in _MARK.findall(text) if mark in self._places]


def _shell_code(arguments: list[_Word]) -> _Word | None:
    """The argument that a shell runs because of -c."""
    has_c = takes_value = False
    for word in arguments:
        if takes_value:
            takes_value = False
        elif not word.text.startswith(("-", "+")):
            return word if has_c else None
        elif not word.text.startswith("--"):
            has_c = has_c or "c" in word.text
            takes_value = "o" in word.text.lower()
    return None


def _ssh_command(arguments: list[_Word]) -> list[_Word]:
    """The arguments after ssh's options and host."""
    at = 0
    while at < len(arguments) and arguments[at].text.startswith("-"):
        takes_value = re.fullmatch(r"-[46AaCfNnqTtvXx]*[BbcDEeFIiJLlmOopQRSWw]", arguments[at].text)
        at += 2 if takes_value else 1
    return arguments[at + 1 :]
