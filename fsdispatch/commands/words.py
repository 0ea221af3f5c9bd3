"""The words of a command or script that may name a file, a program or a variable.

Nothing here decides which word is the program, and nothing is looked up on disk.
"""

import os
import re
from collections.abc import Iterable, Mapping
from glob import has_magic

from fsdispatch.system.shells import HAS_POSIX_SHELL

MAX_PATH_CHARACTERS = 4096
MAX_SCRIPT_WORDS = 300
_ESCAPE = r"\\." if HAS_POSIX_SHELL else r"\\"
_QUOTATION = r"""'[^']*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(
    rf"""(?<!\S)\#.*|(>>|>\|?)?[ \t]*+((?:[^\s|&;<>()`'"\\]++|{_QUOTATION}|{_ESCAPE})++)"""
)
_QUOTED = re.compile(rf"{_QUOTATION}|\\." if HAS_POSIX_SHELL else _QUOTATION)
# A name may be a part of a word, as in `--in=a.txt`, `a.txt,b.txt` or `-c "open('a.txt')"`.
_PART = re.compile(r"""[^\s=,:;'"`()<>|&@\[\]{}]+""")
_SHELL_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_VARIABLE = re.compile(
    r"""(?: \$?(?i:env(?:iron)?)(?:\.get)?[\[({.:]\s*["']? | \$\{? | %(?=\w+%) )([A-Za-z_]\w*)""",
    re.VERBOSE,
)
_COMMENT_LINE = re.compile(r"(?m)^\s*(?:#|//).*")
_QUOTED_PATH = re.compile(r"""["']([^"'\n]*[./][^"'\n]*)["']""")


class Words:
    def __init__(self) -> None:
        self.plain: list[str] = []
        self.patterns: list[str] = []  # A shell expands these.
        self.replaced: list[str] = []  # These follow `>`.
        self.appended: list[str] = []  # These follow `>>`.
        self.sourced: list[str] = []  # A shell reads these as a part of its script.
        self.variables: list[str] = []


def words_of_arguments(arguments: Iterable[str]) -> Words:
    words, previous = Words(), ""
    for argument in arguments:
        if argument.isalnum() and previous != "-m":
            words.plain.append(argument)
        else:
            words.plain += _names_in(argument, previous)
            words.variables += variables_in(argument)
        previous = argument
    return words


def words_of_line(line: str, env: Mapping[str, str]) -> Words:
    words, folder, previous = Words(), "", ""
    words.variables = variables_in(line)
    for redirection, written in _TOKEN.findall(line):
        word = _expanded(written, env)
        if redirection:
            found = words.appended if redirection == ">>" else words.replaced
            found.append(os.path.join(folder, word))
        elif has_magic(word) and has_magic(_QUOTED.sub("", written).replace("$?", "")):
            words.patterns.append(os.path.join(folder, word))
        elif word:
            names = _names_in(word, previous)
            words.plain += names
            words.plain += [os.path.join(folder, name) for name in names] if folder else ()
            if previous in (".", "source"):
                words.sourced.append(os.path.join(folder, word))
            folder = os.path.join(folder, word) if previous == "cd" else folder
        previous = word
    return words


def words_of_script(text: str, env: Mapping[str, str], *, is_shell: bool) -> Words:
    """Return what a script mentions. In a language other than the shell, paths are in quotes."""
    text = _COMMENT_LINE.sub("", text)
    words = words_of_line(text, env) if is_shell else Words()
    if not is_shell:
        words.plain = [os.path.expanduser(path) for path in _QUOTED_PATH.findall(text)]
        # A pattern with no folder may be meant for any folder, as in `folder.glob("*.csv")`.
        words.patterns = [path for path in words.plain if has_magic(path) and "/" in path]
        words.variables = variables_in(text)
    words.plain = list(dict.fromkeys(words.plain))[:MAX_SCRIPT_WORDS]
    return words


def variables_in(text: str) -> list[str]:
    if "$" not in text and "%" not in text and "env" not in text.lower():
        return []
    return _VARIABLE.findall(text)


def _names_in(word: str, previous: str) -> list[str]:
    names = [word] if len(word) <= MAX_PATH_CHARACTERS and "\0" not in word else []
    if not _PART.fullmatch(word):
        names += _PART.findall(word[: 16 * MAX_PATH_CHARACTERS].replace("\0", " "))
    if previous == "-m":  # Python is to run a module.
        names.append(word.replace(".", "/") + ".py")
    return names


def _expanded(word: str, env: Mapping[str, str]) -> str:
    if word.startswith("~"):
        word = os.path.expanduser(word)
    if "$" in word:
        word = _SHELL_VARIABLE.sub(lambda name: env.get(name[1] or name[2], name[0]), word)
    return _QUOTED.sub(lambda part: part[0][1:] if part[0][0] == "\\" else part[0][1:-1], word)
