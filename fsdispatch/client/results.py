"""Reading a job's results back, in input order."""

import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Inputs
from fsdispatch.core.records import Completed
from fsdispatch.core.tasks import UNFINISHED
from fsdispatch.errors import FarmError
from fsdispatch.share import result_files
from fsdispatch.share.append_file import read_pieces
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.feeds import feed_file
from fsdispatch.share.packs import JobFiles, Outcome, Store

# These are neighbouring tasks, from a start to a stop, whose results were stored together.
Run = tuple[int, int, Completed | None]


class Row(NamedTuple):
    task: int
    input: bytes
    completion: Completed | None
    outcome: Outcome | None


def rows(store: Store, job: JobState, only: int | None = None) -> Iterator[Row]:
    """Every task of the job, or those in one state."""
    for inputs in job.listing:
        if only is not None and not job.tasks.find(
            only, within=[t for t in inputs.tasks if t[0] >= 0]
        ):
            continue
        for task, raw in store.listed(inputs):
            if job.tasks.is_hidden(task):
                continue
            # A file that changed while the job ran is listed twice.
            if job.batch_of(task) is inputs and (only is None or job.tasks[task] == only):
                yield row_of(store, job, task, raw)


def row_of(store: Store, job: JobState, task: int, raw: bytes) -> Row:
    completion = job.completion_of(task)
    outcome = store.outcome(job, completion, task) if completion else None
    return Row(task, raw, completion, outcome)


def output(store: Store, job: JobState, row: Row, stream: str) -> Iterator[bytes]:
    """A result's "out" or "err", in pieces, whatever its size."""
    completion, outcome = row.completion, row.outcome
    if completion is None or outcome is None:
        return
    if stream not in outcome.detail.spilled:
        yield outcome.stdout if stream == "out" else outcome.detail.stderr
        return
    farm, files, name = store.farm, store.files(job), os.fsdecode(row.input)
    path = files.spill(completion.slave, completion.ticket, row.task, stream, name)
    if in_farm := files.spill_in_farm(path):
        path = in_farm
    elif job.spec.results == "beside":
        path = _spill_or_published(farm, files, name, completion, stream, path)
    expected = outcome.detail.spilled[stream]
    # With a key, nothing is passed on before all of it is known to be genuine.
    for passing_on in (False, True) if farm.manifest.key_check else (True,):
        check = farm.checksum.running_check()
        for data in read_pieces(farm, path):
            check.update(data)
            if passing_on:
                yield data
        if check.hexdigest() != expected:
            raise OSError(errno.EBADMSG, "Damaged or altered", path)


def _spill_or_published(
    farm: FarmFolder, files: JobFiles, name: str, completion: Completed, stream: str, spill: str
) -> str:
    """Publishing renames the spill beside the task. It may be under way, or have failed."""
    attempt = result_files.attempt_name(files, completion)
    found = result_files.read_summary(farm, files, name)
    if found.attempt != attempt:
        if os.path.basename(spill) in farm.disk.list(os.path.dirname(spill)):
            return spill
        found = result_files.read_summary(farm, files, name)
    published = result_files.stream_paths(files, name, found).get(stream) or files.beside(
        name, stream
    )
    if found.attempt in (attempt, "") and farm.disk.exists(published):
        return published  # With no summary, its check will tell.
    raise FarmError(
        f"{published} has been removed, or replaced by a later job's output. "
        "Type this job's command again to make it anew."
    )


def finished_runs(job: JobState, start: int, stop: int) -> tuple[list[Run], int]:
    """Return the runs of ended tasks from `start` on, and the first task that has not ended."""
    unfinished = job.tasks.find(*UNFINISHED, within=[(start, stop)])
    if not (unfinished or job.complete):  # The job may be in the middle of a new listing.
        unfinished = job.tasks.find(*UNFINISHED, within=[(start, stop)], listed=False)
    end = unfinished[0][0] if unfinished else stop
    return list(job.result_runs(start, end)), end


class Cursor:
    """Hands out the runs of ended tasks in input order, and stops at the first that has not."""

    def __init__(self, feed: str) -> None:
        self._batch_file = feed_file(feed)  # Only the inputs that this feed listed.
        self._batch = 0
        self._span = 0
        self._task = 0

    def advance(self, job: JobState, *, skip_unfinished: bool) -> list[tuple[int, int, Completed]]:
        """About a batch of runs. Empty when there are no more for now."""
        runs: list[tuple[int, int, Completed]] = []
        while self._batch < len(job.batches) and not runs:
            inputs = job.batches[self._batch]
            ours = self._batch_file == inputs.at.file
            if ours and not self._through(job, inputs, runs, skip_unfinished=skip_unfinished):
                break
            self._batch, self._span, self._task = self._batch + 1, 0, 0
        return runs

    def _through(
        self,
        job: JobState,
        inputs: Inputs,
        runs: list[tuple[int, int, Completed]],
        *,
        skip_unfinished: bool,
    ) -> bool:
        for start, stop in inputs.tasks[self._span :]:
            start = max(start, self._task, 0)
            blockers = (
                [] if skip_unfinished else job.tasks.find(*UNFINISHED, within=[(start, stop)])
            )
            if not (blockers or job.complete or skip_unfinished):  # It is being listed anew.
                blockers = job.tasks.find(*UNFINISHED, within=[(start, stop)], listed=False)
            end = blockers[0][0] if blockers else stop
            runs += ((low, high, done) for low, high, done in job.result_runs(start, end) if done)
            if blockers:
                self._task = end
                return False
            self._span, self._task = self._span + 1, 0
        return True


def run_output(
    store: Store, job: JobState, start: int, stop: int, completion: Completed
) -> Iterator[tuple[str, bytes]]:
    """Both streams of neighbouring tasks, joined up where no task has more than a short stdout."""
    frame = store.frame(job, completion.at)
    stdout, details, positions = frame.results.stdout, frame.results.details, frame.positions
    plain: list[bytes] = []
    for task in range(start, stop):
        if task not in details or not (details[task].stderr or details[task].spilled):
            plain.append(stdout[positions[task]])
            continue
        yield "out", b"".join(plain)
        plain = []
        row = Row(task, store.input_of(job, task), completion, frame.outcome(task))
        for stream in ("out", "err"):
            yield from ((stream, data) for data in output(store, job, row, stream))
    yield "out", b"".join(plain)
