"""`fsdispatch results`."""

import click

from fsdispatch.cli import SOME_FAILED, options
from fsdispatch.errors import FarmError


@click.command()
@click.argument("job", required=False)
@options.farm_options
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "jsonl", "csv", "dispense"], case_sensitive=False),
    help="How to print them. Default: text, which is the outputs alone, or csv with --parse.",
)
@click.option(
    "--failed", is_flag=True, help="Only the failed tasks. As text: their ids, inputs and reasons."
)
@click.option(
    "--parse",
    type=click.Choice(["json"], case_sensitive=False),
    help="Add a column for each field of the JSON objects that the tasks printed.",
)
@options.tag_output_option
def results(
    where: options.FarmArguments,
    job: str | None,
    form: str | None,
    failed: bool,
    parse: str | None,
    tag_output: bool,
) -> int:
    """Print a job's outputs in input order. JOB is a number or name, by default the last.

    Without --failed, the exit status is 1 unless every task has succeeded.
    """
    from fsdispatch.views.results import print_results

    form = form or ("csv" if parse else "text")
    if parse and form not in ("csv", "jsonl"):
        raise FarmError(f"--format {form} has no columns for --parse to add to. Use csv or jsonl.")
    if tag_output and (form != "text" or failed):
        raise FarmError("--tag-output goes with the outputs as text. Other forms have the input.")
    form = "tagged" if tag_output else form
    is_whole = print_results(where.open().reader, job, form, failed=failed, parse=parse)
    return 0 if is_whole else SOME_FAILED
