"""`run`, `submit` and `master` for a workflow file."""

import os
import shlex
from collections.abc import Callable
from typing import Any

from fsdispatch.api.flows.plan import GIVEN, Plan, Source
from fsdispatch.api.flows.planning import read_plan
from fsdispatch.api.flows.submitting import FlowSubmission
from fsdispatch.cli.attending import Attendance
from fsdispatch.cli.orders import open_session, order_from
from fsdispatch.cli.outlets import Outlets
from fsdispatch.cli.slaving import settings_from
from fsdispatch.cli.supervision import Supervisor, route_messages
from fsdispatch.core.job import Job
from fsdispatch.core.messages import Control
from fsdispatch.errors import FarmError
from fsdispatch.master.election import MasterSettings
from fsdispatch.service.master import MasterService
from fsdispatch.share import opening
from fsdispatch.views.text import DataStream, inert, plural, say

_IN_THE_FILE = "Its inputs and commands are in the file."
_REFUSED = {
    **dict.fromkeys(["array", "table", "globs", "recursive", "null"], _IN_THE_FILE),
    **dict.fromkeys(["command", "filter", "interpreter", "preload"], _IN_THE_FILE),
    "shuffle": "Its steps run as their inputs appear.",
    "at_most_once": "An attempt that is lost leaves no output, so its step must run again.",
    "wait": "To stay with it and run nothing here, use `fsdispatch run -j 0`.",
}


class _Stopped(Exception):
    """Ctrl-C came before the job began."""


def run_flow(given: dict[str, Any]) -> int:
    plan, order = _read(given), order_from(given)
    if given["dry_run"]:
        return _preview(plan)
    session, supervisor = open_session(given), Supervisor()
    opening.check_trust(session.farm, pointed_at=opening.is_named(given["flags"]))
    flow = FlowSubmission(session, plan, order, attached=True)

    def work() -> int:
        attendance = Attendance(session, supervisor, given["flags"], Outlets(session, given))
        session.start()
        attendance.start_slave(settings_from(given | {"memory": None, "gpus": None}))
        attendance.start_master(MasterSettings("guest", given["lease"], standby=True))
        try:
            job = _begin(attendance, flow)
        except (_Stopped, FarmError) as error:
            session.send(Control("interrupt"))
            attendance.stop(finished=False, dismiss_slaves=False)
            if isinstance(error, FarmError):
                raise
            return 0
        attendance.numbers[job.number] = None
        attendance.reporter.say(_opening_line(flow, job))
        status = attendance.see_own_jobs_through(dismiss_slaves=not given["keep_slaves"])
        _conclude(flow, session.job or job)
        return status

    return supervisor.run(work)


def submit_flow(given: dict[str, Any], *, print_number: bool = True) -> int:
    """`master` calls it too, and then serves as if it had been given no inputs."""
    plan, order = _read(given), order_from(given)
    if given["dry_run"]:
        return _preview(plan)
    route_messages(say)

    def wait(condition: Callable[[], object]) -> None:
        while not session.wait_until(condition, 0.1):
            clerk.check()

    def refuse(earlier: Job) -> None:
        raise FarmError(
            f"Job {earlier.number} is running another version of {inert(plan.path)}. "
            f"Let it end, or stop it with `fsdispatch cancel {earlier.number}`."
        )

    with open_session(given) as session:
        flow = FlowSubmission(session, plan, order, attached=False)
        clerk = MasterService(session.farm, MasterSettings("clerk", standby=True))
        clerk.start()
        try:
            job = flow.begin(wait, refuse)
        finally:
            session.say_goodbye()
            clerk.stop()
            clerk.join()
    say(_opening_line(flow, job))
    if print_number:
        print(job.number)
    return 0


def _read(given: dict[str, Any]) -> Plan:
    for name, why in _REFUSED.items():
        if given.get(name) or given.get(name) == "":
            option = "glob" if name == "globs" else name.replace("_", "-")
            raise FarmError(f"--{option} does not go with a workflow, so leave it out. {why}")
    return read_plan(given["inputs"][0])


def _begin(attendance: Attendance, flow: FlowSubmission) -> Job:
    session = attendance.session

    def wait(condition: Callable[[], object]) -> None:
        while not session.wait_until(condition, 0.1):
            attendance.check()
            if attendance.supervisor.interrupted:
                raise _Stopped

    def let_finish(earlier: Job) -> None:
        attendance.reporter.say(
            f"Job {earlier.number} has another version of this workflow. Waiting for its running "
            f"tasks, whose results may still be good; `fsdispatch cancel {earlier.number}` "
            "stops them."
        )
        serial = session.send(Control("interrupt", earlier.number))
        wait(lambda: session.feed.is_answered(session.state, serial) and not earlier.lanes)

    return flow.begin(wait, let_finish)


def _opening_line(flow: FlowSubmission, job: Job) -> str:
    steps = plural(len(flow.plan.steps), "step")
    how = ", taken up where it stands" if flow.is_adopted else ""
    return f"Job {job.number} ({inert(job.spec.name)}): a workflow of {steps}{how}."


def _conclude(flow: FlowSubmission, job: Job) -> None:
    flow.tidy(job)
    if kept := flow.count_kept(job):
        say(f"Kept the results of {plural(kept, 'task')} from earlier runs.")
    made, out = flow.results.listing(), DataStream()
    folder = os.path.join(os.path.dirname(flow.plan.path), flow.results.name)
    for name in flow.plan.outputs:
        if name in made:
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
