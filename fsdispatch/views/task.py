"""`fsdispatch show`: one task's attempts and output, and why it failed or still waits."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress

from fsdispatch.client.enclosing_task import enclosing_task
from fsdispatch.client.reader import FarmReader
from fsdispatch.client.results import output, row_of
from fsdispatch.client.status import HeldTask, SlaveRow, job_row, slave_rows
from fsdispatch.commands.task_command import TaskCommand
from fsdispatch.core import health, ranges, records
from fsdispatch.core.job import JobState
from fsdispatch.core.slaves import slave_id
from fsdispatch.core.state import State
from fsdispatch.core.tasks import DONE, HELD, STATE_NAMES
from fsdispatch.errors import FarmError
from fsdispatch.share import liveness
from fsdispatch.share.packs import Store
from fsdispatch.share.replica import Replica
from fsdispatch.share.result_files import output_so_far
from fsdispatch.system.host import Host
from fsdispatch.views.excerpts import tail_of
from fsdispatch.views.failures import failure_lines
from fsdispatch.views.origin import TaskOrigin
from fsdispatch.views.text import (
    DataStream,
    duration,
    escape_controls,
    escape_controls_in_lines,
    first_few,
    plural,
    print_line,
    say,
    timestamp,
)
from fsdispatch.views.usage import job_usage, task_usage

TAIL_BYTES = 16_000
EMISSIONS_SHOWN = 10
PREREQUISITES_SHOWN = 10
FOLLOW_SECONDS = 0.25


def describe(reader: FarmReader, name: str, *, code: bool = False) -> Iterator[str]:
    """Describe the job of that name, or else a task."""
    job, task = reader.find_job_or_task(name)
    state = reader.replica.state
    if task is not None:
        yield from _describe(state, reader.store, job, task, code=code)
        return
    row = job_row(state, job, has_master=state.has_master)
    line = f"Job {row.id} ({row.name}) is {row.state}: {row.tasks}. {row.note}"
    yield escape_controls(line.strip())
    if row.command:
        yield f"Command   {escape_controls(row.command, 2000)}"
    yield f"Folder    {escape_controls(row.folder, 2000)}"
    yield f"Started   {timestamp(row.started)}, for {duration(row.seconds)}"
    yield from filter(None, [job_usage(job)])
    yield from failure_lines(reader.store, job)


def follow_task(reader: FarmReader, name: str) -> bool:
    """Print a task's output as it comes, or describe a job. False means that the task failed."""
    job, task = reader.find_job_or_task(name)
    if task is None:
        print_line("\n".join(describe(reader, name)))
        return True
    if job.tasks[task] < DONE and enclosing_task(reader.folder):
        raise FarmError(
            "A task cannot follow another of its farm, which may need its slot. "
            "Use --after to run one job after another."
        )
    return _follow(reader.store, job.number, task)


def _describe(state: State, store: Store, job: JobState, task: int, *, code: bool) -> Iterator[str]:
    yield f"Task      {job.label(task)} of job {job.number} ({escape_controls(job.spec.name)})"
    yield f"Input     {escape_controls(store.label(job, task), 2000)}"
    if job.spec.command:
        yield f"Action    {escape_controls(job.spec.command, 2000)}"
    if job.spec.action == "graph":
        yield from _describe_graph_task(store, job, task)
    yield f"State     {escape_controls(_state_text(state, store, job, task), 1000)}"
    for number, attempt in enumerate(_attempts(store, job.number, task), 1):
        yield f"Attempt {number} {escape_controls(attempt)}"
    if (outcome := row_of(store, job, task).outcome) and (used := task_usage(outcome.usage)):
        yield f"Used      {used}"
    if outcome and (kept := outcome.detail.kept):
        yield f"Started   {escape_controls(kept, 1000)}, to be killed when its worker ends"
    origin = TaskOrigin(store, job, task)
    yield from origin.lines()
    emitted = _emitted(store, job, task, 0)
    if len(emitted) > EMISSIONS_SHOWN:
        yield f"Emitted   {len(emitted) - EMISSIONS_SHOWN:,} earlier results, then:"
    yield from (f"Emitted   {escape_controls(text)}" for text in emitted[-EMISSIONS_SHOWN:])
    for stream in ("out", "err"):
        tail, size = tail_of(_output_so_far(store, job, task, stream, 0), TAIL_BYTES)
        if size:
            part = f" (the end of {size:,} bytes)" if size > TAIL_BYTES else ""
            yield f"\n--- std{stream}{part} ---"
            yield escape_controls_in_lines(tail.decode(errors="surrogateescape")).removesuffix("\n")
    yield from origin.code(only_changed=not code)


