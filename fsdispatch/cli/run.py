"""`fsdispatch run`."""

import click

from fsdispatch.cli import options


@click.command(cls=options.JobCommand, epilog=options.INPUTS_HELP)
@options.slot_options
@options.job_options
@options.lease_option
@options.keep_slaves_option
@options.notify_option
@options.report_option
def run(
    where: options.FarmArguments,
    job: options.JobArguments,
    slots: int | None,
    tags: tuple[str, ...],
    nice: int,
    lease: float,
    keep_slaves: bool,
    notify: str | None,
    report: str | None,
) -> int:
    """Run a job here. Slaves on other machines may join in."""
    from fsdispatch.cli import jobs
    from fsdispatch.client.job_request import JobSource
    from fsdispatch.client.job_run import JobRun
    from fsdispatch.client.local_slave import SlaveOptions
    from fsdispatch.views.text import print_lines, say

    jobs.check_hooks(notify, report)
    request = jobs.request_from(job)
    if slots == 0 and not job.dry_run:
        say(
            "With -j 0 no task runs on this machine, so the job waits for other slaves. "
            "To use all the cores here, leave -j out."
        )
    work = jobs.prepare(job, request, report)
    if job.dry_run:
        return jobs.preview(work)
    if isinstance(work, JobSource) and slots != 0:
        work.check_interpreter_is_here()
    job_run = JobRun(where.open_or_create(job.group).connect())
    job_run.on_output = jobs.observe(job_run, notify, report).write

    def work_on_it() -> int:
        if not job_run.run(work, SlaveOptions(slots, tags, nice), lease, keep_slaves=keep_slaves):
            return 0
        status = jobs.conclude(job_run, where)
        if not isinstance(work, JobSource):
            print_lines(work.conclude(job_run.connection, job_run.jobs()[-1]))
        return status

    return job_run.signals.run(work_on_it)
