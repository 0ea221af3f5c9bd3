"""What `run`, `master` and `submit` share: checking the job, and previewing it."""

import math

from fsdispatch import farm
from fsdispatch.cli.options import FarmArguments, JobArguments
from fsdispatch.client.job_request import JobOptions, JobRequest, JobSource, split_demand
from fsdispatch.errors import FarmError
from fsdispatch.farm import Prepared
from fsdispatch.views import job_lines
from fsdispatch.views.text import escape_controls, print_lines, say


def request_from(job: JobArguments) -> JobRequest:
    if job.at_most_once and (job.retries or job.speculate):
        raise FarmError(
            "--at-most-once rules out --retries and --speculate. Drop one or the other."
        )
    demand, demands = split_demand({"cpus": job.cpus, "memory": job.memory, "gpus": job.gpus})
    options = JobOptions(
        demand=demand,
        needs=tuple(tag.lower() for tag in job.needs),
        priority=job.priority,
        after=job.after,
        retries=job.retries,
        timeout_seconds=job.timeout,
        max_running=job.max_running,
        delay_seconds=job.delay,
        grace_seconds=job.grace,
        max_fails=job.max_fails,
        speculate=job.speculate,
        at_most_once=job.at_most_once,
        shuffle=job.shuffle,
    )
    same_name = {name: getattr(job, name) for name in JobRequest._fields if name in job._fields}
    same_name.update(lines=job.lines or 0, per_task=job.per_task or 0)
    block_bytes = math.ceil((job.block or 0) * 2**20)
    return JobRequest(options=options, demands=demands, block_bytes=block_bytes, **same_name)


def preview(prepared: Prepared, where: FarmArguments) -> int:
    work = prepared.work
    print_lines(farm.preview(prepared, where.flags, where.key_file))
    if isinstance(work, JobSource):
        if work.request.filter:
            say(f"Each line would go to: {escape_controls(work.request.filter)}")
        for line in job_lines.skipped_lines(work.skipped):
            say(line)
    return 0
