"""Decides how a command line starts: directly if a shell would add nothing, else by a shell."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fsdispatch.system import shells
from fsdispatch.system.shells import PLAIN_CHARACTER, PLAIN_QUOTATION


class Invocation(NamedTuple):
    argv: list[str]
    env: dict[str, str]  # These are added to the slave's own variables.
    program: str | None  # If known, this must exist for the task to start at all.
    arrays: Mapping[str, Sequence[str]] = {}  # The script expects these. See `strict_shell`.


_UNQUOTED_LINE = re.compile(rf"(?:{PLAIN_CHARACTER}++| )*+")
_WORD = re.compile(rf"(?:{PLAIN_CHARACTER}++|{PLAIN_QUOTATION})++")
_SIMPLE_LINE = re.compile(rf"(?:{_WORD.pattern}|[ \t])*+")
_QUOTED_PART = re.compile(PLAIN_QUOTATION)
# After `;` or `||` the line goes on without its first program, which therefore is not needed.
_NEEDED_PROGRAM = re.compile(rf"[ \t]*+({_WORD.pattern})[ \t]++(?!\()(?:[^;|\n]++|\|(?!\|))*+")


def line_invocation(line: str) -> Invocation:
    words = direct_words(line)
    if words and not shells.is_batch_file(words[0]):
        return Invocation(words, {}, words[0])
    needed = _NEEDED_PROGRAM.fullmatch(line) if shells.HAS_POSIX_SHELL else None
    program = _unquoted(needed[1]) if needed else None
    is_known = program and shells.is_program(program)
    return Invocation(shells.shell_arguments(line), {}, program if is_known else None)


def direct_words(line: str) -> list[str] | None:
    """Return the line's arguments, or None if it takes a shell to run it."""
    if _UNQUOTED_LINE.fullmatch(line):
        words = [word for word in line.split(" ") if word]
    elif _SIMPLE_LINE.fullmatch(line):
        words = [_unquoted(word) for word in _WORD.findall(line)]
    else:
        return None
    return words if words and shells.is_program(words[0]) else None


def _unquoted(word: str) -> str:
    if "'" not in word and '"' not in word:
        return word
    return _QUOTED_PART.sub(lambda part: part[0][1:-1], word)
