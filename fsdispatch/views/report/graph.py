"""Jobs, tasks, promises and results as nodes and edges, merged where there are too many."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from fsdispatch.client.status import job_state, label_or_blank
from fsdispatch.core import promises, ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Inputs, Value
from fsdispatch.core.spec import Location
from fsdispatch.core.state import State
from fsdispatch.core.tasks import DONE, STATE_NAMES
from fsdispatch.share.packs import Store, input_text
from fsdispatch.views.text import plural

FUNCTIONS_SHOWN = 20
PLAIN_SHARE = 6  # Tasks that need nothing say little one by one, so they are merged sooner.
_URGENCY = ("failed", "running", "waiting", "cancelled", "done")

Shape = Literal["job", "task", "promise", "result"]
Tie = Literal["feeds", "starts"]


class Node(NamedTuple):
    shape: Shape
    title: str
    detail: str
    state: str


class Graph:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.edges: dict[tuple[str, str], Tie] = {}
        self.is_merged = False
        self.jobs_left_out = 0


class Grapher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._functions_in: dict[Location, list[str]] = {}

    def graph(self, state: State, room: int) -> Graph:
        """Build a graph of about `room` nodes at most. The newest jobs get theirs first."""
        graph, shown = Graph(), []
        for job in reversed(state.jobs.values()):
            left = room - len(graph.nodes)
            if left <= 0:
                break
            shown.append(job)
            self._add_job(graph, state, job, left)
        graph.jobs_left_out = len(state.jobs) - len(shown)
        for job in shown:
            for earlier in job.after:
                if f"r{earlier}" in graph.nodes:
                    graph.edges[f"r{earlier}", f"j{job.number}"] = "feeds"
        graph.nodes = dict(sorted(graph.nodes.items(), key=lambda each: _job_of(each[0])))
        return graph

    def _add_job(self, graph: Graph, state: State, job: JobState, room: int) -> None:
        head, results = f"j{job.number}", f"r{job.number}"
        condition, done = job_state(state, job), job.tasks.counts[DONE]
        title = f"Job {job.number}: {job.spec.name}"
        graph.nodes[head] = Node("job", title, plural(job.tasks.total, "task"), condition)
        if job.promises and job.tasks.total:
            done = self._add_calls(graph, job, job.promises, room)
        elif 0 < job.tasks.total <= room // PLAIN_SHARE:
            for task in ranges.each(job.tasks.find(*range(len(STATE_NAMES)))):
                key = f"t{job.number}_{task}"
                graph.nodes[key] = self._task(job, task)
                graph.edges[head, key], graph.edges[key, results] = "starts", "feeds"
        else:
            graph.edges[head, results] = "feeds"
        graph.nodes[results] = Node(
            "result", plural(done, "result"), "", "done" if done else "waiting"
        )

    def _add_calls(
        self, graph: Graph, job: JobState, dependencies: promises.Promises, room: int
    ) -> int:
        """Add a job's tasks, and return how many values came out that no other task took in."""
        number, count = job.number, len(job.tasks)
        if count + len(dependencies.free) <= room:
            keys = [f"t{number}_{task}" for task in range(count)]
            free = {name: f"p{number}_{index}" for index, name in enumerate(dependencies.free)}
            graph.nodes |= {key: self._task(job, task) for task, key in enumerate(keys)}
            for name, key in free.items():
                condition, detail = _promise_state(dependencies.free[name])
                graph.nodes[key] = Node("promise", "promise", detail, condition)
        else:
            graph.is_merged = True
            keys = self._merge_calls(graph, job)
            free = dict.fromkeys(dependencies.free, f"p{number}_0")
            if free:
                states = {_promise_state(outcome)[0] for outcome in dependencies.free.values()}
                title, worst = plural(len(free), "promise"), min(states, key=_URGENCY.index)
                graph.nodes[f"p{number}_0"] = Node("promise", title, "", worst)

        def key_of(node: promises.Node) -> str | None:
            return keys[node] if isinstance(node, int) else free.get(node)

        return _connect(graph, job, dependencies, key_of)

    def _merge_calls(self, graph: Graph, job: JobState) -> list[str]:
        """Add one node for each function, and return each task's node."""
        names = [""] * len(job.tasks)
        for inputs in job.batches:
            listed = zip(ranges.each(inputs.tasks), self._functions(job, inputs), strict=False)
            for task, name in listed:
                if task >= 0:
                    names[task] = name
        common = [name for name, _ in Counter(names).most_common(FUNCTIONS_SHOWN)]
        titles = {f"t{job.number}_{i}": name for i, name in enumerate([*common, "other calls"])}
        *_, other = titles
        by_name = dict(zip(common, titles, strict=False))
        keys = [by_name.get(name, other) for name in names]
        tallies: dict[str, Counter[str]] = {key: Counter() for key in titles}
        for code, condition in enumerate(STATE_NAMES):
            tally = Counter(map(keys.__getitem__, ranges.each(job.tasks.find(code))))
            for key, count in tally.items():
                tallies[key][condition] += count
        for key, tally in tallies.items():
            if tally:
                worst = min(tally, key=_URGENCY.index)
                rest = "" if worst == "done" else f", {tally[worst]:,} {worst}"
                detail = plural(tally.total(), "call") + rest
                graph.nodes[key] = Node("task", titles[key], detail, worst)
        return keys

    def _functions(self, job: JobState, inputs: Inputs) -> list[str]:
        if inputs.at not in self._functions_in:
            try:
                raws = self._store.batch(inputs.at).inputs
            except OSError:
                return []
            # A workflow's tasks are named by their step, a space, and what they work on.
            names = (input_text(job.spec, raw).partition(" ")[0] for raw in raws)
            self._functions_in[inputs.at] = list(map(sys.intern, names))
        return self._functions_in[inputs.at]

    def _task(self, job: JobState, task: int) -> Node:
        condition = STATE_NAMES[job.tasks[task]]
        title = label_or_blank(self._store, job, task)
        return Node("task", title, f"{job.label(task)} {condition}", condition)


