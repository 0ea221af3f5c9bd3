"""Reads a command as a shell would, to learn its words and the quotes around each mark."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fsdispatch.commands import rules
from fsdispatch.commands.rules import Rule
from fsdispatch.errors import FarmError
from fsdispatch.system.shells import KEYWORDS

# Marks are high surrogates, which no decoded text holds, even with surrogateescape.
FIRST_MARK, MAX_MARKS = 0xD800, 1024
MARK = re.compile("[\ud800-\udbff]")

_OPERATOR = re.compile(r";;&?|;&|&&|\|[|&]?|[;&()\n]")
_BRACE_RANGE = re.compile("{[-\\w\ud800-\udbff]+(?:\\.\\.[-\\w\ud800-\udbff]+){1,2}}")
_REDIRECTION = re.compile(r"(?:<<<|<<-?|&>>?|[<>][>&|]?)[ \t]*")
_SPACE_OR_COMMENT = re.compile(r"[ \t]+|\\\n|#.*")
_UP_TO_BACKTICK = re.compile(r"(?:[^`\\]|\\.?)*", re.DOTALL)
_DOLLAR_AND_MARK = re.compile(rf"\${MARK.pattern}")
_QUOTE = re.compile(r"""\$'|['"]""")
_ESCAPABLE = {"'": "", "$'": "\\'", '"': '\\"$`'}  # A backslash escapes these in each quote.

# A layer turns shell words into text that has their meaning one level further out.
_Layer = Callable[[str], str]


def single_quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _between(closer: str, opener: str) -> _Layer:
    return lambda words: closer + words + opener


_AFTER_BACKSLASH = _between("\\", "")


@dataclass
class MarkContext:
    """Describes what surrounds a mark, which is the character that stands for a placeholder."""

    layers: list[_Layer] = field(default_factory=list)  # The innermost comes first.
    rules: list[Rule] = field(default_factory=list)  # Each kind of code around it has one.
    is_quoted: bool = False
    is_pasted: bool = False  # No quoting works here, so only the rules keep the value literal.
    takes_one_word: bool = False
    in_other_language: bool = False
    is_command: bool = False
    is_nested: bool = False

    def embed(self, words: str) -> str:
        for layer in self.layers:
            words = layer(words)
        return words


class Word(NamedTuple):
    source: str
    text: str  # It has no quotes, and "_" stands for the output of each substitution.


@dataclass
class Command:
    """Holds the words of one simple command, and the text that it is given to read."""

    piped_from: "Command | None" = None
    words: list[Word] = field(default_factory=list)
    inputs: list[Word] = field(default_factory=list)  # These are here-strings and here-documents.


class Token(NamedTuple):
    """Locates a word, a redirection, an operator or a whole `(...)` in the script."""

    start: int
    end: int
    blocks: "list[Block]"  # These are the scripts inside it.


class Block(NamedTuple):
    """Locates the whole script, or the inside of `(...)` or `$(...)`."""

    start: int
    end: int
    tokens: list[Token]


