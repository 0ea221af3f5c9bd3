"""This module reads a job's results in another order than they were stored in."""

import weakref
from array import array
from collections import Counter
from io import SEEK_END
from tempfile import SpooledTemporaryFile

import msgspec

from fsdispatch.core.job import JobState
from fsdispatch.core.records import Completed
from fsdispatch.core.spec import Location
from fsdispatch.errors import FarmError
from fsdispatch.share import codec
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Frame, JobFiles, Outcome, Store

MEMORY_BYTES = 32 << 20  # A larger spool moves to a temporary file.
_decode = msgspec.msgpack.Decoder(Outcome).decode


class SpoolingStore(Store):
    """This store copies a frame that it reads twice to a spool, where a result can be read alone.

    It serves one thread and one job.
    """

    def __init__(self, farm: FarmFolder) -> None:
        super().__init__(farm)
        self._reads: Counter[Location] = Counter()
        self._copied: set[Location] = set()
        self._spool = SpooledTemporaryFile(MEMORY_BYTES, buffering=512)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        # By task, these say which result the spool has, and where that starts and how long it is.
        self._completions: list[Completed | None] = []
        self._places = array("q")

    def outcome(self, job: JobState, completion: Completed, task: int) -> Outcome:
        if task < len(self._completions) and self._completions[task] is completion:
            self._spool.seek(self._places[2 * task])
            return _decode(self._spool.read(self._places[2 * task + 1]))
        return self._frame_of(job, completion).outcome(task)

    def plain_outputs(self, job: JobState, completion: Completed) -> dict[int, bytes]:
        """Return a frame's outputs that have no details, unless they must come from the spool."""
        return (
            {} if completion.at in self._copied else self._frame_of(job, completion).plain_outputs
        )

    def _frame_of(self, job: JobState, completion: Completed) -> Frame:
        frame = self.frame(job, completion.at)
        if self._reads[completion.at] > 1 and completion.at not in self._copied:
            try:
                self._copy(job, completion, frame)
            except OSError as error:
                raise FarmError(
                    f"Cannot put the results in order in a temporary file: {error.strerror}. "
                    "Set TMPDIR to a folder with room for them, and type the command again."
                ) from None
        return frame

    def _read_frame(self, files: JobFiles, at: Location) -> Frame:
        self._reads[at] += 1
        return super()._read_frame(files, at)

    def _copy(self, job: JobState, completion: Completed, frame: Frame) -> None:
        new = len(job.tasks) - len(self._completions)
        self._completions += [None] * new
        self._places += array("q", [0, 0]) * new
        tasks = [task for task in frame.positions if job.completion_of(task) is completion]
        parts = list(map(codec.encode_binary, map(frame.outcome, tasks)))
        start = self._spool.seek(0, SEEK_END)
        self._spool.write(b"".join(parts))
        self._spool.flush()
        for task, size in zip(tasks, map(len, parts), strict=True):
            self._completions[task] = completion
            self._places[2 * task], self._places[2 * task + 1] = start, size
            start += size
        self._copied.add(completion.at)
