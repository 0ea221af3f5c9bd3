"""Starts a workflow's job, or joins the one that already runs it, and reports its outputs."""

import os
import shlex

from fsdispatch.client.connection import Connection
from fsdispatch.client.job_run import Mode
from fsdispatch.client.results import rows
from fsdispatch.commands.programs import setup_line
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Batch, Control, Listed, Submit
from fsdispatch.core.spec import JobSpec
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest, parse_environment
from fsdispatch.share import codec
from fsdispatch.share.farm import FarmFolder
from fsdispatch.steps.copies import Copies
from fsdispatch.steps.file_sets import stamp_of
from fsdispatch.steps.layout import encode_tasks, lay_out
from fsdispatch.steps.results_folder import SUFFIX, ResultsFolder
from fsdispatch.steps.tasks import GIVEN, Copy, Expand, Paths, Run, Source, Step, StepResult
from fsdispatch.views.text import escape_controls, plural
from fsdispatch.workflows.plan import read_plan

_IN_THE_FILE = "Its inputs and commands are in the file."
_NOT_FOR_WORKFLOWS = {
    **dict.fromkeys(["array", "table", "table_has", "globs", "recursive", "null"], _IN_THE_FILE),
    **dict.fromkeys(["command", "filter", "interpreter", "preload"], _IN_THE_FILE),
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
                option = "glob" if name == "globs" else name.replace("_", "-")
                raise FarmError(f"--{option} does not go with a workflow, so leave it out. {why}")
        self._plan = plan = read_plan(path)
        self._request = request
        self._env = parse_environment(request.env)
        self._folder, self._name = os.path.split(path)
        self._tasks: list[Run | Expand] = []
        known = {GIVEN: StepResult(plan.given)}
        steps: list[Step | Copy] = [*plan.steps, *(Copy(*each) for each in plan.outputs.items())]
        for step in steps:
            try:
                self._tasks += lay_out(step, known)
            except FarmError as error:
                raise FarmError(f"{path}, step {step.name}: {error}.") from None

    def preview(self) -> list[str]:
        """Return lines that list the steps, and where their inputs come from."""
        lines = []
        for step in self._plan.steps:
            lines.append(f"{step.name}: {step.command}")
            for name, source in step.inputs.items():
                each = "each piece of " if name in step.each else ""
                lines.append(f"  {name} = {each}{self._describe(source)}")
        outputs = self._plan.outputs.items()
        return lines + [f"output {name} = {self._describe(source)}" for name, source in outputs]

    def begin(self, connection: Connection, mode: Mode) -> JobState:
        """Submit the workflow, or adopt the job that runs it already, and say which."""
        spec = self._spec(connection.folder, is_attached=mode == "run")
        connection.ask(Control("attach"))  # The answer comes after those to earlier clients.
        job = _unfinished_job(connection, spec)
        if not (job and self._may_adopt(connection, job, spec)):
            job = self._open_job(connection, spec, mode)
        how = ""
        if job is not connection.session.job:
            with connection.session.changed:
                failed = job.tasks.find(FAILED, CANCELLED)
            connection.ask(
                Control("attach", job.number), Control("retry", job.number, failed), Listed()
            )
            how = ", taken up where it stands"
        name, steps = escape_controls(job.spec.name), plural(len(self._plan.steps), "step")
        connection.say(f"Job {job.number} ({name}): a workflow of {steps}{how}.")
        return job

    def conclude(self, connection: Connection, job: JobState) -> list[str]:
        """Tidy up after the job, say what it kept and moved, and return its outputs' paths."""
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

    def _describe(self, source: Source) -> str:
        if source.step != GIVEN:
            return f"{source.step}.{source.name}"
        return shlex.join(file.path for file in self._plan.given[source.name].whole)

    def _results(self, farm: FarmFolder) -> ResultsFolder:
        return ResultsFolder(farm, os.path.abspath(self._folder), self._name + SUFFIX)

    def _spec(self, farm: FarmFolder, *, is_attached: bool) -> JobSpec:
        request, plan = self._request, self._plan._replace(path=self._name)
        return JobSpec(
            name=request.name or self._name,
            source="graph",
            action="graph",
            cwd=farm.place(os.path.abspath(self._folder)),
            path=farm.place(self._plan.path),
            env=self._env,
            setup=setup_line(request.setup, self._folder, has_key=bool(farm.key_file)),
            options=request.options,
            again=request.again,
            keep=request.keep,
            depends=tuple(request.depends),
            attached=is_attached,
            waits_for_slaves=not is_attached,
            signature=stamp_of((plan, request.name, request.options, self._env, request.setup)),
        )

    def _may_adopt(self, connection: Connection, job: JobState, spec: JobSpec) -> bool:
        is_same = job.spec.signature == spec.signature and not spec.again
        is_live = is_same and bool(job.tasks.unfinished)
        return is_live and self._results(connection.folder).belongs_to(job.token)

    def _open_job(self, connection: Connection, spec: JobSpec, mode: Mode) -> JobState:
        """Return a new job with all its tasks, or the same one from a client that was quicker."""
        # The job is opened first. That settles which of two clients goes on, and it keeps an
        # earlier job's master from sending the slaves home when that job stops.
        try:
            connection.ask(Submit(spec))
            job = connection.session.job
            assert job is not None
            earlier = self._stop_earlier_jobs(connection, job, mode)
            if earlier is None:
                self._prepare_results(connection.folder, job)
                connection.ask(self._batch(connection.folder), Listed())
                return job
        except BaseException:
            connection.session.send(Control("cancel"), Listed(), Control("forget"))
            raise
        connection.ask(Listed(), Control("forget"))
        return earlier

    def _stop_earlier_jobs(
        self, connection: Connection, job: JobState, mode: Mode
    ) -> JobState | None:
        """Cancel this workflow's earlier jobs. If one of them can be adopted, return it instead."""
        session = connection.session
        while earlier := _unfinished_job(connection, job.spec, before=job.number):
            connection.wait(lambda: earlier.complete or not session.state.is_listing(earlier))
            if self._may_adopt(connection, earlier, job.spec):
                return earlier
            if earlier.running and not job.spec.again:
                self._await_running_tasks(connection, earlier, mode)
            connection.ask(Control("cancel", earlier.number))
        return None

    def _await_running_tasks(self, connection: Connection, earlier: JobState, mode: Mode) -> None:
        cancel = f"`fsdispatch cancel {earlier.number}`"
        if mode == "submit":
            raise FarmError(
                f"Job {earlier.number} is running another version of "
                f"{escape_controls(self._plan.path)}. Let it end, or stop it with {cancel}."
            )
        connection.say(
            f"Job {earlier.number} has another version of this workflow. Waiting for its running "
            f"tasks, whose results may still be good; {cancel} stops them."
        )
        connection.ask(Control("interrupt", earlier.number))
        connection.wait(lambda: not earlier.running)

    def _prepare_results(self, farm: FarmFolder, job: JobState) -> None:
        results = self._results(farm)
        try:
            results.begin_job(job.token)
            Copies(results, job.token).withdraw_all([*self._plan.outputs])
        except OSError as error:
            raise FarmError(
                f"Cannot write in {self._plan.path}{SUFFIX}: {error.strerror}. "
                "Keep the workflow in a folder where you can make that one."
            ) from None

    def _batch(self, farm: FarmFolder) -> Batch:
        """Put all the tasks in one batch, so that no client can adopt half a workflow."""
        given = (file for files in self._plan.given.values() for file in files.whole)
        folders = {os.path.dirname(file.path) for file in given}
        folders.update(step.folder for step in self._plan.steps)
        mounted = {folder: farm.place(folder) for folder in filter(os.path.isabs, folders)}
        inputs, links = encode_tasks(self._tasks, Paths(self._name + SUFFIX, mounted))
        return Batch(inputs, links=links)


def _unfinished_job(
    connection: Connection, spec: JobSpec, before: float = float("inf")
) -> JobState | None:
    """Return a job of the same workflow file that has not ended, in whatever version."""
    state = connection.session.state
    with connection.session.changed:
        for job in state.active.values():
            is_live = job.tasks.unfinished or (state.is_listing(job) and not job.cancelled)
            is_same_file = job.spec.is_workflow and _location(job.spec) == _location(spec)
            if job.number < before and is_live and is_same_file:
                return job
    return None


def _location(spec: JobSpec) -> tuple[str, str | None]:
    return spec.cwd.key, spec.path.key if spec.path else None
