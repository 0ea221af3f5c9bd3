"""Every command's arguments and help. What they do is in the modules beside this one."""

from typing import Any

import click

from fsdispatch.cli import options
from fsdispatch.cli.options import JobCommand, farm_options
from fsdispatch.cli.swarm_commands import InWrittenOrder, swarm

_INPUTS_HELP = """\b
INPUTS is one of:
  FOLDER            one task per script, or per file with --command
  FILE or -         one task per line: a shell command, or a value
  ::: a b ::: 1 2   one task per combination
  ::: a b :::+ 1 2  one task per pair
  :::: FILE         like :::, with the file's lines as values
Typing the same command again resumes it."""

_notify_option = click.option(
    "--notify",
    metavar="COMMAND",
    help="Run this when a job ends, first fails or emits a result, "
    "with the event as JSON on its input.",
)
_report_option = click.option(
    "--report", type=click.Path(), metavar="FILE", help="Keep this page fresh while serving."
)


@click.group(cls=InWrittenOrder, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fsdispatch")
def cli() -> None:
    """A task farm that needs only a shared folder.

    \b
    On one machine:   fsdispatch run tasks/
    On many:          fsdispatch master tasks/ --flags /mnt/shared/flags
                      fsdispatch slave --flags /mnt/shared/flags
    """


@cli.command(cls=JobCommand, epilog=_INPUTS_HELP)
@options.slot_options
@options.job_options
@options.lease_option
@options.keep_slaves_option
@_notify_option
@_report_option
def run(**given: Any) -> int:
    """Run a job here. Slaves on other machines may join in."""
    from fsdispatch.cli import jobs

    return jobs.perform("run", given)


@cli.command(cls=JobCommand, epilog=_INPUTS_HELP)
@options.job_options
@options.lease_option
@options.keep_slaves_option
@_notify_option
@_report_option
@click.option("--watch", is_flag=True, help="Serve until stopped, not only until all jobs end.")
@click.option("--standby", is_flag=True, help="Wait, and take over if the master dies.")
def master(**given: Any) -> int:
    """Hand out work to slaves until all jobs have ended."""
    from fsdispatch.cli import jobs

    return jobs.perform("master", given)


@cli.command()
@farm_options
@click.option(
    "--id", "slave_id", metavar="ID", help="Its name in the farm. Default: a free number."
)
@options.slot_options
@click.option("--memory", type=options.SIZE, help="Memory to offer. Default: all.")
@click.option(
    "--gpus", type=options.COUNT, metavar="N", help="GPUs to offer. Default: those visible."
)
@click.option(
    "--idle-timeout",
    type=options.DURATION_OR_ZERO,
    default="15m",
    help="Leave after this long without work; 0 is never. Default: 15m.",
)
@click.option(
    "--background/--foreground", help="Detach from the terminal, and keep a log in the farm."
)
@click.option("--when-idle", is_flag=True, help="Take work only while the machine is quiet.")
@click.option(
    "--idle-load",
    type=click.FloatRange(min=0, min_open=True),
    metavar="CORES",
    help="What other programs may use while it counts as quiet. Default: 0.5.",
)
@click.option(
    "--wall-time",
    type=options.DURATION,
    help="Be gone after this long, and start no task unlikely to end by then.",
)
@click.option(
    "--allocation",
    type=click.Choice(["slurm", "gridengine"]),
    help="Take the id, slots and wall time from the batch job that this runs in.",
)
@click.option("--origin", hidden=True, default="")
def slave(**given: Any) -> int:
    """Run the farm's tasks on this machine."""
    from fsdispatch.cli import slaving

    return slaving.slave(given)


@cli.command(cls=JobCommand, epilog=_INPUTS_HELP)
@options.job_options
@click.option("--wait", is_flag=True, help="Stay until the job has ended.")
@_notify_option
def submit(**given: Any) -> int:
    """Add a job, whether or not a master is up."""
    from fsdispatch.cli import jobs

    return jobs.perform("submit", given)


@cli.command()
@farm_options
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
def status(**given: Any) -> int:
    """Show the jobs, and which slave holds what."""
    from fsdispatch.cli import reading

    return reading.status(**given)


@cli.command()
@farm_options
def top(**given: Any) -> int:
    """Watch the farm live."""
    from fsdispatch.cli import watching

    return watching.top(**given)


@cli.command()
@click.argument("job", required=False)
@farm_options
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "jsonl", "csv", "dispense"], case_sensitive=False),
    default="text",
)
@click.option(
    "--failed", is_flag=True, help="Only the failed tasks. As text: their ids, inputs and reasons."
)
def results(**given: Any) -> int:
    """Print a job's outputs in input order. JOB defaults to the last."""
    from fsdispatch.cli import reading

    return reading.results(**given)


