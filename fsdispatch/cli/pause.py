"""`fsdispatch pause`."""

import click

from fsdispatch.cli import options


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...")
@options.farm_options
def pause(where: options.FarmArguments, names: tuple[str, ...]) -> None:
    """Start no more tasks of these jobs. Default: all."""
    from fsdispatch.views.text import job_numbers, route_messages, say

    route_messages(say)
    if paused := where.open().pause(*names):
        say(f"Paused {job_numbers(paused)}. Running tasks will finish.")
    else:
        say("There is no job to pause.")
