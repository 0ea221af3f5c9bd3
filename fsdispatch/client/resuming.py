"""What typing a command again will do: which results it keeps, and why the others run."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.lookup import job_to_resume
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spec import JobSpec
from fsdispatch.core.state import State
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED, UNFINISHED
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.share.packs import Store

if TYPE_CHECKING:
    from fsdispatch.client.made_files import MadeFiles
    from fsdispatch.commands.changes import Changes

NEW, FAILED_BEFORE, NOT_FINISHED = "new", "failed before", "not finished"
OTHER = "its result is gone, or its number has changed"
_NAMED = 5


def candidates(state: State, spec: JobSpec) -> list[JobState]:
    """Return the jobs that a command may resume. Only the master knows which clients are alive."""
    open_feeds = {name for name, feed in state.feeds.items() if feed.closed is None}
    found = (job_to_resume(state, spec, present) for present in (open_feeds, set()))
    return list(dict.fromkeys(filter(None, found)))


class Resumption:
    """The verdict on one job's results, just before its inputs are listed again."""

    def __init__(self, job: JobState) -> None:
        self.job = job
        self.reasons: dict[int, str] = {}
        self._size = len(job.tasks)
        self._failed = self._among(FAILED, CANCELLED)
        self._unfinished = self._among(*UNFINISHED)
        self._running = [(ticket.record.time, ticket.open) for ticket in job.tickets]
        self._made: MadeFiles | None = None

    @property
    def outdated(self) -> Ranges:
        return ranges.of(sorted(self.reasons))

    def judge(
        self,
        state: State,
        store: Store,
        spec: JobSpec,
        source: JobSource | None,
        *,
        knows_variables: bool,
    ) -> None:
        """Find the outdated results. Raise FarmError if a change may have gone unseen."""
        from fsdispatch.client import outdated  # A first run starts sooner without it.

        job, runs_here = self.job, not spec.waits_for_slaves
        if spec.again or spec.keep:
            changes = outdated.products_only(store, job)
        else:
            changes = outdated.judge(
                state, store, job, knows_variables=knows_variables, runs_here=runs_here
            )
            outdated.outdated_while_running(store, job, self._running, changes)
            outdated.judge_new_dependencies(store, job, spec, changes)
            if job.tasks.total < len(job.tasks):
                changes.blame_returning_tasks()
            changes.blame_readers_of_products()
            self.reasons = changes.reasons
            refuse_if_in_doubt(changes, job.accepted_time, job, partial(is_harmless, source=source))
        if source:
            source.exempt_from_checks(map(changes.present.path, changes.products))
            self._leave_out_products(store, spec, source)

    def leave_out_late_products(self, store: Store, source: JobSource) -> None:
        source.is_product = lambda name: self._made_files(store).kind_of(name) == "product"

    def reason_for(self, task: int) -> str:
        """Say why a task that is not kept has to run."""
        if task >= self._size:
            return NEW
        for tasks, reason in ((self._failed, FAILED_BEFORE), (self._unfinished, NOT_FINISHED)):
            if task not in self.reasons and ranges.overlap(tasks, task, task + 1):
                return reason
        return self.reasons.get(task, OTHER)

    def count_reasons(self) -> Counter[str]:
        """Count the tasks that have to run, once the job has been listed again."""
        job = self.job

        def listed(tasks: Ranges) -> int:
            others = ranges.split(tasks, self.outdated)[1]
            return ranges.count(job.tasks.find(*range(CANCELLED + 1), within=others))

        counts = Counter(why for task, why in self.reasons.items() if job.tasks.is_listed(task))
        counts[NEW] = listed([(self._size, len(job.tasks))])
        counts[FAILED_BEFORE] = listed(self._failed)
        counts[NOT_FINISHED] = max(0, listed(self._unfinished) - job.adopted)
        counts[OTHER] = job.tasks.total - job.kept - job.adopted - counts.total()
        is_plain = job.spec.again or counts.keys() & (+counts) <= {FAILED_BEFORE, NOT_FINISHED}
        return Counter() if is_plain or not self._size else +counts

    def _among(self, *states: int) -> Ranges:
        tasks = self.job.tasks
        return sorted(tasks.find(*states) + tasks.find(*states, listed=False))

    def _made_files(self, store: Store) -> "MadeFiles":
        from fsdispatch.client.made_files import MadeFiles

        self._made = self._made or MadeFiles(store, self.job)
        self._made.catch_up()
        return self._made

    def _leave_out_products(self, store: Store, spec: JobSpec, source: JobSource) -> None:
        if spec.source != "folder" or not source.may_find_products:
            return
        made = self._made_files(store)
        kinds = {name: made.kind_of(name) for name in source.found_names}
        unsure = [name for name, kind in kinds.items() if kind == "unsure"]
        if unsure and not (spec.keep or spec.again):
            raise FarmError(
                f"{_some([os.path.join(str(source.path), name) for name in unsure])} appeared "
                f"while job {self.job.number} ran, and may be its output or a new input. Add "
                "--keep to leave that out, `touch` it to make it an input, or choose with --glob."
            )
        source.is_product = lambda name: kinds[name] != "input"


def preview(state: State, store: Store, source: JobSource, spec: JobSpec) -> Iterator[str]:
    """Yield the command of each task that would run, and why if the job has run before."""
    from fsdispatch.client.rehearsal import listed_again

    job = next(reversed(candidates(state, spec)), None)
    if job is None:
        yield from source.preview()
        return
    resumption = Resumption(job)
    resumption.judge(state, store, spec, source, knows_variables=True)
    for batch, tasks in listed_again(state, store, source, spec, job, resumption.outdated):
        for (number, raw), task in zip(
            enumerate(batch.inputs, batch.first + 1), tasks, strict=True
        ):
            if job.tasks[task] != DONE:
                reason = "--again" if spec.again else resumption.reason_for(task)
                yield f"{source.command_line(raw, number)}  # {' '.join(reason.splitlines())}"


def refuse_if_in_doubt(
    changes: "Changes", accepted: float, job: JobState | None, is_harmless: Callable[[str], bool]
) -> None:
    """Raise FarmError if only the user can tell. With no job, the results are a workflow's."""
    owner = f"job {job.number}" if job else "this workflow"
    remedy = "Add --keep to accept the old results, or --again to run everything."
    if unseen := changes.unseen(accepted, is_harmless):
        raise FarmError(
            f"{_some(unseen)} changed after results of {owner} were made, and "
            f"fsdispatch could not see whether its tasks read that. {remedy}"
        )
    if doubts := changes.doubts(accepted):
        changed = _some([changes.present.path(each.changed) for each in doubts])
        edited = _some([changes.present.path(each.edited) for each in doubts])
        if job:
            tasks = _some([job.label(each.task) for each in sorted(doubts)])
            remedy += f" To choose among the tasks in doubt ({tasks}), use `fsdispatch retry TASK`."
        raise FarmError(
            f"{changed} changed, but {owner} seems to have edited "
            f"{'that' if edited == changed else edited} in place, and a second run would repeat "
            f"the edit. {remedy}"
        )


def is_harmless(path: str, source: JobSource | None = None) -> bool:
    """Say whether a file is the job's list or one of its inputs, or takes our own output."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return True
    return source is not None and source.holds(path)


def _some(paths: list[str]) -> str:
    shown = [os.path.relpath(path) if path.startswith(os.getcwd()) else path for path in paths]
    shown = list(dict.fromkeys(shown))
    more = f" and {len(shown) - _NAMED:,} more" if len(shown) > _NAMED else ""
    return ", ".join(shown[:_NAMED]) + more
