"""The guarantees, checked against what really happened."""

import json
from collections import Counter, defaultdict

from greenlet import getcurrent
from msgspec import structs

from fsdispatch.client import results
from fsdispatch.core import records
from fsdispatch.core.messages import Put, Value
from fsdispatch.core.tasks import DONE, FAILED, STATE_NAMES
from fsdispatch.share.codec import encode_text
from fsdispatch.share.ledger import LedgerReader
from fsdispatch.share.packs import Store
from simulation.history import History
from simulation.slot_pool import EMISSIONS
from simulation.truth import require
from simulation.users import SPACE, TASK_FOLDER, demand_in_columns
from simulation.world import Violation

AGREE = "result files agree"


class BesideWatch:
    """Looks at the files beside a task each time that one of them changes on the server."""

    def __init__(self, share, truth):
        self._share, self._truth = share, truth
        self._late_writers = defaultdict(set)  # Masters that changed them after being deposed.
        share.on_change = self._changed

    def had_late_writes(self, job, name):
        """Then the files may be wrong until that master has had them written again."""
        return job.spec.results == "beside" and name.decode() in self._late_writers

    def is_beyond_repair(self, name):
        """The late writer was also killed, before it could tell anyone."""
        return any(each.was_killed for each in self._late_writers.get(name.decode(), ()))

    def summary(self, name):
        """What `.result.json` says, once the other two files are found to agree with it."""
        content = self._content(name, "result.json")
        if content is None:
            return None
        require(content.endswith(b"}\n"), AGREE, name, "has a broken summary:", content)
        summary = json.loads(content)
        token, _, rest = summary["attempt"].partition("-")
        slave, _, ticket = rest.rpartition("-")
        task = int(summary["task"].partition(".")[2]) - 1
        attempt = self._truth.attempts.get((token, task, slave, int(ticket or 0)))
        for stream in ("out", "err"):
            found, wanted = self._content(name, stream), attempt.output[stream] if attempt else b""
            may_be_empty = attempt and attempt.lost_its_slot
            require(found == wanted or (may_be_empty and found == b""), AGREE, summary, found)
        return summary

    def _content(self, name, suffix):
        file = self._share.nodes.get(f"/{TASK_FOLDER}/{name}.{suffix}")
        return None if file is None else bytes(file.data)

    def _changed(self, key):
        if not key.startswith(f"/{TASK_FOLDER}/") or not (name := key[7:].partition(".")[0]):
            return
        process = getcurrent().process
        loop = getattr(process.service, "loop", None)
        if not loop or f"/flags/ledger/{loop.state.term.term + 1:06}.jsonl" in self._share.nodes:
            self._late_writers[name].add(process)
        if name not in self._late_writers:
            self.summary(name)


def read_the_one_ledger(scenario):
    ledger = list(LedgerReader(scenario.farm).read())
    for view in scenario.truth.views.values():
        while view and _was_never_synced(scenario.share, view[-1]):
            view.pop()  # Such a reader must start again, and build nothing on what it saw.
            scenario.world.counts["records read before a power cut took them"] += 1
        require(view == ledger[: len(view)], "one master decides", "a reader saw another ledger")
    for record in scenario.truth.committed.values():
        require(record in ledger, "one master decides", "a deposed one committed", record)
    return ledger


def _was_never_synced(share, record):
    return any(line.startswith(encode_text(record)[:-1]) for line in share.lost_lines)


def audit(scenario):
    truth, store = scenario.truth, Store(scenario.farm, frames_kept=1000)
    ledger = read_the_one_ledger(scenario)
    history = History(scenario, store)
    for record in ledger:
        history.add(record)
    state = history.state
    _check_attempts(scenario, history)
    _check_tuples(ledger, state)
    for process in scenario.world.processes.values():
        require(
            not process.stalled_at, "no stall for a sick machine", process.name, process.stalled_at
        )
    for job in state.jobs.values():
        if job in history.damaged_jobs:
            scenario.world.counts["jobs that lost unacknowledged inputs"] += 1
            continue
        _check_listing(truth, store, job)
        for row in results.rows(store, job):
            _check_result(truth, store, job, row)
            if job.spec.results == "beside":
                try:
                    _check_files(scenario.beside, job, row)
                except Violation:
                    if not scenario.beside.is_beyond_repair(row.input):
                        raise
                    scenario.world.counts["results spoiled by a master deposed and killed"] += 1
        if job.promises:
            _check_promises(truth, state, job)
    counts = scenario.world.counts
    counts["tasks"] = sum(len(job.tasks) for job in state.jobs.values())
    counts["attempts"] = len(truth.attempts)
    counts["terms"] = sum(isinstance(record, records.TermBegan) for record in ledger)
    counts["slaves lost"] = sum(bool(s.gone and s.gone.lost) for s in state.slaves.values())


