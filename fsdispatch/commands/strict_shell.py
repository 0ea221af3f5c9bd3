"""Rewrites a shell script so that it fails when any command in it fails.

`set -e` does most of that. It misses the early parts of a pipe, substitutions and background jobs.
`set -o pipefail` is no remedy, because it also fails `sort | head`, whose reader only stopped
early. So a `cat` goes between each two parts of a pipe. SIGPIPE kills it exactly when its reader
left input unread, and that excuses the part before it, however that program reports a closed pipe.

A pipe is left as it is if the script checks it itself, with `set -o pipefail` or `PIPESTATUS`.
"""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile, takewhile

from fsdispatch.commands.scanner import Block, Scanner, Token
from fsdispatch.commands.shell import Invocation
from fsdispatch.system.shells import shell_arguments, word_set

# This names the file to which the script, its substitutions and its background jobs add a record
# if they fail. It holds the exit code, the last pipe checked, and the command. The script's own
# parts are written as `@START:END@`, because bash knows only their rewritten text.
FAILURE_FILE_VARIABLE = "FSDISPATCH_FAILURE_FILE"
_FAILURE_FILE = "failures"

# The preamble is one line, so that bash's messages give the user's own line numbers.
_PREAMBLE = (
    "set -e; shopt -s inherit_errexit 2>/dev/null || :; "
    '_check_pipe() { set -- "${1-}" "${PIPESTATUS[@]}"; _pipe=$1; shift; while [ $# -gt 1 ]; do '
    '[ "$1" = 0 ] || [ "$2" = 141 ] || return "$1"; shift 2; done; return "${1-0}"; }; '
    "_note_failure() { case $? in 0|141) ;; *) "
    'printf "%s %s %s\\0" $? "${_pipe-}" "${1-$BASH_COMMAND}" '
    f'>>"${FAILURE_FILE_VARIABLE}";; esac; }}; trap _note_failure EXIT; '
)
_SPAN = re.compile(r"@(\d+):(\d+)@")
_VALUE = re.compile(r'"\$\{(FSDISPATCH_VALUES?_\d+)(?:\[@])?\?}"')
_CASE_ENDS = word_set(";; ;& ;;&")
_LIST_OPERATORS = {";", "&", "&&", "||", "\n", *_CASE_ENDS}
_CONDITIONS = word_set("if elif while until")
_OPENERS = word_set("if while until { for select case")
_CLOSERS = word_set("fi done } esac")
_BEFORE_A_COMMAND = word_set("if while until { time")
# A shell around a background job would get the signals that the script means for the job.
_MANAGES_ITS_JOBS = re.compile(r"\$\{?!|\bkill\b")
_SETS_PIPEFAIL = re.compile(r"set\s[-+\w\s]*?([-+])[a-zA-Z]*o\s+pipefail\b")
_ASSIGNMENT = re.compile(r"\w+\+?=")


def strict(invocation: Invocation, scratch: str) -> Invocation:
    """Make an invocation strict, and define its arrays. It keeps files in the folder `scratch`."""
    failures = os.path.join(scratch, _FAILURE_FILE)
    with suppress(FileNotFoundError):
        os.remove(failures)
    if invocation.argv[:-1] != shell_arguments("")[:-1]:
        return invocation  # A single program, with no shell, is strict already.
    definitions = ""
    for name, values in invocation.arrays.items():
        path = os.path.join(scratch, name)
        with open(path, "wb") as file:
            file.writelines(os.fsencode(value) + b"\0" for value in values)
        # The bash of macOS has no `mapfile`.
        definitions += f'while IFS= read -rd "" _v; do {name}+=("$_v"); done <{shlex.quote(path)}; '
    argv = ["bash", "-c", definitions + strict_script(invocation.argv[-1])]
    return Invocation(argv, {**invocation.env, FAILURE_FILE_VARIABLE: failures}, invocation.program)


