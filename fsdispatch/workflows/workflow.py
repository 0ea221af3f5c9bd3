"""Starts a workflow's job, or joins the one that already runs it, and reports its outputs."""

import os
import shlex
from functools import partial

from msgspec import structs

from fsdispatch.client.connection import Connection
from fsdispatch.client.job_run import Mode
from fsdispatch.client.results import rows
from fsdispatch.commands.programs import setup_line
from fsdispatch.core.job import JobState
from fsdispatch.core.lookup import job_named
from fsdispatch.core.messages import Batch, Control, Listed, Submit
from fsdispatch.core.spec import JobSpec, Listing
from fsdispatch.core.state import State
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest, parse_environment
from fsdispatch.share import codec
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Store
from fsdispatch.steps.batch import encode_tasks
from fsdispatch.steps.copies import Copies
from fsdispatch.steps.file_sets import StampedPath, stamp_of
from fsdispatch.steps.layout import Layout
from fsdispatch.steps.placeholders import filled
from fsdispatch.steps.results_folder import SUFFIX, ResultsFolder
from fsdispatch.steps.tasks import (
    GIVEN,
    Copy,
    Expand,
    Paths,
    Run,
    Source,
    Step,
    StepResult,
    is_unnamed,
)
from fsdispatch.steps.work import Work
from fsdispatch.views.job_lines import counted_reasons
from fsdispatch.views.text import escape_controls, first_few, plural
from fsdispatch.workflows.earlier_jobs import is_up_to_date, stop_earlier_jobs, unfinished_jobs
from fsdispatch.workflows.forecast import Forecast
from fsdispatch.workflows.plan import read_plan, with_digests

_JOBS_NAMED = 4
_IN_THE_FILE = "Its inputs and commands are in the file."
_NOT_FOR_WORKFLOWS = {
    **dict.fromkeys(["array", "table", "table_has", "globs", "recursive", "null"], _IN_THE_FILE),
    **dict.fromkeys(["command", "filter", "interpreter", "preload"], _IN_THE_FILE),
    **dict.fromkeys(["pipe", "block_bytes", "lines", "per_task"], _IN_THE_FILE),
    "creates": "A step names what it creates in its outputs.",
    "shuffle": "Its steps run as their inputs appear.",
    "at_most_once": "An attempt that is lost leaves no output, so its step must run again.",
}


