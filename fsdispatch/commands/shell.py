"""Decides how a command line starts: directly if a shell would add nothing, else by a shell."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fsdispatch.commands.scripts import SCRIPT_EXTENSIONS
from fsdispatch.system import shells
from fsdispatch.system.shells import KEYWORDS, PLAIN_CHARACTER, PLAIN_QUOTATION, word_set


class Invocation(NamedTuple):
    argv: list[str]
    env: dict[str, str]  # These are added to the slave's own variables.
    program: str | None  # If known, this must exist for the task to start at all.
    arrays: Mapping[str, Sequence[str]] = {}  # The script expects these. See `strict_shell`.


_WRAPPERS = KEYWORDS | word_set(". source exec command env nice nohup timeout stdbuf mpirun srun")

_UNQUOTED_LINE = re.compile(rf"(?:{PLAIN_CHARACTER}++| )*+")
_WORD = re.compile(rf"(?:{PLAIN_CHARACTER}++|{PLAIN_QUOTATION})++")
_SIMPLE_LINE = re.compile(rf"(?:{_WORD.pattern}|[ \t])*+")
_QUOTED_PART = re.compile(PLAIN_QUOTATION)
# After `;` or `||` the line goes on without its first program, which therefore is not needed.
_NEEDED_PROGRAM = re.compile(rf"[ \t]*+({_WORD.pattern})[ \t]++(?!\()(?:[^;|\n]++|\|(?!\|))*+")
_TOKEN = re.compile(
    r"""(?:[<>]++[&|]?[ \t]*+)?(?:[^\s|&;<>()`'"\\]++|'[^']*+'|"(?:[^"\\]|\\.)*+"|\\.)++"""
    r"|[|&;(`\n]"
)
_SHELL_SYNTAX = re.compile(r"""[|&;<>()`'"\\$#\n]""")
_SEPARATORS = frozenset("|&;(`\n")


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


def named_programs(line: str) -> list[str]:
    """Return the words that may name a script or program file. Nothing is looked up on disk."""
    if "." not in line and "/" not in line:
        return []
    words = _TOKEN.findall(line) if _SHELL_SYNTAX.search(line) else line.split()
    found = []
    folder = previous = ""
    at_command = True
    for word in words:
        if word in _SEPARATORS:
            at_command = True
            continue
        if not at_command and "." not in word and previous != "cd" and word != "#":
            continue
        if word[0] == "#":
            break
        if word[0] in "<>":
            continue
        if "'" in word or '"' in word or "\\" in word:
            word = _unquoted(word).replace("\\ ", " ")
        if previous == "cd":
            folder, previous = os.path.join(folder, word), ""
        elif at_command:
            if word in _WRAPPERS or "=" in word or word.startswith("-") or word.isdigit():
                continue
            at_command, previous = False, word
            if "/" in word or word.lower().endswith(SCRIPT_EXTENSIONS):
                found.append(os.path.join(folder, word) if folder else word)
        elif word.lower().endswith(SCRIPT_EXTENSIONS):
            found.append(os.path.join(folder, word) if folder else word)
    return found


def _unquoted(word: str) -> str:
    if "'" not in word and '"' not in word:
        return word
    return _QUOTED_PART.sub(lambda part: part[0][1:-1], word)
