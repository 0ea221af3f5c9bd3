"""Decides whether an earlier attempt at a step still holds, and records new attempts.

An attempt's folder is called `SERIAL.ATTEMPT-KEY-NONCE`. That name was never used before, and
others learn it from a promise or a fresh listing, so no machine has cached its absence. KEY covers
the command and its inputs. SERIAL is one more than any that the attempt found, and
ATTEMPT is its number within its task. Of the committed attempts with one key, the last one
counts whose record still holds.
"""

import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from fsdispatch.core.origin import Origin
from fsdispatch.steps.file_sets import FOLDER, FileSet, StampedPath, folder_files, stamp_of, walk
from fsdispatch.steps.results_folder import MANIFEST, STEPS, ResultsFolder
from fsdispatch.steps.tasks import Step
from fsdispatch.system import files

_FORMAT = 2
_ATTEMPTS_TRIED = 5  # An edit that was undone makes an earlier attempt hold again.
_ATTEMPT = re.compile(r"([0-9]+)\.([0-9]+)-(\w+)-\w+")


class Kept(NamedTuple):
    attempt: str
    outputs: dict[str, FileSet]
    origin: Origin


def step_key(step: Step, inputs: dict[str, dict[str, StampedPath]], env: dict[str, str]) -> str:
    """Return a stamp of all that the workflow says about a step. Its record has the rest."""
    stamps = {
        name: [(piece, os.path.basename(file.path), file.stamp) for piece, file in each.items()]
        for name, each in inputs.items()
    }
    tables = [sorted(table.items()) for table in (stamps, step.outputs, env)]
    return stamp_of((step.command, step.folder, tables))


class StepCache:
    """The attempts at one step, or at one piece of it. Each is known by its folder."""

    def __init__(self, results: ResultsFolder, job: str, step: Step, piece: str) -> None:
        self._results = results
        self._job = job
        self._outputs = step.outputs
        self._inside = f"{STEPS}/{step.name}/{piece}".rstrip("/")
        found = map(_ATTEMPT.fullmatch, results.disk.list(results.make(self._inside, sync=False)))
        self._attempts = sorted((int(m[1]), int(m[2]), m[3], m[0]) for m in found if m)

    def find(self, key: str, why_outdated: Callable[[Origin], str]) -> Kept | str:
        """Return the latest attempt with this key that still holds, or else say why none does."""
        same = (f"{self._inside}/{name}" for *_, own, name in self._attempts[::-1] if own == key)
        reasons = []
        for attempt in (each for each in same if MANIFEST in self._results.listing(each)):
            kept = self._read(attempt)
            reasons.append(why_outdated(kept.origin) if kept else "its outputs were altered")
            if kept and not reasons[-1]:
                return kept
            if not kept or len(reasons) == _ATTEMPTS_TRIED:
                break
        others = "its command or inputs changed" if self._attempts else "new"
        return reasons[0] if reasons else others

    def _read(self, attempt: str) -> Kept | None:
        path = self._results.path(attempt)
        try:
            with open(os.path.join(path, MANIFEST), "rb") as file:
                manifest = json.load(file)
            if (manifest["format"], manifest["sizes"]) != (_FORMAT, _sizes(path)):
                return None
            origin = msgspec.convert(manifest["origin"], Origin, str_keys=True)
            return Kept(attempt, self._file_sets(attempt, manifest["stamps"]), origin)
        except (FileNotFoundError, ValueError, LookupError, TypeError, msgspec.DecodeError):
            return None

    @contextmanager
    def new_attempt(self, key: str, number: int) -> Iterator[str]:
        """Yield a new attempt, which is removed if the block raises before `commit`."""
        serial = self._attempts[-1][0] + 1 if self._attempts else 1
        attempt = f"{self._inside}/{serial}.{number}-{key}-{secrets.token_hex(6)}"
        try:
            self._results.begin_attempt(self._job, attempt)
            yield attempt
        except BaseException:
            self._results.remove_attempt(self._job, attempt)
            raise

    def commit(self, attempt: str, origin: Origin) -> dict[str, FileSet]:
        """Make an attempt's files durable, let it count from now on, and return its outputs."""
        path, stamps = self._results.path(attempt), {}
        for name, entry in walk(path):
            files.sync_folder(entry.path)  # It syncs a file just as well.
            stamps[name] = FOLDER if entry.is_dir() else self._results.digest(entry.path)
        manifest = {"format": _FORMAT, "sizes": _sizes(path), "stamps": stamps}
        manifest["origin"] = msgspec.to_builtins(origin)
        self._results.commit_attempt(self._job, attempt, manifest)
        return self._file_sets(attempt, stamps)

    def _file_sets(self, attempt: str, stamps: dict[str, str]) -> dict[str, FileSet]:
        outputs = {}
        for output, file in self._outputs.items():
            path = f"{self._results.name}/{attempt}/{file.rstrip('/')}"
            if file.endswith("/"):
                below = {n.removeprefix(file): s for n, s in stamps.items() if n.startswith(file)}
                outputs[output] = folder_files(path, below)
            else:
                outputs[output] = FileSet([StampedPath(path, stamps[file])], {})
        return outputs


def _sizes(folder: str) -> dict[str, int]:
    entries = (each for each in walk(folder) if each[0] != MANIFEST)
    return {name: 0 if entry.is_dir() else entry.stat().st_size for name, entry in entries}
