"""`fsdispatch status`, for people and for scripts."""

from msgspec import Struct

from fsdispatch.client import status as overview
from fsdispatch.client.status import Counts, HeldTask, JobRow, SlaveRow
from fsdispatch.share import feeds, liveness
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Store
from fsdispatch.share.replica import Replica
from fsdispatch.system.host import Host
from fsdispatch.views.text import duration, escape_controls, first_few, plural, table

ENDED_JOBS_SHOWN = 10
TASKS_SHOWN = 3


class MasterRow(Struct):
    host: str
    pid: int


class Status(Struct):
    farm: str
    master: MasterRow | None
    tasks: Counts
    slaves: list[SlaveRow]
    jobs: list[JobRow]
    warnings: list[str]


def read_status(farm: FarmFolder) -> Status:
    replica = Replica(farm)
    state = replica.catch_up()
    master = liveness.live_master(farm, Host())
    slaves = overview.slave_rows(state, liveness.slave_beats(farm, state))
    overview.name_tasks(state, Store(farm), slaves)
    warnings = [*replica.damage, *filter(None, [state.low_space])]
    unread = set(feeds.announcements(farm).values()) - state.feeds.keys()
    if unread and not master:
        warnings.append(f"{plural(len(unread), 'request')} in the inbox, for the next master.")
    return Status(
        farm.root,
        MasterRow(master.process.host, master.process.pid) if master else None,
        overview.count_tasks(state.jobs.values()),
        slaves,
        [
            overview.job_row(state, job, has_master=master is not None)
            for job in state.jobs.values()
        ],
        warnings,
    )


def describe(status: Status) -> str:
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
        lines.append(f"and {plural(len(hidden), 'older job')}; --json lists all")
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
