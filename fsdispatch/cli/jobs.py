"""`run`, `master` and `submit`."""

import os
import shlex
import shutil
from typing import Any

from fsdispatch.actions.scripts import script_command
from fsdispatch.cli.attending import Attendance
from fsdispatch.cli.orders import open_session, order_from
from fsdispatch.cli.outlets import Outlets, check_options, check_report_is_no_input
from fsdispatch.cli.slaving import settings_from
from fsdispatch.cli.supervision import Supervisor, route_messages
from fsdispatch.client.sources import JobSource
from fsdispatch.core.messages import Control
from fsdispatch.core.records import JobOpened, Record, TermBegan, TermEnded
from fsdispatch.errors import FarmError
from fsdispatch.master.election import MasterSettings
from fsdispatch.service.delivery import deliver
from fsdispatch.service.session import Session
from fsdispatch.service.submitting import Submission
from fsdispatch.share import opening
from fsdispatch.views import job_lines
from fsdispatch.views.text import DataStream, inert, say


def run(given: dict[str, Any]) -> int:
    check_options(given)
    if _is_workflow(given):
        from fsdispatch.cli import flows

        return flows.run_flow(given)
    source = JobSource(order_from(given))
    if given["dry_run"]:
        return _preview(source)
    check_report_is_no_input(given, source)
    interpreter = source.order.interpreter and script_command("", b"", source.order.interpreter)
    if interpreter and given["slots"] != 0 and not _is_program(interpreter[0], str(source.path)):
        raise FarmError(
            f"--interpreter {interpreter[0]} was not found. Install it, or correct the name."
        )
    session, supervisor = open_session(given), Supervisor()
    opening.check_trust(session.farm, pointed_at=opening.is_named(given["flags"]))

    def work() -> int:
        attendance = Attendance(session, supervisor, given["flags"], Outlets(session, given))
        session.start()
        spec = source.spec(session.farm, attached=True, patient=False)
        attendance.start_slave(settings_from(given | {"memory": None, "gpus": None}))
        attendance.start_master(MasterSettings("guest", given["lease"], standby=True))
        submission = Submission(session, source, spec)
        attendance.start_submission(submission, print_outputs=spec.results != "beside")
        return attendance.see_own_jobs_through(dismiss_slaves=not given["keep_slaves"])

    return supervisor.run(work)


def master(given: dict[str, Any]) -> int:
    check_options(given)
    if _is_workflow(given):
        from fsdispatch.cli import flows

        flows.submit_flow(given, print_number=False)
        if given["dry_run"]:
            return 0
        given = given | {"inputs": []}
    order = order_from(given)
    source = JobSource(order) if order.has_inputs or given["dry_run"] else None
    if source and given["dry_run"]:
        return _preview(source)
    if source:
        check_report_is_no_input(given, source)
    session, supervisor = open_session(given), Supervisor()
    outlets = Outlets(session, given, all_jobs=True)
    attendance = Attendance(session, supervisor, given["flags"], outlets)
    return supervisor.run(_Mastery(given, source, attendance).serve)


