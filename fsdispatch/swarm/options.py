"""The keyword options that describe a swarm's slaves."""

import os
from collections.abc import Sequence
from typing import Any, TypedDict

import msgspec

from fsdispatch.client.options import refuse_unknown
from fsdispatch.errors import FarmError

SHORTEST_WALL_SECONDS = 10.0


class SwarmOptions(TypedDict, total=False):
    """These keyword options say what each slave of a swarm is like.

    slots: Each slave has this many cores. The default is 1, or over SSH all that the host has.
    memory_mb: Each slave has this much memory, in megabytes.
    gpus: Each slave has this many GPUs.
    tags: The slaves have these things, for the `needs` of tasks.
    nice: The tasks yield this far to other programs.
    wall_time: Each slave leaves within this many seconds.
    idle_timeout: Each slave leaves after this many seconds without work.
    when_idle: Each slave takes work only while its machine is quiet.
    setup: These commands run in bash before each slave.
    python: This Python runs the slaves. The default is the path of this one.
    remote_flags: This is the farm's path on the slaves' machines, if it differs.
    remote_key_file: This is the key's path on the slaves' machines, if it differs.
    queue: The slaves go to this partition of Slurm, or this queue of Grid Engine.
    parallel_environment: Grid Engine uses this one for several slots. The default is "smp".
    site_options: These words go unchanged to sbatch, qsub or ssh.
    """

    slots: int
    memory_mb: int
    gpus: int
    tags: Sequence[str]
    nice: int
    wall_time: float
    idle_timeout: float
    when_idle: bool
    setup: Sequence[str]
    python: str
    remote_flags: str
    remote_key_file: str
    queue: str
    parallel_environment: str
    site_options: Sequence[str]


def checked(options: SwarmOptions) -> dict[str, Any]:
    """Return the options that are not None, or raise an error that names a bad one."""
    refuse_unknown(options, SwarmOptions.__optional_keys__)
    given: dict[str, Any] = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }
    try:
        msgspec.convert(given, SwarmOptions)
    except msgspec.ValidationError as error:
        raise TypeError(f"An option has the wrong type: {error}") from None
    amounts = (value for value in given.values() if isinstance(value, int | float))
    if given.get("slots") == 0 or any(amount < 0 for amount in amounts):
        raise ValueError("slots must be at least 1, and no other amount may be negative.")
    if given.get("wall_time", SHORTEST_WALL_SECONDS) < SHORTEST_WALL_SECONDS:
        raise FarmError("--time leaves no room for a task. Give it a unit, as in 30m or 4h.")
    return given
