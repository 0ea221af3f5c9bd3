"""The copies of a workflow's outputs, which lie where users read, edit and add to them.

Each copy is announced by a list of its files' digests. Only a file that still matches is ever
removed. A file that the user added stays where it is. One that was edited, or that is in the way
of a new copy, moves to a folder `edited.*`, so that it is neither lost nor taken for a new result.
"""

import json
import os
import secrets
from contextlib import suppress

from fsdispatch.workflows.results import ResultsFolder
from fsdispatch.workflows.stamping import FOLDER, digest

_LISTS = ".copies"
_EDITED = "edited."


class Copies:
    def __init__(self, results: ResultsFolder, job_token: str) -> None:
        self._results = results
        self._edited = f"{_EDITED}{job_token[-6:]}"  # Job numbers start again in a new farm.

    def exists(self, name: str) -> bool:
        return name in self._results.listing(_LISTS) and bool(self._lists(name))

    def withdraw_all(self, outputs: list[str], bin_folder: str) -> None:
        """Files are renamed into the bin, since SMB cannot reuse a deleted name that is open."""
        results = self._results
        known, present = results.listing(_LISTS), set(results.listing())
        for name in present.intersection(outputs).difference(known):
            self._move_aside(name)
        for name in known:
            lists, stamps = self._lists(name), set[tuple[str, str]]()
            for path in lists:
                with suppress(ValueError), open(path, "rb") as file:  # It may have been cut short.
                    stamps.update(json.load(file).items())
            if name in present:
                self._withdraw(name, stamps, {inside for inside, _ in stamps}, bin_folder)
            for path in lists:
                results.disk.remove(path)

    def put_in_place(self, copy: str, name: str) -> None:
        results = self._results
        text = json.dumps(_stamps(copy, name)).encode()
        path = os.path.join(results.make(f"{_LISTS}/{name}"), f"{secrets.token_hex(6)}.json")
        results.disk.put(path, text, "new", None, sync=True)
        self._merge(copy, name, set(results.listing()))

    def moved_aside(self) -> str | None:
        """The folder that this job has moved the user's files to, if there were any."""
        return self._edited if self._edited in self._results.listing() else None

    def _lists(self, name: str) -> list[str]:
        inside = f"{_LISTS}/{name}"
        return [self._results.path(f"{inside}/{each}") for each in self._results.listing(inside)]

    def _withdraw(
        self, inside: str, stamps: set[tuple[str, str]], names: set[str], bin_folder: str
    ) -> None:
        path = self._results.path(inside)
        if inside not in names:
            return
        if (inside, stamp := _stamp(path)) not in stamps:
            self._move_aside(inside)
            return
        for name in self._results.listing(inside) if stamp == FOLDER else ():
            self._withdraw(f"{inside}/{name}", stamps, names, bin_folder)
        if stamp != FOLDER or not self._results.listing(inside):
            self._results.disk.rename(path, os.path.join(bin_folder, secrets.token_hex(6)))

    def _merge(self, copy: str, inside: str, neighbours: set[str]) -> None:
        is_taken = os.path.basename(inside) in neighbours
        if is_taken and _stamp(copy) != _stamp(self._results.path(inside)):
            self._move_aside(inside)
            is_taken = False
        if not is_taken:
            self._results.put_in_place(copy, inside)
        elif os.path.isdir(copy):  # The folder holds the user's files, or an earlier attempt's.
            present = set(self._results.listing(inside))
            for name in os.listdir(copy):
                self._merge(os.path.join(copy, name), f"{inside}/{name}", present)

    def _move_aside(self, inside: str) -> None:
        results, target = self._results, f"{self._edited}/{inside}"
        folder, _, name = target.rpartition("/")
        if name in results.disk.list(results.make(folder)):
            target += f".{secrets.token_hex(3)}"
        results.disk.rename(results.path(inside), results.path(target))


def _stamp(path: str) -> str:
    """A copy holds only files and folders, so anything else matches no list."""
    if os.path.islink(path):
        return ""
    return FOLDER if os.path.isdir(path) else digest(path) if os.path.isfile(path) else ""


def _stamps(path: str, inside: str) -> dict[str, str]:
    stamps = {inside: _stamp(path)}
    for name in os.listdir(path) if stamps[inside] == FOLDER else ():
        stamps |= _stamps(os.path.join(path, name), f"{inside}/{name}")
    return stamps
