"""`fsdispatch submit`."""

from contextlib import suppress

import click

from fsdispatch.cli import options


@click.command(cls=options.JobCommand, epilog=options.INPUTS_HELP)
@options.job_options
@click.option("--wait", is_flag=True, help="Stay until the job has ended.")
@options.notify_option
def submit(
    where: options.FarmArguments, job: options.JobArguments, wait: bool, notify: str | None
) -> int:
    """Add a job, whether or not a master is up."""
    from fsdispatch.cli import jobs
    from fsdispatch.cli.terminal import Terminal
    from fsdispatch.client.frontend import Unanswered
    from fsdispatch.farm import prepare
    from fsdispatch.views.hooks import check_hooks
    from fsdispatch.views.text import print_line

    terminal = Terminal(where)
    check_hooks(notify, None, stays=wait)
    work = prepare(jobs.request_from(job), None, only_waits=wait)
    if job.dry_run:
        return jobs.preview(work, where)
    farm = where.open(terminal, create=True, group=job.group)
    with suppress(Unanswered):  # The terminal has said that the job is stored.
        stored = farm.submit(work, wait=wait, notify=notify)
        if not wait:
            print_line(stored.id)
    return terminal.exit_status