def _describe_graph_task(store: Store, job: JobState, task: int) -> Iterator[str]:
    own, options = TaskCommand.decode(store.input_of(job, task)), job.groups.of(task).options
    command, demand = own.command, options.demand
    line = (
        os.fsdecode(command)
        if isinstance(command, bytes)
        else shlex.join(map(os.fsdecode, command))
    )
    if line:
        yield f"Command   {escape_controls(line, 2000)}"
    yield f"Folder    {escape_controls(store.farm.find(own.folder or job.spec.cwd), 2000)}"
    needs = [plural(demand.cpus, "cpu")]
    needs += [f"{demand.memory_mb:,} MB of memory"] if demand.memory_mb else []
    needs += [f"{demand.gpus:.3g} GPU{'s' * (demand.gpus > 1)}"] if demand.gpus else []
    needs += [f"the tag {tag}" for tag in options.needs]
    yield f"Needs     {escape_controls(', '.join(needs))}"
    if (promises := job.promises) and (link := promises.links.get(task)):
        earlier = (node for node in map(promises.node, link.needs) if isinstance(node, int))
        if labels := [job.label(each) for each in earlier if job.tasks.is_listed(each)]:
            yield f"After     {first_few(labels, PREREQUISITES_SHOWN)}"


def _follow(store: Store, number: int, task: int) -> bool:
    """Print the task's output as it comes, until it ends. Return whether it succeeded."""
    from fsdispatch.client.connection import watch_farm  # A plain `show` starts sooner without it.

    streams = {name: DataStream(name) for name in ("out", "err")}
    offsets, attempt, emitted, progress = dict.fromkeys(streams, 0), None, 0, ""

    def look(state: State) -> bool | None:
        nonlocal offsets, attempt, emitted, progress
        if (job := state.jobs.get(number)) is None:
            return False
        if (current := _attempt_of(job, task)) not in (None, attempt):
            if attempt is not None:
                say(f"--- attempt {job.attempts_of(task)} ---")
            offsets, attempt = dict.fromkeys(streams, 0), current
        for name, stream in streams.items():
            for data in _output_so_far(store, job, task, name, offsets[name]):
                offsets[name] += len(data)
                stream.write(data)
            stream.flush()
        for text in _emitted(store, job, task, emitted):
            emitted += 1
            say(f"emitted: {escape_controls(text)}")
        running = _running(state, store, job, task)
        if running and running[1].progress not in ("", progress):
            progress = running[1].progress
            say(f"progress: {escape_controls(progress)}")
        if job.tasks[task] >= DONE:
            say(f"{job.label(task)} {escape_controls(_state_text(state, store, job, task))}")
            return job.tasks[task] == DONE
        return None

    return watch_farm(store.farm, look, FOLLOW_SECONDS)


