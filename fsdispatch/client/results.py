"""Reading a job's results back, in input order."""

import errno
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.records import Completed
from fsdispatch.core.slaves import slave_id
from fsdispatch.core.tasks import DONE, STATE_NAMES, UNFINISHED
from fsdispatch.share import result_files
from fsdispatch.share.append_file import read_pieces
from fsdispatch.share.feeds import feed_file
from fsdispatch.share.packs import UNMEASURED, Outcome, Store, input_text
from fsdispatch.share.spool import SpoolingStore

JOINED_BYTES = 1 << 16
# These are neighbouring tasks, from a start to a stop, whose results were stored together.
Run = tuple[int, int, Completed | None]
Ended = dict[int, Completed | None]  # It has tasks in input order, each with its result.


class Result(Struct, frozen=True, kw_only=True):
    """This says what became of a task, in the fields of `fsdispatch results --format jsonl`.

    `task` is its id, such as "2.17". `state` is "waiting", "running", "done", "failed" or
    "cancelled". `reason` says why it failed. A field that does not apply yet is None.

    `cpu_seconds` and `max_rss_mb` are the CPU time and the peak memory of all of the task's
    processes together. Each is None if the task was too brief to be measured.
    """

    task: str
    input: str
    state: str
    exit_code: int | None
    slave: str | None
    attempts: int
    seconds: float | None
    cpu_seconds: float | None
    max_rss_mb: float | None
    reason: str | None
    stdout: bytes
    stderr: bytes

    @property
    def ok(self) -> bool:
        """This is true if the task has succeeded."""
        return self.state == "done"

    @property
    def text(self) -> str:
        """This is the standard output, read as UTF-8. A byte that is not valid is replaced."""
        return self.stdout.decode(errors="replace")


class Row(NamedTuple):
    """A row is one task as it is stored. Output that has a file of its own is not read yet."""

    task: int
    input: bytes
    completion: Completed | None
    outcome: Outcome | None


def rows(store: Store, job: JobState, only: int | None = None) -> Iterator[Row]:
    """Yield every task of the job that users see, or only those in one state."""
    store = SpoolingStore(store.farm)
    batches = job.listing if only is None else job.inputs_of(ranges.each(job.tasks.find(only)))
    for inputs in batches:
        for task, raw in store.listed(inputs):
            if job.tasks.is_hidden(task):
                continue
            # A file that changed while the job ran is listed twice.
            if job.batch_of(task) is inputs and (only is None or job.tasks[task] == only):
                yield row_of(store, job, task, raw)


def row_of(store: Store, job: JobState, task: int, raw: bytes | None = None) -> Row:
    completion = job.completion_of(task)
    outcome = store.outcome(job, completion, task) if completion else None
    return Row(task, store.input_of(job, task) if raw is None else raw, completion, outcome)


def facts_of(job: JobState, row: Row) -> dict[str, Any]:
    """Return the fields of a `Result` other than its output."""
    failure, state = job.failures.get(row.task), job.tasks[row.task]
    usage = row.outcome.usage if row.outcome else UNMEASURED
    return {
        "task": job.label(row.task),
        "input": input_text(job.spec, row.input),
        "state": STATE_NAMES[state],
        "exit_code": failure.exit_code if failure else 0 if state == DONE else None,
        "slave": slave_id(row.completion.slave) if row.completion else None,
        "attempts": job.attempts_of(row.task),
        "seconds": round(row.outcome.seconds, 6) if row.outcome else None,
        "cpu_seconds": usage.cpu_seconds and round(usage.cpu_seconds, 6),
        "max_rss_mb": usage.max_rss_mb and round(usage.max_rss_mb, 1),
        "reason": failure.reason if failure else None,
    }


def result_of(store: Store, job: JobState, row: Row) -> Result:
    stdout, stderr = (b"".join(output(store, job, row, stream)) for stream in ("out", "err"))
    return Result(**facts_of(job, row), stdout=stdout, stderr=stderr)


