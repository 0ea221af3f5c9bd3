"""Staying with jobs until they end: what `run`, `master`, `retry` and `submit --wait` share."""

import os
import time
from typing import Any

from fsdispatch.cli import SOME_FAILED
from fsdispatch.cli.outlets import Outlets
from fsdispatch.cli.slaving import settings_from
from fsdispatch.cli.supervision import Signals, is_terminal, route_messages
from fsdispatch.client.enclosing_task import EnclosingTask, enclosing_task
from fsdispatch.client.submission import Submission
from fsdispatch.core.job import JobState
from fsdispatch.core.records import Record
from fsdispatch.core.spec import JobSpec
from fsdispatch.core.tasks import FAILED
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.master.election import MasterSettings
from fsdispatch.master.thread import MasterThread
from fsdispatch.share.locate import FARM_VARIABLE, KEY_VARIABLE
from fsdispatch.share.session import Session
from fsdispatch.slave.thread import SlaveThread
from fsdispatch.system.threads import BackgroundThread
from fsdispatch.views import job_lines
from fsdispatch.views.reporter import Reporter

TICK_SECONDS = 0.1
OPENING_SECONDS = 2.0  # How long other lines wait for the first, when input is slow to come.


class Attendance:
    def __init__(
        self, session: Session, given: dict[str, Any], outlets: Outlets | None = None
    ) -> None:
        self.session = session
        self.given = given
        self.signals = Signals()
        self.submission: Submission | None = None
        self.master: MasterThread | None = None
        self.slave: SlaveThread | None = None
        self.numbers: dict[int, None] = {}  # The jobs attended.
        self._outlets = outlets or Outlets(session, given)
        self._has_opened = False
        self._enclosing = enclosing_task(session.farm)
        self.reporter = self._choose_reporter()
        route_messages(self.reporter.say)
        self.signals.on_forced_exit = self.reporter.restore_terminal
        session.on_record = self.note

    def jobs(self) -> list[JobState]:
        state, own = self.session.state, self.session.job
        if own:
            self.numbers[own.number] = None
        return [state.jobs[number] for number in self.numbers if number in state.jobs]

    def start_master(self, settings: MasterSettings) -> MasterThread:
        self._outlets.begin()
        self.master = MasterThread(self.session.farm, settings)
        self.master.start()
        return self.master

    def start_submission(self, source: JobSource, spec: JobSpec) -> None:
        self.submission = Submission(self.session, source, spec)
        self.submission.start()

    def follow(self, submission: Submission) -> None:
        """For one whose inputs are in, and whose first line has been said."""
        self.submission, self._has_opened = submission, True

    def note(self, record: Record) -> None:
        self.reporter.note(record)
        self._outlets.note(record)

    def check(self) -> None:
        services: list[BackgroundThread | None] = [
            self.session,
            self.submission,
            self.master,
            self.slave,
        ]
        for service in filter(None, services):
            service.check()
        self.session.check_refusal()

    def _work_in_own_task(self, task: EnclosingTask) -> None:
        session = self.session
        with session.changed:
            jobs = self.jobs()
            for job in jobs:
                task.check_can_wait_for(session.state, job)
        if jobs and self.slave is None:
            given = {"slots": task.cpus, "tags": task.slave.tags, "nice": 0}
            settings = settings_from(given)._replace(only_for=session.feed.name)
            self.slave = SlaveThread(session.farm, settings)
            self.slave.start()

    def tick(self) -> None:
        """Wait a moment for news, and pass it on."""
        session = self.session
        with session.changed:
            session.changed.wait(TICK_SECONDS)
        self.check()
        if self._enclosing:
            self._work_in_own_task(self._enclosing)
        self._outlets.tick()
        self.say_opening()
        if self.submission and not self.signals.interrupted:
            self.submission.pick_up_files()
        waited = time.monotonic() - self.reporter.began
        if self._has_opened or not self.submission or waited > OPENING_SECONDS:
            self.reporter.refresh()

    def own_jobs_have_ended(self) -> bool:
        session, submission = self.session, self.submission
        with session.changed:
            jobs = self.jobs()
            if not (jobs and session.is_answered()):
                return False
            if not all(session.state.has_ended(j) or (j.cancelled and not j.running) for j in jobs):
                return False
            stopped = any(job.tasks.unfinished or job.cancelled for job in jobs)
        if submission is None or stopped:
            return True
        return submission.listed is not None and not submission.pick_up_files(now_or_never=True)

    def stop(self, *, finished: bool) -> None:
        dismiss_slaves = finished and not self.given.get("keep_slaves", True)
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
        self._outlets.finish()

    def conclude(self) -> int:
        jobs = self.jobs()
        seconds = time.monotonic() - self.reporter.began
        farm_options = [
            word
            for option, typed, variable in (
                ("--flags", self.given["flags"], FARM_VARIABLE),
                ("--key-file", self.given["key_file"], KEY_VARIABLE),
            )
            if typed and typed != os.environ.get(variable)
            for word in (option, typed)
        ]
        for job in jobs:
            for line in job_lines.summary(self.session, job, seconds, farm_options):
                self.reporter.say(line)
        # Among Python calls, cancelling the losers of a race is part of succeeding.
        fine = (
            j.succeeded or (j.promises and not j.tasks.counts[FAILED] and not j.cancelled)
            for j in jobs
        )
        return 0 if all(fine) else SOME_FAILED

    def say_opening(self) -> None:
        submission, session = self.submission, self.session
        if self._has_opened or submission is None or submission.listed is None:
            return
        with session.changed:
            job = session.job
            if job is None or not session.is_answered(submission.listed):
                return
            line = job_lines.opening_line(job)
        self._has_opened = True
        self.reporter.say(line)
        for line in job_lines.skipped_lines(submission.source.skipped):
            self.reporter.say(line)

    def _choose_reporter(self) -> Reporter:
        if not is_terminal():
            return Reporter(self.session, self.jobs)
        from fsdispatch.views.console import LiveConsole

        return LiveConsole(self.session, self.jobs)
