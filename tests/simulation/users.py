"""What people and their programs do. Each act is a generator, advanced once per session step."""

from itertools import count

from fsdispatch.core import ranges
from fsdispatch.core.messages import (
    Batch,
    Control,
    Link,
    Listed,
    Put,
    Seek,
    Settle,
    Submit,
    Withdraw,
)
from fsdispatch.core.promises import call_name
from fsdispatch.core.spec import JobOptions, JobSpec, PortablePath, Resources
from fsdispatch.share.session import Session
from simulation.world import this_process

SPACE = "tokens"
RAW = [("str", "=raw"), ("str", None)]
TASK_FOLDER = "tasks"
TAG = "special"
_TRAITS = {"long": 0.3, "large": 0.25, "emits": 0.15, "flaky": 0.15, "fails": 0.05}
OPTIONS = (
    JobOptions(),
    JobOptions(),
    JobOptions(retries=2),
    JobOptions(at_most_once=True),
    JobOptions(speculate=1),
    JobOptions(shuffle=True, priority=1),
    JobOptions(max_fails=2),
    JobOptions(max_running=3, speculate=1),
    JobOptions(delay_seconds=0.05),
    JobOptions(demand=Resources(cpus=2)),
    JobOptions(after=("1",)),
)


def worked_on(token):
    return [("str", "=worked"), token[1]]


def perform(truth, act):
    """Run an act in a session of the calling process. Returns what the act does."""
    process, outcome = this_process(), []
    farm = truth.farm_for(process.machine.mount, process)
    while True:
        try:
            session = Session(farm)
            break
        except OSError:  # Nothing was acknowledged, and the user tries again.
            process.sleep(1)
    session.on_record = lambda record: truth.views.setdefault(session.state, []).append(record)

    def whole_act():
        outcome.append((yield from act(session)))
        session.say_goodbye()
        while not session.feed.is_flushed:
            yield
        session.stopping.set()

    steps = whole_act()

    def on_step():
        next(steps, None)
        if session.feed.is_flushed:
            truth.acknowledged[session.feed.name] = session.feed.serial

    session.on_step = on_step
    session.serve()
    return outcome[0]


def _inputs(rng, number, *kinds):
    names = []
    for index in range(number):
        traits = [trait for trait, chance in _TRAITS.items() if rng.random() < chance]
        names.append("-".join([f"t{index}", *traits, *rng.sample(kinds, bool(kinds))]).encode())
    return names


def _place(name):
    return PortablePath(f"/submitter/{name}", f"../{name}")


def _wait(seconds):
    world = this_process().world
    until = world.now + seconds
    while world.now < until:
        yield


def _await_end(session, serial):
    while not session.feed.is_answered(session.state, serial):
        yield
    while session.job and not session.state.has_ended(session.job) and not session.job.paused:
        yield


class Command:
    """A command line, which may be typed again after its inputs or its program have changed."""

    def __init__(self, truth, rng, source, options):
        self._truth, self._rng = truth, rng
        self._source = source
        self._options = options
        self._inputs = _inputs(rng, rng.randint(2, 10))
        if source != "folder":
            self._inputs += [b"quick"] * rng.choice([0, 2, 20])
        self._versions = count()
        self._version = next(self._versions)

    def edit_and_type(self, session):
        change = self._rng.choice(["nothing", "nothing", "remove", "add", "program"])
        if change == "remove" and len(self._inputs) > 1:
            self._inputs = self._rng.sample(self._inputs, len(self._inputs) - 1)
        elif change == "add":
            self._inputs = [f"new{next(self._versions)}-long".encode(), *self._inputs]
        elif change == "program":
            self._version = next(self._versions)
        return self.type(session)

    def type(self, session):
        rng, source, inputs, version = self._rng, self._source, self._inputs, str(self._version)
        spec = JobSpec(
            name=source,
            source=source,
            action="script" if source == "folder" else "shell",
            cwd=_place(TASK_FOLDER),
            path={"folder": _place(TASK_FOLDER), "list": _place("list.txt")}.get(source),
            results={"folder": "beside", "list": "packed"}.get(source, "farm"),
            options=self._options,
            again=rng.random() < 0.15,
            attached=rng.random() < 0.3,
            signature=source,
        )
        self._truth.listings[session.feed.name] = inputs
        session.send(Submit(spec))
        size = rng.choice([3, 100])
        for first in range(0, len(inputs), size):
            part = inputs[first : first + size]
            files = ["stamp"] * len(part) if source == "folder" else []
            demands = (demand_in_columns(spec, raw) for raw in part)
            links = [Link(n, demand=demand) for n, demand in enumerate(demands) if demand]
            session.send(Batch(part, first, version, files=files, links=links))
            if rng.random() < 0.3:
                yield
        serial = session.send(Listed())
        if spec.attached and rng.random() < 0.3:
            yield from _wait(rng.uniform(0, 4))
            session.send(Control(rng.choice(["interrupt", "abort"])))
        elif spec.attached:
            yield from _await_end(session, serial)


