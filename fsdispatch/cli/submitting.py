"""`submit`: entering a job, whether or not a master is up."""

from functools import partial
from typing import Any

from fsdispatch.cli.attending import Attendance
from fsdispatch.cli.orders import farm_for_job
from fsdispatch.cli.outlets import Outlets
from fsdispatch.cli.supervision import route_messages
from fsdispatch.client.request import deliver
from fsdispatch.client.submission import Submission
from fsdispatch.core.messages import Control
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.share.session import Session
from fsdispatch.views import job_lines
from fsdispatch.views.text import print_line, say


def submit(given: dict[str, Any], source: JobSource) -> int:
    route_messages(say)
    session = Session(farm_for_job(given))
    outlets = Outlets(session, given)
    session.on_record = outlets.note
    with session:
        outlets.begin()
        spec = source.spec(session.farm, attached=False, waits_for_slaves=True)
        submission = Submission(session, source, spec)
        _send(session, submission, stay=given["wait"])
        if not given["wait"]:
            return 0
        attendance = Attendance(session, given, outlets)
        attendance.follow(submission)
        return attendance.signals.run(partial(_wait, attendance))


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
    for line in job_lines.skipped_lines(submission.source.skipped):
        say(line)
    if job and not stay:
        print_line(job.number)


def _wait(attendance: Attendance) -> int:
    try:
        while not (attendance.signals.interrupted or attendance.own_jobs_have_ended()):
            attendance.tick()
    finally:
        attendance.stop(finished=False)
    if attendance.signals.interrupted:
        say("The job goes on. `fsdispatch cancel` stops it.")
        return 0
    return attendance.conclude()
