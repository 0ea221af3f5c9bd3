"""The variables and programs that a command's words stand for, in one environment."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b

from fsdispatch.commands.scripts import default_python

PYTHON = ".py"  # This stands in place of a word for the interpreter of Python scripts.
# These differ between shells, machines and batch jobs, and a result should not depend on them.
_INCIDENTAL = re.compile(
    r"(FSDISPATCH|SLURM|SGE|PBS|LSB|SSH|XDG|BASH|TMUX)_.*|JOB_(ID|NAME)|NSLOTS|_|(OLD)?PWD|SHLVL"
    r"|PATH|HOSTNAME|TMP(DIR)?|TEMP|TERM|DISPLAY|LINES|COLUMNS|CUDA_VISIBLE_DEVICES"
)
_SYSTEM = re.compile(r"/(proc|sys|dev|run|etc|s?bin|lib\w*|usr/(s?bin|lib\w*|share))(/|$)")


def is_system_path(path: str) -> bool:
    """Say whether a file belongs to the operating system, and so differs between machines."""
    if sys.platform == "win32":
        return path.lower().startswith(os.environ.get("SYSTEMROOT", "C:\\Windows").lower())
    return bool(_SYSTEM.match(path)) and not path.startswith(("/dev/shm", "/run/media"))


def is_incidental(variable: str) -> bool:
    return bool(_INCIDENTAL.fullmatch(variable))


class Environment:
    """This process's variables, with those that a job adds."""

    def __init__(self, additions: Mapping[str, str]) -> None:
        self.variables = {**os.environ, **additions}
        self._programs: dict[str, str] = {}

    def digest(self, variable: str, salt: str) -> str:
        """Return a digest so short that a secret cannot be confirmed by guessing it."""
        value = self.variables.get(variable)
        if value is None:
            return ""
        return blake2b(os.fsencode(f"{salt} {variable}={value}"), digest_size=4).hexdigest()

    def has_program(self, word: str) -> bool:
        return word in self._names_on_path

    def own_program(self, word: str) -> str:
        """Return the user's own program that PATH gives for a word, or else an empty text."""
        if (path := self._programs.get(word)) is None:
            if word == PYTHON:
                found = default_python(self.variables)
            else:
                found = shutil.which(word, path=self.variables.get("PATH")) or ""
            path = self._programs[word] = "" if is_system_path(found) else found
        return path

    @cached_property
    def _names_on_path(self) -> set[str]:
        names = set()
        for folder in os.get_exec_path(self.variables):
            with suppress(OSError):
                names.update(os.listdir(folder or os.curdir))
        if sys.platform == "win32":
            names |= {os.path.splitext(name)[0] for name in names}
        return names