class Workflow:
    """A workflow file that has been read and checked. A mistake in it raises FarmError."""

    def __init__(self, path: str, request: JobRequest) -> None:
        for name, why in _NOT_FOR_WORKFLOWS.items():
            value = getattr(request if name in request._fields else request.options, name)
            if value or value == "":
                option = {"globs": "glob", "block_bytes": "block"}.get(name, name.replace("_", "-"))
                raise FarmError(f"--{option} does not go with a workflow, so leave it out. {why}")
        if any("{" in each for each in request.depends):
            raise FarmError(
                "With a workflow, --depends takes no placeholder, since it holds for every step. "
                "Name the file in one step's inputs instead."
            )
        if request.demands:
            raise FarmError(
                f"With a workflow, --{min(request.demands)} takes no column. Give a number."
            )
        self._path, self._request = path, request
        self._env = parse_environment(request.env)
        if wrong := [each for each in request.params if "=" not in each]:
            raise FarmError(f"--set {wrong[0]} has no value. Write it like --set quality=20.")
        self._params = dict(each.split("=", 1) for each in request.params)
        self._folder, self._name = os.path.split(path)
        self._plan = read_plan(path, self._params, may_lack_inputs=bool(request.options.after))
        if not request.options.after:
            self._lay_out()

    def preview(self, farm: tuple[State, Store] | None) -> list[str]:
        """Return a line for each task that would run. Before a first run, describe the steps."""
        forecast = None if self._plan.missing else self._forecast(farm)
        if forecast is None or forecast.is_first_run:
            return self._outline()
        lines = []
        for each in (verdict for verdict in forecast.verdicts if verdict.runs):
            name = f"{each.step.name} {each.piece}".rstrip()
            reason = each.reason or f"if {each.unless_same} makes something new"
            lines.append(" ".join(f"{name}: {each.step.command.strip()}  # {reason}".splitlines()))
        return lines

    def begin(self, connection: Connection, mode: Mode) -> JobState:
        """Submit the workflow, or adopt the job that runs it already, and say which."""
        session, after = connection.session, self._request.options.after
        connection.ask(Control("attach"))  # The answer comes after those to earlier clients.
        with session.changed:
            earlier = [job_named(session.state, name) for name in after]
            must_wait = any(not (job and job.succeeded) or job.unpublished for job in earlier)
        if must_wait:
            return self._begin_later(connection, mode)
        if after:
            self._read_again()
        forecast = self._forecast((session.state, session.store))
        spec = self._spec(connection.folder, forecast, is_attached=mode == "run")
        job = next(iter(unfinished_jobs(connection, spec)), None)
        if not (job and self._may_adopt(connection, spec, job)):
            # An earlier job may still finish some steps, which would outdate the forecast.
            job = self._open_job(connection, spec, mode, None if job else forecast)
        if job is not session.job:
            with session.changed:
                failed = job.tasks.find(FAILED, CANCELLED)
            connection.ask(
                Control("attach", job.number), Control("retry", job.number, failed), Listed()
            )
            self._announce(connection, job, ", taken up where it stands")
        return job

    def start_late(self, connection: Connection, job: JobState, mode: Mode) -> None:
        """Plan and start a job whose prerequisites have succeeded."""
        session, number = connection.session, job.number
        if len(job.tasks):  # A master died just after it had listed them.
            connection.ask(Control("attach", number), Listed(), Control("start", number, []))
            return
        self._read_again()
        stop_earlier_jobs(connection, job, mode, lambda _: False)
        forecast = self._forecast((session.state, session.store))
        spec = self._spec(connection.folder, forecast, is_attached=job.spec.attached)
        if connection.folder.key_file and mode != "run" and spec.signature != job.spec.signature:
            # With a key, only what the submitter saw may run. Anyone may have written it since.
            raise FarmError(
                "its files have changed since it was submitted, and this farm has a key. "
                "Type its command again."
            )
        options = structs.replace(spec.options, after=tuple(map(str, job.after)))
        connection.ask(Submit(structs.replace(spec, options=options, later=Listing()), {}, number))
        with session.changed:
            is_ours = session.state.is_due_to_start(job) and job.feed == session.feed.name
        if is_ours:
            self._list_tasks(connection, job, forecast)
            connection.ask(Control("start", number))

    def conclude(self, connection: Connection, job: JobState) -> list[str]:
        """Tidy up after the job, say what it kept and moved, and return its outputs' paths."""
        if job.awaits_start:
            return []
        results = self._results(connection.folder)
        with connection.session.changed:
            is_idle = not job.running
        if is_idle:
            results.remove_unfinished(job.token)
        outcomes = (row.outcome for row in rows(connection.session.store, job, DONE))
        if kept := sum(codec.decode(each.value, StepResult).is_kept for each in outcomes if each):
            connection.say(f"Kept the results of {plural(kept, 'task')} from earlier runs.")
        copies, folder = Copies(results, job.token), self._plan.path + SUFFIX
        if aside := copies.moved_aside():
            where = escape_controls(os.path.join(folder, aside))
            connection.say(
                f"Outputs that were edited, or not made by this workflow, have moved to {where}."
            )
        return [os.path.join(folder, name) for name in self._plan.outputs if copies.exists(name)]

    def _read_again(self) -> None:
        self._plan = read_plan(self._path, self._params)
        self._lay_out()

    def _lay_out(self) -> list[Run | Expand]:
        plan, tasks = self._plan, []
        layout = Layout(plan.given, plan.pieces, {})
        steps: list[Step | Copy] = [*plan.steps, *plan.outputs.values()]
        for step in steps:
            where = step.name
            try:
                for action in layout.add(step):
                    where = f"{step.name} {action.piece}".rstrip()
                    tasks.append(action)
                    if isinstance(action, Run) and isinstance(step, Step):
                        _check_values(step, action)
            except FarmError as error:
                raise FarmError(f"{self._path}, step {where}: {str(error).rstrip('.')}.") from None
        return tasks

    def _forecast(self, farm: tuple[State, Store] | None) -> Forecast:
        """Raise FarmError if a change may have gone unseen."""
        forecast = Forecast(self._plan, self._request, self._env, farm)
        if not (self._request.keep or self._request.again):
            accepted = 0.0
            if farm:
                here = farm[1].farm.place(self._path).key
                jobs = (job for job in list(farm[0].jobs.values()) if job.spec.keep)
                own = (job for job in jobs if job.spec.path and job.spec.path.key == here)
                accepted = max((job.opened_time for job in own), default=0.0)
            forecast.refuse_if_in_doubt(accepted)
        return forecast

    def _outline(self) -> list[str]:
        lines = []
        for step in self._plan.steps:
            lines.append(f"{step.name}: {step.command}")
            for name, source in step.inputs.items():
                each = "each piece of " if name in step.each else ""
                by = ", ".join(axis for axis in source.matched if not (each or is_unnamed(axis)))
                lines.append(f"  {name} = {each}{self._describe(source)}{by and f', by {by}'}")
            lines += (f"  {name} = {shlex.quote(text)}" for name, text in step.params.items())
        for copy in self._plan.outputs.values():
            lines.append(f"{copy.name} = {' and '.join(map(self._describe, copy.inputs.values()))}")
        return lines

    def _announce(self, connection: Connection, job: JobState, how: str = "") -> None:
        name, steps = escape_controls(job.spec.name), plural(len(self._plan.steps), "step")
        connection.say(f"Job {job.number} ({name}): a workflow of {steps}{how}.")

    def _describe(self, source: Source) -> str:
        if source.step != GIVEN:
            return f"{source.step}.{source.name}" + f"/{source.split}" * (source.split not in "*")
        return shlex.join(file.path for file in self._plan.given[source.name].whole)

    def _results(self, farm: FarmFolder) -> ResultsFolder:
        return ResultsFolder(farm, os.path.abspath(self._folder), self._name + SUFFIX)

    def _spec(self, farm: FarmFolder, forecast: Forecast, *, is_attached: bool) -> JobSpec:
        """Describe the job. In a farm with a key, this also fixes the files that it may run."""
        if farm.key_file:
            self._plan = self._plan._replace(steps=with_digests(self._plan, forecast.products))
        request, plan = self._request, self._plan._replace(path=self._name, missing=None)
        name, depends = request.name or self._name, tuple(request.depends)
        return JobSpec(
            name=name,
            source="graph",
            action="graph",
            cwd=farm.place(os.path.abspath(self._folder)),
            path=farm.place(self._plan.path),
            prefix=self._name,
            env=self._env,
            params=self._params,
            setup=setup_line(request.setup, self._folder, has_key=bool(farm.key_file)),
            options=request.options,
            again=request.again,
            keep=request.keep,
            depends=depends,
            attached=is_attached,
            waits_for_slaves=not is_attached,
            signature=stamp_of(
                (plan, name, request.options, self._env, request.keep, depends, request.setup)
            ),
        )

    def _may_adopt(self, connection: Connection, spec: JobSpec, job: JobState) -> bool:
        is_same = job.spec.signature == spec.signature and not spec.again
        is_live = is_same and bool(job.tasks.unfinished)
        if not (is_live and self._results(connection.folder).belongs_to(job.token)):
            return False
        return spec.keep or is_up_to_date(connection, job, self._plan)

    def _begin_later(self, connection: Connection, mode: Mode) -> JobState:
        """Open a job with no tasks. If this client does not stay, the master's process plans it."""
        state = connection.session.state
        forecast = Forecast(self._plan, self._request, self._env, None)
        spec = self._spec(connection.folder, forecast, is_attached=mode == "run")
        connection.ask(Submit(structs.replace(spec, later=Listing())), Listed())
        job = connection.session.job
        assert job is not None
        for other in unfinished_jobs(connection, spec, job.number):
            if other.awaits_start and other.number not in job.after:
                connection.ask(Control("cancel", other.number))
        earlier = first_few([f"job {number}" for number in job.after], _JOBS_NAMED)
        self._announce(connection, job, f". Its inputs are listed and checked after {earlier}")
        if mode == "run":
            connection.wait(lambda: state.is_due_to_start(job) or state.has_ended(job))
            if state.is_due_to_start(job):
                self.start_late(connection, job, mode)
        return job

    def _open_job(
        self, connection: Connection, spec: JobSpec, mode: Mode, forecast: Forecast | None
    ) -> JobState:
        """Return a new job with all its tasks, or the same one from a client that was quicker."""
        # The job is opened first. That settles which of two clients goes on, and it keeps an
        # earlier job's master from sending the slaves home when that job stops.
        try:
            connection.ask(Submit(spec))
            job = connection.session.job
            assert job is not None
            earlier = stop_earlier_jobs(
                connection, job, mode, partial(self._may_adopt, connection, spec)
            )
            if earlier is None:
                self._list_tasks(connection, job, forecast)
                return job
        except BaseException:
            connection.session.send(Control("cancel"), Listed(), Control("forget"))
            raise
        connection.ask(Listed(), Control("forget"))
        return earlier

    def _list_tasks(self, connection: Connection, job: JobState, forecast: Forecast | None) -> None:
        session, results = connection.session, self._results(connection.folder)
        forecast = forecast or self._forecast((session.state, session.store))
        try:
            results.begin_job(job.token, forecast.notes)
            Copies(results, job.token).withdraw_all([*self._plan.outputs])
        except OSError as error:
            raise FarmError(
                f"Cannot write in {self._plan.path}{SUFFIX}: {error.strerror}. "
                "Keep the workflow in a folder where you can make that one."
            ) from None
        connection.ask(self._batch(connection.folder), Listed())
        self._announce(connection, job)
        if (reasons := forecast.count_reasons()) and not (forecast.is_first_run or job.spec.again):
            line = f"{plural(reasons.total(), 'task')} to run: {counted_reasons(reasons)}."
            if more := sum(each.runs for each in forecast.verdicts) - reasons.total():
                line += f" Up to {more:,} more, if what they read changes."
            connection.say(line)

    def _batch(self, farm: FarmFolder) -> Batch:
        """Put all the tasks in one batch, so that no client can adopt half a workflow."""
        given = (file for files in self._plan.given.values() for file in files.whole)
        folders = {os.path.dirname(file.path) for file in given}
        folders.update(step.folder for step in self._plan.steps)
        mounted = {folder: farm.place(folder) for folder in filter(os.path.isabs, folders)}
        paths = Paths(self._name + SUFFIX, mounted)
        inputs, links = encode_tasks(self._lay_out(), paths, self._request.options.demand)
        return Batch(inputs, links=links)


def _check_values(step: Step, action: Run) -> None:
    """Raise FarmError if a value does not fit where the command or an output's name has it."""
    if action.values or step.params:
        unknown = StampedPath("file", "")
        inputs = {
            name: {
                piece: f if isinstance(f, StampedPath) else unknown for piece, f in files.items()
            }
            for name, files in action.arguments.items()
        }
        work = Work(step, action.piece, inputs, {}, os.path.abspath, values=action.values)
        filled(step.command, work.arguments() | {name: [name] for name in work.outputs})
