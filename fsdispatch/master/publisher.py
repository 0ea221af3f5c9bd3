"""Making the files beside each task agree with the ledger, until the ledger says that they do."""

import heapq
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import Completed, Published
from fsdispatch.core.slaves import slave_id
from fsdispatch.core.tasks import DONE, FAILED, STATE_NAMES
from fsdispatch.master.io_pool import attempt
from fsdispatch.master.same_inputs import folders_overlap
from fsdispatch.master.shared import MasterContext
from fsdispatch.share import result_files
from fsdispatch.share.ledger import LedgerWriter
from fsdispatch.share.packs import Outcome

TASKS_PER_CALL = 64
THREADS = 4  # Several write at once, since most of their time is spent waiting for syncs.
MIN_TASKS_ON_LOCAL_DISK = 16  # Fewer are not worth another thread.
RETRY_SECONDS = 1.0
TRIES = 3

_SECOND_NAMES = (
    "found files beside its tasks that it had not written, and kept them. "
    "Its own are files such as {}."
)
_LATER_JOB = (
    "has left the files of a later job beside tasks such as {}. `fsdispatch results` has its own."
)

_Version = tuple[dict[str, Any] | None, Completed | None]


class Publisher:
    def __init__(self, context: MasterContext, ledger: LedgerWriter) -> None:
        self._context = context
        self._ledger = ledger
        self._free_threads = list(range(THREADS))
        self._fewest = MIN_TASKS_ON_LOCAL_DISK if context.farm.disk.local else 1
        self._under_way: dict[int, set[int]] = {}
        self._writing: set[int] = set()  # These threads' calls have not returned.
        self._unconfirmed: dict[JobState, set[int]] = {}  # These may be half published.
        self._failures: dict[tuple[int, int], int] = {}
        self._notices: dict[tuple[int, str], str] = {}  # Each keeps an example until it is told.
        self._not_before: dict[int, float] = {}

    @property
    def is_busy(self) -> bool:
        return any(self._under_way.values())

    @property
    def unconfirmed_tasks(self) -> dict[int, Ranges]:
        """The tasks, by job, whose files this master may have spoiled if it has been deposed."""
        return {job.number: ranges.of(sorted(tasks)) for job, tasks in self._unconfirmed.items()}

    def await_writes(self) -> None:
        while self._writing:
            self._context.host.sleep(0.01)

    def act(self, now: float) -> None:
        """Start writing the files that are due. The ledger must be committed."""
        self._unconfirmed = {
            job: left
            for job, tasks in self._unconfirmed.items()
            if (left := tasks & job.unpublished)
        }
        for job in self._context.state.active.values() if self._free_threads else ():
            if not job.unpublished or now < self._not_before.get(job.number, now):
                continue
            if self._is_folder_in_use(job):
                continue
            under_way = self._under_way.setdefault(job.number, set())
            while self._free_threads and (due := job.unpublished - under_way):
                share = max(self._fewest, len(due) // len(self._free_threads))
                tasks = heapq.nsmallest(min(TASKS_PER_CALL, share), due)
                under_way.update(tasks)
                versions = {task: self._version(job, task) for task in tasks}
                self._unconfirmed.setdefault(job, set()).update(tasks)
                thread = self._free_threads.pop()
                self._writing.add(thread)
                self._context.io_pool.run(
                    partial(self._publish, job, versions, thread),
                    partial(self._published, job, versions, thread),
                )

    def _is_folder_in_use(self, job: JobState) -> bool:
        """Say whether another job is writing in this job's folder, where they could collide."""
        context = self._context
        busy = (n for n, tasks in self._under_way.items() if tasks and n != job.number)
        others = filter(None, map(context.state.jobs.get, busy))
        return any(folders_overlap(context.store, job, other) for other in others)

    def _version(self, job: JobState, task: int) -> _Version:
        state, completion = job.tasks[task], job.completion_of(task)
        if state not in (DONE, FAILED):
            return None, None
        failure = job.failures.get(task)
        slave = self._context.state.slaves[completion.slave] if completion else None
        summary = {
            "task": job.label(task),
            "state": STATE_NAMES[state],
            "exit_code": failure.exit_code if failure else 0,
            "reason": failure.reason if failure else None,
            "slave": slave_id(completion.slave) if completion else None,
            "host": slave.profile.process.host if slave else None,
            "attempts": job.attempts_of(task),
        }
        return summary, completion

    def _publish(
        self, job: JobState, versions: dict[int, _Version], thread: int
    ) -> dict[int, OSError]:
        context, errors, checked = self._context, {}, float("-inf")
        try:
            for task, version in versions.items():
                if context.host.now() - checked > RETRY_SECONDS:  # It may have been frozen since.
                    checked = context.host.now()
                    self._ledger.check_term()
                if error := attempt(partial(self._write_files, job, task, version, thread)):
                    context.cut_short.add((job.number, task))
                    if context.farm.will_pass(error):
                        raise error
                    errors[task] = error
        finally:
            self._writing.discard(thread)
        return errors

    def _write_files(self, job: JobState, task: int, version: _Version, thread: int) -> None:
        farm, store = self._context.farm, self._context.store
        summary, completion = version
        name = os.fsdecode(store.input_of(job, task))
        outcome = store.outcome(job, completion, task) if completion else None
        files, submission = store.files(job), self._context.state.submissions[job.token]
        before = result_files.read_summary(farm, files, name)
        if self._is_of_later_job(before, job):
            if summary is not None:
                self._notices.setdefault((job.number, _LATER_JOB), name)
            return
        if summary is not None:
            summary = {**summary, "input": name, "seconds": outcome and round(outcome.seconds, 6)}
            summary["submitted"] = submission.host, submission.time
        superseded = partial(self._superseded, job, task)
        is_repeat = (job.number, task) in self._context.cut_short
        item = result_files.Publication(
            task, name, summary, completion, outcome, superseded, is_repeat
        )
        if second := result_files.publish(
            farm, files, item, before, f"{self._context.term}-{thread}"
        ):
            self._notices.setdefault((job.number, _SECOND_NAMES), os.path.basename(second[0]))

    def _is_of_later_job(self, found: result_files.Summary, job: JobState) -> bool:
        """Say whether a result beside an input is a later job's, and must therefore stay."""
        submissions, host = self._context.state.submissions, self._context.host
        own = submissions[job.token]
        if other := submissions.get(found.token):
            return other.serial > own.serial
        # Another farm's job can be dated only if one machine's clock has timed both.
        name, time = found.submitted
        return name == own.host == host.process.host and own.time < time <= host.wall_time()

    def _superseded(self, job: JobState, task: int) -> Iterator[Outcome | None]:
        for earlier in job.superseded.get(task, [])[::-1]:
            try:
                yield self._context.store.outcome(job, earlier, task) if earlier else None
            except OSError as error:
                if self._context.farm.will_pass(error):
                    raise

    def _published(
        self,
        job: JobState,
        versions: dict[int, _Version],
        thread: int,
        errors: dict[int, OSError] | OSError,
    ) -> None:
        context = self._context
        self._free_threads.append(thread)
        self._under_way[job.number].difference_update(versions)
        if errors:
            self._not_before[job.number] = context.host.now() + RETRY_SECONDS
        if isinstance(errors, OSError):
            context.trouble(errors)
            return
        for (number, notice), example in list(self._notices.items()):
            if example:
                self._notices[number, notice] = ""
                context.state_writer.warn(f"Job {number} {notice.format(example)}")
        hopeless = []
        for task in versions.keys() - errors.keys() if self._failures else ():
            self._failures.pop((job.number, task), None)
        for task, error in errors.items():
            tries = self._failures[job.number, task] = self._failures.get((job.number, task), 0) + 1
            if tries >= TRIES:
                hopeless.append(error)
            else:
                del versions[task]
        if hopeless:
            context.state_writer.warn(
                f"{len(hopeless)} results of job {job.number} could not be put beside their tasks "
                f"({hopeless[0].filename}: {hopeless[0].strerror}). `fsdispatch results` has them."
            )
        current = [
            task for task, version in versions.items() if version == self._version(job, task)
        ]
        if current:
            context.cut_short.difference_update((job.number, t) for t in current if t not in errors)
            context.state_writer.add(Published(job=job.number, tasks=ranges.of(current)))
