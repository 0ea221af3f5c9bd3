"""Reads a command as a shell would, to learn which quotes and nested shells surround each mark."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fsdispatch.actions.scripts import POSIX_SHELLS
from fsdispatch.actions.shell import KEYWORDS, word_set
from fsdispatch.errors import FarmError

# Marks are high surrogates, which no decoded text holds, even with surrogateescape.
FIRST_MARK, MAX_MARKS = 0xD800, 1024
MARK = re.compile("[\ud800-\udbff]")

# Places that no quoting makes safe, each with its remedy.
_Hazard = tuple[str, str]
ARITHMETIC = "in shell arithmetic", "Use $(expr {} + 1) to compute, or [ {} -gt 1 ] to compare."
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


def single_quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _between(closer: str, opener: str) -> _Layer:
    return lambda words: closer + words + opener


def _escaping(characters: str) -> _Layer:
    return lambda words: "".join("\\" + c if c in characters else c for c in words)


_AFTER_BACKSLASH = _between("\\", "")


class Place:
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


class Scanner:
    """Reads a script closely enough to place its marks. Escaped and commented ones get no place."""

    def __init__(self, script: str) -> None:
        self._script = script
        self._at = 0
        self._places: dict[str, Place] = {}

    def scan(self) -> dict[str, Place]:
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
            raise FarmError(f"has a {opener} that is never closed. Close it.")
        self._at += 1
        return character

    def _rest_of_line(self) -> str:
        line = self._script[self._at :].partition("\n")[0]
        self._at += len(line)
        return line

    def _endanger(self, text: str, hazard: _Hazard) -> None:
        for mark in MARK.findall(text):
            self._places.setdefault(mark, Place()).hazard = hazard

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
        if MARK.match(character):
            self._places[character] = Place(*layers)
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
        self._endanger(source, ARITHMETIC)
        for mark in MARK.findall(source):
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
        for mark, place in Scanner(script).scan().items():
            place.layers.append(_escaping(escapable))
            if mark in after_backslash:
                place.layers.append(_AFTER_BACKSLASH)
            self._places[mark] = place

    def _inspect(self, words: list[_Word]) -> None:
        """Note what one simple command does with the marks in its words."""
        while words and (words[0].source in KEYWORDS or _ASSIGNMENT.match(words[0].source)):
            assignment = _ASSIGNMENT.match(words[0].source)
            self._limit_to_one_word(words[0])
            self._endanger((assignment and assignment[1]) or "", ARITHMETIC)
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
            self._endanger(arguments, ARITHMETIC)
        elif names[0] not in ("[", "test", "echo", "printf", "grep"):
            self._inspect_arguments(words, names)

    def _inspect_arguments(self, words: list[_Word], names: list[str]) -> None:
        for n, name in enumerate(names):
            rest = words[n + 1 :]
            if name in _COMPARISONS and n and rest and "[[" in self._script:
                self._endanger(words[n - 1].source + rest[0].source, ARITHMETIC)
            elif name == "ssh" and not any(word.text.startswith("-") for word in words[:n]):
                remote = " ".join(word.source for word in _ssh_command(rest))
                if not MARK.fullmatch(remote.strip("'\"")):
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
        if MARK.fullmatch(code.text) or not MARK.search(code.source):
            return
        inner_places = Scanner(code.text).scan() if reachable else {}
        for mark in MARK.findall(code.source):
            if mark not in self._places:
                continue
            if not reachable:
                self._endanger(mark, _FOREIGN_SHELL)
            elif mark not in code.text:
                self._endanger(mark, _EXPANDED_EARLY)
            elif inner := inner_places.get(mark):
                inner.layers += [single_quoted, *self._places[mark].layers]
                inner.is_nested = True
                self._places[mark] = inner
            else:
                del self._places[mark]

    def _places_in(self, text: str) -> list[Place]:
        return [self._places[mark] for mark in MARK.findall(text) if mark in self._places]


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
