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
@click.option("-q", "--quiet", is_flag=True, help="Print only the output, warnings and failures.")
@options.tag_output_option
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
    quiet: bool,
    tag_output: bool,
) -> int:
    """Run a job here. Slaves on other machines may join in."""
    from fsdispatch.cli import jobs
    from fsdispatch.cli.terminal import Terminal
    from fsdispatch.farm import prepare
    from fsdispatch.views.hooks import check_hooks
    from fsdispatch.views.text import print_lines, say

    check_hooks(notify, report)
    request = jobs.request_from(job)
    if slots == 0 and not (job.dry_run or quiet):
        say(
            "With -j 0 no task runs on this machine, so the job waits for other slaves. "
            "To use all the cores here, leave -j out."
        )
    work = prepare(
        request, None if job.dry_run else report, runs_here=slots != 0 and not job.dry_run
    )
    if job.dry_run:
        return jobs.preview(work, where)
    terminal = Terminal(where, quiet=quiet, tag_output=tag_output)
    farm = where.open(terminal, create=True, group=job.group)

    def work_on_it() -> None:
        ended = farm.run(
            work,
            slots=slots,
            tags=tags,
            nice=nice,
            lease=lease,
            keep_slaves=keep_slaves,
            notify=notify,
            report=report,
        )
        print_lines(ended.outputs)

    terminal.stay(work_on_it)
    return terminal.exit_status
