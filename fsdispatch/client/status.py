"""The facts about a farm's jobs and slaves, which `status` and the live console show."""

import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct, field

from fsdispatch.client.escaping import escape_controls
from fsdispatch.client.reader import FarmReader
from fsdispatch.core import health, ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Profile, SlaveBeat
from fsdispatch.core.slaves import Slave, slave_id
from fsdispatch.core.state import State
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED, HELD
from fsdispatch.share import feeds, liveness
from fsdispatch.share.packs import Store
from fsdispatch.system.host import Host
from fsdispatch.system.process_id import is_proven_dead

ABSENT = ("lost", "left")


class Counts(Struct):
    """These are the numbers of tasks in each state."""

    total: int = 0
    waiting: int = 0
    running: int = 0
    done: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def ended(self) -> int:
        """This counts the tasks that are done, have failed or were cancelled."""
        return self.done + self.failed + self.cancelled

    def __str__(self) -> str:
        names = ("failed", "cancelled", "running", "waiting")
        rest = (f", {count:,} {name}" for name in names if (count := getattr(self, name)))
        return f"{self.done:,} of {self.total:,} done{''.join(rest)}"


class HeldTask(Struct):
    """This is a task that a slave is running."""

    task: str
    job: int
    index: int
    input: str = ""
    seconds: float | None = None
    progress: str = ""


class SlaveRow(Struct, kw_only=True):
    """This says what a slave offers and what it is running. `note` explains an unusual state."""

    id: str
    host: str
    state: str
    note: str = ""
    slots: int
    memory_mb: int
    gpus: int
    tags: tuple[str, ...]
    done: int = 0
    tasks: list[HeldTask] = field(default_factory=list)


class JobRow(Struct):
    """This says how far a job has come. `note` says why it waits, if it does.

    `command` is its template, filter or interpreter, or else the path of its inputs. `folder` is
    where it was submitted. `started` is the Unix time of its latest submission, and `seconds` run
    from then to its end, or to now.
    """

    id: int
    name: str
    state: str
    note: str
    priority: int
    tasks: Counts
    command: str
    folder: str
    started: float
    seconds: float


class MasterRow(Struct):
    """This says where the master is running."""

    host: str
    pid: int


class Status(Struct):
    """A status describes a farm at one moment. `master` is None if no master is running."""

    farm: str
    master: MasterRow | None
    tasks: Counts
    slaves: list[SlaveRow]
    jobs: list[JobRow]
    warnings: list[str]


class Finding(NamedTuple):
    """A finding is one thing that `doctor` has examined, with a remedy if it needs one."""

    verdict: Literal["ok", "warning", "problem"]
    subject: str
    text: str
    remedy: str = ""


class QuitResult(NamedTuple):
    """This says which slaves have heard `quit`, which have not, and whether a master was told."""

    told: list[str]
    silent: list[str]
    master: bool


class CleanedJob(NamedTuple):
    """`clean` was asked to remove this job. `why_kept` is empty if it was removed."""

    id: int
    name: str
    is_workflow: bool
    why_kept: str


class CleanResult(NamedTuple):
    """This says what `clean` has removed, or in a dry run would remove.

    `errors` says why a file could not be removed. `paths` is filled only in a dry run.
    """

    jobs: list[CleanedJob]
    jobs_left: int
    files: int
    bytes: int
    ledger_bytes: int
    errors: dict[str, OSError]
    paths: list[str]


def read_status(reader: FarmReader) -> Status:
    folder, state = reader.folder, reader.state()
    master = liveness.live_master(folder, Host())
    slaves = slave_rows(state, liveness.slave_beats(folder, state))
    name_tasks(state, reader.store, slaves)
    warnings = [*reader.replica.damage, *filter(None, [state.low_space])]
    unread = len(set(feeds.announcements(folder).values()) - state.feeds.keys())
    if unread and not master:
        requests = f"{unread:,} request{'s' * (unread > 1)}"
        warnings.append(f"{requests} in the inbox, for the next master.")
    jobs = list(state.jobs.values())
    return Status(
        folder.root,
        MasterRow(master.process.host, master.process.pid) if master else None,
        count_tasks(jobs),
        slaves,
        [job_row(state, job, has_master=master is not None) for job in jobs],
        warnings,
    )


def has_gone_well(job: JobState) -> bool:
    """Say whether a job has succeeded. Python calls may cancel a race's losers and still do so."""
    has_no_failure = not (job.tasks.counts[FAILED] or job.cancelled)
    return job.succeeded or (job.spec.action == "call" and has_no_failure)


def count_tasks(jobs: Iterable[JobState]) -> Counts:
    counts = Counts()
    for job in jobs:
        by_state = job.tasks.counts
        running = min(job.running, by_state[HELD])
        counts.total += job.tasks.total
        counts.running += running
        counts.waiting += sum(by_state[:DONE]) - running
        counts.done += by_state[DONE]
        counts.failed += by_state[FAILED]
        counts.cancelled += by_state[CANCELLED]
    return counts