class _Mastery:
    def __init__(
        self, given: dict[str, Any], source: JobSource | None, attendance: Attendance
    ) -> None:
        self._given = given
        self._source = source
        self._attendance = attendance
        self._session = attendance.session
        self._other_master_finished = False
        attendance.listeners.append(self._note)

    def serve(self) -> int:
        given, attendance, session = self._given, self._attendance, self._session
        finished = False
        try:
            session.start()
            master = attendance.start_master(
                MasterSettings("master", given["lease"], given["standby"])
            )
            if given["standby"]:
                attendance.reporter.say(f"Standing by on {session.farm.root}.")
            while not (master.loop or self._is_stopped or self._other_master_finished):
                master.join(0.01)
                master.check()
            if master.loop:
                self._begin()
            while not (self._is_stopped or (finished := self._is_finished)):
                attendance.tick()
        finally:
            attendance.stop(finished=finished, dismiss_slaves=finished and not given["keep_slaves"])
        if finished:
            return attendance.conclude()
        say("The master has stopped. Slaves finish what they hold; start it again to go on.")
        return 0

    @property
    def _is_stopped(self) -> bool:
        loop = self._attendance.master and self._attendance.master.loop
        return self._attendance.supervisor.interrupted or bool(loop and loop.intake.stop_requested)

    @property
    def _is_finished(self) -> bool:
        attendance, session = self._attendance, self._session
        if self._other_master_finished and not (attendance.master and attendance.master.loop):
            return True
        if self._given["watch"] or not session.state.jobs:
            return False
        with session.changed:
            if not all(map(session.state.has_ended, session.state.active.values())):
                return False
        if attendance.submission and not attendance.own_jobs_have_ended():
            return False
        assert attendance.master is not None
        return attendance.master.is_finished(session.feed.name, session.feed.serial)

    def _begin(self) -> None:
        attendance, session = self._attendance, self._session
        session.wait_until(lambda: session.has_caught_up)
        with session.changed:
            unfinished = list(session.state.active.values())
            wanted = [j for j in unfinished if not self._source or not session.state.has_ended(j)]
            latest = [] if self._source or self._given["watch"] else [session.state.latest]
            attendance.numbers.update((job.number, None) for job in wanted or filter(None, latest))
        if self._source:
            spec = self._source.spec(session.farm, attached=True, patient=True)
            attendance.start_submission(
                Submission(session, self._source, spec), print_outputs=False
            )
            return
        attendance.reporter.say(f"Serving {session.farm.root}.")
        if not self._given["standby"]:
            session.send(
                *(Control("resume", j.number) for j in unfinished if j.paused == "interrupted")
            )

    def _note(self, record: Record) -> None:
        session = self._session
        if not session.has_caught_up:
            return
        if isinstance(record, JobOpened):
            self._attendance.numbers[record.job] = None
        elif isinstance(record, TermBegan):
            self._other_master_finished = False
        elif isinstance(record, TermEnded) and record.finished and self._given["standby"]:
            self._other_master_finished = not self._given["watch"]
        self._attendance.numbers.update(
            (number, None) for number, job in session.state.active.items() if job.lanes
        )


def submit(given: dict[str, Any]) -> int:
    check_options(given)
    if _is_workflow(given):
        from fsdispatch.cli import flows

        return flows.submit_flow(given)
    source = JobSource(order_from(given))
    if given["dry_run"]:
        return _preview(source)
    session, supervisor = open_session(given), Supervisor()
    route_messages(say)
    outlets = Outlets(session, given)
    session.on_record = outlets.note
    session.start()
    outlets.begin()
    submission = Submission(
        session, source, source.spec(session.farm, attached=False, patient=True)
    )
    try:
        _send(session, submission, stay=given["wait"])
        if not given["wait"]:
            return 0
        return supervisor.run(
            lambda: _wait(Attendance(session, supervisor, given["flags"], outlets), submission)
        )
    finally:
        session.close()


def _send(session: Session, submission: Submission, *, stay: bool) -> None:
    try:
        submission.serve()
        while submission.pick_up_files():  # Nobody will be there to see a copy finish.
            session.host.sleep(0.1)
    except (FarmError, KeyboardInterrupt):
        session.send(Control("cancel"))
        raise
    if not stay:
        session.say_goodbye()
    answered = deliver(session, session.feed.serial)
    with session.changed:
        job = session.job if answered else None
        say(job_lines.opening_line(job) if job else "The job is stored, for the next master.")
    scan = submission.source.scan
    for line in job_lines.skipped_lines(scan.skipped if scan else {}):
        say(line)
    if job and not stay:
        print(job.number)


def _wait(attendance: Attendance, submission: Submission) -> int:
    attendance.follow(submission)
    try:
        while not (attendance.supervisor.interrupted or attendance.own_jobs_have_ended()):
            attendance.tick()
    finally:
        attendance.stop(finished=False, dismiss_slaves=False)
    if attendance.supervisor.interrupted:
        say("The job goes on. `fsdispatch cancel` stops it.")
        return 0
    return attendance.conclude()


def _is_workflow(given: dict[str, Any]) -> bool:
    return len(given["inputs"]) == 1 and given["inputs"][0].lower().endswith(".toml")


def _is_program(name: str, folder: str) -> bool:
    return bool(shutil.which(os.path.join(folder, name) if os.path.dirname(name) else name))


def _preview(source: JobSource) -> int:
    out = DataStream()
    for batch in source.batches():
        for number, raw in enumerate(batch.inputs, batch.first + 1):
            values = source.values(raw)
            line = " ".join(values)
            if source.template:
                line = source.template.preview(values, number)
            elif source.action == "script":
                with open(line, "rb") as script:
                    command = script_command(line, script.read(4096), source.order.interpreter)
                line = shlex.join([*command, line])
            out.write(os.fsencode(line) + b"\n")
    if source.action == "filter":
        say(f"Each line would go to: {inert(source.order.filter or '')}")
    for line in job_lines.skipped_lines(source.scan.skipped if source.scan else {}):
        say(line)
    return 0