def noted_failures(invocation: Invocation, scratch: str) -> list[tuple[int, str]]:
    """Return the exit code and the command of each failure in a script that `strict` prepared."""
    try:
        with open(os.path.join(scratch, _FAILURE_FILE), "rb") as file:
            records = os.fsdecode(file.read()).split("\0")[:-1]
    except FileNotFoundError:
        return []
    failures = []
    for exit_code, pipe, command in (record.split(" ", 2) for record in records):
        if span := _SPAN.search(pipe if command.startswith('return "$') else command):
            command = invocation.argv[-1][int(span[1]) : int(span[2])]
        command = _VALUE.sub(
            lambda use: os.path.basename(invocation.env.get(use[1], "...")), command
        )
        failures.append((int(exit_code), " ".join(command.split())))
    return failures or [(1, "")]  # The disk may have been too full for the record.


@lru_cache(16)
def strict_script(script: str) -> str:
    whole = Scanner(script).blocks[-1]
    insertions: list[tuple[int, str]] = []
    _Rewriter(script, insertions, is_tested=False, has_pipefail=False).rewrite(whole)
    parts, copied = [_PREAMBLE], 0
    for position, text in sorted(insertions, key=lambda each: each[0]):
        parts += script[copied:position], text
        copied = position
    return "".join(parts) + script[copied:]


def _span(start: int, end: int) -> str:
    return f"@{start}:{end}@"


def _trap(span: str) -> str:
    return f" trap '_note_failure {span}' EXIT; "


@dataclass
class _Pipeline:
    is_tested: bool  # The script looks at its status, so a failure in it is the script's to handle.
    tokens: list[Token] = field(default_factory=list)
    bars: list[Token] = field(default_factory=list)
    blocks: list[tuple[Block, bool]] = field(default_factory=list)  # The flag marks a lost status.


