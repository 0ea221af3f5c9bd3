"""`run`, `submit` and `master` for a workflow file."""

import os
import shlex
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
from fsdispatch.core.messages import Control
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session
from fsdispatch.views.text import DataStream, escape_controls, plural, print_line, say
from fsdispatch.workflows.copies import Copies
from fsdispatch.workflows.plan import GIVEN, Plan, Source
from fsdispatch.workflows.planning import read_plan
from fsdispatch.workflows.submitting import FlowSubmission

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
    plan = read_plan(request.inputs[0])
    if given["dry_run"]:
        return _preview(plan)
    if verb == "master":
        return serve(given, partial(_enter, plan, request))
    if verb == "submit":
        print_line(_submit(farm_for_job(given), plan, request).number)
        return 0
    guest = Guest(farm_for_job(given), given)
    flow = FlowSubmission(guest.session, plan, request, attached=True)
    return guest.signals.run(lambda: _run(guest, flow))


def _run(guest: Guest, flow: FlowSubmission) -> int:
    guest.start()
    try:
        job = _begin(guest, flow)
    except (_Stopped, FarmError) as error:
        guest.session.send(Control("interrupt"))
        guest.stop(finished=False)
        if isinstance(error, FarmError):
            raise
        return 0
    status = guest.see_jobs_through()
    _conclude(flow, guest.session.job or job)
    return status


def _enter(plan: Plan, request: JobRequest, master: Attendance) -> None:
    with suppress(_Stopped):
        _begin(master, FlowSubmission(master.session, plan, request, attached=False))


def _submit(farm: FarmFolder, plan: Plan, request: JobRequest) -> JobState:
    route_messages(say)

    def wait(condition: Callable[[], object]) -> None:
        while not session.wait_until(condition, 0.1):
            clerk.check()

    def refuse(earlier: JobState) -> None:
        raise FarmError(
            f"Job {earlier.number} is running another version of {escape_controls(plan.path)}. "
            f"Let it end, or stop it with `fsdispatch cancel {earlier.number}`."
        )

    with Session(farm) as session, clerk_standing_by(farm) as clerk:
        flow = FlowSubmission(session, plan, request, attached=False)
        try:
            job = flow.begin(wait, refuse)
        finally:
            session.say_goodbye()
    say(_opening_line(flow, job))
    return job


def _begin(attendance: Attendance, flow: FlowSubmission) -> JobState:
    session = attendance.session

    def wait(condition: Callable[[], object]) -> None:
        while not session.wait_until(condition, 0.1):
            attendance.check()
            if attendance.signals.interrupted:
                raise _Stopped

    def let_finish(earlier: JobState) -> None:
        attendance.reporter.say(
            f"Job {earlier.number} has another version of this workflow. Waiting for its running "
            f"tasks, whose results may still be good; `fsdispatch cancel {earlier.number}` "
            "stops them."
        )
        serial = session.send(Control("interrupt", earlier.number))
        wait(lambda: session.is_answered(serial) and not earlier.running)

    job = flow.begin(wait, let_finish)
    attendance.numbers[job.number] = None
    attendance.reporter.say(_opening_line(flow, job))
    return job


def _opening_line(flow: FlowSubmission, job: JobState) -> str:
    steps = plural(len(flow.plan.steps), "step")
    how = ", taken up where it stands" if flow.is_adopted else ""
    return f"Job {job.number} ({escape_controls(job.spec.name)}): a workflow of {steps}{how}."


def _conclude(flow: FlowSubmission, job: JobState) -> None:
    flow.tidy(job)
    if kept := flow.count_kept(job):
        say(f"Kept the results of {plural(kept, 'task')} from earlier runs.")
    copies, out = Copies(flow.results, job.token), DataStream()
    folder = os.path.join(os.path.dirname(flow.plan.path), flow.results.name)
    if aside := copies.moved_aside():
        where = escape_controls(os.path.join(folder, aside))
        say(f"Outputs that were edited, or not made by this workflow, have moved to {where}.")
    for name in flow.plan.outputs:
        if copies.exists(name):
            out.write(os.fsencode(os.path.join(folder, name)) + b"\n")


def _preview(plan: Plan) -> int:
    def describe(source: Source) -> str:
        if source.step != GIVEN:
            return f"{source.step}.{source.name}"
        return shlex.join(item.path for item in plan.given[source.name].whole)

    lines = []
    for step in plan.steps:
        lines.append(f"{step.name}: {step.command}")
        for name, source in step.inputs.items():
            each = "each piece of " if name in step.each else ""
            lines.append(f"  {name} = {each}{describe(source)}")
    lines += (f"output {name} = {describe(source)}" for name, source in plan.outputs.items())
    DataStream().write(os.fsencode("\n".join(lines) + "\n"))
    return 0
