"""What `run`, `master`, `submit` and `retry` share: checking the job, and reporting on it."""

import math
import sys
import time
from typing import TYPE_CHECKING

from fsdispatch.cli import SOME_FAILED
from fsdispatch.cli.options import FarmArguments, JobArguments
from fsdispatch.client.job_request import JobOptions, JobRequest, JobSource, Resources
from fsdispatch.client.job_run import JobRun
from fsdispatch.errors import FarmError
from fsdispatch.views import job_lines
from fsdispatch.views.reporter import Reporter
from fsdispatch.views.text import escape_controls, is_terminal, print_lines, say

if TYPE_CHECKING:
    from fsdispatch.workflows.workflow import Workflow

_IN_THE_FILE = "Its inputs and commands are in the file."
_NOT_FOR_WORKFLOWS = {
    **dict.fromkeys(["array", "table", "table_has", "globs", "recursive", "null"], _IN_THE_FILE),
    **dict.fromkeys(["command", "filter", "interpreter", "preload"], _IN_THE_FILE),
    "shuffle": "Its steps run as their inputs appear.",
    "at_most_once": "An attempt that is lost leaves no output, so its step must run again.",
}


def check_hooks(notify: str | None, report: str | None) -> None:
    if notify is not None and not notify.strip():
        raise FarmError("--notify is empty. Give it the command to run.")
    if report is not None:
        from fsdispatch.views.report.writing import form_of

        form_of(report)


def request_from(job: JobArguments) -> JobRequest:
    if job.at_most_once and (job.retries or job.speculate):
        raise FarmError(
            "--at-most-once rules out --retries and --speculate. Drop one or the other."
        )
    options = JobOptions(
        demand=Resources(job.cpus, math.ceil(job.memory or 0), job.gpus),
        needs=tuple(tag.lower() for tag in job.needs),
        priority=job.priority,
        after=job.after,
        retries=job.retries,
        timeout_seconds=job.timeout,
        max_fails=job.max_fails,
        speculate=job.speculate,
        at_most_once=job.at_most_once,
        shuffle=job.shuffle,
    )
    same_name = {name: getattr(job, name) for name in JobRequest._fields if name in job._fields}
    return JobRequest(options=options, **same_name)


def prepare(
    job: JobArguments, request: JobRequest, report: str | None, *, wait: bool = False
) -> "JobSource | Workflow":
    """Read and check the inputs. No farm has been touched yet."""
    if len(job.inputs) == 1 and job.inputs[0].lower().endswith(".toml"):
        from fsdispatch.workflows.workflow import Workflow

        for name, why in _NOT_FOR_WORKFLOWS.items():
            if getattr(job, name) or getattr(job, name) == "":
                raise _not_for_workflows("glob" if name == "globs" else name.replace("_", "-"), why)
        if wait:
            why = "To stay with it and run nothing here, use `fsdispatch run -j 0`."
            raise _not_for_workflows("wait", why)
        return Workflow(job.inputs[0], request)
    source = JobSource(request)
    if report and not job.dry_run and source.would_take(report):
        raise FarmError(
            f"The report would become a task of {source.path}. Put it in another folder."
        )
    return source


def _not_for_workflows(option: str, why: str) -> FarmError:
    return FarmError(f"--{option} does not go with a workflow, so leave it out. {why}")


def preview(work: "JobSource | Workflow") -> int:
    print_lines(work.preview())
    if isinstance(work, JobSource):
        if work.request.filter:
            say(f"Each line would go to: {escape_controls(work.request.filter)}")
        for line in job_lines.skipped_lines(work.skipped):
            say(line)
    return 0


def observe(
    job_run: JobRun, notify: str | None, report: str | None, *, all_jobs: bool = False
) -> Reporter:
    """Add the terminal, `--report` and `--notify` as observers. Only those in use are imported."""
    session = job_run.session
    if is_terminal(sys.stderr):
        from fsdispatch.views.console import LiveConsole

        reporter: Reporter = LiveConsole(session)
    else:
        reporter = Reporter(session)
    reporter.attach(job_run)
    if report:
        from fsdispatch.views.report.writing import ReportWriter

        job_run.observers.append(ReportWriter(session.farm, report))
    if notify:
        from fsdispatch.views.notifier import Notifier

        job_run.observers.append(Notifier(session, notify, all_jobs=all_jobs))
    return reporter


def conclude(job_run: JobRun, where: FarmArguments) -> int:
    """Say how the jobs have ended, and return the exit status."""
    seconds = time.monotonic() - job_run.began
    farm_options = job_lines.farm_options(where.flags, where.key_file)
    for job in job_run.jobs():
        for line in job_lines.summary(job_run.session, job, seconds, farm_options):
            job_run.connection.say(line)
    return 0 if job_run.has_gone_well else SOME_FAILED
