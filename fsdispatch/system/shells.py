"""The shell that runs a command line, which is bash or cmd.exe, and how interpreters are named."""

import os
import shlex
import shutil
from functools import cache

from fsdispatch.system.windows_commands import BATCH_EXTENSIONS, CMD_LINE

HAS_POSIX_SHELL = os.name != "nt"
POWERSHELL = "pwsh" if HAS_POSIX_SHELL else "powershell"
# A venv or a conda environment has its Python at one of these paths.
PYTHON_PATHS = ("bin/python",) if HAS_POSIX_SHELL else ("Scripts/python.exe", "python.exe")

# These match a character, and a quoted text, that the shell passes on unchanged.
if HAS_POSIX_SHELL:
    PLAIN_CHARACTER = r"""[^ \t\n|&;<>()$`\\"'*?\[\]{}~#!]"""
    PLAIN_QUOTATION = r"""'[^']*+'|"[^"$`\\]*+\""""
else:
    PLAIN_CHARACTER = r"""[^ \t\n|&<>()^%"]"""
    # In \" and "" the quote is text to most programs, so such a line is passed on as it is.
    PLAIN_QUOTATION = r'(?<!\\)"[^"%]*+(?<!\\)"(?!")'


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


@cache
def on_path(program: str) -> str | None:
    return shutil.which(program)


def shell_arguments(line: str) -> list[str]:
    """Return the arguments that make this system's shell run a line."""
    if not HAS_POSIX_SHELL:
        return [*CMD_LINE, line]
    # A leading space keeps the shell from taking the line for one of its own options.
    return [on_path("bash") or "/bin/sh", "-c", " " + line if line.startswith(("-", "+")) else line]


def is_program(word: str) -> bool:
    """Return whether a command's first word names a file, rather than something of the shell's."""
    if not HAS_POSIX_SHELL:
        return word.lower().rstrip(".") not in _CMD_BUILTINS and word[:1] != "@"
    return bool(word) and "=" not in word and word not in _shell_commands()


def is_batch_file(program: str) -> bool:
    return not HAS_POSIX_SHELL and program.lower().endswith(BATCH_EXTENSIONS)


def split_words(text: str) -> list[str]:
    """Split a text at its unquoted spaces. On Windows a backslash is part of a path."""
    return shlex.split(text if HAS_POSIX_SHELL else text.replace("\\", "\\\\"))


def local_interpreter(named: str, python: str) -> str:
    """Return the program that stands here for the one that a #! line names."""
    if not HAS_POSIX_SHELL and named.startswith("/"):
        named = named.rpartition("/")[2]
    # On Windows these names often lead to a stub that only offers to install Python.
    if named in ("python", "python3") and not (HAS_POSIX_SHELL and on_path(named)):
        return python
    return named


@cache
def _shell_commands() -> frozenset[str]:
    """Return the builtins, and the functions that the user passed down with `export -f`."""
    exported = (name for name in os.environ if name.startswith("BASH_FUNC_"))
    return _BUILTINS | {name.removeprefix("BASH_FUNC_").rstrip("%()") for name in exported}
