"""The life of jobs as one client sees it: submitting them, staying with them, and stopping.

There are three ways to submit. "run" stays, works on the job here, and interrupts the job when it
is itself interrupted. "master" serves the whole farm. "submit" leaves the job to the farm.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, Protocol

from fsdispatch.client.connection import Connection, Interrupted
from fsdispatch.client.local_slave import SlaveOptions
from fsdispatch.client.results import Cursor, run_output
from fsdispatch.client.status import has_gone_well
from fsdispatch.client.submission import Submission
from fsdispatch.client.tagging import tagged_output
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control, Listed, Role
from fsdispatch.core.records import Record
from fsdispatch.core.spec import JobSpec
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.master.election import DEFAULT_LEASE_SECONDS
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session
from fsdispatch.share.spool import SpoolingStore

Mode = Literal["run", "master", "submit"]
FIRST_LINE_SECONDS = 2.0  # Other news waits this long for a job's first line, if input is slow.


class PreparedJob(Protocol):
    """A job that sends its own requests, as a workflow does."""

    def begin(self, connection: Connection, mode: Mode) -> JobState: ...


class Observer:
    """Hears how jobs are doing. `note` and `look` see a state that holds still, and do no I/O."""

    def begin(self) -> None:
        """The session has started, and this client has changed nothing yet."""

    def note(self, record: Record) -> None:
        """This record has just been applied to the state."""

    def listed(self, job: JobState, submission: Submission) -> None:
        """The ledger holds all the inputs of this client's job."""

    def look(self, jobs: list[JobState]) -> None:
        """Take from the state whatever `show` needs."""

    def show(self) -> None:
        """Pass on what `note` and `look` have found."""

    def finish(self) -> None:
        """The client has stopped, after a last `look`."""


