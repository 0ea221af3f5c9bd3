"""Staying with jobs until they end: what `run`, `master`, `retry` and `submit --wait` share."""

import os
import time
from collections.abc import Callable

from fsdispatch.cli import SOME_FAILED
from fsdispatch.cli.outlets import Outlets
from fsdispatch.cli.supervision import Supervisor, is_terminal, route_messages
from fsdispatch.client.results import Cursor, run_output
from fsdispatch.core.job import Job
from fsdispatch.core.messages import Control
from fsdispatch.core.records import Record
from fsdispatch.core.tasks import FAILED
from fsdispatch.master.election import MasterSettings
from fsdispatch.service.master import MasterService
from fsdispatch.service.session import Session
from fsdispatch.service.slave import SlaveService
from fsdispatch.service.submitting import Submission
from fsdispatch.service.threads import Service
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.views import job_lines
from fsdispatch.views.reporter import Reporter

TICK_SECONDS = 0.1
OPENING_SECONDS = 2.0  # How long other lines wait for the first, when input is slow to come.


class Attendance:
    def __init__(
        self,
        session: Session,
        supervisor: Supervisor,
        flags: str | None,
        outlets: Outlets | None = None,
    ) -> None:
        self.session = session
        self.supervisor = supervisor
        self.submission: Submission | None = None
        self.master: MasterService | None = None
        self.slave: SlaveService | None = None
        self.numbers: dict[int, None] = {}  # The jobs attended.
        self.outlets = outlets or Outlets(session, {})
        self.listeners: list[Callable[[Record], None]] = [self.outlets.note]
        self._flags = flags
        self._cursor: Cursor | None = None
        self._has_opened = False
        self.reporter = self._choose_reporter()
        route_messages(self.reporter.say)
        supervisor.on_forced_exit = self.reporter.restore_terminal
        session.on_record = self._note

    def jobs(self) -> list[Job]:
        state, own = self.session.state, self.session.job
        if own:
            self.numbers[own.number] = None
        return [state.jobs[number] for number in self.numbers if number in state.jobs]

    def start_master(self, settings: MasterSettings) -> MasterService:
        self.outlets.begin()
        self.master = MasterService(self.session.farm, settings)
        self.master.start()
        return self.master

    def start_slave(self, settings: SlaveSettings) -> None:
        if settings.capacity.cpus:
            own = settings._replace(only_for=self.session.feed.name)
            self.slave = SlaveService(self.session.farm, own)
            self.slave.start()

    def start_submission(self, submission: Submission, *, print_outputs: bool) -> None:
        self.submission = submission
        self._cursor = Cursor(self.session.feed.name) if print_outputs else None
        submission.start()

    def follow(self, submission: Submission) -> None:
        """For one whose inputs are in, and whose first line has been said."""
        self.submission, self._has_opened = submission, True

    def check(self) -> None:
        services: list[Service | None] = [self.session, self.submission, self.master, self.slave]
        for service in filter(None, services):
            service.check()
        self.session.check_refusal()

    def tick(self) -> None:
        """Wait a moment for news, and pass it on."""
        session = self.session
        with session.changed:
            session.changed.wait(TICK_SECONDS)
        self.check()
        self.outlets.tick()
        self._say_opening()
        if self.submission and not self.supervisor.interrupted:
            self.submission.pick_up_files()
        waited = time.monotonic() - self.reporter.began
        if self._has_opened or not self.submission or waited > OPENING_SECONDS:
            self.reporter.refresh()
        self._print_outputs(to_the_end=False)

    def own_jobs_have_ended(self) -> bool:
        session, submission = self.session, self.submission
        with session.changed:
            jobs = self.jobs()
            answered = session.feed.is_answered(session.state, session.feed.serial)
            if not (jobs and answered):
                return False
            if self.supervisor.interrupted:
                own_slave_works = self.slave is not None and self.slave.is_alive()
                return all(
                    not (job.lanes or job.unpublished) if job.paused else not own_slave_works
                    for job in jobs
                )
            if not all(session.state.has_ended(j) or (j.cancelled and not j.lanes) for j in jobs):
                return False
            stopped = any(job.tasks.unfinished or job.cancelled for job in jobs)
        if submission is None or stopped:
            return True
        return submission.listed is not None and not submission.pick_up_files(now_or_never=True)

    def see_own_jobs_through(self, *, dismiss_slaves: bool) -> int:
        """As a guest: Ctrl-C interrupts the jobs themselves, wherever they run."""
        supervisor, told = self.supervisor, False
        supervisor.on_signal = self._interrupt
        try:
            while not self.own_jobs_have_ended():
                self.tick()
                if supervisor.interrupted and not told:
                    told = True
                    self._interrupt()
                    if not supervisor.aborted:
                        self.reporter.say(
                            "Finishing the running tasks. Ctrl-C again to stop them now."
                        )
                if (
                    supervisor.interrupted
                    and not (self.master and self.master.loop)
                    and not self.jobs()
                ):
                    break
            self._say_opening()
            self._print_outputs(to_the_end=True)
        except BaseException:
            supervisor.aborted = True
            self._interrupt()
            self.session.wait_until(lambda: not any(job.lanes for job in self.jobs()), 1)
            raise
        finally:
            with self.session.changed:
                state = self.session.state
                finished = all(map(state.has_ended, state.active.values())) and not told
            self.stop(finished=finished, dismiss_slaves=dismiss_slaves and finished)
        return self.conclude()

    def stop(self, *, finished: bool, dismiss_slaves: bool) -> None:
        if self.submission:
            self.submission.stopping.set()
        self.session.say_goodbye()
        if self.slave:
            self.slave.stop(at_once=True)
            self.slave.join()
        if self.master:
            self.master.stop(finished=finished, dismiss_slaves=dismiss_slaves)
            self.master.join()
        self.session.close()
        self.reporter.close()
        self.outlets.finish()

    def conclude(self) -> int:
        jobs = self.jobs()
        seconds = time.monotonic() - self.reporter.began
        flags = self._flags if self._flags != os.environ.get("FSDISPATCH_FLAGS") else None
        for job in jobs:
            for line in job_lines.summary(self.session, job, seconds, flags):
                self.reporter.say(line)
        # Among Python calls, cancelling the losers of a race is part of succeeding.
        fine = (
            j.succeeded or (j.promises and not j.tasks.counts[FAILED] and not j.cancelled)
            for j in jobs
        )
        return 0 if all(fine) else SOME_FAILED

    def _choose_reporter(self) -> Reporter:
        if not is_terminal():
            return Reporter(self.session, self.jobs)
        from fsdispatch.views.console import LiveConsole

        return LiveConsole(self.session, self.jobs)

    def _note(self, record: Record) -> None:
        self.reporter.note(record)
        for listener in self.listeners:
            listener(record)

    def _interrupt(self) -> None:
        aborted = self.supervisor.aborted
        if self.submission:
            self.submission.stopping.set()
        for number in [None] if self.submission else list(self.numbers):
            self.session.send_later(Control("abort" if aborted else "interrupt", number))
        if self.slave:
            self.slave.stop(at_once=aborted)

    def _say_opening(self) -> None:
        submission, session = self.submission, self.session
        if self._has_opened or submission is None or submission.listed is None:
            return
        with session.changed:
            job = session.job
            if job is None or not session.feed.is_answered(session.state, submission.listed):
                return
            line = job_lines.opening_line(job)
        self._has_opened = True
        self.reporter.say(line)
        scan = submission.source.scan
        for line in job_lines.skipped_lines(scan.skipped if scan else {}):
            self.reporter.say(line)

    def _print_outputs(self, *, to_the_end: bool) -> None:
        session = self.session
        while self._cursor:
            with session.changed:
                job = session.job
                skip = to_the_end and not self.supervisor.interrupted
                runs = self._cursor.advance(job, skip_unfinished=skip) if job else []
            if not (job and runs):
                break
            for run in runs:
                for stream, data in run_output(session.store, job, *run):
                    self.reporter.write(stream, data)
            for each in self.reporter.streams.values():
                each.flush()
