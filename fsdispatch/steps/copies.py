"""The copies of a workflow's outputs, which lie where users read, edit and add to them.

They are copies, so that an edit cannot spoil what a later run reuses.
Each copy is announced by a list of its files' digests. Only a file that still matches is ever
removed. A file that the user added stays where it is. One that was edited, or that is in the way
of a new copy, moves to a folder `edited.*`, so that it is neither lost nor taken for a new result.
"""

import json
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import PurePath

from fsdispatch.steps.file_sets import FOLDER
from fsdispatch.steps.results_folder import ResultsFolder
from fsdispatch.system.files import sync_folder

_LISTS = ".copies"
_EDITED = "edited."


class Copies:
    def __init__(self, results: ResultsFolder, job_token: str) -> None:
        self._results = results
        self._job = job_token
        self._edited = f"{_EDITED}{job_token[-6:]}"  # Job numbers start again in a new farm.

    def exists(self, name: str) -> bool:
        return name in self._results.listing(_LISTS) and bool(self._lists(name))

    def withdraw_all(self, outputs: list[str]) -> None:
        """Take away the copies of earlier runs, so that no old output passes for a new one."""
        # Files are renamed into a bin, since SMB cannot reuse a deleted name that is still open.
        with self._results.scratch_folder(self._job) as bin_folder:
            self._withdraw_all(outputs, bin_folder)

    def add(self, files: dict[str, str]) -> None:
        """Copy files into place, given where each goes. They all belong to one output."""
        results, stamps = self._results, dict[str, str]()
        with results.scratch_folder(self._job) as scratch:
            copies = {inside: os.path.join(scratch, str(n)) for n, inside in enumerate(files)}
            for inside, source in files.items():
                if os.path.isdir(source):
                    shutil.copytree(source, copies[inside], copy_function=self._copy_file)
                else:
                    self._copy_file(source, copies[inside])
                stamps |= self._stamps(copies[inside], inside)
                stamps |= {folder.as_posix(): FOLDER for folder in PurePath(inside).parents[:-1]}
            lists = results.make(f"{_LISTS}/{next(iter(files)).partition('/')[0]}")
            path = os.path.join(lists, f"{secrets.token_hex(6)}.json")
            results.disk.put(path, json.dumps(stamps).encode(), "new", None, sync=True)
            for inside, copy in copies.items():
                # Other pieces arrive at the same time, so their common folders are not renamed in.
                if folder := inside.rpartition("/")[0]:
                    self._make_folder(folder)
                # To list a folder for each of its pieces would take too long.
                may_be_taken = not folder or os.path.lexists(results.path(inside))
                self._merge(copy, inside, set(results.listing(folder) if may_be_taken else ()))

    def moved_aside(self) -> str | None:
        """Return the folder that this job has moved the user's files to, if there were any."""
        return self._edited if self._edited in self._results.listing() else None

    def _make_folder(self, inside: str) -> None:
        if parent := inside.rpartition("/")[0]:
            self._make_folder(parent)
        if self._stamp(self._results.make(inside)) != FOLDER:
            self._move_aside(inside)
            self._results.make(inside)

    def _copy_file(self, source: str, target: str) -> None:
        """Copy block by block, so that a slot can be stopped in the middle of a large file."""
        with open(target, "wb") as file:
            file.writelines(self._results.blocks(source))
        shutil.copystat(source, target)
        sync_folder(target)  # It syncs a file just as well.

    def _withdraw_all(self, outputs: list[str], bin_folder: str) -> None:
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

    def _lists(self, name: str) -> list[str]:
        inside = f"{_LISTS}/{name}"
        return [self._results.path(f"{inside}/{each}") for each in self._results.listing(inside)]

    def _withdraw(
        self, inside: str, stamps: set[tuple[str, str]], names: set[str], bin_folder: str
    ) -> None:
        path = self._results.path(inside)
        if inside not in names:
            return
        if (inside, stamp := self._stamp(path)) not in stamps:
            self._move_aside(inside)
            return
        for name in self._results.listing(inside) if stamp == FOLDER else ():
            self._withdraw(f"{inside}/{name}", stamps, names, bin_folder)
        if stamp != FOLDER or not self._results.listing(inside):
            self._results.disk.rename(path, os.path.join(bin_folder, secrets.token_hex(6)))

    def _merge(self, copy: str, inside: str, neighbours: set[str]) -> None:
        is_taken = os.path.basename(inside) in neighbours
        if is_taken and self._stamp(copy) != self._stamp(self._results.path(inside)):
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

    def _stamp(self, path: str) -> str:
        """A copy holds only files and folders, so anything else gets a stamp that no list has."""
        if os.path.islink(path):
            return ""
        if os.path.isdir(path):
            return FOLDER
        return self._results.digest(path) if os.path.isfile(path) else ""

    def _stamps(self, path: str, inside: str) -> dict[str, str]:
        stamps = {inside: self._stamp(path)}
        for name in os.listdir(path) if stamps[inside] == FOLDER else ():
            stamps |= self._stamps(os.path.join(path, name), f"{inside}/{name}")
        return stamps
