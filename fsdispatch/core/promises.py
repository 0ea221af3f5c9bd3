"""Which tasks of a job wait for which promises.

A promise is a node: the number of the task whose result it is, or the name of a free promise,
which any task that holds its sender may deliver. A task that returns a promise forwards its own
node to that one. Nothing is cached about a task's node, so `retry` can undo a failure.
"""

from bisect import bisect_right
from typing import NamedTuple, Protocol

from fsdispatch.core import ranges
from fsdispatch.core.messages import Effect, Failure, Link, Value
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import Completed
from fsdispatch.core.spec import Location
from fsdispatch.core.tasks import (
    BLOCKED,
    CANCELLED,
    DONE,
    FAILED,
    HELD,
    REFUSED,
    WAITING,
    TaskTable,
)

Node = int | str
UNDELIVERABLE = "it needs a promise that no task can deliver any more"


class Broken(NamedTuple):
    """A promise that will get no value, and the node at which that began."""

    cause: Node


def call_name(feed: str, serial: int) -> str:
    """The promise of a client's call."""
    return f"{feed}:{serial}"


class JobTasks(Protocol):
    """The part of a job that its promises read and change."""

    tasks: TaskTable
    failures: dict[int, Failure]

    def label(self, task: int) -> str: ...
    def completion_of(self, task: int) -> Completed | None: ...
    def add_batch(self, at: Location, tasks: Ranges) -> None: ...
    def end(self, tasks: Ranges, state: int) -> None: ...
    def fail(self, failure: Failure) -> None: ...


