"""`fsdispatch top`."""

import sys

import click

from fsdispatch.cli import INTERRUPTED, options


@click.command()
@options.farm_options
def top(where: options.FarmArguments) -> int:
    """Watch the farm live. The key q leaves."""
    from fsdispatch.views.status import print_status
    from fsdispatch.views.text import is_terminal

    farm = where.open()
    if not is_terminal(sys.stdout):
        print_status(farm.status(), as_json=False)
        return 0
    from fsdispatch.client.job_run import FarmWatch
    from fsdispatch.views.console import FarmConsole

    farm_watch = FarmWatch(farm.folder)
    console = FarmConsole(farm_watch.session)
    console.attach(farm_watch)
    with console.keyboard:
        farm_watch.signals.run(lambda: farm_watch.watch(console.wants_to_leave))
    return INTERRUPTED if farm_watch.signals.interrupted else 0
