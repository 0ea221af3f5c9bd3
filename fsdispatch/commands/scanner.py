"""Reads a command as a shell would, to learn its words and the quotes around each mark."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fsdispatch.commands import code
from fsdispatch.commands.code import Rule
from fsdispatch.errors import FarmError
from fsdispatch.system.shells import KEYWORDS

# Marks are high surrogates, which no decoded text holds, even with surrogateescape.
FIRST_MARK, MAX_MARKS = 0xD800, 1024
MARK = re.compile("[\ud800-\udbff]")

_OPERATOR = re.compile(r";;&?|;&|&&|\|[|&]?|[;&()\n]")
_BRACE_RANGE = re.compile("{[-\\w\ud800-\udbff]+(?:\\.\\.[-\\w\ud800-\udbff]+){1,2}}")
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


class MarkContext:
    """What surrounds a mark, which is the character that stands for a placeholder."""

    def __init__(self, *layers: _Layer, is_pasted: bool = False) -> None:
        self.layers = list(layers)  # The innermost comes first.
        self.is_quoted = bool(layers)
        self.rules: list[Rule] = []  # There is one for each kind of code around the value.
        self.is_pasted = is_pasted  # No quoting works here, so only the rules keep it literal.
        self.in_other_language = False
        self.is_command = False
        self.is_nested = False
        self.takes_one_word = False

    def embed(self, words: str) -> str:
        for layer in self.layers:
            words = layer(words)
        return words


class Word(NamedTuple):
    source: str
    text: str  # It has no quotes, and "_" stands for the output of each substitution.


@dataclass
class Command:
    """One simple command."""

    piped_from: "Command | None" = None
    words: list[Word] = field(default_factory=list)
    inputs: list[Word] = field(default_factory=list)  # These are here-strings and here-documents.


class Token(NamedTuple):
    """A word, a redirection, an operator or a whole `(...)`, by its offsets in the script."""

    start: int
    end: int
    blocks: "list[Block]"  # These are the scripts inside it.


class Block(NamedTuple):
    """The whole script, or the inside of `(...)` or `$(...)`."""

    start: int
    end: int
    tokens: list[Token]


class Scanner:
    """Reads a script closely enough to give its marks a context. It skips escaped marks."""

    def __init__(self, script: str) -> None:
        self.commands: list[Command] = []
        self.blocks: list[Block] = []  # No token holds these. The last is the whole script.
        self._script = script
        self._at = 0
        self._contexts: dict[str, MarkContext] = {}

    def scan(self) -> dict[str, MarkContext]:
        self._commands(closer="")
        return self._contexts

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

    def _commands(self, closer: str) -> None:
        command = Command()
        here_documents: list[tuple[Command, Word]] = []  # Their text begins on the next line.
        open_cases, first, tokens = 0, self._at, list[Token]()
        while closer or self._peek():
            start, outer_blocks = self._at, len(self.blocks)
            if self._take(" ") or self._take("\t") or self._take("\\\n"):
                continue
            if self._peek() == "#":
                self._rest_of_line()
                continue
            if self._take("(("):
                self._arithmetic("(", ")", depth=2)
            elif redirection := _REDIRECTION.match(self._script, self._at):
                self._at = redirection.end()
                while self._take(" "):
                    pass
                target = self._word()
                for mark in self._contexts.keys() & set(target.text):
                    self._contexts[mark].takes_one_word = True
                if redirection[0] in ("<<", "<<-"):
                    here_documents.append((command, target))
                elif redirection[0] == "<<<":
                    command.inputs.append(target)
            elif self._peek() not in ";&|()\n":
                command.words.append(self._word())
                if all(word.source in KEYWORDS for word in command.words[:-1]):
                    open_cases += {"case": 1, "esac": -1}.get(command.words[-1].source, 0)
            else:
                operator = _OPERATOR.match(self._script, self._at)
                separator = "".join(self._next("(") for _ in (operator[0] if operator else ")"))
                self.commands.append(command)
                command = Command(piped_from=command if separator in ("|", "|&") else None)
                if separator == "(":
                    self._commands(closer=")")
                elif separator == closer and not open_cases:
                    self.blocks.append(Block(first, start, tokens))
                    return
                while separator == "\n" and here_documents:
                    self._here_document(*here_documents.pop(0))
            tokens.append(Token(start, self._at, self.blocks[outer_blocks:]))
            del self.blocks[outer_blocks:]
        self.commands.append(command)
        self.blocks.append(Block(first, self._at, tokens))

    def _here_document(self, command: Command, end: Word) -> None:
        if MARK.search(end.source):
            raise FarmError("ends a here-document with a value. Use a fixed word.")
        text = ""
        while self._peek() and (line := self._rest_of_line()).lstrip("\t") != end.text:
            text += line + "\n"
            self._take("\n")
        body = Scanner(text)
        while end.source == end.text and body._peek():  # With no quotes, the shell expands it.
            body._unquotable("here-document")
        for line in text.split("\n"):
            for mark in MARK.findall(line):
                context = self._contexts[mark] = body._contexts.get(
                    mark, MarkContext(is_pasted=True)
                )
                if context.is_pasted:
                    context.rules += code.here_document_rules(end.text, line, mark)
        self.commands += body.commands
        command.inputs.append(Word(text, text))

    def _unquotable(self, opener: str, rule: Rule | None = None, *, quoted: bool = False) -> str:
        """Read a character or substitution of text in which quotes would not protect a value."""
        escaped = self._take("\\")
        character = (not escaped and self._substitution(quoted=quoted)) or self._next(opener)
        if rule and MARK.match(character):
            self._paste(character, rule)
        return character

    def _paste(self, mark: str, rule: Rule) -> None:
        context = self._contexts[mark] = MarkContext(is_pasted=True)
        context.rules, context.takes_one_word = [rule], True

    def _word(self) -> Word:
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
            elif brace_range := _BRACE_RANGE.match(self._script, self._at):
                text, self._at = text + brace_range[0], brace_range.end()
                for mark in MARK.findall(brace_range[0]):  # It is expanded before any variable.
                    self._paste(mark, code.BRACE_RANGE)
            else:
                text += self._substitution(quoted=False) or self._character("word")
        return Word(self._script[start : self._at], text)

    def _character(self, opener: str, *layers: _Layer) -> str:
        character = self._next(opener)
        if MARK.match(character):
            self._contexts[character] = MarkContext(*layers)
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
                rule = code.parameter_rule(self._script[start + 2 : self._at])
                self._unquotable("${", rule, quoted=quoted)
        return "_" if self._at > start else ""

    def _arithmetic(self, opener: str, closer: str, depth: int) -> None:
        start = self._at
        while depth:
            character = self._unquotable(
                opener, code.arithmetic_rule(self._script[start : self._at])
            )
            depth += (character == opener) - (character == closer)

    def _backticks(self, escapable: str) -> None:
        script, after_backslash = "", set()
        while not self._take("`"):
            escaped = self._take("\\")
            character = self._next("`")
            if escaped and character not in escapable:
                script += "\\"
                after_backslash.add(character)
            script += character
        inner = Scanner(script)
        for mark, context in inner.scan().items():
            context.layers.append(_escaping(escapable))
            if mark in after_backslash:
                context.layers.append(_AFTER_BACKSLASH)
            self._contexts[mark] = context
        self.commands += inner.commands
