"""What kind of slave to start, and the script that starts one."""

import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

SHELL = "bash"  # Sites' `module` commands, and `source`, need it.


class SlaveSpec(NamedTuple):
    """This describes the slaves to start. Its paths are as the slaves' machines see them."""

    farm_id: str = ""
    root: str = ""
    key_file: str | None = None
    python: str = sys.executable
    setup: Sequence[str] = ()  # These shell commands run before the slave.
    slots: int | None = None
    memory_mb: int | None = None
    gpus: int | None = None
    tags: tuple[str, ...] = ()
    nice: int | None = None
    idle_timeout: float | None = None
    wall_time: float | None = None
    when_idle: bool = False
    queue: str | None = None
    parallel_environment: str = "smp"
    site_options: Sequence[str] = ()

    @property
    def job_name(self) -> str:
        """Batch jobs are found again by this name, so nothing about them needs storing."""
        return f"fsdispatch-{crc32(self.farm_id.encode()):08x}"

    def script(self, *arguments: str) -> str:
        values = {
            "flags": self.root,
            "key-file": self.key_file,
            "memory": self.memory_mb,
            "gpus": self.gpus,
            "nice": self.nice,
            "idle-timeout": _seconds(self.idle_timeout),
            "wall-time": _seconds(self.wall_time),
        }
        # With -P, no file in the working folder can pass for a module.
        words = [self.python, "-P", "-m", "fsdispatch", "slave", *arguments]
        words += [f"--{name}={value}" for name, value in values.items() if value is not None]
        words += [f"--tag={tag}" for tag in self.tags] + ["--when-idle"] * self.when_idle
        # The script may be on the shell's own input, where a command must not swallow it.
        # Its status is not passed on: Grid Engine would rerun the job on 99, and keep it on 100.
        setup = [f"eval {shlex.quote(command)} </dev/null || exit 1" for command in self.setup]
        # With `exec`, signals for the job reach the slave.
        return "\n".join([f"#!/bin/{SHELL}", *setup, f"exec {shlex.join(words)}", ""])


def _seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:f}".rstrip("0").rstrip(".")
