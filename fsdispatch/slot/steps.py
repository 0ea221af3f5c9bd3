"""Runs the tasks of a workflow: its steps, the copies of its outputs, and their expansions."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from tempfile import TemporaryDirectory

from fsdispatch.commands.changes import Present
from fsdispatch.commands.programs import verify_programs
from fsdispatch.commands.shell import Invocation
from fsdispatch.commands.strict_shell import noted_failures, strict
from fsdispatch.core.messages import Effect, Value
from fsdispatch.core.spec import Location
from fsdispatch.errors import FarmError
from fsdispatch.share import codec
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Frame, JobFiles
from fsdispatch.share.retry import retry
from fsdispatch.slot.chunk_run import ChunkRun, describe_exit
from fsdispatch.slot.commands import CANNOT_EXECUTE, ProcessRunner
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.steps.batch import encode_tasks
from fsdispatch.steps.cache import Kept, StepCache
from fsdispatch.steps.copies import Copies
from fsdispatch.steps.judge import Judge, Notes
from fsdispatch.steps.layout import expand, resolved
from fsdispatch.steps.placeholders import filled, redirections
from fsdispatch.steps.results_folder import ResultsFolder
from fsdispatch.steps.tasks import Copy, Expand, Paths, Run, StepResult, StepTask
from fsdispatch.steps.work import Work
from fsdispatch.system.arguments import ONE_ARGUMENT_BYTES, arguments_size, room_for_arguments

_FRAMES_KEPT = 8
_TOO_MANY_PATHS = (
    "its paths are more than this system allows one command. "
    "Pipe them in, as in printf '%s\\0' {parts} | xargs -0 cat, or make fewer pieces"
)


class _ProgramFailed(Exception):
    def __init__(self, exit_code: int, reason: str = "") -> None:
        self.exit_code, self.reason = exit_code, reason


class StepResults:
    """Reads what the earlier tasks of a job returned, and keeps the latest for the next task."""

    def __init__(self, farm: FarmFolder, files: JobFiles) -> None:
        self.farm = farm
        self.notes: Notes | None = None  # The first step reads them.
        self._files = files
        self._frame = lru_cache(_FRAMES_KEPT)(self._read_frame)
        self._result = lru_cache(_FRAMES_KEPT)(self._read_result)

    def read(
        self, values: dict[str, Value], sleep: Callable[[float], object]
    ) -> dict[str, StepResult]:
        """Return each promise's result. A join's many values are read one frame after another."""
        ordered = sorted(values.items(), key=lambda pair: (pair[1].at.file, pair[1].at.offset))
        try:
            return {
                promise: retry(self.farm, partial(self._result, value), sleep)
                for promise, value in ordered
            }
        except OSError as error:
            raise CannotStart(f"cannot use {error.filename}: {error.strerror}") from None

    def _read_frame(self, at: Location) -> Frame:
        return Frame(self._files.read_frame(at))

    def _read_result(self, value: Value) -> StepResult:
        stored = self._frame(value.at).outcome(value.task).value
        result: StepResult = codec.decode(stored, StepResult)
        return result


def run_step_task(runner: ProcessRunner, run: ChunkRun, raw: bytes, earlier: StepResults) -> None:
    """Run the chunk's current task, whose `TaskCommand.step` is `raw`, and finish it."""
    task: StepTask = codec.decode(raw, StepTask)
    needed = earlier.read(run.chunk.values.get(run.task, {}), partial(run.wait, ()))
    try:
        if isinstance(task.action, Expand):
            result = _expand(run, task.action, task.paths, needed)
        else:
            result = _StepRun(runner, run, earlier, task.paths).perform(task.action, needed)
    except _ProgramFailed as failure:
        run.finish(failure.exit_code, failure.reason)
    except BrokenPipeError:  # The slave has gone.
        raise
    except OSError as error:
        run.finish(None, str(error))
    else:
        run.finish(value=codec.encode_text(result))


def _expand(
    run: ChunkRun, action: Expand, paths: Paths, needed: dict[str, StepResult]
) -> StepResult:
    actions, pieces = expand(action, needed)
    inputs, links = encode_tasks(actions, paths, run.setup.spec.options.demand)
    effect = Effect(run.task, links)
    if actions[0].piece == action.piece:  # Later steps wait for this task, so its child answers.
        effect.forward = links[0].promise = f"{links[0].promise}//{run.task}"
    run.add_effect(effect, inputs)
    return StepResult(pieces=pieces)


