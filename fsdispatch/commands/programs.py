"""In a farm with a key, the digests of the files that a command names, which a slave checks.

They are lines of `DIGEST PATH`. Any named file below the job's folder may be what runs, whatever
wrapper starts it, so each one is covered unless the job itself is known to write it.
"""

import os
from collections.abc import Iterable
from functools import lru_cache
from glob import iglob

from fsdispatch.commands.stamps import MAX_PROGRAM_BYTES, digest_of, read_version, stamp_at
from fsdispatch.commands.words import Words, words_of_line
from fsdispatch.core.origin import GONE
from fsdispatch.core.spec import SetupLine
from fsdispatch.errors import FarmError


class NamedDigests:
    """Reads each file once, however many tasks name it."""

    def __init__(self, folder: str = "") -> None:
        self._folder = os.path.abspath(folder)
        self._written = set[str]()
        self._line = lru_cache(100_000)(self._read_line)

    def exempt(self, paths: Iterable[str]) -> None:
        """Leave out from now on these files, which the job writes."""
        self._written.update(map(self._relative, paths))

    def of(self, words: Words) -> str:
        self.exempt(words.replaced + words.appended)
        matches = (path for each in words.patterns for path in iglob(each, root_dir=self._folder))
        paths = dict.fromkeys(map(self._relative, (*words.plain, *matches)))
        return "".join(self._line(path) for path in paths if path not in self._written)

    def _relative(self, word: str) -> str:
        return os.path.normpath(word).removeprefix(os.path.join(self._folder, ""))

    def _read_line(self, path: str) -> str:
        here = os.path.join(self._folder, path)
        if os.path.isabs(path) or not path.isprintable() or (stamp := stamp_at(here)) == GONE:
            return ""
        is_covered = stamp.size <= MAX_PROGRAM_BYTES or read_version(here, stamp).stamp.is_code
        return f"{digest} {path}\n" if is_covered and (digest := digest_of(here)) else ""


def setup_line(line: str, folder: str, *, has_key: bool) -> SetupLine:
    """Return the stored form of a setup that will run in the job's `folder`."""
    if not isinstance(line, str):
        raise TypeError(f"setup must be a line for the shell, but got {line!r}.")
    if any(each == "\0" or "\ud800" <= each <= "\udfff" for each in line):
        raise FarmError("The setup must be UTF-8 text with no NUL. Put it in a file to source.")
    digests = NamedDigests(folder).of(words_of_line(line, os.environ)) if has_key else ""
    return SetupLine(line.strip(), digests)


def listed_digests(stamp: str) -> dict[str, str]:
    """Return the digests in a task's stamp, by path."""
    return {line.partition(" ")[2]: line.partition(" ")[0] for line in stamp.split("\n")[:-1]}


def verify_programs(stamp: str) -> None:
    """Raise FarmError if a file was altered. One with an absolute path is trusted."""
    for path, digest in listed_digests(stamp).items():
        if not os.path.isabs(path) and digest_of(path) != digest:
            raise altered(path)


def altered(path: str) -> FarmError:
    return FarmError(
        f"{path} is not what was submitted, and this farm has a key. If the change is yours, "
        "submit it again. If the job itself writes that file, name it with --creates"
    )
