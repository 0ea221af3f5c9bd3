"""`fsdispatch jobs`."""

import click

from fsdispatch.cli import options


@click.command()
@options.farm_options
def jobs(where: options.FarmArguments) -> None:
    """List every job's outcome, start, duration, folder and command."""
    from fsdispatch.views.status import print_jobs

    print_jobs(where.open().status())