class Promises:
    def __init__(self, job: JobTasks) -> None:
        self._job = job
        self.losers: set[int] = set()  # These tasks have lost a race, and must be cancelled.
        self.links: dict[int, Link] = {}
        self.parents: dict[int, int] = {}
        self.forwards: dict[int, Node] = {}
        self.free: dict[str, Value | Broken | None] = {}
        self.just_settled: list[str] = []  # `State.apply` takes them away after each record.
        self.call_counts: dict[str, int] = {}
        # For each feed, this has every batch's first serial and its tasks.
        self._calls: dict[str, tuple[list[int], Ranges]] = {}
        self._named: dict[str, int] = {}
        self._causes: dict[int, Node] = {}
        self._waiters: dict[Node, list[int]] = {}
        self._missing: dict[int, set[Node]] = {}  # Each blocked task still waits for these.
        self._holders: dict[str, set[Node]] = {}  # A holder is a task, or the name of a feed.

    def span_of_call(self, feed: str, serial: int) -> tuple[int, int] | None:
        """A client's call as a task, and the end of the batch of tasks that it came in."""
        if not 0 <= serial < self.call_counts.get(feed, 0):
            return None
        serials, spans = self._calls[feed]
        index = bisect_right(serials, serial) - 1
        return spans[index][0] + serial - serials[index], spans[index][1]

    def task_of_call(self, feed: str, serial: int) -> int | None:
        span = self.span_of_call(feed, serial)
        return span[0] if span else None

    def node(self, name: str) -> Node:
        task = self._named.get(name)
        if task is None and name not in self.free:
            feed, _, serial = name.rpartition(":")
            task = self.task_of_call(feed, int(serial)) if serial.isdecimal() else None
        return name if task is None else task

    def root(self, node: Node) -> Node:
        """The node that a chain of forwards ends at."""
        passed = []
        while isinstance(node, int) and node in self.forwards:
            passed.append(node)
            node = self.forwards[node]
        for task in passed[:-1]:
            self.forwards[task] = node
        return node

    def outcome(self, root: Node) -> Value | Broken | None:
        if isinstance(root, str):
            return self.free.get(root, Broken(root))
        state = self._job.tasks[root]
        if state == DONE and (completion := self._job.completion_of(root)):
            return Value(completion.at, root)
        if state < DONE:
            return None
        cause = self._causes.get(root, root)
        was_retried = isinstance(cause, int) and self._job.tasks[cause] not in (FAILED, CANCELLED)
        return Broken(root if was_retried else cause)

    def values_for(self, tasks: Ranges) -> dict[int, dict[str, Value]]:
        return {
            task: {
                name: value
                for name in link.needs
                if isinstance(value := self.outcome(self.root(self.node(name))), Value)
            }
            for task in (ranges.each(tasks) if self.links else ())
            if (link := self.links.get(task)) and link.needs
        }

    def add_calls(self, feed: str, tasks: Ranges, links: list[Link]) -> None:
        first, count = tasks[0][0], ranges.count(tasks)
        serial = self.call_counts.get(feed, 0)
        serials, spans = self._calls.setdefault(feed, ([], []))
        serials.append(serial)
        spans.append((first, first + count))
        self.call_counts[feed] = serial + count
        for link in links:
            self._link(first + link.position, link)
        for link in links:
            self.admit(first + link.position)

    def add_effects(self, effects: list[Effect], at: Location, children: Location | None) -> None:
        job = self._job
        first = len(job.tasks)
        born = [(effect.task, link) for effect in effects for link in effect.children]
        if born and children:
            numbers = [-1] * (born[-1][1].position + 1)
            for task, (parent, link) in enumerate(born, first):
                numbers[link.position] = task
                self.parents[task] = parent
            job.add_batch(children, ranges.of(numbers))
            for task, (_, link) in enumerate(born, first):
                self._link(task, link)
        for effect in effects:
            for name in effect.promises:
                self._open(name, effect.task)
            if effect.forward:
                target = self.root(self.node(effect.forward))
                self.forwards[effect.task] = "itself" if target == effect.task else target
        for task in range(first, len(job.tasks)):
            self.admit(task)
        for effect in effects:
            for name in effect.delivers:
                self._settle(name, Value(at, effect.task, name))
            for name in effect.promises:
                self.let_go(name, effect.task)

    def hold(self, name: str, feed: str) -> None:
        if name not in self.free:
            self._open(name, feed)

    def let_go(self, name: str, holder: Node) -> None:
        holders = self._holders.get(name)
        if holders is not None:
            holders.discard(holder)
            if not holders:
                self._settle(name, Broken(name))

    def let_go_of_all(self, feed: str) -> None:
        for name in list(self._holders):
            self.let_go(name, feed)

    def admit(self, task: int) -> None:
        """Block a waiting task until its prerequisites are delivered."""
        self.forwards.pop(task, None)  # After `retry`, it may return something else.
        link = self.links.get(task)
        if link is None:
            return
        self._causes.pop(task, None)
        self._job.tasks.set_hidden(task, hidden=link.is_internal)
        for name in link.senders:
            if name in self._holders:
                self._holders[name].add(task)
            elif isinstance(self.free.get(name), Value):
                self.losers.add(task)
        pending = []
        for name in link.needs:
            root = self.root(self.node(name))
            outcome = self.outcome(root)
            if isinstance(outcome, Broken):
                self._inherit(task, outcome)
                return
            if outcome is None:
                pending.append(root)
        if pending:
            self._missing[task] = set(pending)
            self._job.tasks.move([(task, task + 1)], BLOCKED)
            for root in pending:
                self._waiters.setdefault(root, []).append(task)

    def propagate(self, ended: Ranges) -> None:
        """Tell dependants and promises about tasks that have ended."""
        for task in ranges.each(ended) if self._waiters or self._holders else ():
            if link := self.links.get(task):
                for name in link.senders:
                    self.let_go(name, task)
            self._wake(task)

    def break_deadlock(self) -> bool:
        """Break the promises held only by tasks that are blocked while nothing else can run."""
        if not self._holders or any(map(self._job.tasks.count, (WAITING, HELD, REFUSED))):
            return False
        if any(isinstance(h, str) for holders in self._holders.values() for h in holders):
            return False
        for name in list(self._holders):
            self._settle(name, Broken(name))
        return True

    def _link(self, task: int, link: Link) -> None:
        if link.promise:
            self._named[link.promise] = task
        self.links[task] = link
        if link.promise:
            self._named[link.promise] = task
        self._job.tasks.set_needs(task, link)

    def _open(self, name: str, holder: Node) -> None:
        self.free[name] = None
        self._holders[name] = {holder}

    def _settle(self, name: str, outcome: Value | Broken) -> None:
        holders = self._holders.pop(name, None)
        if holders is None:
            return
        self.free[name] = outcome
        if isinstance(outcome, Value):
            self.losers.update(holder for holder in holders if isinstance(holder, int))
        self.just_settled.append(name)
        self._wake(name)

    def _wake(self, node: Node) -> None:
        waiters = self._waiters.pop(node, None)
        if not waiters:
            return
        root = self.root(node)
        outcome = self.outcome(root)
        tasks = self._job.tasks
        for task in waiters:
            # A task is among the waiters twice if it was retried, or names one promise twice.
            if tasks[task] != BLOCKED or node not in (missing := self._missing[task]):
                continue
            missing.remove(node)
            if outcome is None:  # The node has forwarded its promise.
                missing.add(root)
                self._waiters.setdefault(root, []).append(task)
            elif isinstance(outcome, Broken):
                self._inherit(task, outcome)
            elif not missing:
                del self._missing[task]
                tasks.move([(task, task + 1)], WAITING)

    def _inherit(self, task: int, broken: Broken) -> None:
        job, cause = self._job, broken.cause
        self._causes[task] = cause
        self._missing.pop(task, None)
        if isinstance(cause, str):
            job.fail(Failure(task, None, UNDELIVERABLE))
        elif job.tasks[cause] == FAILED:
            why = job.failures[cause].reason
            job.fail(Failure(task, None, f"it needs task {job.label(cause)}, which failed: {why}"))
            job.tasks.set_hidden(task, hidden=self.links[task].is_internal)
        else:
            job.end([(task, task + 1)], CANCELLED)
