"""The folder beside a workflow file, which holds all that its steps make.

    flow.toml.results/
      counts.txt                          a copy of each of the workflow's outputs
      .copies/counts.txt/NONCE.json       the digests of that copy's files
      steps/STEP/[PIECE/]2.1-KEY-NONCE/   an attempt at a step
        .fsdispatch.json                  its manifest, which it gets only by succeeding
      steps/.attempts/JOB/NONCE.json      the pending manifest of an attempt under way
      steps/.attempts/JOB/NONCE/          a copy under way
      steps/.attempts/JOB/notes           what the submitter found out for the slaves

An attempt runs in its final folder, so a path that it writes into an output stays valid. It
commits by moving its manifest there. Only a client makes a JOB folder, and it removes those of
earlier jobs, so an attempt that outlives its job has no manifest left to move.
"""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from fsdispatch.commands.stamps import content_stamp, pieces_of
from fsdispatch.core.origin import Origin
from fsdispatch.errors import FarmError
from fsdispatch.share import codec
from fsdispatch.share.disk import Disk
from fsdispatch.share.farm import FarmFolder
from fsdispatch.steps.file_sets import walk
from fsdispatch.steps.judge import Notes

SUFFIX = ".results"
STEPS = "steps"
MANIFEST = ".fsdispatch.json"
_UNDER_WAY = f"{STEPS}/.attempts"
_ABANDONED = ".abandoned"
_NOTES = "notes"
_BLOCK_BYTES = 1 << 20


class Manifest(msgspec.Struct):
    """It describes an attempt. One of release 0.1.0 has only sizes and stamps."""

    folder: str = ""
    sizes: dict[str, int] = {}
    stamps: dict[str, str] = {}
    given: str = ""
    origin: Origin | None = None
    format: int = 2
    inputs: list[str] = []  # Its outputs may hold these paths of other attempts' outputs.


