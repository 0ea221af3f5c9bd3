"""`fsdispatch tuples`."""

import click

from fsdispatch.cli import options


@click.command()
@click.argument("space", required=False)
@options.farm_options
def tuples(where: options.FarmArguments, space: str | None) -> None:
    """List the tuple spaces, or the tuples in one."""
    from fsdispatch.views.tuples import print_tuples

    print_tuples(where.open().reader, space)
