"""Decides whether an earlier attempt at a step still holds, and records new attempts.

An attempt's folder is called `SERIAL.ATTEMPT-KEY-NONCE`. That name was never used before, and
others learn it from a promise or a fresh listing, so no machine has cached its absence. KEY covers
the command, its programs and its inputs. SERIAL is one more than any that the attempt found, and
ATTEMPT is its number within its task. Of several committed attempts with one key, the last counts.
"""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from fsdispatch.commands.programs import ProgramStamps
from fsdispatch.commands.shell import named_programs
from fsdispatch.steps.file_sets import FOLDER, FileSet, StampedPath, folder_files, stamp_of, walk
from fsdispatch.steps.results_folder import MANIFEST, STEPS, ResultsFolder
from fsdispatch.steps.tasks import Step
from fsdispatch.system import files

_FORMAT = 1
_ATTEMPT = re.compile(r"([0-9]+)\.([0-9]+)-(\w+)-\w+")


def step_key(step: Step, inputs: dict[str, list[StampedPath]], env: dict[str, str]) -> str:
    """Return a stamp of all that decides a step's outputs. Call it in the step's folder."""
    # A program on the share is taken as it is now, since `retry` follows a repair. One with an
    # absolute path may differ between machines, so it is taken as the submitter has it.
    relative = (path for path in named_programs(step.command) if not os.path.isabs(path))
    absolute = [each for each in step.programs.split("\n") if os.path.isabs(each.partition(" ")[2])]
    stamps = {
        name: [(os.path.basename(file.path), file.stamp) for file in each]
        for name, each in inputs.items()
    }
    tables = [sorted(table.items()) for table in (stamps, step.outputs, env)]
    return stamp_of((step.command, step.folder, ProgramStamps().of(relative), absolute, tables))


class StepCache:
    """The attempts at one step, or at one piece of it. Each is known by its folder."""

    def __init__(self, results: ResultsFolder, job: str, step: Step, piece: str) -> None:
        self._results = results
        self._job = job
        self._outputs = step.outputs
        self._inside = f"{STEPS}/{step.name}/{piece}".rstrip("/")
        found = map(_ATTEMPT.fullmatch, results.disk.list(results.make(self._inside, sync=False)))
        self._attempts = sorted((int(m[1]), int(m[2]), m[3], m[0]) for m in found if m)

    def find(self, key: str) -> tuple[str, dict[str, FileSet]] | None:
        """Return the attempt that counts for this key and its outputs, if all are still there."""
        same = (f"{self._inside}/{name}" for *_, own, name in self._attempts[::-1] if own == key)
        attempt = next((each for each in same if MANIFEST in self._results.listing(each)), None)
        if attempt is None:
            return None
        path = self._results.path(attempt)
        try:
            with open(os.path.join(path, MANIFEST), "rb") as file:
                manifest = json.load(file)
            if (manifest["format"], manifest["sizes"]) != (_FORMAT, _sizes(path)):
                return None
            return attempt, self._file_sets(attempt, manifest["stamps"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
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

    def commit(self, attempt: str) -> dict[str, FileSet]:
        """Make an attempt's files durable, let it count from now on, and return its outputs."""
        path, stamps = self._results.path(attempt), {}
        for name, entry in walk(path):
            files.sync_folder(entry.path)  # It syncs a file just as well.
            stamps[name] = FOLDER if entry.is_dir() else self._results.digest(entry.path)
        manifest = {"format": _FORMAT, "sizes": _sizes(path), "stamps": stamps}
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
