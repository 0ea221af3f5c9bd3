"""What a job is: where its inputs came from, what to do with them, and with which options."""

import os
from typing import Literal

from msgspec import Struct, field

Source = Literal["folder", "list", "table", "stdin", "array", "sweep", "chunks", "python", "graph"]
Action = Literal["script", "shell", "command", "filter", "call", "graph"]


class Location(Struct, frozen=True, array_like=True, gc=False):
    """One frame of an append-only file."""

    file: str
    offset: int
    size: int


class Code(Struct, frozen=True):
    """A snapshot of the user's own Python modules."""

    digest: str
    at: Location


class PortablePath(Struct, frozen=True, omit_defaults=True):
    """A user's path. Mount points differ between machines, so `relative` (to the farm) wins."""

    absolute: str
    relative: str | None = None

    @property
    def key(self) -> str:
        return self.relative or self.absolute


_GPU_DIGITS = 6  # Parts of a GPU are kept to this many decimals, so that their sums are exact.
MAX_TASKS_PER_GPU = 100


def gpus_to_book(asked: float) -> int | float:
    """Round a part of a GPU up to one that divides it evenly, since no task spans two halves."""
    if asked >= 0 and float(asked).is_integer():
        return int(asked)
    if not 1 / MAX_TASKS_PER_GPU <= asked < 1:
        raise ValueError("gpus must be a whole number, or a part of one GPU from 0.01 to 1.")
    sharing = int(1 / asked + 1e-3)
    whole: int = 10**_GPU_DIGITS
    return 1 if sharing == 1 else whole // sharing / whole


def gpus_less(gpus: float, taken: float) -> int | float:
    return round(gpus - taken, _GPU_DIGITS)


class Resources(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a task asks for, or what a slave has."""

    cpus: int = 1
    memory_mb: int = 0
    gpus: int | float = 0  # A task may ask for a part of one, as `gpus_to_book` gives it.

    def less(self, demand: "Resources", times: int) -> "Resources":
        return Resources(
            self.cpus - demand.cpus * times,
            self.memory_mb - demand.memory_mb * times,
            gpus_less(self.gpus, demand.gpus * times),
        )

    def at_most(self, other: "Resources") -> "Resources":
        return Resources(
            min(self.cpus, other.cpus),
            min(self.memory_mb, other.memory_mb),
            min(self.gpus, other.gpus),
        )

    def share_of(self, capacity: "Resources") -> float:
        """The largest part that this demand takes of any one of a slave's resources."""
        return max(
            self.cpus / capacity.cpus,
            self.memory_mb / max(1, capacity.memory_mb),
            self.gpus / max(1, capacity.gpus),
        )

    def fits(self, demand: "Resources") -> int:
        """How many tasks with this demand can run here at once."""
        times = self.cpus // demand.cpus
        if demand.memory_mb:
            times = min(times, self.memory_mb // demand.memory_mb)
        if demand.gpus:
            times = min(times, int(self.gpus / demand.gpus + 1e-9))
        return max(times, 0)


GRACE_SECONDS = 10.0
ONLY_ONCE = (
    "A job with at_most_once never runs a task twice, so neither it nor any of its tasks may have "
    "retries or speculate. Drop one or the other."
)


class JobOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a job is scheduled. Typing a command again with other options keeps its results."""

    demand: Resources = Resources()
    needs: tuple[str, ...] = ()
    priority: int = 0
    after: tuple[str, ...] = ()
    retries: int = 0
    timeout_seconds: float | None = None
    grace_seconds: float = GRACE_SECONDS
    max_fails: int = 0
    speculate: int = 0
    at_most_once: bool = False
    shuffle: bool = False
    max_running: int = 0  # With 0 there is no limit.
    delay_seconds: float = 0.0  # This long passes between handing out one task and the next.

    @property
    def goes_singly(self) -> bool:
        """Say whether each ticket has only one task, so that none queues on a slave."""
        return self.at_most_once or bool(self.delay_seconds)


class SetupLine(Struct, frozen=True, omit_defaults=True):
    """A shell line that runs once on each slave, and whose variables the tasks get."""

    line: str = ""
    digests: str = ""  # In a farm with a key, the slave checks these files first.


class Listing(Struct, frozen=True, omit_defaults=True):
    """How to list a job's inputs again, once the jobs that it runs after have succeeded."""

    globs: tuple[str, ...] = ()
    recursive: bool = False
    null: bool = False
    table_has: tuple[str, ...] = ()
    block_bytes: int = 0
    lines: int = 0
    per_task: int = 0


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    source: Source
    action: Action
    cwd: PortablePath
    path: PortablePath | None = None
    prefix: str | None = None  # It is a folder's relative path as typed, or a workflow's file name.
    command: str = ""  # It is the template, the filter or the interpreter.
    columns: tuple[str, ...] = ()
    width: int = 1  # Each input has this many values. With -N the last may have fewer.
    env: dict[str, str] = {}
    setup: SetupLine = SetupLine()
    params: dict[str, str] = {}  # These replace the defaults in a workflow's [params].
    preload: tuple[str, ...] = ()
    results: Literal["beside", "packed", "farm"] = "farm"
    options: JobOptions = field(default=JobOptions(), name="terms")
    depends: tuple[str, ...] = ()
    creates: tuple[str, ...] = ()
    # Each of "cpus", "memory" and "gpus" may have a template here, which each input fills in.
    demands: dict[str, str] = {}
    again: bool = False
    keep: bool = False
    # If it has this, no task starts until its inputs have been listed and judged once more.
    later: Listing | None = None
    attached: bool = False  # Its submitter stays to watch it.
    # It waits for a healthy slave rather than fail for lack of one.
    waits_for_slaves: bool = field(default=True, name="patient")
    signature: str = ""  # It is equal when the very same command is typed again.
    sample: tuple[int, ...] = ()  # These are checksums of its list or table, or its first inputs.
    python: str = ""
    code: Code | None = None

    @property
    def has_promises(self) -> bool:
        """Say whether its tasks return values, and may have their own prerequisites and needs."""
        return self.action in ("call", "graph")

    @property
    def is_workflow(self) -> bool:
        """A workflow is a graph that came from a file. In format 1 it was made of Python calls."""
        return self.has_promises and self.path is not None

    def values_of(self, raw: bytes, source: str) -> list[str]:
        """Return a task's input as arguments. `source` is where this machine has the job's path."""
        if self.source == "chunks":  # Its command takes no value, but its record names the file.
            return [source] if self.path else []
        if self.source != "folder":
            return list(map(os.fsdecode, raw.split(b"\0")))
        return [os.path.join(source if self.prefix is None else self.prefix, os.fsdecode(raw))]

    @property
    def identity(self) -> tuple[object, ...]:
        """Return what two jobs must have in common to share a result."""
        return (
            self.source,
            self.action,
            self.path and self.path.key,
            None if self.action == "script" else self.cwd.key,
            self.command,
            tuple(sorted(self.env.items())),
            self.setup.line,
        )