@cli.command()
@click.argument("task")
@farm_options
@click.option("-f", "--follow", is_flag=True, help="Print its output as it comes, until it ends.")
def show(**given: Any) -> int:
    """Show a task's attempts and output, and why it failed or waits.

    TASK is an id such as 1.3, or the task's file or input.
    """
    from fsdispatch.cli import reading

    return reading.show(**given)


@cli.command()
@farm_options
@click.option(
    "--format", "form", type=click.Choice(["text", "jsonl"], case_sensitive=False), default="text"
)
def log(**given: Any) -> int:
    """Print the ledger in words."""
    from fsdispatch.cli import reading

    return reading.log(**given)


@cli.command()
@farm_options
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    default="report.html",
    metavar="FILE",
    help="Its suffix picks the form: .html, .dot or .svg. Default: report.html.",
)
def report(**given: Any) -> int:
    """Write a page about the farm's jobs, or the graph of their tasks."""
    from fsdispatch.cli import reporting

    return reporting.report(**given)


@cli.command()
@click.argument("space", required=False)
@farm_options
def tuples(**given: Any) -> int:
    """List the tuple spaces, or the tuples in one."""
    from fsdispatch.cli import tuples

    return tuples.tuples(**given)


@cli.command()
@click.argument("names", nargs=-1, metavar="[JOB|TASK]...")
@farm_options
@options.slot_options
@click.option("--wait", is_flag=True, help="Stay until they have ended, also if a master is up.")
def retry(**given: Any) -> int:
    """Run a job's failed tasks, or the named tasks, again.

    With no master up, they run on this machine.
    """
    from fsdispatch.cli import control

    return control.retry(given)


@cli.command()
@click.argument("names", nargs=-1, metavar="[JOB|TASK]...")
@farm_options
def cancel(**given: Any) -> int:
    """Cancel jobs or tasks, and kill those that run. Default: the last job."""
    from fsdispatch.cli import control

    return control.cancel(**given)


@cli.command()
@click.argument("names", nargs=-1, metavar="[JOB]...")
@farm_options
def pause(**given: Any) -> int:
    """Start no more tasks of these jobs. Default: all."""
    from fsdispatch.cli import control

    return control.pause_or_resume("pause", **given)


@cli.command()
@click.argument("names", nargs=-1, metavar="[JOB]...")
@farm_options
def resume(**given: Any) -> int:
    """Go on with paused or interrupted jobs. Default: all."""
    from fsdispatch.cli import control

    return control.pause_or_resume("resume", **given)


@cli.command("quit")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@farm_options
def quit_slaves(**given: Any) -> int:
    """Have slaves finish their tasks and leave. Default: all, and the master."""
    from fsdispatch.cli import control

    return control.quit_slaves(**given)


@cli.command()
@click.argument("names", nargs=-1, metavar="[JOB]...")
@farm_options
@click.option(
    "--all", "everything", is_flag=True, help="Remove every job that has ended, with its results."
)
@click.option("--dry-run", is_flag=True, help="List what would be removed.")
def clean(**given: Any) -> int:
    """Reclaim space: leftovers, and the named jobs with their results."""
    from fsdispatch.cli import cleaning

    return cleaning.clean(**given)


cli.add_command(swarm)


@cli.command()
@farm_options
def doctor(**given: Any) -> int:
    """Test this machine against the share, and ping the slaves."""
    from fsdispatch.cli import doctoring

    return doctoring.doctor(**given)


@cli.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True)
def progress(words: tuple[str, ...]) -> None:
    """In a task: say how far it has come."""
    from fsdispatch.system.progress_file import post_progress

    if not post_progress(" ".join(words)):
        click.echo(f"progress: {' '.join(words)}", err=True)


@cli.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True)
def emit(words: tuple[str, ...]) -> None:
    """In a task: post an intermediate result."""
    from fsdispatch.system.progress_file import post_result

    if not post_result(" ".join(words)):
        click.echo(f"emitted: {' '.join(words)}", err=True)