def job_state(state: State, job: JobState) -> str:
    counts = job.tasks.counts
    if job.has_work_left and (obstacle := state.obstacle(job)):
        return job.paused.partition(":")[0] or obstacle.partition(":")[0].partition(" ")[0]
    if not state.has_ended(job):
        return "running" if job.running or job.unpublished else "waiting"
    if counts[FAILED]:
        return "failed"
    if counts[CANCELLED] and (job.cancelled or job.spec.action != "call"):
        return "cancelled"
    return "done" if job.complete else "incomplete"


def job_row(state: State, job: JobState, *, has_master: bool = True) -> JobRow:
    name = job_state(state, job)
    is_waiting = job.has_work_left and not job.running
    note = health.why_waiting(state, job, has_master=has_master) if is_waiting else ""
    if name == "incomplete":
        note = "its submitter stopped before all the inputs were in"
    spec, is_going = job.spec, has_master and not (state.has_ended(job) or job.paused)
    return JobRow(
        job.number,
        spec.name,
        name,
        note,
        spec.options.priority,
        count_tasks([job]),
        command=spec.command or (spec.path.absolute if spec.path else ""),
        folder=spec.cwd.absolute,
        started=job.opened_time,
        seconds=max(0.0, round((time.time() if is_going else job.last_time) - job.opened_time, 3)),
    )


def why_stuck(state: State, jobs: Iterable[JobState]) -> str:
    """Say why one of the jobs can start no task, unless it only waits for a busy slave."""
    for job in jobs:
        if job.tasks.unfinished and not job.running and not state.has_ended(job):
            if (
                job.paused
                or job.awaits_start
                or state.prerequisites(job)
                or health.jobs_ahead(state, job)
            ):
                why = health.why_waiting(state, job)
            else:
                why = health.lack_of_slaves(state, job) if state.has_master else health.NO_MASTER
            if why:
                return escape_controls(f"Job {job.number} waits: {why}.")
    return ""


def slave_rows(state: State, beats: dict[str, SlaveBeat], beats_age: float = 0.0) -> list[SlaveRow]:
    """Make a row for each id's newest incarnation. It reads no file, but `name_tasks` does."""
    rows: dict[str, SlaveRow] = {}
    for key in dict.fromkeys([*state.slaves, *beats]):
        slave, beat = state.slaves.get(key), beats.get(key)
        profile = slave.profile if slave else beats[key].profile
        row = _blank_row(key, profile)
        if slave:
            row.tasks = _held_tasks(slave, beat, beats_age)
            row.done = slave.done + (rows[row.id].done if row.id in rows else 0)
        row.state, row.note = _condition(state, slave, beat, profile)
        rows[row.id] = row
    return sorted(rows.values(), key=lambda row: (len(row.id), row.id))


def name_tasks(state: State, store: Store, rows: list[SlaveRow]) -> None:
    for held in (task for row in rows for task in row.tasks):
        held.input = label_or_blank(store, state.jobs[held.job], held.index)


def label_or_blank(store: Store, job: JobState, task: int) -> str:
    try:
        return store.label(job, task)
    except OSError:
        return ""


def _blank_row(key: str, profile: Profile) -> SlaveRow:
    capacity = profile.capacity
    return SlaveRow(
        id=slave_id(key),
        host=profile.process.host,
        state="",
        slots=capacity.cpus,
        memory_mb=capacity.memory_mb,
        gpus=int(capacity.gpus),
        tags=profile.tags,
    )


def _held_tasks(slave: Slave, beat: SlaveBeat | None, age: float) -> list[HeldTask]:
    held: list[HeldTask] = []
    for booking in slave.bookings:
        job = booking.job
        running = {
            each.task: HeldTask(
                job.label(each.task), job.number, each.task, "", each.seconds + age, each.progress
            )
            for each in (beat.running if beat else ())
            if each.ticket in booking.tickets
            and ranges.contains(booking.tickets[each.ticket].open, each.task)
        }
        # A heartbeat is up to a second old. The ledger tells the rest.
        for _, tasks in booking.running_tasks():
            for task in tasks:
                if len(running) < booking.running:
                    running.setdefault(task, HeldTask(job.label(task), job.number, task))
        held += running.values()
    return held


def _condition(
    state: State, slave: Slave | None, beat: SlaveBeat | None, profile: Profile
) -> tuple[str, str]:
    if slave and slave.gone:
        return ("lost", slave.gone.lost) if slave.gone.lost else ("left", "")
    if beat and beat.gone:
        return "left", ""
    if is_proven_dead(profile.process):
        return "lost", "its process ended"
    if beat and beat.trouble:
        return "stuck", beat.trouble
    if (slave and slave.leaving) or (beat and beat.leaving):
        return "leaving", ""
    if slave and slave.tickets:
        return "busy", ""
    for job in state.active.values():
        if slave and (reason := health.set_aside(state, job, slave)):
            return "set aside", reason
    return ("resting", beat.resting) if beat and beat.resting else ("idle", "")
