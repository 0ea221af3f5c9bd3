"""Gives a client's futures their results as the ledger announces them."""

import pickle
from collections import deque
from concurrent.futures import InvalidStateError
from functools import partial
from typing import Any

from fsdispatch.calls.errors import BrokenPromise, TaskError, add_note, unpack_exception
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.value_files import ValueFile
from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Value
from fsdispatch.core.promises import Broken, Node, Promises
from fsdispatch.core.slaves import slave_id
from fsdispatch.core.state import Changes
from fsdispatch.executor.loader import Loader, runs_no_code
from fsdispatch.executor.reclaimer import Reclaimer
from fsdispatch.executor.relay import Relay
from fsdispatch.share.packs import SUCCESS
from fsdispatch.share.session import Session

# This is a promise, its own node, and its outcome, which may be that of one it was forwarded to.
_Ended = tuple[Promise[Any], Node, Value | Broken]


class Collector:
    """The collector's `step` runs on the session's thread, but any thread may call `watch`."""

    def __init__(self, session: Session, loader: Loader, reclaimer: Reclaimer | None) -> None:
        self._reclaimer = reclaimer
        self._session = session
        self._loader = loader
        self._relay = Relay(session)
        self._job: JobState | None = None
        # The ledger does not know these two yet. It lists this client's own calls in their order.
        self._own_calls: deque[tuple[int, Promise[Any]]] = deque()
        self._unlisted: deque[Promise[Any]] = deque()
        # The key of these is the task or promise that must end first.
        self._waiting: dict[Node, list[tuple[Promise[Any], Node]]] = {}
        self._to_read: deque[_Ended] = deque()  # Their results are yet to be read.
        self._ended: list[Node] = []  # These have ended or settled since the last step.
        session.on_changes = self._note_changes

    @property
    def is_idle(self) -> bool:
        return not (self._own_calls or self._unlisted or self._waiting or self._to_read)

    def watch(self, promise: Promise[Any], serial: int | None = None) -> None:
        """Give the promise its result when it comes. A call of this client also has a `serial`."""
        if serial is None:
            self._unlisted.append(promise)
        else:
            self._own_calls.append((serial, promise))

    def unsettled(self) -> list[Promise[Any]]:
        with self._session.changed:
            placed = [promise for each in self._waiting.values() for promise, _ in each]
            return [
                *placed,
                *(promise for _, promise in self._own_calls.copy()),
                *self._unlisted.copy(),
                *(each[0] for each in self._to_read.copy()),
            ]

    def step(self) -> None:
        with self._session.changed:
            job = self._session.job
            if job is None or job.promises is None or not self._session.has_caught_up:
                return
            self._collect(job, job.promises)
        self._relay.follow(job)
        while self._to_read:
            try:
                self._settle(job, self._to_read[0])
            except OSError as error:
                if self._session.farm.will_pass(error):
                    return
                self._to_read[0][0]._fail(TaskError(f"Its result cannot be read: {error}"))
            self._to_read.popleft()

    def _note_changes(self, changes: Changes) -> None:
        if self._waiting:
            for job, tasks in changes.ended:
                self._ended += ranges.each(tasks) if job is self._job else ()
            self._ended += (name for job, name in changes.settled if job is self._job)

    def _collect(self, job: JobState, promises: Promises) -> None:
        if job is not self._job:  # This is the first look, or the ledger was read anew.
            self._unlisted.extendleft(p for each in self._waiting.values() for p, _ in each)
            self._job, self._waiting = job, {}
        nodes, self._ended = self._ended, []
        for node in nodes:
            for promise, own in self._waiting.pop(node, ()):
                self._wait_or_read(promises, promise, own, node)
        calls, feed = self._own_calls, self._session.feed.name
        while calls and (task := promises.task_of_call(feed, calls[0][0])) is not None:
            self._wait_or_read(promises, calls[0][1], task, task)
            calls.popleft()
        for _ in range(len(self._unlisted)):
            promise = self._unlisted[0]
            node = promises.node(promise._name)
            if isinstance(node, int) or node in promises.free or self._is_void(job, node):
                self._wait_or_read(promises, promise, node, node)
            else:
                self._unlisted.append(promise)
            self._unlisted.popleft()

    def _is_void(self, job: JobState, name: str) -> bool:
        """Say whether the promise was emitted by an attempt that was then not accepted."""
        return not (job.tasks.unfinished or name.startswith(self._session.feed.name))

    def _wait_or_read(
        self, promises: Promises, promise: Promise[Any], own: Node, node: Node
    ) -> None:
        root = promises.root(node) if promises.forwards else node
        outcome = promises.outcome(root)
        if outcome is None:
            self._waiting.setdefault(root, []).append((promise, own))
        else:
            self._to_read.append((promise, own, outcome))

    def _settle(self, job: JobState, ended: _Ended) -> None:
        promise, own, outcome = ended
        if isinstance(outcome, Broken):
            self._settle_broken(job, promise, own, outcome.cause)
            return
        store = self._session.store
        stored = store.outcome_behind(store.files(job), outcome)
        if stored.stdout or stored.detail is not SUCCESS:
            self._relay.finish(job, outcome.task, stored)
        if runs_no_code(pickled := stored.value):
            _resolve(promise, pickle.loads(pickled), None)
            return
        # Tasks may know the promise of a spawned call or of a race, and need its value later.
        is_own = own == outcome.task and promise._name.startswith(f"{self._session.feed.name}:")
        on_file = partial(self._keep, promise) if is_own else None
        self._loader.add(pickled, partial(_resolve, promise), on_file=on_file)

    def _keep(self, promise: Promise[Any], file: ValueFile) -> None:
        if self._reclaimer:
            promise._files.append(self._reclaimer.track(file))

    def _settle_broken(self, job: JobState, promise: Promise[Any], own: Node, cause: Node) -> None:
        if isinstance(cause, str):
            why = "Every task that could deliver the promise ended without doing so."
            promise._fail(BrokenPromise(why))
            return
        failure, completion = job.failures.get(cause), job.completion_of(cause)
        if failure is None:
            promise._mark_cancelled()
            return
        where = f"task {job.label(cause)}"
        stored = self._session.store.outcome(job, completion, cause) if completion else None
        if completion and stored:
            where += f" on slave {slave_id(completion.slave)}"
            if own == cause:
                self._relay.finish(job, cause, stored)

        def fail(raised: BaseException, problem: BaseException | None = None) -> None:
            error = raised
            if problem is not None:
                error = TaskError(f"{failure.reason} (which cannot be loaded: {problem!r})")
            if own != cause:
                add_note(error, f"Raised by {where}, which this call depends on.")
            promise._fail(error)

        if stored and stored.value:
            self._loader.add(stored.value, fail, partial(unpack_exception, where=where))
        else:
            fail(TaskError(f"T{where[1:]} failed: {failure.reason}"))


def _resolve(promise: Promise[Any], value: object, error: BaseException | None) -> None:
    if error is not None:
        promise._fail(error)
        return
    try:
        promise.set_result(value)
    except InvalidStateError:  # It was cancelled here meanwhile.
        return
