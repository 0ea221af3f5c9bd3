"""Which tasks of a workflow will run and why, by the rules of the slaves. It writes nothing."""

import os
from collections import Counter
from collections.abc import Iterable
from functools import cache, partial
from typing import NamedTuple

from fsdispatch.client.outdated import overwritten_products
from fsdispatch.client.resuming import NEW, is_harmless, refuse_if_in_doubt
from fsdispatch.commands.changes import Changes, Evidence, Present
from fsdispatch.commands.environment import Environment
from fsdispatch.core.origin import Origin
from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest
from fsdispatch.share.packs import Store
from fsdispatch.steps.cache import Kept, StepCache
from fsdispatch.steps.judge import Judge, Notes
from fsdispatch.steps.layout import Layout, promise_of, resolved
from fsdispatch.steps.results_folder import STEPS, SUFFIX, Manifest, ResultsFolder
from fsdispatch.steps.tasks import Expand, Run, Step, StepResult
from fsdispatch.steps.work import Work
from fsdispatch.workflows.plan import Plan


class Verdict(NamedTuple):
    step: Step
    piece: str
    reason: str  # It says why the task runs for certain.
    unless_same: str  # Otherwise the task runs only if this step makes something new.
    origin: Origin | None  # This is the record of its result so far.

    @property
    def runs(self) -> bool:
        return bool(self.reason or self.unless_same)


class Forecast:
    """It assumes that a step which runs again will make as many pieces as before."""

    def __init__(
        self, plan: Plan, request: JobRequest, env: dict[str, str], farm: tuple[State, Store] | None
    ) -> None:
        base, name = os.path.split(os.path.abspath(plan.path))
        self._plan, self._request, self._env = plan, request, env
        self._results = _Snapshot(base, name + SUFFIX)
        self._present = present = Present(base, Environment(env))
        self.is_first_run = not any(self._results.listing(f"{STEPS}/{s.name}") for s in plan.steps)
        self.notes = Notes()
        self._walk()
        changes = self._changes()
        if any(each.reason.endswith(" is gone") for each in self.verdicts):
            # It may be a scratch file, which an attempt removed that has since been redone.
            changes = self._changes(record for each in self._caches for record in each.records())
        self.products = list(map(present.path, changes.products))
        if changes.products:
            for product, writes in changes.products.items():
                if present.holds(product, writes.last):
                    self.notes.untouched.add(os.fsdecode(product))
            overwritten = overwritten_products(*farm, None, changes) if farm else {}
            self.notes.overwritten = {os.fsdecode(n): why for n, why in overwritten.items()}
            self._walk()

    def count_reasons(self) -> Counter[str]:
        return Counter(each.reason for each in self.verdicts if each.reason)

    def refuse_if_in_doubt(self, accepted: float) -> None:
        """Raise FarmError if only the user can tell whether a change concerns a step."""
        changes = self._changes()
        changes.reasons = {n: each.reason for n, each in enumerate(self.verdicts) if each.reason}
        given = (file for files in self._plan.given.values() for file in files.whole)
        known = [*self._plan.files, *(file.path for file in given)]
        folders = {os.path.join(self._present.path(os.fsencode(path)), "") for path in known}
        refuse_if_in_doubt(
            changes, accepted, None, lambda path: _is_below(path, folders) or is_harmless(path)
        )

    def _changes(self, others: Iterable[Origin] = ()) -> Changes:
        records = [Evidence(v.origin, [n]) for n, v in enumerate(self.verdicts) if v.origin]
        records += (Evidence(origin, ()) for origin in others)
        return Changes(self._present, lambda: records)

    def _walk(self) -> None:
        self.verdicts: list[Verdict] = []
        self._caches: list[StepCache] = []
        self._judge = Judge(self._present, self.notes, self._request.depends)
        self._made: dict[str, StepResult] = {}  # This has the results so far, by promise.
        self._running: dict[str | bytes, str] = {}  # These promises and files are to be made anew.
        layout = Layout(self._plan.given, self._plan.pieces, self._made)
        for step in self._plan.steps:
            try:
                actions = layout.add(step)
            except FarmError:  # The pieces of an earlier run do not pair.
                actions = [Expand(step, {})]
            for action in actions:
                if isinstance(action, Run):
                    self._add(step, action)
                else:
                    self._add_unknown(step, action.piece)

    def _add(self, step: Step, action: Run) -> None:
        try:
            inputs = resolved(action.arguments, self._made)
        except KeyError:
            self._add_unknown(step, action.piece)
            return
        find = partial(os.path.join, self._present.base)
        setup = self._request.setup.strip()
        work = Work(step, action.piece, inputs, self._env, find, setup, action.values)
        attempts = StepCache(self._results, work)
        self._caches.append(attempts)
        found = attempts.find(self._judge, keep=self._request.keep)
        kept, reason = (found, "") if isinstance(found, Kept) else (attempts.latest(), found)
        needs: list[str | bytes] = [
            promise_of(
                source.step,
                piece.rsplit("/", len(source.axes) - source.depth)[0] if source.depth else "",
            )
            for name, source in step.inputs.items()
            for piece in inputs[name]
        ]
        needs += kept.origin.read if kept else ()
        earlier = next(filter(None, map(self._running.get, needs)), "")
        reason = "--again" if self._request.again else reason
        verdict = Verdict(step, action.piece, reason, earlier, kept.origin if kept else None)
        self.verdicts.append(verdict)
        promise = promise_of(step.name, action.piece)
        if kept:
            self._made[promise] = StepResult(kept.outputs)
        if verdict.runs:
            for name in (promise, *(kept.origin.written if kept else ())):
                self._running.setdefault(name, step.name)

    def _add_unknown(self, step: Step, piece: str) -> None:
        """Add a task that needs what no earlier run has made."""
        has_run = self._results.listing(f"{STEPS}/{step.name}/{piece}".rstrip("/"))
        reason = "--again" if self._request.again else "its inputs changed" if has_run else NEW
        self.verdicts.append(Verdict(step, piece, reason, "", None))


class _Snapshot(ResultsFolder):
    """A results folder that is only read, and each part of it once."""

    def __init__(self, base: str, name: str) -> None:
        super().__init__(None, base, name)
        self._names = cache(self._list)
        self._manifest = cache(super().manifest)

    def make(self, inside: str, *, sync: bool = True) -> str:
        return self.path(inside)

    def listing(self, inside: str = "") -> list[str]:
        return list(self._names(inside))

    def manifest(self, attempt: str) -> Manifest | None:
        return self._manifest(attempt)

    def _list(self, inside: str) -> set[str]:
        """Look up no missing name, since NFS would cache its absence."""
        parent, _, name = inside.rpartition("/")
        is_there = name in self._names(parent) if inside else os.path.isdir(self.path())
        return set(super().listing(inside)) if is_there else set()


def _is_below(path: str, folders: set[str]) -> bool:
    while os.path.join(path, "") not in folders:
        if path == (path := os.path.dirname(path)):
            return False
    return True