def _state_text(state: State, store: Store, job: JobState, task: int) -> str:
    if failure := job.failures.get(task):
        return f"failed: {failure.reason}"
    if job.tasks[task] >= DONE:
        return STATE_NAMES[job.tasks[task]]
    has_master = liveness.live_master(store.farm, Host()) is not None
    if job.tasks[task] != HELD:
        return f"waiting: {health.why_waiting(state, job, task, has_master=has_master)}"
    no_master = "" if has_master else "; no master is running"
    if running := _running(state, store, job, task):
        row, held = running
        lasted = "" if held.seconds is None else f" for {duration(held.seconds)}"
        progress = f"; progress: {held.progress}" if held.progress else ""
        return f"running on slave {row.id} ({row.host}){lasted}{progress}{no_master}"
    return f"waiting: it is queued on a slave, behind other tasks{no_master}"


def _running(
    state: State, store: Store, job: JobState, task: int
) -> tuple[SlaveRow, HeldTask] | None:
    rows = slave_rows(state, liveness.slave_beats(store.farm, state))
    return next(((r, held) for r in rows for held in r.tasks if held.task == job.label(task)), None)


def _attempt_of(job: JobState, task: int) -> tuple[str, int] | None:
    if completion := job.completion_of(task):
        return completion.slave, completion.ticket
    holders = (t.record for t in job.tickets if ranges.contains(t.open, task))
    return next(((record.slave, record.ticket) for record in holders), None)


def _output_so_far(
    store: Store, job: JobState, task: int, stream: str, offset: int
) -> Iterator[bytes]:
    raw = store.input_of(job, task)
    if job.completion_of(task):
        for data in output(store, job, row_of(store, job, task, raw), stream):
            yield data[offset:]
            offset = max(0, offset - len(data))
    elif attempt := _attempt_of(job, task):
        path = store.files(job).output_file(*attempt, task, stream, os.fsdecode(raw))
        yield from output_so_far(store.farm, path, offset)


def _emitted(store: Store, job: JobState, task: int, skip: int) -> list[str]:
    texts: list[str] = []
    for record in (each for each in job.emitted if each.task == task):
        if skip < record.count:
            texts += (emission.text for emission in store.emissions(job, record)[skip:])
        skip = max(0, skip - record.count)
    return texts


def _attempts(store: Store, number: int, task: int) -> list[str]:
    """Describe each attempt. The state keeps only the last, so this reads the ledger again."""
    replica = Replica(store.farm)
    starts: dict[tuple[str, int], str] = {}
    ends: dict[tuple[str, int], str] = {}

    def note(record: records.Record) -> None:
        state = replica.state
        if isinstance(record, records.Allocated):
            if (
                record.job == number
                and ranges.contains(record.tasks, task)
                and record.slave in state.slaves
            ):
                host = state.slaves[record.slave].profile.process.host
                where = f"slave {slave_id(record.slave)} ({host})"
                starts[record.slave, record.ticket] = f"{timestamp(record.time)} on {where}"
            return
        for key in starts.keys() - ends.keys():
            slave = state.live.get(key[0])
            ticket = slave.tickets.get(key[1]) if slave else None
            if ticket is None or not ranges.contains(ticket.open, task):
                ends[key] = _how_it_ended(store, state.jobs.get(number), record, key, task)

    replica.catch_up(note)
    return [
        f"{start}: {ends.get(key, 'under way')}"
        for key, start in starts.items()
        if ends.get(key) != ""
    ]


def _how_it_ended(
    store: Store, job: JobState | None, record: records.Record, key: tuple[str, int], task: int
) -> str:
    """Describe an attempt's end. Say nothing of one that was handed back before it began."""
    match record:
        case records.Completed() if job and (record.slave, record.ticket) == key:
            failures = (each for each in (*record.failed, *record.retried) if each.task == task)
            verdict = next((each.reason for each in failures), "succeeded")
            with suppress(OSError, KeyError):
                verdict += f" ({duration(store.outcome(job, record, task).seconds)})"
            return verdict
        case records.HandedBack():
            stopped = "handed back when its slave was stopped" if record.started else ""
            return f"could not start: {record.unable}" if record.unable else stopped
        case records.SlaveGone():
            return f"its slave was lost: {record.lost}" if record.lost else ""
    return "stopped"