def output(store: Store, job: JobState, row: Row, stream: str) -> Iterator[bytes]:
    """Yield a result's "out" or "err" in pieces, so that it may be of any size."""
    completion, outcome = row.completion, row.outcome
    if completion is None or outcome is None:
        return
    if stream not in outcome.detail.output_files:
        yield outcome.stdout if stream == "out" else outcome.detail.stderr
        return
    farm, files, name = store.farm, store.files(job), os.fsdecode(row.input)
    path = files.output_file(completion.slave, completion.ticket, row.task, stream, name)
    if in_farm := files.output_file_in_farm(path):
        path = in_farm
    elif job.spec.results == "beside":
        path = result_files.find_output_file(farm, files, name, completion, stream, path)
    expected = outcome.detail.output_files[stream]
    # With a key, nothing is passed on before all of it is known to be genuine.
    for passing_on in (False, True) if farm.manifest.key_check else (True,):
        check = farm.checksum.running_check()
        for data in read_pieces(farm, path):
            check.update(data)
            if passing_on:
                yield data
        if check.hexdigest() != expected:
            raise OSError(errno.EBADMSG, "Damaged or altered", path)


def finished_runs(job: JobState, start: int, stop: int) -> tuple[list[Run], int]:
    """Return the runs of ended tasks from `start` on, and the first task that has not ended."""
    unfinished = job.tasks.find(*UNFINISHED, within=[(start, stop)])
    if not (unfinished or job.complete):  # The job may be in the middle of a new listing.
        unfinished = job.tasks.find(*UNFINISHED, within=[(start, stop)], listed=False)
    end = unfinished[0][0] if unfinished else stop
    return list(job.result_runs(start, end)), end


class Cursor:
    """A cursor hands out ended tasks in input order, and stops at the first that has not ended."""

    def __init__(self, feed: str) -> None:
        self._batch_file = feed_file(feed)  # Only the inputs that this feed listed count.
        self._batch = 0
        self._position = 0

    def skip_to(self, batch: int) -> None:
        """Leave out the batches of a listing that has been replaced before any task ran."""
        self._batch = max(self._batch, batch)

    def advance(self, job: JobState, *, skip_unfinished: bool) -> Ended:
        """Return tasks of one batch, or none if none is ready for now."""
        while self._batch < len(job.batches):
            inputs = job.batches[self._batch]
            tasks = inputs.tasks if self._batch_file == inputs.at.file else []
            if self._position < ranges.count(tasks):
                rest = islice(ranges.each(tasks), self._position, None)
                # While a new listing is under way, a task that it lacks so far may yet run.
                ended = (
                    list(rest)
                    if skip_unfinished
                    else job.tasks.until_unfinished(rest, or_unlisted=not job.complete)
                )
                self._position += len(ended)
                return dict(zip(ended, job.completions_of(ended), strict=True))
            self._batch, self._position = self._batch + 1, 0
        return {}


def run_output(
    store: SpoolingStore, job: JobState, ended: Ended, feed: str
) -> Iterator[tuple[str, bytes]]:
    """Yield both streams of these tasks. Short outputs of neighbours are joined, for speed.

    The standard error of a result that `feed` only kept is left out, since it is no news.
    """
    joined, previous, plain = bytearray(), None, dict[int, bytes]()
    for task, completion in ended.items():
        if completion is None:
            continue
        if completion is not previous:
            if len(joined) > JOINED_BYTES:
                yield "out", bytes(joined)
                joined.clear()
            previous, plain = completion, store.plain_outputs(job, completion)
        if task in plain:
            joined += plain[task]
            continue
        outcome = store.outcome(job, completion, task)
        if not (outcome.detail.stderr or outcome.detail.output_files):
            joined += outcome.stdout
            continue
        yield "out", bytes(joined)
        joined.clear()
        row = Row(task, store.input_of(job, task), completion, outcome)
        for stream in ("out",) if job.is_kept(task, feed) else ("out", "err"):
            yield from ((stream, data) for data in output(store, job, row, stream))
    yield "out", bytes(joined)
