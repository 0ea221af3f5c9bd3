"""How `run`, `master` and `submit` begin: what was typed is checked before a farm is touched."""

import os
import shlex
import shutil
from typing import Any

from fsdispatch.cli.guesting import Guest
from fsdispatch.cli.mastering import master, serve
from fsdispatch.cli.orders import JobVerb, farm_for_job, request_from
from fsdispatch.cli.outlets import check_options, check_report_is_no_input
from fsdispatch.cli.submitting import submit
from fsdispatch.commands.scripts import script_command
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.views import job_lines
from fsdispatch.views.text import DataStream, escape_controls, say


def perform(verb: JobVerb, given: dict[str, Any]) -> int:
    check_options(given)
    request = request_from(given)
    if given.get("slots") == 0 and not given["dry_run"]:
        say(
            "With -j 0 no task runs on this machine, so the job waits for other slaves. "
            "To use all the cores here, leave -j out."
        )
    if len(request.inputs) == 1 and request.inputs[0].lower().endswith(".toml"):
        from fsdispatch.cli import flows

        return flows.perform(verb, given, request)
    if verb == "master" and not (request.has_inputs or given["dry_run"]):
        return serve(given, None)
    source = JobSource(request)
    if given["dry_run"]:
        return _preview(source)
    check_report_is_no_input(given, source)
    return {"run": _run, "master": master, "submit": submit}[verb](given, source)


def _run(given: dict[str, Any], source: JobSource) -> int:
    if source.request.interpreter and given["slots"] != 0:
        program = script_command("", b"", source.request.interpreter)[0]
        path = os.path.join(str(source.path), program) if os.path.dirname(program) else program
        if not shutil.which(path):
            raise FarmError(
                f"--interpreter {program} was not found. Install it, or correct the name."
            )
    guest = Guest(farm_for_job(given), given)
    return guest.signals.run(lambda: guest.run_job(source))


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
                    command = script_command(line, script.read(4096), source.request.interpreter)
                line = shlex.join([*command, line])
            out.write(os.fsencode(line) + b"\n")
    if source.action == "filter":
        say(f"Each line would go to: {escape_controls(source.request.filter or '')}")
    for line in job_lines.skipped_lines(source.skipped):
        say(line)
    return 0
