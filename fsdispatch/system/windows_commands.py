"""Turns arguments into the one line that a Windows program gets.

Most programs split it as the C library does. cmd.exe does not, and it also runs every batch file,
so there the usual quoting would let an `&` or `%` in a value become code.
"""

import errno
import ntpath
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

CMD_LINE = ("cmd.exe", "/d", "/s", "/c")  # Before one argument, which cmd.exe gets as it is.
CMD_BATCH = ("cmd.exe", "/d", "/c")  # Before a batch file and its arguments.
BATCH_EXTENSIONS = (".bat", ".cmd")
_PLAIN = re.compile(r"[\w./\\:-]+", re.ASCII)


class Launch(NamedTuple):
    program: str
    line: str
    variables: dict[str, str]  # To add to its environment.
    folder: str | None


def launch_for(program: str, argv: Sequence[str]) -> Launch:
    if tuple(argv[:-1]) == CMD_LINE:
        return _through_cmd(argv[-1], {})
    if tuple(argv[:3]) == CMD_BATCH and len(argv) > 3 and _is_batch(argv[3]):
        return _batch(argv[3:])
    if _is_batch(program):
        return _batch([program, *argv[1:]])
    return Launch(program, subprocess.list2cmdline(argv), {}, None)


def _is_batch(path: str) -> bool:
    return path.rstrip(". ").lower().endswith(BATCH_EXTENSIONS)  # Windows drops those too.


def _batch(words: Sequence[str]) -> Launch:
    """Pass values in quoted variables, because cmd.exe expands those once and no further."""
    variables, quoted = {}, []
    for number, word in enumerate([ntpath.normpath(words[0]), *words[1:]]):
        if re.search('["\r\n]', word):
            raise ValueError("a batch file cannot safely be given a quote or a line break")
        if _PLAIN.fullmatch(word) or not word:
            quoted.append(word or '""')
        else:
            variables[f"FSDISPATCH_WORD_{number}"] = word
            quoted.append(f'"%FSDISPATCH_WORD_{number}%"')
    return _through_cmd(" ".join(quoted), variables)


def _through_cmd(line: str, variables: dict[str, str]) -> Launch:
    cmd = ntpath.join(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
    return Launch(cmd, f'cmd.exe /d /v:off /s /c "{line}"', variables, _folder_for_cmd(os.getcwd()))


@lru_cache(64)
def _folder_for_cmd(folder: str) -> str:
    """Give a UNC folder by its drive letter, or cmd.exe would run the task in another folder."""
    if not folder.startswith("\\\\"):
        return folder
    for letter in "ZYXWVUTSRQPONMLKJIHGFEDCBA":
        with suppress(OSError):
            target = os.path.realpath(f"{letter}:\\").rstrip("\\")
            if f"{folder}\\".lower().startswith(f"{target}\\".lower()):
                return ntpath.join(f"{letter}:\\", folder[len(target) + 1 :])
    raise OSError(errno.ENODEV, f"it cannot work in {folder}. Give the share a drive letter")