class _StepRun:
    """One attempt at a step or a copy, with the workflow's files as this machine mounts them."""

    def __init__(
        self, runner: ProcessRunner, run: ChunkRun, earlier: StepResults, paths: Paths
    ) -> None:
        farm = earlier.farm
        self._earlier = earlier
        self._runner = runner
        self._run = run
        self._setup = run.setup
        self._paths = paths
        self._mounted = {folder: farm.find(path) for folder, path in paths.mounted.items()}
        self._results = ResultsFolder(farm, run.setup.cwd, paths.results, partial(run.wait, (), 0))

    def perform(self, action: Run, needed: dict[str, StepResult]) -> StepResult:
        step, inputs = action.step, resolved(action.arguments, needed)
        if not isinstance(step, Copy):
            spec = self._setup.spec
            return self._run_step(
                Work(
                    step, action.piece, inputs, spec.env, self._path, spec.setup.line, action.values
                )
            )
        self._runner.enter(self._setup.cwd)
        self._run.timeout_seconds = None  # The limit is for the user's programs.
        paths = [self._path(file.path) for files in inputs.values() for file in files.values()]
        folder = f"{step.file}/{action.piece}"
        folder = folder.rpartition("/")[0] if step.is_named else folder
        places = [f"{folder}/{os.path.basename(p)}" for p in paths] if step.axes else [step.file]
        Copies(self._results, self._setup.token).add(dict(zip(places, paths, strict=True)))
        return StepResult()

    def _path(self, path: str) -> str:
        if self._mounted and (folder := self._paths.mounted_folder_of(path)):
            return os.path.join(self._mounted[folder], os.path.relpath(path, folder))
        return os.path.join(self._setup.cwd, path)

    def _run_step(self, work: Work) -> StepResult:
        run, setup, recorder, step = self._run, self._setup, self._runner.recorder, work.step
        self._runner.enter(self._path(step.folder))
        self._runner.env["PWD"] = os.getcwd()
        cache = StepCache(self._results, work)
        found = (
            None
            if setup.spec.again or cache.is_empty
            else cache.find(self._judge(), keep=setup.spec.keep)
        )
        if isinstance(found, Kept):
            line = f"Kept from an earlier run: {self._results.name}/{found.attempt}\n"
            run.output("out", os.fsencode(line))
            recorder.store(run.update.results, found.origin, [run.task])
            return StepResult(found.outputs, is_kept=True, attempt=found.attempt)
        self._runner.begin_record(run, work.words(self._results.path(), self._runner.env))
        if setup.key_file:
            verify_programs(step.programs)
        with cache.new_attempt(setup.token, run.chunk.earlier.get(run.task, 0) + 1) as attempt:
            with self._arguments(work) as arguments:
                self._make_outputs(work, arguments, self._results.path(attempt))
            run.timeout_seconds = None  # The limit is for the user's programs.
            origin = recorder.end()
            outputs = cache.commit(setup.token, attempt, origin)
            recorder.store(run.update.results, origin, [run.task])
            return StepResult(outputs, attempt=attempt)

    def _judge(self) -> Judge:
        earlier, setup = self._earlier, self._setup
        earlier.notes = earlier.notes or self._results.notes(setup.token)
        present = Present(setup.cwd, self._runner.recorder.environment)
        return Judge(present, earlier.notes, setup.spec.depends)

    @contextmanager
    def _arguments(self, work: Work) -> Iterator[dict[str, list[str]]]:
        """Yield the arguments. Files that belong together but lie apart are linked side by side."""
        arguments = work.arguments()
        if not work.step.beside:
            yield arguments
            return
        with TemporaryDirectory(dir=self._runner.slot_context.scratch) as links:
            for name, main in (
                {main: main for main in work.step.beside.values()} | work.step.beside
            ).items():
                for at, piece in enumerate(work.inputs[name]):
                    path = arguments[name][at]
                    os.makedirs(folder := os.path.join(links, main, piece), exist_ok=True)
                    arguments[name][at] = os.path.join(folder, os.path.basename(path))
                    os.symlink(path, arguments[name][at])
            yield arguments

    def _make_outputs(self, work: Work, values: dict[str, list[str]], folder: str) -> None:
        for name, file in work.outputs.items():
            values[name] = [os.path.join(folder, file.rstrip("/"))]
            if file.endswith("/"):
                os.mkdir(values[name][0])
        with self._redirected(work, values) as (invocation, line):
            self._execute(invocation, line)
        for name, file in work.outputs.items():
            is_folder, last_line = file.endswith("/"), self._run.last_error_line
            if not (os.path.isdir if is_folder else os.path.isfile)(values[name][0]):
                lack = f"it did not make the {'folder' if is_folder else 'file'} {{{name}}}"
                raise FarmError(f"{lack}: {last_line}" if last_line else lack)

    @contextmanager
    def _redirected(
        self, work: Work, values: dict[str, list[str]]
    ) -> Iterator[tuple[Invocation, str]]:
        """Yield the invocation, with the step's line if no shell is there to name a failure.

        A shell takes longer to start than a short program does, so none starts only to open files.
        """
        runner, command = self._runner, work.step.command
        program, source, target = redirections(command)
        invocation = filled(program, values)
        is_plain = target in work.outputs and not work.outputs[target].endswith("/")
        is_plain &= invocation.program == invocation.argv[0] and not invocation.env
        if not is_plain or (
            source and not (source in work.inputs and os.path.isfile(values[source][0]))
        ):
            yield filled(command, values) if target else invocation, ""
            return
        with (
            open(values[source][0] if source else os.devnull, "rb", 0) as stdin,
            open(values[target][0], "wb", 0) as stdout,
        ):
            runner.stdin, runner.stdout = stdin.fileno(), stdout.fileno()
            try:
                yield invocation, command
            finally:
                runner.stdin = runner.stdout = None

    def _execute(self, invocation: Invocation, line: str) -> None:
        runner, scratch = self._runner, self._runner.slot_context.scratch
        size = arguments_size(invocation.argv, invocation.env.values())
        for name, paths in invocation.arrays.items():
            size += arguments_size(paths) * invocation.argv[-1].count(f"{name}[")
        checked = strict(invocation, scratch)
        with room_for_arguments(size) as limit:
            exit_code = runner.execute(self._run, checked)
        if exit_code == CANNOT_EXECUTE and (
            size + arguments_size(*runner.env.items()) > limit
            or arguments_size(checked.argv[-1:]) > ONE_ARGUMENT_BYTES
        ):
            raise _ProgramFailed(exit_code, _TOO_MANY_PATHS)
        failures = noted_failures(invocation, scratch)
        if exit_code or failures:
            exit_code = exit_code or failures[0][0]
            command = next((text for code, text in failures if code == exit_code), line)
            is_unexplained = command and not self._run.last_error_line
            reason = f"{describe_exit(exit_code, '')} from `{command}`" if is_unexplained else ""
            raise _ProgramFailed(exit_code, "" if command.startswith("exit ") else reason)
