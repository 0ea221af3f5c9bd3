"""What Slurm, Grid Engine and SSH have in common."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from fsdispatch.core.messages import SlaveBeat
from fsdispatch.errors import FarmError
from fsdispatch.swarm.slave_spec import SlaveSpec

PATIENCE_SECONDS = 120
_MISLEADING_VARIABLES = (
    *("SQUEUE_", "SINFO_", "SCANCEL_"),  # A user's own defaults would hide our jobs,
    *("SBATCH_WAIT", "SBATCH_ERROR"),  # or hold sbatch up and send the logs elsewhere.
    *("SLURM_MEM_PER_", "CUDA_VISIBLE_DEVICES"),  # What this machine has would pass for theirs.
)


class Call(NamedTuple):
    argv: Sequence[str]
    script: str = ""

    def __str__(self) -> str:
        """As it could be typed."""
        return shlex.join(self.argv) + (f" <<'END'\n{self.script}END" if self.script else "")

    def run(self, seconds: float = PATIENCE_SECONDS) -> str:
        program = self.argv[0]
        env = {k: v for k, v in os.environ.items() if not k.startswith(_MISLEADING_VARIABLES)}
        try:
            ended = subprocess.run(
                self.argv,
                input=os.fsencode(self.script),
                capture_output=True,
                timeout=seconds,
                env=env,
            )
        except OSError as error:
            raise FarmError(
                f"Cannot run {program}: {error.strerror}. Use a machine that has it on its PATH."
            ) from None
        except subprocess.TimeoutExpired:
            raise FarmError(f"{program} did not answer within {seconds:g} s.") from None
        if ended.returncode:
            said = (ended.stderr or ended.stdout).decode(errors="replace").strip()
            raise FarmError(f"{program} failed: {said[-2000:] or f'status {ended.returncode}'}")
        return ended.stdout.decode(errors="replace")


class Member(NamedTuple):
    """One slave of a swarm, which may not have begun yet."""

    name: str  # Its batch job, or its SSH host.
    state: Literal["queued", "starting", "serving", "leaving", "error"]
    note: str = ""
    key: str = ""  # Its incarnation, once its heart beats.
    beat: SlaveBeat | None = None


class Allocation(NamedTuple):
    """What a batch job was given, as seen from inside it."""

    name: str
    slave_id: str
    slots: int
    memory_mb: int | None = None


class Launcher(Protocol):
    kind: str
    slave_spec: SlaveSpec

    def submit(self, count: int) -> list[str]:
        """Returns the new members' names."""

    def members(self) -> list[Member]:
        """Those that it knows of, without regard to heartbeats."""

    def cancellations(self, members: Sequence[Member]) -> list[Call]:
        """The calls that end these at once."""


class BatchSystem(Launcher, Protocol):
    def __init__(self, slave_spec: SlaveSpec) -> None: ...

    def submissions(self, count: int) -> list[Call]: ...

    def idle_cpus(self) -> int: ...

    @staticmethod
    def allocation() -> Allocation:
        """Inside a job. Raises KeyError elsewhere."""

    @staticmethod
    def seconds_left(allocation: Allocation) -> float | None: ...


def submitted_job(call: Call, pattern: str) -> str:
    """Submit. The pattern's first group finds the job's number in the answer."""
    said = call.run()
    if not (job := re.search(pattern, said, re.MULTILINE)):
        raise FarmError(f"{call.argv[0]} named no job. Check the options after `--`. {said[:400]}")
    return job[1]


def origin(kind: str, name: str) -> str:
    """How a slave's heartbeat names the member that it is."""
    return f"{kind} {name}"


def clock_seconds(text: str) -> int:
    """Of `[[[DAYS-]HOURS:]MINUTES:]SECONDS`."""
    fields = reversed(text.replace("-", ":").split(":"))
    return sum(int(n or 0) * unit for n, unit in zip(fields, (1, 60, 3600, 86400), strict=False))
