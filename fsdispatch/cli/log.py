"""`fsdispatch log`."""

import click

from fsdispatch.cli import options


@click.command()
@options.farm_options
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "jsonl"], case_sensitive=False),
    default="text",
    help="Sentences, or each record as it is stored. Default: text.",
)
def log(where: options.FarmArguments, form: str) -> None:
    """Print the ledger in words."""
    from fsdispatch.views.log import print_log

    print_log(where.open().reader, as_json=form == "jsonl")
