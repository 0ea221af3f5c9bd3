"""`fsdispatch master`."""

import click

from fsdispatch.cli import options


@click.command(cls=options.JobCommand, epilog=options.INPUTS_HELP)
@options.job_options
@options.lease_option
@options.keep_slaves_option
@options.notify_option
@options.report_option
@click.option("--watch", is_flag=True, help="Serve until stopped, not only until all jobs end.")
@click.option("--standby", is_flag=True, help="Wait, and take over if the master dies.")
def master(
    where: options.FarmArguments,
    job: options.JobArguments,
    lease: float,
    keep_slaves: bool,
    notify: str | None,
    report: str | None,
    watch: bool,
    standby: bool,
) -> int:
    """Hand out work to slaves until all jobs have ended."""
    from fsdispatch.cli import jobs
    from fsdispatch.client.master_run import MasterRun
    from fsdispatch.views.text import say

    jobs.check_hooks(notify, report)
    request = jobs.request_from(job)._replace(watch=watch)
    work = jobs.prepare(job, request, report) if request.has_inputs or job.dry_run else None
    if work and job.dry_run:
        return jobs.preview(work)
    connection = where.open_or_create(job.group).connect(runs_code=False)
    master_run = MasterRun(connection, watch=watch, standby=standby)
    jobs.observe(master_run, notify, report, all_jobs=True)

    def serve() -> int:
        if master_run.serve(work, lease, keep_slaves=keep_slaves):
            return jobs.conclude(master_run, where)
        say("The master has stopped. Slaves finish what they hold; start it again to go on.")
        return 0

    return master_run.signals.run(serve)
