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
        """Spell the call as it could be typed."""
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
    """A member is one slave of a swarm, which may not have begun yet."""

    name: str  # This is its batch job, or its SSH host.
    state: Literal["queued", "starting", "serving", "leaving", "error"]
    note: str = ""
    key: str = ""  # This is its incarnation, once it has a heartbeat.
    beat: SlaveBeat | None = None


class Allocation(NamedTuple):
    """An allocation is what a batch job was given, as seen from inside it."""

    name: str
    slave_id: str
    slots: int
    memory_mb: int | None = None


class Launcher(Protocol):
    kind: str
    slave_spec: SlaveSpec

    def submit(self, count: int) -> list[str]:
        """Ask for more slaves, and return the new members' names."""

    def members(self) -> list[Member]:
        """List the members that the scheduler knows of, without regard to heartbeats."""

    def cancellations(self, members: Sequence[Member]) -> list[Call]:
        """Return the calls that end these members at once."""


class BatchSystem(Launcher, Protocol):
    def __init__(self, slave_spec: SlaveSpec) -> None: ...

    def submissions(self, count: int) -> list[Call]: ...

    def idle_cpus(self) -> int: ...

    @staticmethod
    def allocation() -> Allocation:
        """Describe the job that this process runs in. Outside one, raise KeyError."""

    @staticmethod
    def seconds_left(allocation: Allocation) -> float | None: ...


def submitted_job(call: Call, pattern: str) -> str:
    """Submit a job and return its number. The pattern's first group finds that in the answer."""
    said = call.run()
    if not (job := re.search(pattern, said, re.MULTILINE)):
        raise FarmError(f"{call.argv[0]} named no job. Check the options after `--`. {said[:400]}")
    return job[1]


def origin(kind: str, name: str) -> str:
    """Return the text by which a slave's heartbeat says which member it is."""
    return f"{kind} {name}"


def clock_seconds(text: str) -> int:
    """Convert `[[[DAYS-]HOURS:]MINUTES:]SECONDS` to seconds."""
    fields = reversed(text.replace("-", ":").split(":"))
    return sum(int(n or 0) * unit for n, unit in zip(fields, (1, 60, 3600, 86400), strict=False))
