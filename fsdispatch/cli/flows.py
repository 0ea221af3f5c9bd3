"""`run`, `submit` and `master` for a workflow file."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fsdispatch.cli.attending import Attendance
from fsdispatch.cli.guesting import Guest
from fsdispatch.cli.mastering import serve
from fsdispatch.cli.orders import JobVerb, farm_for_job
from fsdispatch.cli.supervision import route_messages
from fsdispatch.client.request import clerk_standing_by
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control, Request
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session
from fsdispatch.views.text import DataStream, print_line, say
from fsdispatch.workflows.workflow import Mode, Workflow

_IN_THE_FILE = "Its inputs and commands are in the file."
_REFUSED = {
    **dict.fromkeys(["array", "table", "table_has", "globs", "recursive", "null"], _IN_THE_FILE),
    **dict.fromkeys(["command", "filter", "interpreter", "preload"], _IN_THE_FILE),
    "shuffle": "Its steps run as their inputs appear.",
    "at_most_once": "An attempt that is lost leaves no output, so its step must run again.",
    "wait": "To stay with it and run nothing here, use `fsdispatch run -j 0`.",
}


class _Stopped(Exception):
    """Ctrl-C came before the job began."""


def perform(verb: JobVerb, given: dict[str, Any], request: JobRequest) -> int:
    for name, why in _REFUSED.items():
        if given.get(name) or given.get(name) == "":
            option = "glob" if name == "globs" else name.replace("_", "-")
            raise FarmError(f"--{option} does not go with a workflow, so leave it out. {why}")
    workflow = Workflow(request.inputs[0], request)
    if given["dry_run"]:
        _print(workflow.preview())
        return 0
    if verb == "master":
        return serve(given, partial(_enter, workflow))
    if verb == "submit":
        print_line(_submit(farm_for_job(given), workflow).number)
        return 0
    guest = Guest(farm_for_job(given), given)
    return guest.signals.run(lambda: _run(guest, workflow))


class _Connection:
    def __init__(
        self, session: Session, check: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        self.session, self.folder, self.say, self._check = session, session.farm, say, check

    def wait(self, condition: Callable[[], object]) -> None:
        while not self.session.wait_until(condition, 0.1):
            self._check()

    def ask(self, *requests: Request) -> None:
        serial = self.session.send(*requests)
        self.wait(lambda: self.session.is_answered(serial))
        self.session.check_refusal()


def _run(guest: Guest, workflow: Workflow) -> int:
    guest.start()
    try:
        job = _begin(guest, workflow, "run")
    except (_Stopped, FarmError) as error:
        guest.session.send(Control("interrupt"))
        guest.stop(finished=False)
        if isinstance(error, FarmError):
            raise
        return 0
    status = guest.see_jobs_through()
    connection = _Connection(guest.session, guest.check, say)
    _print(workflow.conclude(connection, guest.session.job or job))
    return status


def _enter(workflow: Workflow, master: Attendance) -> None:
    with suppress(_Stopped):
        _begin(master, workflow, "master")


def _submit(farm: FarmFolder, workflow: Workflow) -> JobState:
    route_messages(say)
    with Session(farm) as session, clerk_standing_by(farm) as clerk:
        try:
            return workflow.begin(_Connection(session, clerk.check, say), "submit")
        finally:
            session.say_goodbye()


def _begin(attendance: Attendance, workflow: Workflow, mode: Mode) -> JobState:
    def check() -> None:
        attendance.check()
        if attendance.signals.interrupted:
            raise _Stopped

    job = workflow.begin(_Connection(attendance.session, check, attendance.reporter.say), mode)
    attendance.numbers[job.number] = None
    return job


def _print(lines: list[str]) -> None:
    DataStream().write(b"".join(os.fsencode(line) + b"\n" for line in lines))
