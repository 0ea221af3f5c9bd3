"""`fsdispatch show`."""

import click

from fsdispatch.cli import SOME_FAILED, options


@click.command()
@click.argument("task")
@options.farm_options
@click.option("-f", "--follow", is_flag=True, help="Print its output as it comes, until it ends.")
@click.option("--code", is_flag=True, help="Print its scripts too, as they were when it ran.")
def show(where: options.FarmArguments, task: str, follow: bool, code: bool) -> int:
    """Show a task's attempts, origin and output, and why it failed or waits.

    TASK is an id such as 1.3, or the task's file, its input, or one cell of its row, as in A7 or
    sample=A7. A job's number or name shows that job.
    """
    from fsdispatch.views.text import print_line

    farm = where.open()
    if follow:
        from fsdispatch.views.task import follow_task

        return 0 if follow_task(farm.reader, task) else SOME_FAILED
    print_line(farm.show(task, code=code))
    return 0
