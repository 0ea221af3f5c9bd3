"""The keyword options of a job, checked before anything is started."""

import os
from collections.abc import Iterable, Mapping, Sequence
from operator import index
from typing import Protocol, TypedDict

import msgspec

from fsdispatch.core.spec import GRACE_SECONDS, ONLY_ONCE, JobOptions, Resources, gpus_to_book
from fsdispatch.share import codec

StrPath = str | os.PathLike[str]
Inputs = StrPath | Iterable[object]


class HasId(Protocol):
    """A `Job` and a `Task` both fit this."""

    @property
    def id(self) -> int | str: ...


Name = int | str | HasId


class TaskOptions(TypedDict, total=False):
    """These keyword options say what a task needs, and what to do when it fails.

    cpus: The cores that each task takes. The default is 1. In `Farm.submit` and `Farm.run`, this
        and the next two may name a column, as in "{threads}".
    memory_mb: The memory that each task takes, in megabytes.
    gpus: The GPUs that each task takes. With 0.5, two tasks share one.
    needs: A task runs only on a slave that has all of these tags.
    timeout: A task that runs for more than this many seconds is stopped, and fails.
    retries: A task that fails is tried this many more times.
    """

    cpus: int | str
    memory_mb: int | str
    gpus: float | str
    needs: Sequence[str]
    timeout: float | None
    retries: int


class Options(TaskOptions, total=False):
    """These keyword options are for a whole job. They include the `TaskOptions`.

    priority: A job with a higher number goes first. Equal jobs share the farm.
    after: The job starts only once these jobs have succeeded. Give jobs, ids or names.
    env: These variables are set for every task.
    setup: This line runs once on each slave, in a login shell, and the tasks get its variables.
    max_running: No more than this many tasks run at once, on all slaves together.
    delay: This many seconds pass between the start of one task and the next.
    grace: A task that is stopped has this many seconds to end after SIGTERM. The default is 10.
    max_fails: No more tasks start once this many have failed.
    speculate: Idle slaves may race this many copies of a slow task.
    at_most_once: A task whose slave is lost fails, instead of running again.
    shuffle: The tasks run in random order. Their results keep the order of the inputs.
    """

    priority: int
    after: Name | Sequence[Name]
    env: Mapping[str, str]
    setup: str
    max_running: int
    delay: float
    grace: float
    max_fails: int
    speculate: int
    at_most_once: bool
    shuffle: bool


class SubmitOptions(Options, total=False):
    """These keyword options say what a job runs. They include the `Options`.

    command: This template runs for each input, as in "gzip -k {}".
    filter: This long-lived program gets each input as a line, and answers with a line.
    interpreter: This program runs the files of the folder.
    table: Each row of this file is a task. It takes the place of inputs.
    table_has: These words settle a doubt about the table, as in "no-header".
    array: Each number is a task, as in "1-100". It takes the place of inputs.
    sweep: Each combination of these lists is a task. It takes the place of inputs.
    glob: Only the folder's files that match one of these patterns are tasks.
    recursive: The files in subfolders are tasks too.
    null: The inputs in the list end with a zero byte, and not with a newline.
    pipe: The file is cut into chunks, and each is the standard input of one `command`.
    block_bytes: A chunk ends with the record that brings it to this size. The default is 1 MiB.
    lines: Each record of `pipe` has this many lines. The default is 1.
    per_task: Each command gets this many inputs, or with `pipe` this many records.
    preload: Python scripts are forked from a parent that has imported these modules.
    name: This is what the job is called.
    params: These values replace the defaults in a workflow's [params].
    depends: A task runs again when one of these files, folders or patterns has changed.
    creates: Each task must make these files, and runs again if one is gone.
    again: Every task runs, even one that has succeeded before.
    keep: A task that has succeeded is kept, whatever has changed.
    """

    command: str
    filter: str
    interpreter: str
    table: StrPath
    table_has: Sequence[str]
    array: str
    sweep: Sequence[Iterable[object]] | Mapping[str, Iterable[object]]
    glob: Sequence[str]
    recursive: bool
    null: bool
    pipe: bool
    block_bytes: int
    lines: int
    per_task: int
    preload: Sequence[str]
    name: str
    params: Mapping[str, object]
    depends: StrPath | Sequence[StrPath]
    creates: StrPath | Sequence[StrPath]
    again: bool
    keep: bool


def check_slots(slots: int) -> int:
    if index(slots) < 0:
        raise ValueError("slots must be 0, or greater than 0 to run tasks here.")
    return slots


def name_of(named: Name) -> str:
    """Spell a job or task as it would be typed on the command line."""
    if isinstance(named, int | str):
        return str(named)
    if not hasattr(named, "id"):
        raise TypeError(f"Expected a job or task, or its id or name, but got {named!r}.")
    return str(named.id)


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := set(given).difference(known):
        hint = "Use slots" if "max_workers" in unknown else f"Use {', '.join(sorted(known))}"
        raise TypeError(f"There is no option {min(unknown)!r}. {hint}.")


def job_options(
    options: Options, known: Iterable[str] = Options.__optional_keys__
) -> tuple[JobOptions, dict[str, str]]:
    """Check the options, and return their stored form and the job's variables."""
    refuse_unknown(options, known)
    amounts = {key: value for key, value in options.items() if key in Resources.__struct_fields__}
    needs, after = options.get("needs", ()), options.get("after", ())
    earlier = after if isinstance(after, Sequence) and not isinstance(after, str) else [after]
    try:
        demand: Resources = codec.convert(amounts, Resources)
        stored = JobOptions(
            demand=msgspec.structs.replace(demand, gpus=gpus_to_book(demand.gpus)),
            needs=tuple(map(str.lower, [needs] if isinstance(needs, str) else needs)),
            priority=options.get("priority", 0),
            after=tuple(map(name_of, earlier)),
            retries=options.get("retries", 0),
            timeout_seconds=options.get("timeout"),
            max_running=options.get("max_running", 0),
            delay_seconds=options.get("delay", 0.0),
            grace_seconds=options.get("grace", GRACE_SECONDS),
            max_fails=options.get("max_fails", 0),
            speculate=options.get("speculate", 0),
            at_most_once=options.get("at_most_once", False),
            shuffle=options.get("shuffle", False),
        )
        codec.convert(msgspec.json.decode(msgspec.json.encode(stored)), JobOptions)
        env = msgspec.convert(dict(options.get("env", {})), dict[str, str])
    except (msgspec.ValidationError, TypeError) as error:
        raise TypeError(f"An option has the wrong type: {error}") from None
    counts = demand.memory_mb, stored.retries, stored.speculate, stored.max_fails
    if min(demand.cpus - 1, stored.max_running, stored.delay_seconds, *counts) < 0:
        raise ValueError("cpus must be at least 1, and no other count may be negative.")
    if stored.timeout_seconds is not None and not stored.timeout_seconds > 0:
        raise ValueError("timeout must be greater than 0.")
    if not stored.grace_seconds >= 0:
        raise ValueError("grace must be 0 or more seconds.")
    if stored.at_most_once and (stored.retries or stored.speculate):
        raise ValueError(ONLY_ONCE)
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env cannot set {name!r}: it needs a name without =, and no NUL.")
    return stored, env
