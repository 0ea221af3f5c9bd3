"""Streams a list of shell commands. Each ends where a shell would end it, and comments are none."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import BinaryIO

from fsdispatch.errors import FarmError
from fsdispatch.inputs.lines import MAX_LINE_BYTES, in_batches, numbered_blocks
from fsdispatch.system.shells import HAS_POSIX_SHELL

_SCHEDULERS = {
    "Slurm": rb"SBATCH\b",
    "PBS": rb"PBS\b",
    "Grid Engine": rb"\$(?=\s*-)",
    "LSF": rb"BSUB\b",
    "HyperQueue": rb"HQ\b",
    "disBatch": rb"(?i:DISBATCH)\b",
    "swarm": rb"SWARM\b",
    "Flux": rb"(?i:FLUX):| flux:(?= -)",
    "LoadLeveler": rb" ?@(?= *(?:\w+ *=|queue\b))",
    "a batch system": rb"(?:MSUB|QSUB|OAR|PJM|COBALT|CONDOR|BB|DW)\b",
}
DIRECTIVE = re.compile(rb"\s*#(?:%b)" % b"|".join(b"(%b)" % each for each in _SCHEDULERS.values()))

_ONLY_SETS_UP = re.compile(rb"\n((?:cd|export|module load|conda activate) [^\n;&|<>`(\\]*)(?=\n)")

_CLOSERS = {b"if": b"fi", b"case": b"esac", b"{": b"}"} | dict.fromkeys(
    [b"for", b"select", b"while", b"until"], b"done"
)
_BEFORE_A_COMMAND = frozenset(b"if then elif else while until do ! { time coproc".split())

# Most lines are plainly one whole command each, and this finds a run of those in one call.
_KEYWORD = rb"[ \t]*+(?:%b)\s" % b"|".join(sorted({*_CLOSERS, *_BEFORE_A_COMMAND, b"function"}))
_TEXT = rb"""[^\n\\'"`#(){<;&|]++|(?<!\$)'[^'\n]*+'|"(?:[^\n\\"`({]++|\{\w++\})*"|\{\w*+\}|\\\S"""
_WHOLE_LINES = re.compile(
    rb"""(?> (?!%(keyword)b) (?: %(text)b | <(?!<) | ;(?!%(keyword)b)
        | [&|]++(?![ \t]*+\n|%(keyword)b) | \((?![ \t]*+\)|%(keyword)b)(?:%(text)b)+\) )* \n
    ){1,1000}"""
    % {b"keyword": _KEYWORD, b"text": _TEXT},
    re.VERBOSE,
)
_SYNTAX = [bytes([byte]) for byte in b"""\\'"`#({<;&|"""]
_KEYWORD_LINE = re.compile(rb"\n" + _KEYWORD)
_SUBSTITUTION = rb"\\.?|`|\$\(\(?|\$\{"
_QUOTE = rb"""\$?'|\""""
# What matters between each opener and its closer. Anywhere else, commands are being read.
_INSIDE = {
    b"'": (b"'", re.compile(rb"'")),
    b"$'": (b"'", re.compile(rb"\\.|'")),
    b"`": (b"`", re.compile(rb"\\.?|`")),
    b'"': (b'"', re.compile(_SUBSTITUTION + b'|"')),
    b"${": (b"}", re.compile(_SUBSTITUTION + b"|}|" + _QUOTE)),
    b"((": (b")", re.compile(rb"[()]|" + _SUBSTITUTION)),
}
_IN_COMMANDS = re.compile(
    rb"""<<<|<<-?[ \t]*+(?P<end>(?:[^\s;&|()<>'"]|'[^']*'|"[^"]*")++)|%b|%b|\$\[[^]]*\]|\(\(|\(\s*\)
    |[<>]\(|&&|\|[|&]?|[<>][&|]?|[;&()]|[ \t]++|(?:[^ \t;&|()<>\\'"`$]|\$(?![({'\[]))++"""
    % (_SUBSTITUTION, _QUOTE),
    re.VERBOSE,
)


def read_commands(stream: BinaryIO, name: str) -> Iterator[list[bytes]]:
    """Yield batches of commands as they arrive."""
    for batch in _batches(stream, name):
        for match in _ONLY_SETS_UP.finditer(b"\n".join([b"", *batch, b""])):
            if match[1] in batch:  # Otherwise it is one line of a longer command.
                raise FarmError(
                    f"{name}: `{match[1].strip().decode(errors='replace')[:60]}` would have no "
                    "effect on the other lines, because each runs in a shell of its own. Put it "
                    "before each of them with &&, or do it before you start fsdispatch."
                )
        yield batch


def _batches(stream: BinaryIO, name: str) -> Iterator[list[bytes]]:
    command: _Command | None = None
    for first, lines, as_read in numbered_blocks(stream, name):
        if command is None and _has_no_syntax(as_read):
            yield from in_batches(list(filter(bytes.strip, lines)))
            continue
        block, commands = b"\n".join(lines) + b"\n", list[bytes]()
        at = offset = 0
        while at < len(lines):
            if command is None and (whole := _WHOLE_LINES.match(block, offset)):
                count = whole[0].count(b"\n")
                commands += filter(bytes.strip, lines[at : at + count])
                at, offset = at + count, whole.end()
                continue
            line = lines[at]
            if command is None and line.lstrip().startswith(b"#"):
                _refuse_a_directive(line, f"{name}, line {first + at}")
            elif not HAS_POSIX_SHELL:  # To cmd.exe, a final backslash ends a path.
                commands.append(line)
            else:
                command = command or _Command(f"{name}, line {first + at}")
                if command.ends_with(line):
                    commands += filter(bytes.strip, [command.text])
                    command = None
            at, offset = at + 1, offset + len(line) + 1
        yield from in_batches(commands)
    if command and (text := command.at_end_of_list()).strip():
        yield [text]


def _has_no_syntax(block: bytes) -> bool:
    """Searching for single bytes is many times as fast as following the lines."""
    if any(each in block for each in (*_SYNTAX, b"\r", BOM_UTF8[:1])):
        return False
    return not _KEYWORD_LINE.search(b"\n" + block + b"\n")


def _refuse_a_directive(comment: bytes, where: str) -> None:
    if match := DIRECTIVE.match(comment):
        tool = list(_SCHEDULERS)[(match.lastindex or 0) - 1]
        raise FarmError(
            f"{where}: {match[0].strip().decode()} is a directive for {tool}, which fsdispatch "
            "would not obey. Delete the line. Ask for resources with --cpus, --memory and "
            "--timeout, and put commands that must wait for others in a second job with --after."
        )


class _Command:
    """Takes lines until no quote, block, here-document or operator is left open."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._text = bytearray()
        self._open: list[bytes] = []  # Quotes, brackets and keywords, with the innermost last.
        self._here_documents: list[tuple[bytes, bool]] = []  # Each end, and if tabs may precede it.
        self._in_here_document = False
        self._operator = b""  # One that still lacks the command after it.
        self._at_command = True
        self._in_word = False
        self._previous_word = b""
        self._quote_began_word = False

    @property
    def text(self) -> bytes:
        return bytes(self._text.removesuffix(b"\n"))

    def ends_with(self, line: bytes) -> bool:
        """Add a line, and say whether the command is now whole."""
        if len(self._text) + len(line) > MAX_LINE_BYTES:
            raise FarmError(
                f"{self._where} begins a command that is longer than the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB. Close what it leaves open, or move it to a script."
            )
        if self._in_here_document:
            end, strips_tabs = self._here_documents[0]
            if (line.lstrip(b"\t") if strips_tabs else line) == end:
                del self._here_documents[0]
        elif self._read(line):
            self._text += line[:-1]
            return False
        self._text += line + b"\n"
        inside = self._open[-1] if self._open else b""
        # Two lines with an apostrophe each, as in O'Brien, must not become one command.
        if inside == b"`" or (inside in (b"'", b'"') and not self._quote_began_word):
            raise self._unfinished(inside)
        if inside not in _INSIDE:
            self._at_command, self._in_word = True, False
            self._in_here_document = bool(self._here_documents)
        return not (self._open or self._here_documents or self._operator)

    def at_end_of_list(self) -> bytes:
        """As in a shell, a backslash on the last line continues the command with nothing."""
        unclosed = [*self._open, *(b"<<" + end for end, _ in self._here_documents), self._operator]
        if unclosed[0]:
            raise self._unfinished(unclosed[0])
        return self.text

    def _unfinished(self, opener: bytes) -> FarmError:
        return FarmError(
            f"{self._where} begins a command whose {opener.decode(errors='replace')} is left "
            "open. Finish the command, or put a backslash before that if it is plain text."
        )

    def _read(self, line: bytes) -> bool:
        """Follow one line, and say whether a backslash continues it."""
        at = 0
        while True:
            closer, pattern = _INSIDE.get(
                self._open[-1] if self._open else b"", (b"", _IN_COMMANDS)
            )
            if not (match := pattern.search(line, at)):
                return False
            token, at = match[0], match.end()
            if token == b"\\":
                return True
            if token == closer:
                self._open.pop()
            elif closer:
                self._enter(b"((" if token == b"(" else token, in_arithmetic=token == b"(")
            elif token.startswith(b"#") and not self._in_word:
                return False
            elif token[:1] == b"\\" and not (self._in_word or line[match.start() + 1 :].strip()):
                raise FarmError(
                    f"{self._where} begins a command with a space after a final backslash. "
                    "Delete the space to continue the line, or write ' ' for a space."
                )
            else:
                self._follow(match, line)

    def _enter(self, token: bytes, *, in_arithmetic: bool = False) -> None:
        if token.endswith(b"(("):
            self._open += [b"(("] * (1 if in_arithmetic else 2)
        elif token in _INSIDE:
            self._open.append(token)
        elif token.endswith(b"("):
            self._open.append(token)
            self._at_command, self._in_word = True, False

    def _follow(self, match: re.Match[bytes], line: bytes) -> None:
        """Note what a token means among commands."""
        token, was_in_word = match[0], self._in_word
        self._in_word = token[0] not in b" \t;&|()<>"
        if token.isspace():
            return
        goes_on = token in (b"&&", b"||", b"|", b"|&") or (token[:1], token[-1:]) == (b"(", b")")
        self._operator = token if goes_on and not (was_in_word and _is_array(match, line)) else b""
        was_at_command, self._at_command = self._at_command, token[0] in b";&|()"
        if match["end"]:
            self._here_documents.append(
                (re.sub(rb"""['"\\]""", b"", match["end"]), b"<<-" in token)
            )
        elif token == b")":
            if self._open and self._open[-1].endswith(b"("):
                self._in_word = self._open.pop() != b"("
                self._at_command = not self._in_word
        elif token in _INSIDE or token.endswith(b"("):
            before = line[: match.start()][-3:]
            self._quote_began_word = not was_in_word or bool(re.search(rb"=$|^ -\w$", before))
            self._enter(token)
            self._at_command &= not _is_array(match, line)
        elif (
            was_at_command and not was_in_word and line[match.end() : match.end() + 1] in b" \t;()"
        ):
            self._keyword(token, is_pattern=line.startswith(b")", match.end()))

    def _keyword(self, word: bytes, *, is_pattern: bool) -> None:
        if self._open and word == _CLOSERS.get(self._open[-1]):
            self._open.pop()
            self._at_command = True
        elif word in _CLOSERS and not is_pattern:
            self._open.append(word)
        self._at_command |= word in _BEFORE_A_COMMAND or b"function" in (word, self._previous_word)
        self._previous_word = word


def _is_array(match: re.Match[bytes], line: bytes) -> bool:
    return line.endswith(b"=", 0, match.start()) and match[0].startswith(b"(")