class JobRun:
    """Add the observers first. Then one of the methods from `run` to `follow` starts it."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.session = connection.session
        self.signals = connection.signals
        self.observers: list[Observer] = []
        # It is handed the tasks' "out" and "err", in the order of the inputs.
        self.on_output: Callable[[Iterator[tuple[str, bytes]]], None] | None = None
        self.tags_output = False
        self.began = time.monotonic()
        self.submission: Submission | None = None
        self._has_told_listing = False
        self._cursor: Cursor | None = None
        self._store = SpoolingStore(self.session.farm)
        self._adoptable: int | None = None
        self.session.on_record = self._note

    def jobs(self) -> list[JobState]:
        with self.session.changed:
            return self.connection.jobs()

    @property
    def has_gone_well(self) -> bool:
        return all(map(has_gone_well, self.jobs()))

    def run(
        self,
        job: JobSource | PreparedJob,
        slave: SlaveOptions,
        lease: float = DEFAULT_LEASE_SECONDS,
        *,
        keep_slaves: bool = True,
    ) -> bool:
        """Submit a job and work on it until it ends. False means a signal before it began."""
        self._start_threads(slave, lease)
        try:
            self._submit(job, "run")
        except BaseException as error:
            self.session.send(Control("interrupt"))
            self.close()
            if isinstance(error, Interrupted):
                return False
            raise
        if self.on_output and self.submission:
            self._cursor = Cursor(self.session.feed.name)
        self._work_until_the_end(keep_slaves=keep_slaves)
        return True

    def retry(self, controls: list[Control], slave: SlaveOptions) -> None:
        """Send the requests to retry, and work on their jobs until they end."""
        self.session.send(*controls)
        for each in controls:
            # Attaching reopens a Python job for more calls, and this client has none.
            self.session.send(Control("attach", each.job), Listed())
        self._start_threads(slave, DEFAULT_LEASE_SECONDS)
        with suppress(Interrupted):
            self.connection.ask()
        self.connection.followed.update((each.job or 0, None) for each in controls)
        self._work_until_the_end(keep_slaves=True)

    def send(self, job: JobSource | PreparedJob, *, stay: bool) -> JobState | None:
        """Submit a job for the farm to run. None means that it is stored for the next master.

        With `stay`, the caller goes on to `wait`, and then calls `close`.
        """
        connection = self.connection
        connection.waits_for_jobs = False
        try:
            self._start()
            if isinstance(job, JobSource):
                self._send_inputs(job, stay=stay)
                answered = connection.deliver()
            else:
                connection.start_master(Role.LEDGER_ONLY)
                answered = bool(job.begin(connection, "submit"))
        except BaseException:
            connection.close()
            raise
        if not stay:
            connection.close()
        connection.waits_for_jobs = self._has_told_listing = True
        return self.session.job if answered else None

    def start_in_background(self, job: JobSource | PreparedJob) -> JobState:
        """Submit a job, which the connection's own master and slave go on working on."""
        try:
            self.connection.start()
            if isinstance(job, JobSource):
                self._send_inputs(job, stay=True)
            else:
                self._submit(job, "submit")
            self.connection.ask()
        except BaseException:
            self.close()
            raise
        return self.jobs()[-1]

    def follow(self, number: int) -> None:
        """Stay with a job that was submitted earlier, as its master if it has no other."""
        self.connection.followed[number], self._adoptable = None, number
        self.connection.start()
        self.session.send(Control("attach"))  # Its answer comes after those to earlier requests.

    def wait(self, is_done: Callable[[], object], timeout: float | None = None) -> bool:
        """Keep the observers informed until `is_done` returns true, or the time is up."""

        def step() -> object:
            self._tick()
            return is_done()

        return self.connection.poll(step, timeout)

    def has_ended(self) -> bool:
        session, submission = self.session, self.submission
        with session.changed:
            jobs, state = self.connection.jobs(), session.state
            if not session.is_answered():
                return False
            if not all(state.has_ended(job) or (job.cancelled and not job.running) for job in jobs):
                return False
            is_stopped = any(job.has_work_left or job.cancelled for job in jobs)
        if submission is None or is_stopped:
            return True
        return submission.listed is not None and not submission.pick_up_files(at_once=True)

    def close(self, *, finished: bool = False, keep_slaves: bool = True) -> None:
        if self.submission:
            self.submission.stopping.set()
            chunks, job = self.submission.source.chunks, self.session.job
            if chunks and job and job.succeeded:
                chunks.discard()
        self.connection.close(finished=finished, dismiss_slaves=finished and not keep_slaves)
        self._look()
        for observer in self.observers:
            observer.finish()

    def _start(self) -> None:
        self.session.start()
        for observer in self.observers:
            observer.begin()

    def _start_threads(self, slave: SlaveOptions, lease: float) -> None:
        try:
            self._start()
            if slave.slots != 0:
                self.connection.start_slave(slave)
        except BaseException:
            self.connection.close()
            raise
        self.connection.start_master(Role.EMBEDDED, lease)

    def _submit(self, job: JobSource | PreparedJob, mode: Mode) -> None:
        connection = self.connection
        if isinstance(job, JobSource):
            spec = job.spec(connection.folder, attached=True, waits_for_slaves=mode != "run")
            self._new_submission(job, spec).start()
            return
        number = job.begin(connection, mode).number
        with self.session.changed:  # It may have opened a job of its own, and given that up.
            known = [each for each in connection.followed if each in self.session.state.jobs]
            connection.followed = dict.fromkeys([*known, number])

    def _new_submission(self, source: JobSource, spec: JobSpec) -> Submission:
        if source.chunks:  # A stream always makes a new job, which is named after this feed.
            source.chunks.store_in(self.session.farm, self.session.feed.name)
        self.submission = Submission(self.session, source, spec)
        return self.submission

    def _send_inputs(self, source: JobSource, *, stay: bool) -> None:
        session = self.session
        spec = source.spec(session.farm, attached=False, waits_for_slaves=not self.connection.slots)
        submission = self._new_submission(source, spec)
        try:
            submission.serve()
            while submission.pick_up_files():  # Nobody will be there to see a copy finish.
                session.host.sleep(0.1)
        except (FarmError, KeyboardInterrupt):
            session.send(Control("cancel"))
            raise
        if not stay:
            session.say_goodbye()

    def _work_until_the_end(self, *, keep_slaves: bool) -> None:
        signals, session = self.signals, self.session
        signals.on_signal = self._interrupt
        try:
            self.wait(lambda: signals.interrupted or self.has_ended())
            if signals.interrupted:
                self._interrupt()
                if not signals.aborted:
                    self.connection.say(
                        "Finishing the running tasks. Ctrl-C again to stop them now."
                    )
                self.wait(self._has_come_to_rest)
            self._tell_of_listing()
            self._pass_on_output(skip_unfinished=not signals.interrupted)
        except BaseException:
            signals.aborted = True
            self._interrupt()
            session.wait_until(lambda: not any(job.running for job in self.jobs()), 1)
            raise
        finally:
            with session.changed:
                finished = session.state.all_have_ended and not signals.interrupted
            self.close(finished=finished, keep_slaves=keep_slaves)

    def _interrupt(self) -> None:
        """Interrupt the jobs themselves, wherever they run. A signal handler may call it."""
        aborted, slave = self.signals.aborted, self.connection.slave
        if self.submission:
            self.submission.stopping.set()
        for number in [None] if self.submission else list(self.connection.followed):
            self.session.send_later(Control("abort" if aborted else "interrupt", number))
        if slave:
            self.signals.is_in_grace = slave.is_in_grace
            slave.stop(at_once=aborted)

    def _has_come_to_rest(self) -> bool:
        master, slave = self.connection.master, self.connection.slave
        with self.session.changed:
            if not (jobs := self.connection.jobs()):
                return not (master and master.loop)
            own_slave_works = slave is not None and slave.is_alive()
            return self.session.is_answered() and all(
                not (job.running or job.unpublished) if job.paused else not own_slave_works
                for job in jobs
            )

    def _note(self, record: Record) -> None:
        for observer in self.observers:
            observer.note(record)

    def _tick(self) -> None:
        submission = self.submission
        if submission:
            submission.check()
            self._tell_of_listing()
            if not self.signals.interrupted:
                submission.pick_up_files()
        self._adopt_if_needed()
        is_overdue = time.monotonic() - self.began > FIRST_LINE_SECONDS
        if self._has_told_listing or not submission or is_overdue:
            self._look()
            for observer in self.observers:
                observer.show()
        self._pass_on_output(skip_unfinished=False)

    def _look(self) -> None:
        with self.session.changed:
            jobs = self.connection.jobs()
            for observer in self.observers:
                observer.look(jobs)

    def _tell_of_listing(self) -> None:
        submission, session = self.submission, self.session
        if self._has_told_listing or submission is None or submission.listed is None:
            return
        with session.changed:
            job = session.job if session.is_answered(submission.listed) else None
        if job:
            self._has_told_listing = True
            for observer in self.observers:
                observer.listed(job, submission)

    def _adopt_if_needed(self) -> None:
        """Attach to a followed job if the slave or the master here would otherwise ignore it."""
        with self.session.changed:
            state = self.session.state
            job = state.jobs.get(self._adoptable or 0)
            # Attaching would end the listing of a job that its client still adds tasks to.
            if not (job and job.has_work_left) or (job.promises and state.is_listing(job)):
                return
            is_orphan = job.spec.attached and all(state.feeds[feed].closed for feed in job.feeds)
        if is_orphan or self.connection.slave:
            self._adoptable = None
            self.session.send(Control("attach", job.number), Listed())

    def _pass_on_output(self, *, skip_unfinished: bool) -> None:
        session = self.session
        while self._cursor and self.on_output:
            with session.changed:
                job = session.job
                if not job or job.spec.results == "beside" or job.awaits_start:
                    return
                self._cursor.skip_to(self.submission.first_batch if self.submission else 0)
                ended = self._cursor.advance(job, skip_unfinished=skip_unfinished)
            if not ended:
                return
            output = tagged_output if self.tags_output else run_output
            self.on_output(output(self._store, job, ended, session.feed.name))


class FarmWatch(JobRun):
    """Follows every job of a farm, and writes nothing to it."""

    def __init__(self, folder: FarmFolder) -> None:
        super().__init__(Connection(Session(folder, read_only=True)))

    def watch(self, is_done: Callable[[], bool]) -> None:
        """Keep the observers informed until `is_done` returns true, or a signal comes."""
        self.connection.waits_for_jobs = False
        self._start()
        self.session.wait_until(lambda: self.session.has_caught_up, 1)
        try:
            self.wait(lambda: self.signals.interrupted or is_done())
        finally:
            self.close()

    def _look(self) -> None:
        with self.session.changed:
            state, seen = self.session.state, self.connection.followed
            seen.update(dict.fromkeys(state.active))
            jobs = [state.jobs[number] for number in sorted(seen) if number in state.jobs]
            for observer in self.observers:
                observer.look(jobs or list(filter(None, [state.latest])))
