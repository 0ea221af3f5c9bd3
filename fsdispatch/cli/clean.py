"""`fsdispatch clean`."""

import click

from fsdispatch.cli import SOME_FAILED, options


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...")
@options.farm_options
@click.option(
    "--all", "everything", is_flag=True, help="Remove every job that has ended, with its results."
)
@click.option("--dry-run", is_flag=True, help="List what would be removed.")
def clean(
    where: options.FarmArguments, names: tuple[str, ...], everything: bool, dry_run: bool
) -> int:
    """Reclaim space: leftovers, and the named jobs with their results."""
    from fsdispatch.client.clean import STARTED_AGAIN
    from fsdispatch.views.text import escape_controls, plural, print_line, route_messages, say, size

    route_messages(say)
    result = where.open().clean(*names, everything=everything, dry_run=dry_run)
    for path in result.paths:
        print_line(escape_controls(path, 4096))
    for job in result.jobs:
        what = f"job {job.id} ({escape_controls(job.name)})"
        fate = ", but not its steps' .results folder" if job.is_workflow else " and its results"
        if job.why_kept:
            say(f"Kept {what}: {job.why_kept}.")
        else:
            say(f"{'Would remove' if dry_run else 'Removed'} {what}{fate}.")
    gains = [f"{size(result.bytes)} in {plural(result.files, 'file')}"] if result.files else []
    if result.ledger_bytes:
        gains.append(f"{size(result.ledger_bytes)} of the ledger")
    is_restarted = any(job.why_kept == STARTED_AGAIN for job in result.jobs)
    if gains:
        say(f"{'Would free' if dry_run else 'Freed'} {' and '.join(gains)}.")
    elif all(job.why_kept for job in result.jobs) and not (result.errors or is_restarted):
        say("There are no leftovers.")
    if result.jobs_left and not (names or everything):
        say("Every result is kept. To remove those too, name their jobs or give --all.")
    if result.errors:
        path, error = next(iter(result.errors.items()))
        say(
            f"{plural(len(result.errors), 'file')} could not be removed, "
            f"such as {escape_controls(path)}: "
            f"{error.strerror}. Check that you may write there, and run `fsdispatch clean` again."
        )
    return SOME_FAILED if result.errors or is_restarted else 0
