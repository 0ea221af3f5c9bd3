"""Decides whether an earlier attempt at a step still holds, and records new attempts.

An attempt's folder is called `SERIAL.ATTEMPT-KEY-NONCE`. That name was never used before, and
others learn it from a promise or a fresh listing, so no machine has cached its absence. KEY covers
the command and its inputs. SERIAL is one more than any that the attempt found, and
ATTEMPT is its number within its task. Of the committed attempts with one key, the last one
counts whose record still holds.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from fsdispatch.core.origin import Origin
from fsdispatch.steps import format1
from fsdispatch.steps.file_sets import FOLDER, FileSet, StampedPath, folder_files, walk
from fsdispatch.steps.judge import Judge
from fsdispatch.steps.results_folder import MANIFEST, STEPS, Manifest, ResultsFolder
from fsdispatch.steps.work import Work
from fsdispatch.system import files

_ATTEMPTS_TRIED = 5  # An edit that was undone makes an earlier attempt hold again.
ATTEMPT = re.compile(r"([0-9]+)\.([0-9]+)-(\w+)-\w+")


class Kept(NamedTuple):
    attempt: str
    outputs: dict[str, FileSet]
    origin: Origin


class StepCache:
    """The attempts at one step, or at one piece of it. Each is known by its folder."""

    def __init__(self, results: ResultsFolder, work: Work) -> None:
        self._results = results
        self._work = work
        self._inside = f"{STEPS}/{work.step.name}/{work.piece}".rstrip("/")
        results.make(self._inside, sync=False)
        found = map(ATTEMPT.fullmatch, results.listing(self._inside))
        self._attempts = sorted((int(m[1]), int(m[2]), m[3], m[0]) for m in found if m)
        self.is_empty = not self._attempts

    def find(self, judge: Judge, *, keep: bool) -> Kept | str:
        """Return the latest attempt that still holds, or else say why none does."""
        work, reasons = self._work, []
        is_old = all(work.key != key for *_, key, _ in self._attempts) and self._has_format_1()
        for attempt in self._committed(format1.old_key(work) if is_old else work.key):
            if (manifest := self._results.manifest(attempt)) is None:
                reasons.append("its outputs were altered")
                break
            origin = judge.essential(manifest.origin or self._old_record(attempt))
            is_latest = attempt.endswith(self._attempts[-1][-1])
            reason = "" if keep else judge.why_outdated(origin, is_latest=is_latest)
            if not (reason or keep or is_old or manifest.given == work.given):
                reason = "its inputs changed"
            if not reason:
                return Kept(attempt, self._file_sets(attempt, manifest.stamps), origin)
            reasons.append(reason)
            if len(reasons) == _ATTEMPTS_TRIED:
                break
        others = "its command or inputs changed" if self._attempts else "new"
        return reasons[0] if reasons else others

    def latest(self) -> Kept | None:
        """Return the last committed attempt, whatever it was made from."""
        attempt = next(self._committed(None), None)
        if attempt and (manifest := self._results.manifest(attempt)):
            with suppress(KeyError):  # The step had other outputs then.
                outputs = self._file_sets(attempt, manifest.stamps)
                return Kept(attempt, outputs, manifest.origin or Origin())
        return None

    def records(self) -> Iterator[Origin]:
        manifests = map(self._results.manifest, self._committed(None))
        return (each.origin for each in manifests if each and each.origin)

    def _committed(self, key: str | None) -> Iterator[str]:
        for *_, own, name in reversed(self._attempts):
            if key in (own, None) and MANIFEST in self._results.listing(f"{self._inside}/{name}"):
                yield f"{self._inside}/{name}"

    def _has_format_1(self) -> bool:
        manifests = map(self._results.manifest, islice(self._committed(None), 1))
        return any(each and each.format == 1 for each in manifests)

    def _old_record(self, attempt: str) -> Origin:
        path = self._results.path
        return format1.old_record(self._work, path(), path(f"{attempt}/{MANIFEST}"))

    @contextmanager
    def new_attempt(self, job: str, number: int) -> Iterator[str]:
        """Yield a new attempt, which is removed if the block raises before `commit`."""
        serial = self._attempts[-1][0] + 1 if self._attempts else 1
        attempt = f"{self._inside}/{serial}.{number}-{self._work.key}-{secrets.token_hex(6)}"
        try:
            self._results.begin_attempt(job, attempt)
            yield attempt
        except BaseException:
            self._results.remove_attempt(job, attempt)
            raise

    def commit(self, job: str, attempt: str, origin: Origin) -> dict[str, FileSet]:
        """Make an attempt's files durable, let it count from now on, and return its outputs."""
        path, stamps = self._results.path(attempt), {}
        for name, entry in walk(path):
            files.sync_folder(entry.path)  # It syncs a file just as well.
            stamps[name] = FOLDER if entry.is_dir() else self._results.digest(entry.path)
        manifest = Manifest(attempt, self._results.sizes(attempt), stamps, self._work.given, origin)
        paths = (file.path for files in self._work.inputs.values() for file in files.values())
        prefix = f"{self._results.name}/"
        manifest.inputs = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        self._results.commit_attempt(job, manifest)
        return self._file_sets(attempt, stamps)

    def _file_sets(self, attempt: str, stamps: dict[str, str]) -> dict[str, FileSet]:
        outputs = {}
        for output, file in self._work.outputs.items():
            path = f"{self._results.name}/{attempt}/{file.rstrip('/')}"
            if file.endswith("/"):
                below = {n.removeprefix(file): s for n, s in stamps.items() if n.startswith(file)}
                outputs[output] = folder_files(path, below)
            else:
                outputs[output] = FileSet([StampedPath(path, stamps[file])], {})
        return outputs