class Scanner:
    """Reads a script closely enough to give its marks a context. It skips escaped marks."""

    def __init__(self, script: str) -> None:
        self.contexts: dict[str, MarkContext] = {}
        self.commands: list[Command] = []
        self.blocks: list[Block] = []  # No token holds these. The last is the whole script.
        self._script, self._at = script, 0
        self._commands(closer="")

    def _take(self, expected: str) -> bool:
        found = self._script.startswith(expected, self._at)
        self._at += len(expected) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        """Read the text that the pattern matches here, if there is any."""
        match = pattern.match(self._script, self._at)
        return match[0] if match and self._take(match[0]) else ""

    def _peek(self) -> str:
        return self._script[self._at : self._at + 1]

    def _next(self, opener: str, *layers: _Layer) -> str:
        """Read a character. If it is a mark, these layers are around it."""
        if not (character := self._peek()):
            raise FarmError(f"has a {opener} that is never closed. Close it.")
        if MARK.match(character):
            self.contexts[character] = MarkContext(list(layers), is_quoted=bool(layers))
        self._at += 1
        return character

    def _commands(self, closer: str) -> None:
        command = Command()
        here_documents: list[tuple[Command, Word]] = []  # Their text begins on the next line.
        open_cases, first, tokens = 0, self._at, list[Token]()
        while closer or self._peek():
            start, outer_blocks = self._at, len(self.blocks)
            if self._match(_SPACE_OR_COMMENT):
                continue
            if self._take("(("):
                self._arithmetic("(", ")", depth=2)
            elif redirection := self._match(_REDIRECTION).strip():
                target = self._word()
                for mark in self.contexts.keys() & set(target.text):
                    self.contexts[mark].takes_one_word = True
                if redirection in ("<<", "<<-"):
                    here_documents.append((command, target))
                elif redirection == "<<<":
                    command.inputs.append(target)
            elif self._peek() not in ";&|()\n":
                command.words.append(self._word())
                if all(word.source in KEYWORDS for word in command.words[:-1]):
                    open_cases += {"case": 1, "esac": -1}.get(command.words[-1].source, 0)
            else:
                operator = self._match(_OPERATOR) or self._next("(")
                self.commands.append(command)
                command = Command(piped_from=command if operator in ("|", "|&") else None)
                if operator == "(":
                    self._commands(closer=")")
                elif operator == closer and not open_cases:
                    self.blocks.append(Block(first, start, tokens))
                    return
                while operator == "\n" and here_documents:
                    self._here_document(*here_documents.pop(0))
            tokens.append(Token(start, self._at, self.blocks[outer_blocks:]))
            del self.blocks[outer_blocks:]
        self.commands.append(command)
        self.blocks.append(Block(first, self._at, tokens))

    def _here_document(self, command: Command, end: Word) -> None:
        if MARK.search(end.source):
            raise FarmError("ends a here-document with a value. Use a fixed word.")
        start, last_line = self._at, re.compile(rf"^\t*{re.escape(end.text)}$\n?|\Z", re.M)
        stop, after = next(last_line.finditer(self._script, start)).span()
        text, blocks = self._script[start:stop], len(self.blocks)
        while end.source == end.text and self._at < stop:  # With no quotes, the shell expands it.
            self._unquotable("here-document")
        self._at = after
        del self.blocks[blocks:]
        for line in text.split("\n"):
            for mark in MARK.findall(line):
                context = self.contexts.setdefault(mark, MarkContext(is_pasted=True))
                if context.is_pasted:
                    before, _, rest = line.lstrip("\t").partition(mark)
                    context.rules.append(rules.in_here_document(end.text, before, rest))
        command.inputs.append(Word(text, text))

    def _unquotable(self, opener: str, rule: Rule | None = None, *, quoted: bool = False) -> str:
        """Read a character or substitution of text in which quotes would not protect a value."""
        escaped = self._take("\\")
        character = (not escaped and self._substitution(quoted=quoted)) or self._next(opener)
        self._paste(character, rule)
        return character

    def _paste(self, text: str, rule: Rule | None) -> None:
        for mark in MARK.findall(text):
            self.contexts[mark] = MarkContext(
                rules=[rule] if rule else [], is_pasted=True, takes_one_word=bool(rule)
            )

    def _word(self) -> Word:
        start, text = self._at, ""
        while self._peek() not in " \t\n;&|()<>":
            if self._take("\\"):
                text += (character := self._next("final backslash")).strip("\n")
                self.contexts.pop(character, None)
            elif quote := self._match(_QUOTE):
                text += self._quoted(quote)
            elif brace_range := self._match(_BRACE_RANGE):  # It is expanded before any variable.
                text += brace_range
                self._paste(brace_range, rules.IN_BRACE_RANGE)
            else:
                text += self._substitution(quoted=False) or self._next("word")
        return Word(self._script[start : self._at], text)

    def _quoted(self, opener: str) -> str:
        closer, escapable, text = opener[-1], _ESCAPABLE[opener], ""
        leave_quotes = _between(closer, opener)
        while not self._take(closer):
            if escapable and self._take("\\"):
                character = self._next(opener, leave_quotes, _AFTER_BACKSLASH)
                text += character if character in escapable else "\\" + character
            else:
                output = self._substitution(quoted=True) if closer == '"' else ""
                text += output or self._next(opener, leave_quotes)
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
                rule = rules.in_parameter(self._script[start + 2 : self._at])
                self._unquotable("${", rule, quoted=quoted)
        elif not self._take("$$") and self._match(_DOLLAR_AND_MARK):
            raise FarmError("has a $ right before a placeholder. Drop it, or write \\$ to keep it.")
        return "_" if self._at > start else ""

    def _arithmetic(self, opener: str, closer: str, depth: int) -> None:
        start = self._at
        while depth:
            rule = rules.in_arithmetic(self._script[start : self._at])
            character = self._unquotable(opener, rule)
            depth += (character == opener) - (character == closer)

    def _backticks(self, escapable: str) -> None:
        text = self._match(_UP_TO_BACKTICK)
        self._next("`")
        inner = Scanner(re.sub(rf"\\([{re.escape(escapable)}])", r"\1", text))
        for mark, context in inner.contexts.items():
            context.layers.append(partial(re.sub, f"[{re.escape(escapable)}]", r"\\\g<0>"))
            if re.search(rf"(?<!\\)(\\\\)*\\{mark}", text):
                context.layers.append(_AFTER_BACKSLASH)
        self.contexts |= inner.contexts
        self.commands += inner.commands