class _Rewriter:
    """Collects a block's insertions. Each open compound command has a pipeline on the stack."""

    def __init__(
        self, script: str, insertions: list[tuple[int, str]], *, is_tested: bool, has_pipefail: bool
    ) -> None:
        self._script, self._insertions = script, insertions
        self._is_tested = is_tested
        self._has_pipefail = has_pipefail
        self._tokens: list[Token] = []
        self._position = 0
        self._stack = [_Pipeline(is_tested)]
        self._in_condition = [False]
        self._at_command = True
        self._skip_to: tuple[str, ...] = ()  # In a test or a pattern, `|` is no pipe.
        self._awaits = ""  # This is `case` or `function` until the name after it has gone by.

    def rewrite(self, block: Block) -> None:
        self._tokens = block.tokens
        for self._position, token in enumerate(block.tokens):
            self._read(token, self._text(token))
        self._position = len(block.tokens)
        self._end_pipeline("")

    def _text(self, token: Token) -> str:
        """Return a token's text, without the here-documents that follow a line's end."""
        return "\n" if self._script[token.start] == "\n" else self._script[token.start : token.end]

    def _read(self, token: Token, text: str) -> None:
        pipeline = self._stack[-1]
        if self._skip_to:
            self._skip(token, text)
        elif text in ("|", "|&"):
            pipeline.bars.append(token)
            self._at_command = True
        elif text == "\n" and pipeline.bars and self._at_command:
            pass
        elif text in _LIST_OPERATORS:
            self._end_pipeline(text)
            self._skip_to = (")", "esac") if text in _CASE_ENDS else ()
        elif self._at_command and text in ("then", "do", "else", "elif", "!"):
            if text != "!":
                self._in_condition[-1] = text in _CONDITIONS
                self._end_pipeline("")
        elif self._at_command and text in _CLOSERS:
            self._close(token)
        else:
            self._add(token, text)

    def _skip(self, token: Token, text: str) -> None:
        if "]]" in self._skip_to:
            self._stack[-1].tokens.append(token)
        is_whole_pattern = ")" in self._skip_to and text[0] == "(" and self._is_apart(token)
        if text in self._skip_to or is_whole_pattern:
            self._skip_to, self._at_command = (), text != "]]"
            if text == "esac":
                self._close(token)

    def _add(self, token: Token, text: str) -> None:
        pipeline, is_command = self._stack[-1], self._at_command
        is_assignment = is_command and bool(_ASSIGNMENT.match(text))
        pipeline.tokens.append(token)
        if text[0] != "(":
            pipeline.blocks += ((block, not is_assignment) for block in token.blocks)
        elif self._script[token.start - 1 : token.start] in ("<", ">"):
            pipeline.blocks += ((block, True) for block in token.blocks)
        elif is_command and self._is_apart(token):  # Otherwise it is an array or a pattern.
            pipeline.blocks += ((block, False) for block in token.blocks)
        is_function_name = self._awaits == "function" or re.fullmatch(r"\(\s*\)", text)
        self._at_command = bool(is_function_name) or (is_command and text in _BEFORE_A_COMMAND)
        if self._awaits == "case" and text == "in":
            self._skip_to, self._awaits = (")", "esac"), ""
            self._stack[-1] = _Pipeline(pipeline.is_tested)
        elif is_command and text in ("case", "function"):
            self._awaits = text
        elif self._awaits == "function":
            self._awaits = ""
        if is_command and text in ("[[", "[", "test"):
            pipeline.is_tested, self._skip_to = True, ("]]",) if text == "[[" else ()
        elif is_command and text in _OPENERS:
            self._in_condition.append(text in _CONDITIONS)
            self._stack.append(self._new_pipeline())

    def _is_apart(self, token: Token) -> bool:
        return not re.search(r"[^\s;&|(!{]$", self._script[: token.start][-1:])

    def _new_pipeline(self) -> _Pipeline:
        return _Pipeline(self._is_tested or any(self._in_condition))

    def _close(self, token: Token) -> None:
        self._end_pipeline("")
        if len(self._stack) > 1:
            self._stack.pop()
            self._in_condition.pop()
        self._stack[-1].tokens.append(token)
        self._at_command = False

    def _next_command_reads_statuses(self) -> bool:
        rest = dropwhile(
            _LIST_OPERATORS.__contains__, map(self._text, self._tokens[self._position :])
        )
        command = takewhile(lambda text: text not in _LIST_OPERATORS, rest)
        return "PIPESTATUS" in self._script and any("PIPESTATUS" in text for text in command)

    def _end_pipeline(self, operator: str) -> None:
        pipeline, insert = self._stack.pop(), self._insertions.append
        self._stack.append(self._new_pipeline())
        self._at_command = True
        is_watched_job = operator == "&" and not _MANAGES_ITS_JOBS.search(self._script)
        if pipeline.tokens and (pipeline.bars or is_watched_job):
            start, end = pipeline.tokens[0].start, pipeline.tokens[-1].end
            opening, closing = (
                ("{ " + _trap(_span(start, end)), "; }") if is_watched_job else ("", "")
            )
            if not (self._has_pipefail or self._next_command_reads_statuses()):
                opening, closing = opening or "{ ", f"; _check_pipe {_span(start, end)}; }}"
                self._insertions.extend((bar.end, " cat |") for bar in pipeline.bars)
            self._insertions += (start, opening), (end, closing)
        elif setting := _SETS_PIPEFAIL.match(" ".join(map(self._text, pipeline.tokens))):
            # Within a function or a branch, it may never take effect.
            self._has_pipefail = setting[1] == "-" and (self._has_pipefail or len(self._stack) == 1)
        is_tested = pipeline.is_tested or operator == "||"
        for block, is_status_lost in pipeline.blocks:
            # `$(<file)` reads the file only while nothing else stands in it.
            is_command = any(self._script[token.start] != "<" for token in block.tokens)
            is_watched = is_status_lost and is_command and not is_tested
            is_read = self._script.startswith("<(", block.start - 2)
            if is_watched:
                insert((block.start, _trap(_span(block.start, block.end)) + "{ " * is_read))
            _Rewriter(
                self._script, self._insertions, is_tested=is_tested, has_pipefail=self._has_pipefail
            ).rewrite(block)
            if is_watched and is_read:
                insert((block.end, "\n} | cat; _check_pipe"))
