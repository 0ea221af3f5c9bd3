"""Undoes the change that Python makes to the locale of the programs that it starts.

In the C locale Python sets LC_CTYPE to a UTF-8 one as it starts (PEP 538). Under that, `grep`,
`sort` and `awk` treat bytes otherwise than they do in the user's shell.
"""

import os
import sys
from collections.abc import MutableMapping
from contextlib import suppress

_NAME = "LC_CTYPE"
_SUBSTITUTES = ("C.UTF-8", "C.utf8", "UTF-8")


def restore_locale(env: MutableMapping[str, str] = os.environ) -> None:
    """Give LC_CTYPE the value that this process was started with, if Python replaced that."""
    if sys.platform == "win32" or env.get(_NAME) not in _SUBSTITUTES:
        return
    with suppress(OSError):
        if (original := _first_environment().get(_NAME)) is None:
            del env[_NAME]
        else:
            env[_NAME] = original


def _first_environment() -> dict[str, str]:
    if sys.platform != "linux":
        import psutil

        return psutil.Process().environ()
    # Importing psutil would delay the first task by more than that task takes.
    with open("/proc/self/environ", "rb") as file:
        return dict(entry.partition("=")[::2] for entry in os.fsdecode(file.read()).split("\0"))
