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
    from fsdispatch.views.text import DataStream, print_line, route_messages, say

    route_messages(say)
    out = DataStream()
    for line in where.open().log(as_json=form == "jsonl"):
        if form == "jsonl":
            out.write(f"{line}\n".encode())
        else:
            print_line(line)
