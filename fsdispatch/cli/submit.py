"""`fsdispatch submit`."""

import click

from fsdispatch.cli import options
from fsdispatch.errors import FarmError


@click.command(cls=options.JobCommand, epilog=options.INPUTS_HELP)
@options.job_options
@click.option("--wait", is_flag=True, help="Stay until the job has ended.")
@options.notify_option
def submit(
    where: options.FarmArguments, job: options.JobArguments, wait: bool, notify: str | None
) -> int:
    """Add a job, whether or not a master is up."""
    from fsdispatch.cli import jobs
    from fsdispatch.client.job_request import JobSource
    from fsdispatch.client.job_run import JobRun
    from fsdispatch.views import job_lines
    from fsdispatch.views.text import print_line, route_messages, say

    route_messages(say)
    jobs.check_hooks(notify, None)
    if notify and not wait:
        raise FarmError(
            "--notify runs on this machine, so `submit` must stay for it. "
            "Add --wait, or give --notify to the master."
        )
    work = jobs.prepare(job, jobs.request_from(job), None, wait=wait)
    if job.dry_run:
        return jobs.preview(work)
    job_run = JobRun(where.open_or_create(job.group).connect(runs_code=False))
    job_run.connection.say = say
    if wait:
        jobs.observe(job_run, notify, None)
    stored = job_run.send(work, stay=wait)
    if isinstance(work, JobSource):
        say(job_lines.first_line(stored) if stored else "The job is stored, for the next master.")
        for line in job_lines.skipped_lines(work.skipped):
            say(line)
    if not wait:
        if stored:
            print_line(stored.number)
        return 0

    def stay() -> int:
        try:
            job_run.wait(lambda: job_run.signals.interrupted or job_run.has_ended())
        finally:
            job_run.close()
        if not job_run.signals.interrupted:
            return jobs.conclude(job_run, where)
        say("The job goes on. `fsdispatch cancel` stops it.")
        return 0

    return job_run.signals.run(stay)
