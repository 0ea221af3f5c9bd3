"""`fsdispatch retry`."""

import click

from fsdispatch.cli import options


@click.command()
@click.argument("names", nargs=-1, metavar="[JOB|TASK]...")
@options.farm_options
@options.slot_options
@click.option("--wait", is_flag=True, help="Stay until they have ended, also if a master is up.")
def retry(
    where: options.FarmArguments,
    names: tuple[str, ...],
    slots: int | None,
    tags: tuple[str, ...],
    nice: int,
    wait: bool,
) -> int:
    """Run a job's failed tasks, or the named tasks, again.

    With no master up, they run on this machine.
    """
    from fsdispatch.cli.terminal import Terminal

    terminal = Terminal(where)
    where.open(terminal).retry_here(*names, slots=slots, tags=tags, nice=nice, wait=wait)
    return terminal.exit_status
