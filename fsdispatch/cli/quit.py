"""`fsdispatch quit`."""

import click

from fsdispatch.cli import SOME_FAILED, options


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@options.farm_options
def quit(where: options.FarmArguments, ids: tuple[str, ...]) -> int:
    """Have slaves finish their tasks and leave. Default: all, and the master."""
    from fsdispatch.views.text import plural, route_messages, say

    route_messages(say)
    answers = where.open().quit(*ids)
    say(f"Told {plural(len(answers.told), 'slave')} to finish and leave.")
    for slave in answers.silent:
        say(f"Slave {slave} has not answered. Its flag says quit, for when it comes back.")
    if answers.master:
        say("Told the master to stop.")
    return SOME_FAILED if answers.silent else 0
