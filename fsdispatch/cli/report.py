"""`fsdispatch report`."""

import click

from fsdispatch.cli import options


@click.command()
@options.farm_options
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    default="report.html",
    metavar="FILE",
    help="Its suffix picks the form: .html, .dot or .svg. Default: report.html.",
)
def report(where: options.FarmArguments, output: str) -> None:
    """Write a page about the farm's jobs, or the graph of their tasks."""
    from fsdispatch.views.report.writing import form_of
    from fsdispatch.views.text import say

    form_of(output)  # A bad name is refused before the farm is looked for.
    where.open().report(output)
    say(f"Wrote {output}.")