def _check_attempts(scenario, history):
    state, starts = history.state, Counter()
    for key, attempt in scenario.truth.attempts.items():
        require(key in history.allocations, "one master decides", key, "is not in the ledger")
        joined = state.slaves[key[2]].profile.process
        require(joined == attempt.process.process, "one incarnation per id", key)
        _check_needs(state, attempt)
        starts[key[:2]] += 1
    once = {job.token for job in state.jobs.values() if job.spec.options.at_most_once}
    for task, times in starts.items():
        allowed = 1 + history.requested_runs[task]
        require(task[0] not in once or times <= allowed, "at most once", task, "ran", times)


def _check_needs(state, attempt):
    token, task, slave, _ = attempt.key
    job = next(job for job in state.jobs.values() if job.token == token)
    link = job.promises and job.promises.links.get(task)
    demand = (
        (link and link.demand)
        or demand_in_columns(job.spec, attempt.input)
        or job.spec.options.demand
    )
    retried = (each for record in job.completions for each in record.retried if each.task == task)
    booked_mb = attempt.options.demand.memory_mb
    if booked_mb >= 2 * demand.memory_mb and any(booked_mb == each.memory_mb for each in retried):
        demand = structs.replace(demand, memory_mb=booked_mb)
    profile, guarantee = state.slaves[slave].profile, "a task gets what it needs"
    require(attempt.options.demand == demand, guarantee, attempt.key, attempt.options)
    require(len(attempt.gpus) == demand.gpus, guarantee, attempt.key, attempt.gpus)
    require(set((link and link.tags) or ()) <= set(profile.tags), guarantee, attempt.key, "tags")


def _check_listing(truth, store, job):
    if job.complete and not job.promises:
        listed = [row.input for row in results.rows(store, job)]
        sent = truth.listings[job.feed]
        require(listed == sent, "nothing acknowledged is lost", "job", job.number, listed, sent)
        require(job.tasks.total == len(sent), "the state adds up", "total of job", job.number)


def _accepted(truth, job, task):
    completion = job.completion_of(task)
    return truth.attempts[job.token, task, completion.slave, completion.ticket]


def _check_result(truth, store, job, row):
    if job.tasks[row.task] != DONE:
        return
    attempt, guarantee = _accepted(truth, job, row.task), "a result is its attempt's"
    require(attempt.input == row.input, guarantee, attempt.key, "had another input")
    version = store.batch(job.batch_of(row.task).at).version
    require(attempt.stamp == version, "no old answer passes for a new one", attempt.key)
    if job.spec.results != "beside":
        output = b"".join(results.output(store, job, row, "out"))
        require(output == attempt.output["out"], guarantee, attempt.key, output)
    if "emits" in attempt.words:
        posts = (record for record in job.emitted if record.task == row.task)
        texts = [each.text for record in posts for each in store.emissions(job, record)]
        wanted = [*map(str, range(EMISSIONS))]
        require(texts[-EMISSIONS:] == wanted, "each emission counts once", attempt.key, texts)


def _check_files(beside, job, row):
    summary, state = beside.summary(row.input.decode()), job.tasks[row.task]
    if state not in (DONE, FAILED):
        require(summary is None, AGREE, "a task with no result has", summary)
        return
    require(summary and summary["state"] == STATE_NAMES[state], AGREE, row.input, summary)
    if completion := row.completion:
        accepted = f"{job.token}-{completion.slave}-{completion.ticket}"
        require(summary["attempt"] == accepted, AGREE, summary, "is not of", accepted)


def _check_promises(truth, state, job):
    promises, guarantee = job.promises, "promises are kept"
    for task in range(len(job.tasks)):
        if job.tasks[task] != DONE:
            continue
        attempt, link = _accepted(truth, job, task), promises.links.get(task)
        require([*attempt.values] == (link.needs if link else []), guarantee, attempt.key, "early")
        for value in attempt.values.values():
            require(_is_accepted(job, value), guarantee, attempt.key, "was given", value)
        for child in attempt.effect.children:
            require(promises.parents[promises.node(child.promise)] == task, guarantee, child)
        outcome = promises.outcome(promises.root(task))
        require(outcome or state.obstacle(job), guarantee, attempt.key, "never settles")
        for name in attempt.effect.delivers:
            is_settled = promises.free[name] is not None
            require(is_settled, guarantee, name, "was delivered in vain")
    accepted = {(*a.key[:2], a.name) for a in truth.attempts.values() if a.succeeded}
    for child, parent in promises.parents.items():
        name = promises.links[child].promise.partition("/")[0]
        require((job.token, parent, name) in accepted, guarantee, "no parent for", child)
    for name, value in promises.free.items():
        if isinstance(value, Value):
            require(_is_accepted(job, value), guarantee, name, "holds", value)


def _is_accepted(job, value):
    return any(value.at == each.at for each in job.completions)


def _check_tuples(ledger, state):
    """Work turns a raw token into a worked one, so each is in the space exactly once."""
    puts = [r.request for r in ledger if isinstance(getattr(r, "request", None), Put)]
    tokens = [fields[1] for put in puts if put.transaction is None for fields in put.tuples]
    space = state.spaces.named.get(SPACE)
    found = [fields[1] for fields in space.tuples.values()] if space else []
    require(sorted(found) == sorted(tokens), "no tuple is lost or doubled", found, tokens)
