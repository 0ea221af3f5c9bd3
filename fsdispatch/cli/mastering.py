"""`master`: serving every job of a farm."""

from collections.abc import Callable
from typing import Any

from fsdispatch.cli.attending import Attendance
from fsdispatch.cli.orders import farm_for_job
from fsdispatch.cli.outlets import Outlets
from fsdispatch.core.messages import Control
from fsdispatch.core.records import JobOpened, Record, TermBegan, TermEnded
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.master.election import MasterSettings
from fsdispatch.master.thread import MasterThread
from fsdispatch.share.session import Session
from fsdispatch.views.text import say

Submitter = Callable[[Attendance], None]


def master(given: dict[str, Any], source: JobSource) -> int:
    def submit(attendance: Attendance) -> None:
        spec = source.spec(attendance.session.farm, attached=True, waits_for_slaves=True)
        attendance.start_submission(source, spec)

    return serve(given, submit)


def serve(given: dict[str, Any], submit: Submitter | None) -> int:
    """`submit` is called once this is the master. With none, it takes up the jobs that it finds."""
    mastery = _Mastery(Session(farm_for_job(given)), given, submit)
    return mastery.signals.run(mastery.serve)


class _Mastery(Attendance):
    def __init__(self, session: Session, given: dict[str, Any], submit: Submitter | None) -> None:
        super().__init__(session, given, Outlets(session, given, all_jobs=True))
        self._submit = submit
        self._other_master_finished = False

    def serve(self) -> int:
        given, finished = self.given, False
        try:
            self.session.start()
            master = self.start_master(MasterSettings("master", given["lease"], given["standby"]))
            if given["standby"]:
                self.reporter.say(f"Standing by on {self.session.farm.root}.")
            while not (master.loop or self._is_stopped(master) or self._other_master_finished):
                master.join(0.01)
                master.check()
            if master.loop:
                self._begin()
            while not (self._is_stopped(master) or (finished := self._is_finished(master))):
                self.tick()
        finally:
            self.stop(finished=finished)
        if finished:
            return self.conclude()
        say("The master has stopped. Slaves finish what they hold; start it again to go on.")
        return 0

    def note(self, record: Record) -> None:
        super().note(record)
        if not self.session.has_caught_up:
            return
        if isinstance(record, JobOpened):
            self.numbers[record.job] = None
        elif isinstance(record, TermBegan):
            self._other_master_finished = False
        elif isinstance(record, TermEnded) and record.finished and self.given["standby"]:
            self._other_master_finished = not self.given["watch"]
        active = self.session.state.active
        self.numbers.update((number, None) for number, job in active.items() if job.running)

    def _is_stopped(self, master: MasterThread) -> bool:
        loop = master.loop
        return self.signals.interrupted or bool(loop and loop.request_reader.stop_requested)

    def _is_finished(self, master: MasterThread) -> bool:
        session = self.session
        if self._other_master_finished and not master.loop:
            return True
        with session.changed:
            if self.given["watch"] or not (session.state.jobs and session.state.all_have_ended):
                return False
        if self.submission and not self.own_jobs_have_ended():
            return False
        return master.is_finished(session.feed.name, session.feed.serial)

    def _begin(self) -> None:
        session, submit = self.session, self._submit
        session.wait_until(lambda: session.has_caught_up)
        with session.changed:
            unfinished = list(session.state.active.values())
            wanted = [job for job in unfinished if not (submit and session.state.has_ended(job))]
            latest = [] if submit or self.given["watch"] else [session.state.latest]
            self.numbers.update((job.number, None) for job in wanted or filter(None, latest))
        if submit:
            submit(self)
            return
        self.reporter.say(f"Serving {session.farm.root}.")
        if not self.given["standby"]:
            interrupted = (job for job in unfinished if job.paused == "interrupted")
            session.send(*(Control("resume", job.number) for job in interrupted))
