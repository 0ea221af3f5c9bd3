"""`Farm`, the public client.

Each method imports what it needs, so that reading a farm loads neither a master nor a slave.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self, Unpack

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
from fsdispatch.system import machine
from fsdispatch.system.host import Host

if TYPE_CHECKING:
    from fsdispatch.client.connection import Connection
    from fsdispatch.client.graph import Graph
    from fsdispatch.client.job import Job, Task
    from fsdispatch.share.session import Session

TEMPORARY_PREFIX = "fsdispatch-farm-"


class Farm:
    """A farm, for running commands from Python as the command line does.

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
        self.is_temporary = False
        self.connected_jobs: set[Job] = set()
        self._is_named = locate.is_named(named)
        self._pid = os.getpid()

    @classmethod
    def temporary(cls, *, key_file: StrPath | None = None) -> Self:
        """Make a farm for this program alone, which `close` removes with all that it holds.

        No other slave can join it, so its jobs use all the cores here unless `slots` is given.
        """
        import shutil
        import tempfile

        _remove_dead_temporary_farms(tempfile.gettempdir())
        root = tempfile.mkdtemp(prefix=TEMPORARY_PREFIX)
        try:
            farm = cls(root, key_file=key_file)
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
        """The farm's folder, which is what `--flags` takes."""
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
            if self.is_temporary and self._pid == os.getpid():
                shutil.rmtree(self.path, ignore_errors=True)

    def submit(
        self, inputs: Inputs | None = None, *, slots: int = 0, **options: Unpack[SubmitOptions]
    ) -> Job:
        """Add a job to the farm, and return it without waiting for its tasks.

        `inputs` is the path of a folder or of a list, as on the command line. Or it holds Python
        values, with one task for each. A value is a string, path or number for `{}` in `command`,
        a tuple of them for `{1}` and `{2}`, or a dict of them for `{key}`. With no `command`,
        each string is a shell command. Submitting the same job again resumes it.

        With `slots`, that many cores here work on the job, until it ends or the farm is closed.
        Without, the job is left to the farm's slaves.
        """
        from fsdispatch.client.job_request import source_from
        from fsdispatch.client.job_run import JobRun

        slots, source = self._slots_for_job(slots), source_from(inputs, options)
        run = JobRun(self.connect(slots))
        if not slots:
            if stored := run.send(source, stay=False):
                return self._job(stored.number)
            raise FarmError(
                "No master has answered. The job is stored for the next one, so do not submit it "
                "again. Farm.jobs() lists it once a master has run."
            )
        job = self._job(run.start_in_background(source).number, slots)
        job._keep(run)
        return job

    def run(
        self,
        inputs: Inputs | None = None,
        *,
        slots: int | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Submit a job as `submit` does, work on it here, and return it once it has ended.

        It uses all the cores here unless `slots` is given, and the farm's slaves join in. Failed
        tasks raise nothing, so look at `Job.succeeded`. KeyboardInterrupt stops the job wherever
        it runs, and the same call resumes it.
        """
        from fsdispatch.client.job_request import source_from
        from fsdispatch.client.job_run import JobRun
        from fsdispatch.client.local_slave import SlaveOptions

        slots = machine.usable_cpus() if slots is None else self._slots_for_job(slots)
        source = source_from(inputs, options)
        run = JobRun(self.connect(slots))
        run.run(source, SlaveOptions(slots))
        return self._job(run.jobs()[0].number, slots)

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

    def has_master(self) -> bool:
        """Find out whether a master is running. It takes a moment for one on another machine."""
        return liveness.live_master(self.folder, Host()) is not None

    def retry(self, *targets: Name) -> int:
        """Queue these tasks again, and the failed tasks of these jobs. Return how many.

        With no target it takes the last job. It runs nothing itself, so go on with `Job.wait`.
        """
        from fsdispatch.client import control

        return control.retry(self.reader, _names(targets))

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

        return list(examine(self.path if self._is_named else None, self.folder.key_file))

    def serve(
        self,
        *,
        watch: bool = False,
        standby: bool = False,
        lease: float = 30.0,
        keep_slaves: bool = False,
    ) -> bool:
        """Be the master until all jobs have ended. Return False if `quit` stopped it first.

        `watch` serves until it is stopped. `standby` waits for another master to die, where it
        would otherwise raise `FarmError`. A silent slave keeps its tasks for `lease` seconds. At
        the end the slaves are told to leave, unless `keep_slaves` is true.
        """
        from fsdispatch.client.master_run import MasterRun

        if not lease > 0:
            raise ValueError("lease must be greater than 0.")
        run = MasterRun(self.connect(runs_code=False), watch=watch, standby=standby)
        return run.serve(None, lease, keep_slaves=keep_slaves)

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
    ) -> int:
        """Be a slave until it is told to quit, and return how many tasks it has run.

        It offers all that this machine has, unless `slots`, `memory_mb` or `gpus` say less. It
        leaves after `idle_timeout` seconds without work, and within `wall_time` seconds in all.
        """
        from fsdispatch.client import local_slave
        from fsdispatch.client.signals import Signals

        if min(memory_mb or 0, gpus or 0, nice, idle_timeout or 0, wall_time or 0) < 0:
            raise ValueError("No option of a slave may be negative.")
        slots = None if slots is None else check_slots(slots)
        tags = [tags] if isinstance(tags, str) else tags
        options = local_slave.SlaveOptions(
            slots, tags, nice, id, memory_mb, gpus, idle_timeout, wall_time
        )
        self.check_before_running_code()
        departure = local_slave.work(self.folder, options.settings(), Signals())
        return departure.tasks if departure else 0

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
            return Connection(session, slots, is_private=self.is_temporary)
        except OSError as error:
            raise locate.explained(error, self.path) from None

    def check_before_running_code(self) -> None:
        """Internal: raise FarmError if strangers can write to the farm, or its master is old."""
        from fsdispatch.share import format1

        locate.check_trust(self.folder, pointed_at=self._is_named)
        format1.refuse_old_master(self.folder)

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


def _names(given: Sequence[Name]) -> list[str]:
    return list(map(name_of, given))


def _remove_dead_temporary_farms(parent: str) -> None:
    """Remove the temporary farms of programs that were killed before they could do so."""
    import shutil
    from glob import escape, glob

    for root in glob(f"{escape(parent)}/{TEMPORARY_PREFIX}*"):
        with suppress(OSError, FarmError):
            folder = locate.open_farm(root)
            locate.check_trust(folder, pointed_at=False)
            beat = masters.look_for_master(folder)[2]
            if beat and beat.role == Role.EMBEDDED and Host().is_proven_dead(beat.process):
                shutil.rmtree(root)
