"""`fsdispatch results`."""

import click

from fsdispatch.cli import SOME_FAILED, options


@click.command()
@click.argument("job", required=False)
@options.farm_options
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "jsonl", "csv", "dispense"], case_sensitive=False),
    default="text",
    help="How to print them. Default: text, which is the outputs alone.",
)
@click.option(
    "--failed", is_flag=True, help="Only the failed tasks. As text: their ids, inputs and reasons."
)
def results(where: options.FarmArguments, job: str | None, form: str, failed: bool) -> int:
    """Print a job's outputs in input order. JOB is a number or name, by default the last.

    Without --failed, the exit status is 1 unless every task has succeeded.
    """
    from fsdispatch.views.results import print_results

    return 0 if print_results(where.open().reader, job, form, failed=failed) else SOME_FAILED
