"""Finding which of a job's results are out of date, and why."""

import os
from collections.abc import Iterator
from functools import cache
from glob import iglob
from itertools import chain
from math import inf

from fsdispatch.client.task_words import TaskWords
from fsdispatch.commands.changes import Changes, Evidence, Present, products_of
from fsdispatch.commands.declared import as_pattern
from fsdispatch.commands.environment import Environment
from fsdispatch.commands.programs import listed_digests
from fsdispatch.commands.stamps import digest_of, read_version, stamp_at
from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.origin import GONE, Origin
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import Completed
from fsdispatch.core.spec import JobSpec
from fsdispatch.core.state import State
from fsdispatch.core.tasks import DONE
from fsdispatch.share.packs import Store
from fsdispatch.system.process_id import this_process

_CLOCK_SKEW_SECONDS = 2.0


def present_for(store: Store, job: JobState) -> Present:
    spec = job.spec
    base = spec.path if spec.path and spec.action == "script" else spec.cwd
    return Present(store.farm.find(base), Environment(spec.env), is_shared=bool(base.relative))


def origins_of(store: Store, job: JobState, first: int = 0) -> Iterator[tuple[Completed, Origin]]:
    """Yield the records of every result that the job has ever had, from its `first` on."""
    for completion in job.completions[first:]:
        for origin in store.origins(job, completion) or ():
            yield completion, origin


def judge(
    state: State, store: Store, job: JobState, *, knows_variables: bool, runs_here: bool = False
) -> Changes:
    """Compare the job's results with the present.

    `knows_variables` says that this process was started as the job's command was. Other slaves have
    their own variables, so only those count that the command started, or would now replace.
    """
    host = this_process().host
    unrecorded: dict[int, Completed] = {}
    unreadable: dict[int, Completed] = {}
    completions = list(job.completions)  # The job may go on, and every pass must see the same.

    def evidence() -> Iterator[Evidence]:
        for index, completion in enumerate(completions):
            origins = None if index in unreadable else store.origins(job, completion)
            if origins == [] and completion.done:
                unrecorded[index] = completion
            elif origins is None:
                unreadable[index] = completion
            profile = state.slaves[completion.slave].profile
            is_here = profile.process.host == host
            is_ours = knows_variables and bool(profile.only_for or (is_here and runs_here))
            for origin in origins or ():
                yield Evidence(origin, _Current(job, completion, origin.tasks), is_here, is_ours)

    def is_listed(task: int) -> bool:
        return not job.complete or job.tasks.is_listed(task)  # A listing may have been cut off.

    changes = Changes(present_for(store, job), evidence, is_listed)
    for each in unreadable.values():
        changes.blame(_Current(job, each, list(ranges.each(each.done))), "its result is gone")
    for name, reason in overwritten_products(state, store, job, changes).items():
        changes.blame(changes.replaced[name], reason)
    if unrecorded and not job.promises:
        _judge_format_1(store, job, list(unrecorded.values()), changes)
    return changes


def outdated_while_running(
    store: Store, job: JobState, running: list[tuple[float, Ranges]], changes: Changes
) -> None:
    """Blame the running tasks whose scripts were edited after they started. They have no record."""
    if not running:
        return
    words, present = TaskWords(store, job), changes.present
    is_code = cache(_is_code)
    counts = {present.path(name): count for name, count in changes.changed.items()}
    shared = [path for path, count in counts.items() if count > 1 or is_code(path)][:100]
    for since, task in ((time, task) for time, tasks in running for task in ranges.each(tasks)):
        with store.unless_damaged():
            for path in chain(shared, filter(is_code, words.files(task))):
                # The master compares a task's own script by its digest, which is surer than a time.
                is_task = job.spec.action == "script" and words.may_be_a_task(path)
                if not is_task and stamp_at(path).changed / 1e6 > since:
                    changes.blame([task], f"{os.path.relpath(path, present.base)} changed")


