"""A farm's status as text for people, or as JSON for scripts."""

from fsdispatch.client.status import HeldTask, JobRow, SlaveRow, Status
from fsdispatch.share.codec import encode_text
from fsdispatch.views.text import (
    DataStream,
    duration,
    escape_controls,
    first_few,
    plural,
    print_line,
    table,
    timestamp,
)

ENDED_JOBS_SHOWN = 10
TASKS_SHOWN = 3


def print_status(status: Status, *, as_json: bool) -> None:
    if as_json:
        DataStream().write(encode_text(status) + b"\n")
    else:
        print_line(_describe(status))


def print_jobs(status: Status) -> None:
    header = ("JOB", "NAME", "STATE", "TASKS", "STARTED", "TIME", "FOLDER", "COMMAND")
    lines = table([header, *map(_job_cells, status.jobs)])
    print_line("\n".join(lines) if status.jobs else "This farm has no job yet.")


def _job_cells(job: JobRow) -> tuple[str, ...]:
    outcome = str(job.id), job.name, job.state, str(job.tasks)
    return *outcome, timestamp(job.started), duration(job.seconds), job.folder, job.command


def _describe(status: Status) -> str:
    master = status.master
    lines = table(
        [
            ("Farm", status.farm),
            ("Master", f"on {master.host}, process {master.pid}" if master else "none is running"),
            ("Tasks", str(status.tasks)),
            *(("Warning", warning) for warning in status.warnings),
        ]
    )
    over = [job.id for job in status.jobs if not job.tasks.waiting and not job.tasks.running]
    hidden = set(over[:-ENDED_JOBS_SHOWN])
    jobs = [
        (str(job.id), job.name, job.state, f"{job.tasks}{f'; {job.note}' if job.note else ''}")
        for job in status.jobs
        if job.id not in hidden
    ]
    if jobs:
        lines += ["", *table([("JOB", "NAME", "STATE", "TASKS"), *jobs])]
    if hidden:
        lines.append(f"and {plural(len(hidden), 'older job')}; `fsdispatch jobs` lists all")
    slaves = [
        (row.id, row.host, row.state, f"{len(row.tasks)}/{row.slots}", f"{row.done:,}", _holds(row))
        for row in status.slaves
    ]
    header = ("SLAVE", "HOST", "STATE", "SLOTS", "DONE", "HOLDS")
    lines += ["", *table([header, *slaves])] if slaves else ["", "No slave has joined yet."]
    return "\n".join(lines)


def _holds(row: SlaveRow) -> str:
    return row.note or first_few(list(map(_held, row.tasks)), TASKS_SHOWN)


def _held(task: HeldTask) -> str:
    facts = [] if task.seconds is None else [duration(task.seconds)]
    facts += [task.progress] if task.progress else []
    return escape_controls(task.input, 40) + (f" ({', '.join(facts)})" if facts else "")
