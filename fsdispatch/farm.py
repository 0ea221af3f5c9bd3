"""`Farm`, the public client.

Each method imports what it needs, so that reading a farm loads neither a master nor a slave.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, Unpack

from fsdispatch.client.frontend import Frontend, Unanswered
from fsdispatch.client.options import (
    Inputs,
    Name,
    Options,
    StrPath,
    SubmitOptions,
    check_slots,
    name_of,
)
from fsdispatch.client.reader import FarmReader, find_job
from fsdispatch.client.status import CleanResult, Finding, QuitResult, Status, read_status
from fsdispatch.core.messages import Role
from fsdispatch.errors import FarmError
from fsdispatch.share import liveness, locate, masters
from fsdispatch.share.farm import FarmFolder
from fsdispatch.swarm.options import SwarmOptions
from fsdispatch.system import machine
from fsdispatch.system.host import Host

if TYPE_CHECKING:
    from fsdispatch.client.connection import Connection
    from fsdispatch.client.graph import Graph
    from fsdispatch.client.job import Job, Task
    from fsdispatch.client.job_request import JobRequest, JobSource
    from fsdispatch.client.job_run import JobRun
    from fsdispatch.share.session import Session
    from fsdispatch.slave.loop import SlaveSettings
    from fsdispatch.swarm.swarm import Swarm
    from fsdispatch.system.remover import Remover
    from fsdispatch.workflows.workflow import Workflow

TEMPORARY_PREFIX = "fsdispatch-farm-"


class Farm:
    """A `Farm` runs commands from Python, as the command line does.

        with Farm("/mnt/shared/flags") as farm:
            job = farm.run(range(100), command="./simulate --seed {}", retries=1)
            for result in job.results():
                print(result.input, result.text)

    With no `folder`, it is the farm that the commands use: `$FSDISPATCH_FLAGS`, `./flags` or
    `/mnt/shared/flags`. A missing farm is created, unless `create` is false. `group` shares a new
    farm with its folder's group, and `key_file` names the farm's key if it has one.

    Wherever a method takes jobs or tasks, it takes their ids and names too. A bad argument raises
    TypeError or ValueError, and trouble with the farm or with an input raises `FarmError`.
    """

    def __init__(
        self,
        folder: StrPath | None = None,
        *,
        key_file: StrPath | None = None,
        create: bool = True,
        group: bool = False,
    ) -> None:
        named = None if folder is None else os.fspath(folder)
        key = None if key_file is None else os.fspath(key_file)
        try:
            self.folder = (
                locate.open_or_create(named, key, group=group)
                if create
                else locate.open_farm(named, key)
            )
        except OSError as error:
            raise locate.explained(error, named or "the farm") from None
        # These attributes are for the other parts of fsdispatch, as `folder` is.
        self.reader = FarmReader(self.folder)
        self.frontend = Frontend()
        self.is_temporary = False
        self.connected_jobs: set[Job] = set()
        self._named = os.path.abspath(named) if named else None
        self._pid = os.getpid()
        self._remover: Remover | None = None

    @classmethod
    def temporary(cls, *, key_file: StrPath | None = None) -> Self:
        """Make a farm for this program alone, which `close` removes with all that it holds.

        No other slave can join it, so its jobs use all the cores here unless `slots` is given.
        """
        import shutil
        import tempfile

        from fsdispatch.system.remover import Remover

        _remove_dead_temporary_farms(tempfile.gettempdir())
        root = tempfile.mkdtemp(prefix=TEMPORARY_PREFIX)
        try:
            key = None if key_file is None else os.fspath(key_file)
            locate.open_or_create(root, key, temporary=True)
            farm = cls(root, key_file=key_file)
            farm._remover = Remover(root)
        except BaseException:
            shutil.rmtree(root, ignore_errors=True)
            raise
        farm.is_temporary = True
        return farm

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Farm({self.path!r})"

    @property
    def path(self) -> str:
        """This is the farm's folder, which is what `--flags` takes."""
        return self.folder.root

    def close(self) -> None:
        """Stop working here. Jobs stay in the farm, and tasks that were running here wait again.

        The end of a `with` block calls it.
        """
        import shutil

        try:
            for job in list(self.connected_jobs):
                job._leave()
        finally:
            atexit.unregister(self.close)
            if self._remover and self._pid == os.getpid():
                shutil.rmtree(self.path, ignore_errors=True)
                self._remover.dismiss()

    def preview(self, inputs: Inputs | None = None, **options: Unpack[SubmitOptions]) -> list[str]:
        """Return what `run` would run and why, as `--dry-run` prints it."""
        return list(preview(Prepared(_prepared(inputs, options)), self.path, self.folder.key_file))

    def submit(
        self,
        inputs: Inputs | None = None,
        *,
        slots: int = 0,
        wait: bool = False,
        notify: str | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Add a job to the farm, and return it without waiting for its tasks.

        `inputs` is the path of a folder, a list or a workflow file, as on the command line. Or it
        holds Python values, with one task for each. A value is a string, path or number for `{}`
        in `command`, a tuple of them for `{1}` and `{2}`, or a dict of them for `{key}`. With no
        `command`, each string is a shell command. Submitting the same job again resumes it.

        With `slots`, that many cores here work on the job, until it ends or the farm is closed.
        Without, the job is left to the farm's slaves. With `wait`, it returns only once the job
        has ended, and may run `notify` as `run` does. Unlike `Job.wait`, that needs a master.
        """
        from fsdispatch.client.job_run import JobRun
        from fsdispatch.views.hooks import check_hooks

        check_hooks(notify, None, stays=wait)
        slots, work = self._slots_for_job(slots), _prepared(inputs, options, only_waits=wait)
        liveness.refuse_old_master(self.folder)
        run = JobRun(self.connect(slots, runs_code=bool(slots)))
        if wait:
            self._observe(run, notify)
        stored = run.start_in_background(work) if slots else run.send(work, stay=wait)
        if run.submission:
            self.frontend.submitted(stored, run.submission)
        if wait:
            self.frontend.stay(lambda: self._wait_for_the_end(run))
            stored = stored or run.session.job
        if stored is None:
            raise Unanswered(
                "No master has answered. The job is stored for the next one, so do not submit it "
                "again. Farm.jobs() lists it once a master has run."
            )
        job = self._job(stored.number, slots)
        if slots and not wait:
            job._keep(run)
        return job

    def run(
        self,
        inputs: Inputs | None = None,
        *,
        slots: int | None = None,
        tags: Sequence[str] = (),
        nice: int = 10,
        lease: float = 30.0,
        keep_slaves: bool = True,
        notify: str | None = None,
        report: StrPath | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Submit a job as `submit` does, work on it here, and return it once it has ended.

        It uses all the cores here unless `slots` is given, and the farm's slaves join in. Failed
        tasks raise nothing, so look at `Job.succeeded`. KeyboardInterrupt stops the job wherever
        it runs, and the same call resumes it.

        `tags` and `nice` are as in `work`. `lease`, `keep_slaves`, `notify` and `report` are as in
        `serve`, but the slaves stay by default.
        """
        from fsdispatch.client.job_request import JobSource
        from fsdispatch.client.job_run import JobRun
        from fsdispatch.client.local_slave import SlaveOptions

        slots = machine.usable_cpus() if slots is None else self._slots_for_job(slots)
        slave, page = SlaveOptions(slots, tags, nice).checked(), _checked(lease, notify, report)
        work = _prepared(inputs, options, page, runs_here=bool(slots))
        run = JobRun(self.connect(slots))
        self._observe(run, notify, page)
        has_begun = run.run(work, slave, lease, keep_slaves=keep_slaves)
        if not (has_begun and run.connection.followed):
            raise KeyboardInterrupt  # A signal has come before the job had a number.
        self.frontend.conclude(run)
        job = self._job([*run.connection.followed][-1], slots)
        if not isinstance(work, JobSource):
            job.outputs = work.conclude(run.connection, run.jobs()[-1])
        return job

    def graph(self, name: str = "graph", *, slots: int = 0, **options: Unpack[Options]) -> Graph:
        """Start a job with no tasks yet, to which `Graph.add` adds commands.

        With `slots`, that many cores here work on it. The options apply to each task that does
        not give its own.
        """
        from fsdispatch.client.graph import Graph

        return Graph(self, name, self._slots_for_job(slots), options)

    def job(self, name: Name | None = None) -> Job:
        """Find a job by its id or name. With neither, find the one that was submitted last."""
        wanted = None if name is None else name_of(name)
        return self._job(find_job(self.reader.state(), wanted).number)

    def jobs(self) -> list[Job]:
        """Return all the farm's jobs, the oldest first."""
        return list(map(self._job, list(self.reader.state().jobs)))

    def task(self, name: Name) -> Task:
        """Find a task by its id, such as "2.17", or by its input, file or name."""
        from fsdispatch.client.job import Task

        job, index = self.reader.find_task(name_of(name))
        return Task(self._job(job.number), index)

    def status(self) -> Status:
        """Return what `fsdispatch status --json` prints: the master, the slaves and the jobs."""
        return read_status(self.reader)

    def log(self, *, as_json: bool = False) -> Iterator[str]:
        """Yield the ledger's events in words, or with `as_json` its records as they are stored."""
        from fsdispatch.views.log import log_lines

        return log_lines(self.reader, as_json=as_json)

    def show(self, name: Name, *, code: bool = False) -> str:
        """Describe a task's attempts, origin and output, and why it failed or waits. Or a job.

        A script that has changed since is printed as it was. With `code`, every script is.
        """
        from fsdispatch.views.task import describe

        return "\n".join(describe(self.reader, name_of(name), code=code))

    def tuples(self, space: str | None = None) -> list[str]:
        """Describe each tuple space, or each tuple in one. `Executor.space` gives their values."""
        from fsdispatch.views.tuples import tuple_lines

        return list(tuple_lines(self.reader.state().spaces, space))

    def report(self, path: StrPath = "report.html") -> None:
        """Write a page about the farm's jobs, or to a .dot or .svg file the graph of the tasks."""
        from fsdispatch.views.report.writing import write_report

        write_report(self.folder, os.fspath(path))

    def has_master(self) -> bool:
        """Find out whether a master is running. It takes a moment for one on another machine."""
        return liveness.live_master(self.folder, Host()) is not None

    def retry(self, *targets: Name) -> int:
        """Queue these tasks again, and the failed tasks of these jobs. Return how many.

        With no target it takes the last job. It runs nothing itself, so go on with `Job.wait`.
        """
        from fsdispatch.client import control

        return control.retry(self.reader, _names(targets))

    def retry_here(
        self,
        *targets: Name,
        slots: int | None = None,
        tags: Sequence[str] = (),
        nice: int = 10,
        wait: bool = False,
    ) -> int:
        """Queue tasks again as `retry` does, and run them here as `run` does if no master is up.

        If a master is up, they are left to its slaves, and only `wait` stays until they have ended.
        """
        from fsdispatch.client import control
        from fsdispatch.client.job_run import JobRun
        from fsdispatch.client.local_slave import SlaveOptions
        from fsdispatch.views.text import plural

        slave = SlaveOptions(slots, tags, nice).checked()
        plan = control.plan_retry(self.reader, _names(targets))
        if not plan.controls:
            self.frontend.say("Nothing to retry: no such task has failed.")
            return 0
        self.frontend.say(f"Retrying {plural(plan.tasks, 'task')}.")
        if control.has_master_for(self.reader, plan):
            if not wait:
                control.send(self.folder, plan.controls)
                return plan.tasks
            slave = slave._replace(slots=0)
        run = JobRun(self.connect())
        self._observe(run)

        def work_on_them() -> None:
            run.retry(plan.controls, slave)
            self.frontend.conclude(run)

        self.frontend.stay(work_on_them)
        return plan.tasks

    def cancel(self, *targets: Name) -> int:
        """Cancel these jobs or tasks, or else the last job. Return how many tasks that stops."""
        from fsdispatch.client import control

        return control.cancel(self.reader, _names(targets))

    def pause(self, *jobs: Name) -> list[int]:
        """Start no more tasks of these jobs, or else of any job. Return the jobs' ids."""
        from fsdispatch.client import control

        return control.pause_or_resume(self.reader, "pause", _names(jobs))

    def resume(self, *jobs: Name) -> list[int]:
        """Let these jobs go on, or else all that are paused or interrupted. Return their ids."""
        from fsdispatch.client import control

        return control.pause_or_resume(self.reader, "resume", _names(jobs))

    def quit(self, *slaves: str) -> QuitResult:
        """Have these slaves finish their tasks and leave. With none, stop all and the master."""
        from fsdispatch.client import control

        return control.quit_slaves(self.reader, _names(slaves))

    def clean(self, *jobs: Name, everything: bool = False, dry_run: bool = False) -> CleanResult:
        """Remove leftover files, and these jobs with their results.

        `everything` removes every job that has ended. `dry_run` only finds what would go.
        """
        from fsdispatch.client.clean import clean

        return clean(self.folder, _names(jobs), everything=everything, dry_run=dry_run)

    def doctor(self) -> list[Finding]:
        """Test this machine against the share, and ping the slaves."""
        from fsdispatch.client.doctor import examine

        return list(examine(self._named, self.folder.key_file))

    def serve(
        self,
        inputs: Inputs | None = None,
        *,
        watch: bool = False,
        standby: bool = False,
        lease: float = 30.0,
        keep_slaves: bool = False,
        notify: str | None = None,
        report: StrPath | None = None,
        **options: Unpack[SubmitOptions],
    ) -> bool:
        """Be the master until all jobs have ended. Return False if `quit` stopped it first.

        With `inputs` or `options`, it first submits a job as `submit` does. `watch` serves until it
        is stopped. `standby` waits for another master to die, where it would otherwise raise
        `FarmError`. A silent slave keeps its tasks for `lease` seconds. At the end the slaves are
        told to leave, unless `keep_slaves` is true.

        `notify` is a shell command that gets each event as JSON on its input. `report` names a page
        to keep fresh.
        """
        from fsdispatch.client.master_run import MasterRun

        page, has_job = _checked(lease, notify, report), inputs is not None or options
        work = _prepared(inputs, options, page, watch=watch) if has_job else None
        run = MasterRun(self.connect(runs_code=False), watch=watch, standby=standby)
        self._observe(run, notify, page, all_jobs=True)
        if has_finished := run.serve(work, lease, keep_slaves=keep_slaves):
            self.frontend.conclude(run)
        return has_finished

    def work(
        self,
        *,
        slots: int | None = None,
        memory_mb: int | None = None,
        gpus: int | None = None,
        tags: Sequence[str] = (),
        id: str | None = None,
        nice: int = 10,
        idle_timeout: float | None = 900.0,
        wall_time: float | None = None,
        idle_load: float | None = None,
    ) -> int:
        """Be a slave until it is told to quit, and return how many tasks it has run.

        It offers all that this machine has, unless `slots`, `memory_mb` or `gpus` say less. It
        leaves after `idle_timeout` seconds without work, and within `wall_time` seconds in all.
        With `idle_load`, it takes work only while other programs use fewer cores than that.
        `tags` say what this machine has, and `nice` how far the tasks yield to other programs.
        """
        from fsdispatch.client.local_slave import SlaveOptions

        offer = SlaveOptions(
            slots, tags, nice, id, memory_mb, gpus, idle_timeout, wall_time, idle_load
        )
        return self.work_as(offer.checked().settings())

    def work_as(self, settings: SlaveSettings) -> int:
        """Internal: do as `work` does, with settings that were checked before the farm appeared."""
        from fsdispatch.client import local_slave
        from fsdispatch.client.signals import Signals

        self.check_before_running_code()
        return local_slave.work(self.folder, settings, self.frontend.signals or Signals())

    def swarm(
        self, kind: Literal["slurm", "gridengine", "ssh"], **options: Unpack[SwarmOptions]
    ) -> Swarm:
        """Return this farm's slaves of that kind. The options describe those that it will start."""
        from fsdispatch.swarm.swarm import Swarm

        return Swarm(kind, self._named, self.folder.key_file, self.folder, options)

    def connect(
        self,
        slots: int = 0,
        session_type: Callable[[FarmFolder], Session] | None = None,
        *,
        runs_code: bool = True,
    ) -> Connection:
        """Internal: make a connection that has not been started.

        `runs_code` is false for a client that runs no task and unpickles nothing.
        """
        from fsdispatch.client.connection import Connection
        from fsdispatch.share.session import Session

        check_slots(slots)
        try:
            if runs_code:
                self.check_before_running_code()
            session = (session_type or Session)(self.folder)
        except OSError as error:
            raise locate.explained(error, self.path) from None
        connection = Connection(session, slots, is_private=self.is_temporary)
        connection.signals = self.frontend.signals or connection.signals
        connection.say = self.frontend.say
        connection.start_workflow = _start_workflow
        return connection

    def check_before_running_code(self) -> None:
        """Internal: raise FarmError if strangers can write to the farm, or its master is old."""
        locate.check_trust(self.folder, pointed_at=locate.is_named(self._named))
        liveness.refuse_old_master(self.folder)

    def _observe(
        self,
        run: JobRun,
        notify: str | None = None,
        report: str | None = None,
        *,
        all_jobs: bool = False,
    ) -> None:
        from fsdispatch.views.hooks import add_hooks

        self.frontend.observe(run)
        add_hooks(run, notify, report, all_jobs=all_jobs)

    def _wait_for_the_end(self, run: JobRun) -> None:
        try:
            run.wait(lambda: run.signals.interrupted or run.has_ended())
        finally:
            run.close()
        if run.signals.interrupted:
            self.frontend.say("The job goes on. `fsdispatch cancel` stops it.")
        else:
            self.frontend.conclude(run)

    def _slots_for_job(self, slots: int) -> int:
        if not self.is_temporary:
            return check_slots(slots)
        # It is registered only now, since an Executor closes its own farm later than this would.
        atexit.unregister(self.close)
        atexit.register(self.close)
        return check_slots(slots) or machine.usable_cpus()

    def _job(self, number: int, slots: int = 0) -> Job:
        from fsdispatch.client.job import Job

        connected = (job for job in list(self.connected_jobs) if job.id == number)
        known = None if slots else next(connected, None)
        return known or Job(self, number, self._slots_for_job(slots))


class Prepared(NamedTuple):
    """A command passes this in place of `inputs`, once it has read and checked them."""

    work: JobSource | Workflow


def prepare(
    request: JobRequest, report: str | None, *, runs_here: bool = False, only_waits: bool = False
) -> Prepared:
    """Read and check a job's inputs. A command does so first, so that a mistake creates no farm."""
    from fsdispatch.client.job_request import JobSource

    if len(request.inputs) == 1 and request.inputs[0].lower().endswith(".toml"):
        from fsdispatch.workflows.workflow import Workflow

        if only_waits:
            raise FarmError(
                "--wait does not go with a workflow, so leave it out. "
                "To stay with it and run nothing here, use `fsdispatch run -j 0`."
            )
        return Prepared(Workflow(request.inputs[0], request))
    if request.params:
        raise FarmError("--set is for the [params] of a workflow. To pass a variable, use --env.")
    source = JobSource(request)
    if report and source.would_take(report):
        raise FarmError(
            f"The report would become a task of {source.path}. Put it in another folder."
        )
    if runs_here:
        source.check_interpreter_is_here()
    return Prepared(source)


def preview(prepared: Prepared, folder: str | None, key_file: str | None) -> Iterable[str]:
    """Return the lines of `--dry-run`. A missing farm is not created."""
    from fsdispatch.client import resuming
    from fsdispatch.client.job_request import JobSource

    work, root = prepared.work, locate.locate(folder)
    reader = (
        FarmReader(locate.open_farm(folder, key_file)) if root and locate.is_farm(root) else None
    )
    if not isinstance(work, JobSource):
        return work.preview((reader.state(), reader.store) if reader else None)
    if reader is None:
        return work.preview()
    spec = work.spec(reader.folder, attached=True, waits_for_slaves=False)
    return resuming.preview(reader.state(), reader.store, work, spec)


def _start_workflow(folder: FarmFolder, number: int) -> None:
    from fsdispatch.workflows.late_start import start_for_submitter

    start_for_submitter(folder, number)


def _prepared(
    inputs: Inputs | None,
    options: SubmitOptions,
    report: str | None = None,
    *,
    watch: bool = False,
    runs_here: bool = False,
    only_waits: bool = False,
) -> JobSource | Workflow:
    from fsdispatch.client.job_request import request_from

    if isinstance(inputs, Prepared):
        return inputs.work
    request = request_from(inputs, options)._replace(watch=watch)
    return prepare(request, report, runs_here=runs_here, only_waits=only_waits).work


def _checked(lease: float, notify: str | None, report: StrPath | None) -> str | None:
    """Check the options that `run` and `serve` share, and return the report's path."""
    from fsdispatch.views.hooks import check_hooks

    if not lease > 0:
        raise ValueError("lease must be greater than 0.")
    path = None if report is None else os.fspath(report)
    check_hooks(notify, path)
    return path


def _names(given: Sequence[Name]) -> list[str]:
    return list(map(name_of, given))


def _remove_dead_temporary_farms(parent: str) -> None:
    """Remove the temporary farms of programs that died together with their `Remover`."""
    import shutil
    from glob import escape, glob

    for root in glob(f"{escape(parent)}/{TEMPORARY_PREFIX}*"):
        with suppress(OSError, FarmError):
            folder = locate.open_farm(root)
            locate.check_trust(folder, pointed_at=False)
            beat = masters.look_for_master(folder)[2]
            if beat and beat.role == Role.EMBEDDED and Host().is_proven_dead(beat.process):
                shutil.rmtree(root)
