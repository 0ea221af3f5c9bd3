"""`fsdispatch status`."""

import click

from fsdispatch.cli import options


@click.command()
@options.farm_options
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
def status(where: options.FarmArguments, as_json: bool) -> None:
    """Show the jobs, and which slave holds what."""
    from fsdispatch.views.status import print_status

    print_status(where.open().status(), as_json=as_json)