def _connect(
    graph: Graph,
    job: JobState,
    dependencies: promises.Promises,
    key_of: Callable[[promises.Node], str | None],
) -> int:
    taken_in: set[promises.Node] = set()
    edges: dict[tuple[str | None, str | None], Tie] = {}
    for task, link in dependencies.links.items():
        if task in dependencies.parents:
            edges.setdefault((key_of(dependencies.parents[task]), key_of(task)), "starts")
        for name in link.needs:
            # A task that returned a promise has no value of its own: draw from the one that has.
            source = dependencies.root(dependencies.node(name))
            taken_in.add(source)
            edges[key_of(source), key_of(task)] = "feeds"
        for name in link.senders:
            edges[key_of(task), key_of(name)] = "feeds"
    for name, outcome in dependencies.free.items():
        if isinstance(outcome, Value):
            edges[key_of(outcome.task), key_of(name)] = "feeds"
    head, results, values = f"j{job.number}", f"r{job.number}", 0
    for task in range(len(job.tasks)):
        if task not in dependencies.parents and not (
            task in dependencies.links and dependencies.links[task].needs
        ):
            edges[head, key_of(task)] = "starts"
    for node in _producers(job, dependencies):
        if node not in taken_in:
            edges[key_of(node), results] = "feeds"
            if isinstance(node, int):
                values += job.tasks[node] == DONE
            else:
                values += isinstance(dependencies.free[node], Value)
    graph.edges |= {(a, b): tie for (a, b), tie in edges.items() if a and b}
    return values


def _producers(job: JobState, dependencies: promises.Promises) -> Iterator[promises.Node]:
    for task in range(len(job.tasks)):
        if task not in dependencies.forwards and not (
            task in dependencies.links and dependencies.links[task].senders
        ):
            yield task
    yield from dependencies.free


def _promise_state(outcome: Value | promises.Broken | None) -> tuple[str, str]:
    if outcome is None:
        return "waiting", "open"
    return ("done", "delivered") if isinstance(outcome, Value) else ("failed", "broken")


def _job_of(key: str) -> int:
    return int(key[1:].partition("_")[0])
