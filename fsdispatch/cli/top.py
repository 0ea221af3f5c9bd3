"""`fsdispatch top`."""

import sys

import click

from fsdispatch.cli import INTERRUPTED, options


@click.command()
@options.farm_options
def top(where: options.FarmArguments) -> int:
    """Watch the farm live."""
    from fsdispatch.views.status import print_status
    from fsdispatch.views.text import is_terminal

    farm = where.open()
    if not is_terminal(sys.stdout):
        print_status(farm.status(), as_json=False)
        return 0
    from fsdispatch.client.job_run import FarmWatch
    from fsdispatch.views.console import FarmConsole

    farm_watch = FarmWatch(farm.folder)
    FarmConsole(farm_watch.session).attach(farm_watch)
    farm_watch.signals.run(farm_watch.watch)
    return INTERRUPTED