class ResultsFolder:
    """A parameter called `inside` is a path within the folder, and `job` is a job's token."""

    def __init__(
        self,
        farm: FarmFolder | None,
        base: str,
        name: str,
        poll: Callable[[], object] = lambda: None,
    ) -> None:
        """The folder is `name` in `base`. Long reads call `poll`, which may raise to end them."""
        self.disk = farm.disk if farm else Disk.holding(os.path.realpath(base))
        self.name = name
        self._base = base
        self._mode = farm.folder_mode if farm and farm.manifest.group else None
        self._poll = poll

    def path(self, inside: str = "") -> str:
        return os.path.join(self._base, self.name, inside)

    def make(self, inside: str, *, sync: bool = True) -> str:
        """Make a folder and its parents, and look no name up, since NFS would cache its absence."""
        path = self._base
        for part in (self.name, *inside.split("/")):
            path = os.path.join(path, part)
            with suppress(FileExistsError):
                self.disk.make_folder(path, self._mode)
                if sync:
                    self.disk.sync_folder(os.path.dirname(path))
        return path

    def listing(self, inside: str = "") -> list[str]:
        try:
            return self.disk.list(self.path(inside))
        except FileNotFoundError:
            return []

    def blocks(self, path: str) -> Iterator[bytes]:
        with open(path, "rb", buffering=0) as file:
            for block in pieces_of(file.fileno(), _BLOCK_BYTES):
                self._poll()
                yield block

    def digest(self, path: str) -> str:
        return content_stamp(b"", self.blocks(path))

    def sizes(self, attempt: str) -> dict[str, int]:
        entries = (each for each in walk(self.path(attempt)) if each[0] != MANIFEST)
        return {name: 0 if entry.is_dir() else entry.stat().st_size for name, entry in entries}

    def manifest(self, attempt: str) -> Manifest | None:
        """Return the manifest of a committed attempt, unless its files have been altered."""
        try:
            with open(self.path(f"{attempt}/{MANIFEST}"), "rb") as file:
                manifest: Manifest = codec.convert(json.load(file), Manifest)
            is_whole = manifest.format in (1, 2) and manifest.sizes == self.sizes(attempt)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return None
        return manifest if is_whole else None

    def put_in_place(self, source: str, inside: str) -> None:
        parent, _, name = inside.rpartition("/")
        try:
            self.disk.rename(source, self.path(inside))
        except OSError:
            if name not in self.listing(parent):  # Otherwise only the server's reply was lost.
                raise
        self.disk.sync_folder(self.path(parent))

    def begin_job(self, job: str, notes: Notes) -> None:
        """Let this job's attempts commit, and no longer those of earlier jobs."""
        under_way = self.make(_UNDER_WAY)
        for earlier in self.listing(_UNDER_WAY):
            self.remove_unfinished(earlier)
            shutil.rmtree(os.path.join(under_way, earlier), ignore_errors=True)
        folder = self.make(f"{_UNDER_WAY}/{job}")
        if notes != Notes():
            text = json.dumps(msgspec.to_builtins(notes)).encode()
            self.disk.put(os.path.join(folder, _NOTES), text, "replace", None, sync=True)

    def notes(self, job: str) -> Notes:
        if _NOTES not in self.listing(f"{_UNDER_WAY}/{job}"):
            return Notes()
        with open(self.path(f"{_UNDER_WAY}/{job}/{_NOTES}"), "rb") as file:
            return msgspec.convert(json.load(file), Notes)

    def belongs_to(self, job: str) -> bool:
        return job in self.listing(_UNDER_WAY)

    @contextmanager
    def scratch_folder(self, job: str) -> Iterator[str]:
        """Yield a private folder from which files can be renamed into place."""
        path = self.path(f"{_UNDER_WAY}/{job}/{secrets.token_hex(6)}")
        with self._unless_taken_over():
            self.disk.make_folder(path, self._mode)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def begin_attempt(self, job: str, inside: str) -> None:
        """Make an attempt's folder. Its pending manifest names it, so that it can be removed."""
        with self._unless_taken_over(), open(self._pending(job, inside), "x") as file:
            json.dump({"folder": inside}, file)
        self.disk.make_folder(self.path(inside), self._mode)

    def commit_attempt(self, job: str, manifest: Manifest) -> None:
        inside = manifest.folder
        pending = self._pending(job, inside)
        with self._unless_taken_over():
            with open(pending, "r+") as file:  # This mode cannot bring a removed one back.
                file.write(json.dumps(msgspec.to_builtins(manifest)))
            self.put_in_place(pending, f"{inside}/{MANIFEST}")
        if sys.platform == "linux":  # Its file systems sync a new folder with the way to it.
            return
        # Syncing the folders above it only now lets one journal commit serve them all.
        while (inside := inside.rpartition("/")[0]) != STEPS:
            self.disk.sync_folder(self.path(inside))
        self.disk.sync_folder(self.path(STEPS))

    def remove_attempt(self, job: str, inside: str) -> None:
        """Remove an attempt unless it has committed. Afterwards it cannot commit."""
        pending = self._pending(job, inside)
        with suppress(OSError):
            # The manifest goes last, so that it still names the folder if this process is killed.
            with suppress(FileNotFoundError):
                self.disk.rename(pending, pending + _ABANDONED)
            if MANIFEST not in self.listing(inside):
                with suppress(FileNotFoundError):
                    shutil.rmtree(self.path(inside))
            self.disk.remove(pending + _ABANDONED)

    def remove_unfinished(self, job: str) -> None:
        """Remove what the job's killed attempts and copies have left."""
        for name in self.listing(f"{_UNDER_WAY}/{job}"):
            path = self.path(f"{_UNDER_WAY}/{job}/{name}")
            if os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)
                continue
            with suppress(OSError, ValueError, LookupError, TypeError):
                with open(path, "rb") as file:
                    inside = str(json.load(file)["folder"])
                is_a_step = inside.startswith(f"{STEPS}/") and ".." not in inside.split("/")
                if is_a_step and self._pending(job, inside) == path.removesuffix(_ABANDONED):
                    self.remove_attempt(job, inside)

    def _pending(self, job: str, attempt: str) -> str:
        return self.path(f"{_UNDER_WAY}/{job}/{attempt.rpartition('-')[2]}.json")

    @contextmanager
    def _unless_taken_over(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FarmError(
                f"{self.name} was removed, or a later job has taken it over. Run the workflow again"
            ) from None
