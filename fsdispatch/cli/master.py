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
    from fsdispatch.cli.terminal import Terminal
    from fsdispatch.farm import prepare
    from fsdispatch.views.hooks import check_hooks
    from fsdispatch.views.text import say

    check_hooks(notify, report)
    request = jobs.request_from(job)._replace(watch=watch)
    if job.dry_run:
        return jobs.preview(prepare(request, None), where)
    work = prepare(request, report) if request.has_inputs else None
    terminal = Terminal(where)
    farm = where.open(terminal, create=True, group=job.group)

    def serve() -> None:
        if not farm.serve(
            work,
            watch=watch,
            standby=standby,
            lease=lease,
            keep_slaves=keep_slaves,
            notify=notify,
            report=report,
        ):
            say("The master has stopped. Slaves finish what they hold; start it again to go on.")

    terminal.stay(serve)
    return terminal.exit_status
