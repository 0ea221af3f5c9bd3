"""Slaves as the tasks of Grid Engine array jobs."""

import os
import re
import time
from collections.abc import Sequence
from math import ceil
from xml.etree import ElementTree

import psutil

from fsdispatch.errors import FarmError
from fsdispatch.share.slave_logs import LOGS
from fsdispatch.swarm.launcher import Allocation, Call, Member, clock_seconds, submitted_job
from fsdispatch.swarm.slave_spec import SHELL, SlaveSpec

_JOB = re.compile(r"\d+(\.\d+)?")
_TIME_LIMIT = re.compile(r"\b[hs]_rt[= ]+([\d:]+)")


class GridEngine:
    kind = "gridengine"

    def __init__(self, slave_spec: SlaveSpec) -> None:
        self.slave_spec = slave_spec

    def submissions(self, count: int) -> list[Call]:
        slave_spec = self.slave_spec
        if odd := re.search(r"[,:$\n]", slave_spec.root):
            raise FarmError(
                f"Grid Engine cannot keep logs under a path with {odd[0]!r}. Rename it."
            )
        # -notify sends a signal ahead of a kill or a suspension, on which the slave hands back.
        argv = ["qsub", "-S", f"/bin/{SHELL}", "-notify", "-C", "", "-j", "y"]
        argv += ["-o", f"{slave_spec.root}/{LOGS}/g$JOB_ID-$TASK_ID.log"]
        if (slave_spec.slots or 1) > 1:
            argv += ["-pe", slave_spec.parallel_environment, str(slave_spec.slots)]
        if slave_spec.wall_time:
            argv += ["-l", f"h_rt={ceil(slave_spec.wall_time)}"]
        if slave_spec.queue:
            argv += ["-q", slave_spec.queue]
        argv += [*slave_spec.site_options, "-terse", "-N", slave_spec.job_name, "-t", f"1-{count}"]
        return [Call(argv, slave_spec.script(f"--allocation={self.kind}"))]

    def submit(self, count: int) -> list[str]:
        [call] = self.submissions(count)
        job = submitted_job(call, r"^(\d+)\.\d+-\d+:\d+$")
        return [f"{job}.{index + 1}" for index in range(count)]

    def members(self) -> list[Member]:
        # A job belongs to the user id, whatever $USER says. An sge_qstat file may hide states.
        owner = psutil.Process().username()
        jobs = _qstat("-g", "d", "-s", "prs", "-u", owner).iter("job_list")
        return [_member(job) for job in jobs if job.findtext("JB_name") == self.slave_spec.job_name]

    def cancellations(self, members: Sequence[Member]) -> list[Call]:
        jobs = [member.name for member in members if _JOB.fullmatch(member.name)]
        return [Call(["qdel", *jobs])] if jobs else []

    def idle_cpus(self) -> int:
        """Count the idle CPUs in the queue that was named, or else in all queues."""
        queues = _qstat(
            "-g", "c", *(["-q", self.slave_spec.queue] if self.slave_spec.queue else [])
        )
        return sum(int(free.text or 0) for free in queues.iter("available"))

    @staticmethod
    def allocation() -> Allocation:
        job, task = os.environ["JOB_ID"], os.environ["SGE_TASK_ID"]
        name = job if task == "undefined" else f"{job}.{task}"
        return Allocation(name, "g" + name.replace(".", "-"), int(os.environ["NSLOTS"]))

    @staticmethod
    def seconds_left(allocation: Allocation) -> float | None:
        """Return the job's or the queue's limit, less the time since this process began."""
        job = Call(["qstat", "-j", allocation.name.partition(".")[0]]).run(20)
        # A queue's limits can differ from host to host.
        instance = f"{os.environ['QUEUE']}@{os.environ['HOSTNAME']}"
        queue = Call(["qconf", "-sq", instance]).run(20)
        limits = [
            limit
            for line in (job + queue).splitlines()
            if line.startswith(("hard resource_list", "h_rt", "s_rt"))
            for limit in _TIME_LIMIT.findall(line)
        ]
        age = time.time() - psutil.Process().create_time()
        return min(map(clock_seconds, limits)) - age if limits else None


def _qstat(*options: str) -> ElementTree.Element:
    said = Call(["qstat", "-xml", *options]).run()
    try:
        return ElementTree.fromstring(said)
    except ElementTree.ParseError:
        raise FarmError(f"qstat gave no XML. Is this Grid Engine? {said[:400]}") from None


def _member(job: ElementTree.Element) -> Member:
    number, state = job.findtext("JB_job_number"), job.findtext("state", "")
    name = f"{number}.{job.findtext('tasks')}"
    if "d" in state:
        return Member(name, "leaving")
    if "E" in state:
        return Member(name, "error", f"`qstat -j {number}` says why")
    if re.search("[sST]", state):
        return Member(name, "queued", "suspended")
    if job.get("state") == "running":
        return Member(name, "starting")
    return Member(name, "queued", "held" if "h" in state else "")
