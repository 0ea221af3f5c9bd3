"""`fsdispatch resume`."""

import click

from fsdispatch.cli import options


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB]...")
@options.farm_options
def resume(where: options.FarmArguments, names: tuple[str, ...]) -> None:
    """Go on with paused or interrupted jobs. Default: all."""
    from fsdispatch.views.text import job_numbers, route_messages, say

    route_messages(say)
    farm = where.open()
    if resumed := farm.resume(*names):
        advice = "" if farm.has_master() else " Start a master to go on."
        say(f"Resumed {job_numbers(resumed)}.{advice}")
    else:
        say("There is no job to resume.")
