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
    from fsdispatch.cli import jobs
    from fsdispatch.client import control
    from fsdispatch.client.job_run import JobRun
    from fsdispatch.client.local_slave import SlaveOptions
    from fsdispatch.views.text import plural, route_messages, say

    route_messages(say)
    farm = where.open()
    plan = control.plan_retry(farm.reader, names)
    if not plan.controls:
        say("Nothing to retry: no such task has failed.")
        return 0
    say(f"Retrying {plural(plan.tasks, 'task')}.")
    has_master = control.has_master_for(farm.reader, plan)
    if has_master and not wait:
        control.send(farm.folder, plan.controls)
        return 0
    job_run = JobRun(farm.connect())
    jobs.observe(job_run, None, None)

    def work_on_them() -> int:
        job_run.retry(plan.controls, SlaveOptions(0 if has_master else slots, tags, nice))
        return jobs.conclude(job_run, where)

    return job_run.signals.run(work_on_them)
