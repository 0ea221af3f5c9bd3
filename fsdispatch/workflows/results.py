"""The folder beside a workflow file.

    flow.toml.results/
      counts.txt                          a copy of each of the workflow's outputs
      .copies/counts.txt/NONCE.json       the digests of that copy's files
      steps/STEP/[PIECE/]2.1-KEY-NONCE/   a finished attempt, which never changes
      steps/.attempts/JOB/NONCE/          an attempt under way

A finished attempt's name was never used before, and others learn it from a promise or a fresh
listing, so no machine has cached its absence. KEY covers the command, programs and inputs. Of
several with one key the last counts: the first number is one more than any that the attempt
found, and the second is its number in its task.

Only a client makes a JOB folder, and it removes those of earlier jobs. That keeps an attempt
which outlived its job from putting anything in place.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fsdispatch.calls.errors import StepFailed
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system import files
from fsdispatch.workflows.plan import Item, Product, Products
from fsdispatch.workflows.stamping import FOLDER, digest, folder_product, walk

SUFFIX = ".results"
STEPS = "steps"
_ATTEMPTS = f"{STEPS}/.attempts"
_MANIFEST = ".fsdispatch.json"
_FORMAT = 1
_FINISHED = re.compile(r"([0-9]+)\.([0-9]+)-(\w+)-\w+")


class ResultsFolder:
    def __init__(self, farm: FarmFolder, base: str, name: str) -> None:
        """`base` is the workflow's folder on this machine, and `name` this one's in it."""
        self.disk = farm.disk
        self.name = name
        self._base = base
        self._mode = farm.folder_mode if farm.manifest.group else None

    def path(self, inside: str = "") -> str:
        return os.path.join(self._base, self.name, inside)

    def make(self, inside: str) -> str:
        """Unlike `os.makedirs`, it looks no name up before that exists."""
        path = self._base
        for part in (self.name, *inside.split("/")):
            path = os.path.join(path, part)
            with suppress(FileExistsError):
                self.disk.make_folder(path, self._mode)
                self.disk.sync_folder(os.path.dirname(path))
        return path

    def listing(self, inside: str = "") -> list[str]:
        try:
            return self.disk.list(self.path(inside))
        except FileNotFoundError:
            return []

    def begin_job(self, job: str) -> None:
        """Shut earlier jobs out."""
        attempts = self.make(_ATTEMPTS)
        for earlier in self.listing(_ATTEMPTS):
            shutil.rmtree(os.path.join(attempts, earlier), ignore_errors=True)
        self.make(f"{_ATTEMPTS}/{job}")

    def belongs_to(self, job: str) -> bool:
        return job in self.listing(_ATTEMPTS)

    def drafts(self, job: str) -> list[str]:
        inside = f"{_ATTEMPTS}/{job}"
        return [self.path(f"{inside}/{name}") for name in self.listing(inside)]

    @contextmanager
    def draft(self, job: str) -> Iterator[str]:
        """A private folder, which is removed unless it has been renamed."""
        path = self.path(f"{_ATTEMPTS}/{job}/{secrets.token_hex(6)}")
        try:
            self.disk.make_folder(path, self._mode)
        except FileNotFoundError:
            raise StepFailed(
                f"{self.name} was removed, or a later job has taken it over. Run the workflow again"
            ) from None
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def put_in_place(self, draft: str, inside: str) -> None:
        parent, _, name = inside.rpartition("/")
        try:
            self.disk.rename(draft, self.path(inside))
        except OSError:
            if name not in self.listing(parent):  # Else only the server's reply was lost.
                raise
        self.disk.sync_folder(self.path(parent))


class Shelf:
    """The finished attempts at one step, or at one piece of it."""

    def __init__(self, results: ResultsFolder, name: str, outputs: dict[str, str]) -> None:
        self._results = results
        self._inside = f"{STEPS}/{name}"
        self._outputs = outputs
        found = map(_FINISHED.fullmatch, results.disk.list(results.make(self._inside)))
        self._finished = sorted((int(m[1]), int(m[2]), m[3], m[0]) for m in found if m)

    def find(self, key: str) -> tuple[str, Products] | None:
        """The last attempt with this key and what it made, if all of that is still there."""
        name = next((name for *_, own, name in reversed(self._finished) if own == key), None)
        if name is None:
            return None
        path = self._results.path(f"{self._inside}/{name}")
        try:
            with open(os.path.join(path, _MANIFEST), "rb") as file:
                manifest = json.load(file)
            if (manifest["format"], manifest["sizes"]) != (_FORMAT, _sizes(path)):
                return None
            return self._path_of(name), self._products(name, manifest["stamps"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None

    def add(self, draft: str, key: str, attempt: int) -> Products:
        stamps = {}
        for name, entry in walk(draft):
            files.sync_folder(entry.path)  # It syncs a file just as well.
            stamps[name] = FOLDER if entry.is_dir() else digest(entry.path)
        manifest = json.dumps({"format": _FORMAT, "sizes": _sizes(draft), "stamps": stamps})
        disk = self._results.disk
        disk.put(os.path.join(draft, _MANIFEST), manifest.encode(), "replace", None, sync=True)
        disk.sync_folder(draft)
        serial = self._finished[-1][0] + 1 if self._finished else 1
        name = f"{serial}.{attempt}-{key}-{os.path.basename(draft)}"
        self._results.put_in_place(draft, f"{self._inside}/{name}")
        return self._products(name, stamps)

    def _path_of(self, name: str) -> str:
        return f"{self._results.name}/{self._inside}/{name}"

    def _products(self, attempt: str, stamps: dict[str, str]) -> Products:
        products = {}
        for output, file in self._outputs.items():
            path = f"{self._path_of(attempt)}/{file.rstrip('/')}"
            if file.endswith("/"):
                below = {n.removeprefix(file): s for n, s in stamps.items() if n.startswith(file)}
                products[output] = folder_product(path, below)
            else:
                products[output] = Product([Item(path, stamps[file])], {})
        return products


def _sizes(folder: str) -> dict[str, int]:
    entries = (each for each in walk(folder) if each[0] != _MANIFEST)
    return {name: 0 if entry.is_dir() else entry.stat().st_size for name, entry in entries}
