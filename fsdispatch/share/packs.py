"""Where a job's inputs and results are stored, and reading them back.

Each incarnation of a slave appends a job's results to one pack, which is never renamed: the
ledger names the frames that count. Output that is large, or of a task that runs for long, goes
to an output file of its own, named after the attempt. A slave that may not write beside the inputs
keeps both in the farm.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from hashlib import blake2b

from msgspec import Struct, structs

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import (
    FIELD_SEPARATOR,
    Batch,
    Detail,
    Emission,
    Inputs,
    Results,
    Usage,
    Value,
    Work,
)
from fsdispatch.core.origin import Origin
from fsdispatch.core.records import Completed, Emitted
from fsdispatch.core.spec import JobSpec, Location
from fsdispatch.share import codec
from fsdispatch.share.append_file import AppendFile, read_frame
from fsdispatch.share.disk import UNWRITABLE, Writer
from fsdispatch.share.farm import FarmFolder, confined

NAME_BYTES = 255
SUCCESS = Detail()
UNMEASURED = Usage()


class JobFiles:
    """The paths of one job's results on this machine."""

    def __init__(self, farm: FarmFolder, token: str, spec: JobSpec) -> None:
        self.farm = farm
        self.token = confined(token)
        self.spec = spec
        self.source = farm.find(spec.path) if spec.path else ""
        packed = spec.results == "packed"
        self._farm_folder = farm.path(f"jobs/{token}")
        self.folder = f"{self.source}.results" if packed else self._farm_folder
        # Beside a user's files, results are as open as that user's other files.
        self.file_mode = farm.file_mode if spec.results == "farm" or farm.manifest.group else None
        self._refreshed: set[str] = set()

    def refresh_beside(self, name: str) -> None:
        """List a task's folder once, since NFS may remember earlier results as missing."""
        folder = os.path.dirname(self.task_file(name))
        if not self.farm.disk.local and folder not in self._refreshed:
            self.farm.disk.list(folder)
            self._refreshed.add(folder)

    def create_log(self, writer: str, suffix: str = "pack") -> AppendFile:
        farm, base = self.farm, f"{self.token}-{writer}.{suffix}"
        if self.spec.results == "packed":
            try:
                self._make_folder(self.folder, farm.folder_mode if farm.manifest.group else None)
                return AppendFile(farm, base, self._create(os.path.join(self.folder, base)))
            except OSError as error:
                if error.errno not in UNWRITABLE:
                    raise
        return AppendFile(farm, f"jobs/{self.token}/{base}", self.create_in_farm(base))

    def create_output_file(
        self, slave: str, ticket: int, task: int, stream: str, name: str
    ) -> Writer:
        path = self.output_file(slave, ticket, task, stream, name)
        self.refuse_links(name)
        try:
            if self.spec.results == "packed":  # It is missing if the pack had to go to the farm.
                self._make_folder(self.folder, None)
            return self._create(path)
        except OSError as error:
            if error.errno not in UNWRITABLE:
                raise
        return self.create_in_farm(os.path.basename(path))

    def read_frame(self, at: Location) -> bytes:
        folder, _, base = at.file.rpartition("/")
        path = os.path.join(self._farm_folder if folder else self.folder, confined(base))
        try:
            return read_frame(self.farm, at, path)
        except FileNotFoundError:
            if self.farm.disk.local:
                raise
        # The submitter has looked for the results folder, so NFS may remember it as missing.
        for each in (os.path.dirname(os.path.dirname(path)), os.path.dirname(path)):
            self.farm.disk.list(each)
        return read_frame(self.farm, at, path)

    def output_file(self, slave: str, ticket: int, task: int, stream: str, name: str = "") -> str:
        """Return the path of an attempt's large output. `name` is the task's file, if any."""
        base = confined(f"{self.token}-{slave}-{ticket}-{task + 1}.{stream}")
        if self.spec.results != "beside":
            return os.path.join(self.folder, base)
        return os.path.join(os.path.dirname(self.task_file(name)), f".fsdispatch-{base}")

    def output_file_in_farm(self, usual: str) -> str | None:
        """Return where an output file is, if its slave had to keep it in the farm instead."""
        path = os.path.join(self._farm_folder, os.path.basename(usual))
        with suppress(FileNotFoundError):
            if path != usual and self.farm.disk.size(path):
                return path
        return None

    def create_in_farm(self, base: str) -> Writer:
        self._make_folder(self._farm_folder, self.farm.folder_mode)
        if os.path.islink(self._farm_folder):
            raise OSError(errno.ELOOP, "The job's folder has become a link", self._farm_folder)
        return self._create(os.path.join(self._farm_folder, base))

    def _make_folder(self, folder: str, mode: int | None) -> None:
        with suppress(FileExistsError):
            self.farm.disk.make_folder(folder, mode)
            self.farm.disk.sync_folder(os.path.dirname(folder))

    def _create(self, path: str) -> Writer:
        writer = self.farm.disk.open(path, "keep", self.file_mode)
        self.farm.disk.sync_folder(os.path.dirname(path))
        return writer

    def task_file(self, name: str) -> str:
        if os.path.isabs(name) or ".." in name.replace(os.sep, "/").split("/"):
            confined(name)
        return os.path.join(self.source, name)

    def refuse_links(self, name: str) -> None:
        """Refuse to write below a link. No linked folder is ever listed, so someone planted it."""
        while name := os.path.dirname(name):
            if os.path.islink(folder := self.task_file(name)):
                raise OSError(errno.ELOOP, "The task's folder has become a link", folder)

    def beside(self, name: str, suffix: str) -> str:
        return f"{_result_stem(self.task_file(name))}.{suffix}"


