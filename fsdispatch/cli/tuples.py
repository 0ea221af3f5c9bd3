"""`fsdispatch tuples`."""

import click

from fsdispatch.cli import options


@click.command()
@click.argument("space", required=False)
@options.farm_options
def tuples(where: options.FarmArguments, space: str | None) -> None:
    """List the tuple spaces, or the tuples in one."""
    from fsdispatch.views.text import print_line, say

    lines = where.open().tuples(space)
    for line in lines:
        print_line(line)
    if not lines and space is None:
        say("This farm has no tuple spaces.")