def judge_new_dependencies(store: Store, job: JobState, spec: JobSpec, changes: Changes) -> None:
    """For a file that `--depends` names for the first time, only its time can tell."""
    cwd = store.farm.find(spec.cwd)
    for each in (path for path in spec.depends if path not in job.spec.depends and "{" not in path):
        matches = iglob(as_pattern(each, cwd), root_dir=cwd, recursive=True)
        latest = max((stamp_at(os.path.join(cwd, path)).changed for path in matches), default=0)
        for completion, origin in origins_of(store, job):
            if latest / 1e6 > origin.started:
                changes.blame(_Current(job, completion, origin.tasks), f"{each} changed")


def products_only(store: Store, job: JobState) -> Changes:
    """Find what the job has written, and judge nothing."""
    changes = Changes(present_for(store, job), lambda: ())
    changes.products = products_of(origin for _, origin in origins_of(store, job))
    return changes


class _Current:
    """Those of some tasks whose result is still the one that a record belongs to."""

    def __init__(self, job: JobState, completion: Completed, tasks: list[int]) -> None:
        self._job, self._completion, self._tasks = job, completion, tasks

    def __iter__(self) -> Iterator[int]:
        job, completion = self._job, self._completion
        return (
            t for t in self._tasks if job.completion_of(t) is completion and job.tasks[t] == DONE
        )

    def __bool__(self) -> bool:
        return any(True for _ in self)


def _is_code(path: str) -> bool:
    return (stamp := stamp_at(path)) != GONE and read_version(path, stamp).stamp.is_code


def overwritten_products(
    state: State, store: Store, job: JobState | None, changes: Changes
) -> dict[bytes, str]:
    """Say which job has overwritten each product. One that was edited by hand is left out."""
    present, reasons = changes.present, dict[bytes, str]()
    names = {present.path(name): name for name in changes.replaced}
    since = min(changes.products[name].ended for name in changes.replaced) if names else inf
    for other in list(state.jobs.values()):
        is_recent = (
            other.last_time > since - 3600
        )  # The master's clock may differ from the share's.
        if other is job or other.spec.action == "call" or not is_recent:
            continue
        there = present_for(store, other)
        theirs = products_of(origin for _, origin in origins_of(store, other))
        for their_name, product in theirs.items():
            name = names.get(there.path(their_name))
            if not (name and present.holds(name, product.last)):
                continue
            has_grown = product.last.size >= changes.products[name].last.size
            if not (has_grown and (product.is_appended or _is_log(store, other, their_name))):
                reasons[name] = f"{os.fsdecode(name)} was overwritten by job {other.number}"
    return reasons


def _is_log(store: Store, job: JobState, name: bytes) -> bool:
    """Say whether a file grew from one of the job's present results to a later one."""
    writes = sorted(
        (origin.ended, origin.written[name].size)
        for completion, origin in origins_of(store, job)
        if name in origin.written and _Current(job, completion, origin.tasks)
    )
    return bool(writes) and writes[-1][1] > writes[0][1]


def _judge_format_1(
    store: Store, job: JobState, results: list[Completed], changes: Changes
) -> None:
    """Release 0.1.0 recorded only some digests and stamps. For other named files, times tell."""
    words, base, digest = TaskWords(store, job), changes.present.base, cache(digest_of)
    ended = max(each.time for each in results) + _CLOCK_SKEW_SECONDS

    def changed(task: int, seen: str) -> Iterator[str]:
        digests = listed_digests(store.stamp_of(job, task))
        digests = {words.path(path): each for path, each in digests.items()}
        inputs = [path for path in words.values_as_paths(task) if seen and stamp_at(path) != GONE]
        if job.spec.action == "script":
            digests.update(dict.fromkeys(inputs, seen))
        elif seen != " ".join(f"{each.size}:{each.modified}" for each in map(stamp_at, inputs)):
            yield from inputs
        yield from (path for path, each in digests.items() if digest(path) != each)
        others = (path for path in words.files(task) if path not in digests and path not in inputs)
        yield from (path for path in others if stamp_at(path).modified / 1e6 > ended)

    for completion in results:
        for task in _Current(job, completion, list(ranges.each(completion.done))):
            with store.unless_damaged():
                seen = store.outcome(job, completion, task).detail.seen
                if path := next(changed(task, seen), None):
                    changes.blame([task], f"{os.path.relpath(path, base)} changed")