@lru_cache(64)
def _result_stem(path: str) -> str:
    """Return the path itself, or a shorter one if its name leaves no room for a suffix."""
    folder, base = os.path.split(path)
    raw = os.fsencode(base)
    room = NAME_BYTES - len(".result.json")
    if len(raw) <= room:
        return path
    digest = blake2b(raw, digest_size=4).hexdigest()
    return os.path.join(folder, f"{raw[: room - 9].decode(errors='ignore')}~{digest}")


def input_text(spec: JobSpec, raw: bytes) -> str:
    """A task's input as users know it. That is a call's function, or a graph task's name."""
    if spec.action in ("call", "graph"):
        raw = raw.partition(FIELD_SEPARATOR)[0]
    return raw.replace(FIELD_SEPARATOR, b" ").decode(sys.getfilesystemencoding(), "surrogateescape")


class Outcome(Struct, array_like=True, gc=False):
    """One attempt's stored result."""

    seconds: float
    stdout: bytes
    value: bytes
    detail: Detail
    usage: Usage


class Frame:
    """Results that were stored together."""

    def __init__(self, payload: bytes) -> None:
        self.results: Results = codec.decode(payload, Results)

    @cached_property
    def positions(self) -> dict[int, int]:
        return dict(zip(self.results.tasks, range(len(self.results.tasks)), strict=True))

    @cached_property
    def plain_outputs(self) -> dict[int, bytes]:
        """This has the standard output of each task that has no details."""
        outputs = dict(zip(self.results.tasks, self.results.stdout, strict=True))
        for task in self.results.details:
            outputs.pop(task, None)
        return outputs

    def outcome(self, task: int) -> Outcome:
        results, position = self.results, self.positions[task]
        return Outcome(
            results.seconds[position],
            results.stdout[position],
            results.values[position] if results.values else b"",
            results.details.get(task, SUCCESS),
            results.usage.get(task, UNMEASURED),
        )


class _OnlyOrigins(Struct):
    """Decoding a frame into this skips its outputs."""

    origins: list[Origin] = []


class Store:
    """Reads stored inputs and results, and keeps the latest few frames. Any thread may use it."""

    def __init__(self, farm: FarmFolder, frames_kept: int = 16) -> None:
        self.farm = farm
        self.batch = lru_cache(frames_kept)(self._read_batch)
        self._frame = lru_cache(frames_kept)(self._read_frame)
        self._files: dict[str, JobFiles] = {}

    def files(self, job: JobState) -> JobFiles:
        files = self._files.get(job.token)
        if files is None or files.spec is not job.spec:
            files = self._files[job.token] = JobFiles(self.farm, job.token, job.spec)
        return files

    def input_of(self, job: JobState, task: int) -> bytes:
        return self._input_in(job.batch_of(task), task)

    def label(self, job: JobState, task: int) -> str:
        return input_text(job.spec, self.input_of(job, task))

    def ticket_label(self, work: Work) -> str:
        """Name a ticket's first task. An unreadable input is left for the slave to report."""
        task = work.tasks[0][0]
        inputs = next(each for each in reversed(work.inputs) if task in ranges.each(each.tasks))
        try:
            return input_text(work.spec, self._input_in(inputs, task)[:24])
        except OSError:
            return ""

    def _input_in(self, inputs: Inputs, task: int) -> bytes:
        return self.batch(inputs.at).inputs[ranges.index(inputs.tasks, task)]

    def listed(self, inputs: Inputs) -> Iterator[tuple[int, bytes]]:
        """Each task of a batch, with its input."""
        pairs = zip(ranges.each(inputs.tasks), self.batch(inputs.at).inputs, strict=False)
        return (pair for pair in pairs if pair[0] >= 0)

    def frame(self, job: JobState, at: Location) -> Frame:
        return self._frame(self.files(job), at)

    def outcome(self, job: JobState, completion: Completed, task: int) -> Outcome:
        return self.frame(job, completion.at).outcome(task)

    def outcome_behind(self, files: JobFiles, value: Value) -> Outcome:
        """Return the result that settled a promise. If a task delivered it, that is the value."""
        outcome = self._frame(files, value.at).outcome(value.task)
        if value.delivered:
            return structs.replace(outcome, value=outcome.detail.delivered[value.delivered])
        return outcome

    def origins(self, job: JobState, completion: Completed) -> list[Origin] | None:
        """Return the records in a frame of results, or None if that frame is lost."""
        with self.unless_damaged():
            payload = self.files(job).read_frame(completion.at)
            stored: _OnlyOrigins = codec.decode(payload, _OnlyOrigins)
            return stored.origins
        return None

    @contextmanager
    def unless_damaged(self) -> Iterator[None]:
        """Leave the block if what it reads is lost for good. A passing error is raised."""
        try:
            yield
        except OSError as error:
            if self.farm.will_pass(error):
                raise

    def number_of(self, job: JobState, task: int) -> int:
        """Return the task's number among the job's inputs, from 1."""
        inputs = job.batch_of(task)
        return self.batch(inputs.at).first + ranges.index(inputs.tasks, task) + 1

    def stamp_of(self, job: JobState, task: int) -> str:
        inputs = job.batch_of(task)
        return self.batch(inputs.at).stamp(ranges.index(inputs.tasks, task))

    def emissions(self, job: JobState, record: Emitted) -> list[Emission]:
        found: list[Emission] = codec.decode(self.files(job).read_frame(record.at), list[Emission])
        return found[record.skip :]

    def _read_batch(self, at: Location) -> Batch:
        batch: Batch = codec.decode(read_frame(self.farm, at), Batch)
        return batch

    def _read_frame(self, files: JobFiles, at: Location) -> Frame:
        return Frame(files.read_frame(at))
