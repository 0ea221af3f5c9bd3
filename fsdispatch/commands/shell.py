"""How a command line is started: directly where a shell would add nothing, else by a shell."""

import os
import re
from functools import cache
from typing import NamedTuple

from fsdispatch.commands.scripts import SCRIPT_EXTENSIONS, WINDOWS, on_path
from fsdispatch.system.windows_commands import BATCH_EXTENSIONS, CMD_LINE


class Invocation(NamedTuple):
    argv: list[str]
    env: dict[str, str]  # added to the slave's own variables
    program: str | None  # what must exist for the task to start at all, where that is known


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


KEYWORDS = word_set("! { } if then elif else fi while until do done esac time coproc")
_BUILTINS = KEYWORDS | word_set(
    """. : [ [[ alias bg bind break builtin caller case cd command compgen complete compopt
    continue declare dirs disown echo enable eval exec exit export false fc fg for function getopts
    hash help history in jobs kill let local logout mapfile popd printf pushd pwd read readarray
    readonly return select set shift shopt source suspend test times trap true type typeset ulimit
    umask unalias unset wait"""
)
_CMD_BUILTINS = word_set(
    """assoc call cd chdir cls copy date del dir echo erase exit for ftype if md mkdir mklink move
    path pause popd pushd rd rem ren rename rmdir set setlocal start time title type ver vol"""
)
_WRAPPERS = KEYWORDS | word_set(". source exec command env nice nohup timeout stdbuf mpirun srun")

_PLAIN = r"""[^ \t\n|&;<>()$`\\"'*?\[\]{}~#!]"""
_QUOTED = r"""'[^']*+'|"[^"$`\\]*+\""""
if WINDOWS:
    # In \" and "" the quote is text to most programs, so such a line is passed on as it is.
    _PLAIN, _QUOTED = r"""[^ \t\n|&<>()^%"]""", r'(?<!\\)"[^"%]*+(?<!\\)"(?!")'
_UNQUOTED_LINE = re.compile(rf"(?:{_PLAIN}++| )*+")
_WORD = re.compile(rf"(?:{_PLAIN}++|{_QUOTED})++")
_SIMPLE_LINE = re.compile(rf"(?:{_WORD.pattern}|[ \t])*+")
_QUOTED_PART = re.compile(_QUOTED)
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
    if words and not (WINDOWS and words[0].lower().endswith(BATCH_EXTENSIONS)):
        return Invocation(words, {}, words[0])
    if WINDOWS:
        return Invocation([*CMD_LINE, line], {}, None)
    needed = _NEEDED_PROGRAM.fullmatch(line)
    program = _unquoted(needed[1]) if needed else ""
    # A leading space keeps the shell from taking the line for one of its own options.
    script = " " + line if line.startswith(("-", "+")) else line
    shell = on_path("bash") or "/bin/sh"
    return Invocation([shell, "-c", script], {}, program if _is_program(program) else None)


def direct_words(line: str) -> list[str] | None:
    """The line's arguments, or None if it takes a shell to run it."""
    if _UNQUOTED_LINE.fullmatch(line):
        words = [word for word in line.split(" ") if word]
    elif _SIMPLE_LINE.fullmatch(line):
        words = [_unquoted(word) for word in _WORD.findall(line)]
    else:
        return None
    return words if words and _is_program(words[0]) else None


def named_programs(line: str) -> list[str]:
    """The words that may name a script or program file. Nothing is looked up on disk."""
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


def _is_program(word: str) -> bool:
    if WINDOWS:
        return word.lower().rstrip(".") not in _CMD_BUILTINS and word[:1] != "@"
    return bool(word) and "=" not in word and word not in _shell_commands()


@cache
def _shell_commands() -> frozenset[str]:
    """Builtins, and the functions that the user passed down with `export -f`."""
    exported = (name for name in os.environ if name.startswith("BASH_FUNC_"))
    return _BUILTINS | {name.removeprefix("BASH_FUNC_").rstrip("%()") for name in exported}
