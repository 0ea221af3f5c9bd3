"""Slaves as the elements of Slurm array jobs."""

import os
import re
from collections.abc import Sequence
from math import ceil

from fsdispatch.errors import FarmError
from fsdispatch.share.slave_logs import LOGS
from fsdispatch.swarm.launcher import Allocation, Call, Member, clock_seconds, submitted_job
from fsdispatch.swarm.slave_spec import SlaveSpec

LARGEST_ARRAY = 1000  # The default MaxArraySize allows this many.
_JOB = re.compile(r"\d+(_\d+)?")


class Slurm:
    kind = "slurm"

    def __init__(self, slave_spec: SlaveSpec) -> None:
        self.slave_spec = slave_spec

    def submissions(self, count: int) -> list[Call]:
        return [self._submission(size) for size in _array_sizes(count)]

    def _submission(self, count: int) -> Call:
        slave_spec = self.slave_spec
        if "\\" in slave_spec.root:
            raise FarmError("Slurm cannot keep logs under a path with a backslash. Rename it.")
        values = {
            "output": f"{slave_spec.root.replace('%', '%%')}/{LOGS}/s%A-%a.log",
            "open-mode": "append",  # A job that was preempted and requeued keeps its log.
            "nodes": 1,
            "cpus-per-task": slave_spec.slots or 1,
            "mem": slave_spec.memory_mb and f"{slave_spec.memory_mb}M",
            "gres": slave_spec.gpus and f"gpu:{slave_spec.gpus}",
            "time": slave_spec.wall_time and ceil(slave_spec.wall_time / 60),
            "partition": slave_spec.queue,
        }
        defaults = [f"--{name}={value}" for name, value in values.items() if value]
        # The last of two equal options wins, and these must.
        fixed = ["--parsable", f"--job-name={slave_spec.job_name}", f"--array=1-{count}"]
        script = slave_spec.script(f"--allocation={self.kind}")
        return Call(["sbatch", *defaults, *slave_spec.site_options, *fixed], script)

    def submit(self, count: int) -> list[str]:
        names = []
        for size in _array_sizes(count):
            job = submitted_job(self._submission(size), r"^(\d+)(;.*)?$")
            names += [f"{job}_{index + 1}" for index in range(size)]
        return names

    def members(self) -> list[Member]:
        query = ["squeue", "--noheader", "--all", "--array", "--me", "--format=%i|%T|%r"]
        lines = Call([*query, f"--name={self.slave_spec.job_name}"]).run().splitlines()
        return [_member(*line.split("|", 2)) for line in lines if line.count("|") >= 2]

    def cancellations(self, members: Sequence[Member]) -> list[Call]:
        jobs = [member.name for member in members if _JOB.fullmatch(member.name)]
        return [Call(["scancel", "--quiet", *jobs])] if jobs else []

    def idle_cpus(self) -> int:
        """Count the idle CPUs in the partition that was named, or else in the default one."""
        queue = self.slave_spec.queue or os.environ.get("SBATCH_PARTITION")
        query = ["sinfo", "--noheader", "--Node", "--format=%N %P %C"]
        said = Call([*query, f"--partition={queue}"] if queue else query).run()
        rows = re.findall(r"^(\S+) (\S+) \d+/(\d+)/", said, re.MULTILINE)
        by_node = {node: int(idle) for node, part, idle in rows if queue or part.endswith("*")}
        return sum(by_node.values())

    @staticmethod
    def allocation() -> Allocation:
        env = os.environ
        job, cpus = env["SLURM_JOB_ID"], int(env["SLURM_CPUS_ON_NODE"])
        if "SLURM_ARRAY_JOB_ID" in env:
            job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        memory = int(env.get("SLURM_MEM_PER_NODE", 0)) or cpus * int(
            env.get("SLURM_MEM_PER_CPU", 0)
        )
        return Allocation(job, "s" + job.replace("_", "-"), cpus, memory or None)

    @staticmethod
    def seconds_left(allocation: Allocation) -> float | None:
        query = ["squeue", "--noheader", "--format=%L", f"--jobs={allocation.name}"]
        left = Call(query).run(20).strip()
        return clock_seconds(left) if re.fullmatch(r"[\d:-]+", left) else None


def _array_sizes(count: int) -> list[int]:
    return [min(left, LARGEST_ARRAY) for left in range(count, 0, -LARGEST_ARRAY)]


def _member(job: str, state: str, reason: str) -> Member:
    if state in ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING"):
        return Member(job, "starting")
    if state in ("COMPLETING", "STAGE_OUT"):
        return Member(job, "leaving")
    if state in ("SUSPENDED", "STOPPED"):
        return Member(job, "queued", "suspended")
    if "requeued held" in reason.replace("_", " "):  # Its launch failed.
        return Member(job, "error", reason)
    return Member(job, "queued", "" if reason == "None" else reason)