def demand_in_columns(spec, raw):
    """Some inputs of a list state their own demand, as the rows of a table may."""
    kind = sum(raw) % 5 if spec.source == "list" else 0
    return Resources(kind, 300) if kind in (1, 2) else None


def link_with_needs(rng, options, position, promise="", needs=(), senders=()):
    """Every slave has 2 cores and 1000 MB. Only some have more, a GPU or the tag."""
    link = Link(position, promise, list(needs), list(senders), is_internal=rng.random() < 0.15)
    if rng.random() < 0.6:
        link.demand = Resources(rng.randint(1, 2), rng.choice([0, 300, 600, 1000]))
        retries = rng.choice([None, 0, 2])
        link.retries = None if options.at_most_once else retries  # It would be refused.
    if rng.random() < 0.06:
        link.demand, link.tags = rng.choice([(Resources(3, 1500, 1), None), (None, (TAG,))])
    return link


def make_calls(truth, rng, source, options, session):
    feed, action = session.feed.name, "call" if source == "python" else "graph"
    spec = JobSpec(name="calls", source=source, action=action, cwd=_place(""), options=options)
    kinds = ("spawns", "races", "takes", "f") if source == "python" else ("spawns", "f", "f", "f")
    inputs = _inputs(rng, rng.randint(2, 5 if source == "python" else 12), *kinds)
    truth.listings[feed] = inputs
    links = [
        link_with_needs(
            rng,
            options,
            position,
            needs=[call_name(feed, n) for n in range(position) if rng.random() < 0.2],
        )
        for position in range(len(inputs))
        if source == "graph" or rng.random() < 0.5
    ]
    tokens = [[("str", "=raw"), ("str", f"={feed}.{n}")] for n in range(3)]
    session.send(Put(SPACE, tokens), Submit(spec), Batch(inputs, links=links), Listed())
    if rng.random() < 0.5:  # A transaction of its own, in competition with its tasks.
        if token := (yield from _take(session, feed)):
            session.send(Put(SPACE, [worked_on(token)], feed))
        yield from _wait(rng.uniform(0, 3))
        session.send(Settle(feed, commit=rng.random() < 0.7))


def take_in_task(truth, attempt):
    return perform(truth, lambda session: _take(session, attempt))


def _take(session, owner):
    name = f"{session.feed.name}-take"
    session.send(Seek(name, SPACE, RAW, True, owner), Withdraw(name))
    while name not in session.answers:
        yield
    return session.answers[name]


def control(rng, session):
    while not session.has_caught_up:
        yield
    if not session.state.jobs:
        return
    job = rng.choice([*session.state.jobs.values()])
    some = ranges.of(task for task in range(len(job.tasks)) if rng.random() < 0.4)
    verb = rng.choice(["cancel", "retry", "retry", "pause"])
    session.send(Control(verb, job.number, None if verb == "pause" else rng.choice([None, some])))
    if verb == "pause":
        yield from _wait(rng.uniform(0, 3))
        session.send(Control("resume", job.number))


def resume(number, session):
    serial = session.send(Control("resume", number))
    while not session.feed.is_answered(session.state, serial):
        yield
