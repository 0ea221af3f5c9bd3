"""`fsdispatch cancel`."""

import click

from fsdispatch.cli import options


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB|TASK]...")
@options.farm_options
def cancel(where: options.FarmArguments, names: tuple[str, ...]) -> None:
    """Cancel jobs or tasks, and kill those that run. Default: the last job."""
    from fsdispatch.views.text import plural, route_messages, say

    route_messages(say)
    count = where.open().cancel(*names)
    say(f"Cancelled {plural(count, 'task')}." if count else "Nothing was left to cancel.")
