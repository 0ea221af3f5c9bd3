"""Each task of a graph carries its own command, and this runner runs it."""

import os
from functools import cached_property

from fsdispatch.commands.programs import verify_programs
from fsdispatch.commands.shell import Invocation, line_invocation
from fsdispatch.commands.task_command import TaskCommand
from fsdispatch.commands.words import words_of_arguments
from fsdispatch.errors import FarmError
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.locate import open_farm
from fsdispatch.share.packs import JobFiles
from fsdispatch.slot.chunk_run import ChunkRun
from fsdispatch.slot.commands import ProcessRunner
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.slot.steps import StepResults, run_step_task


class GraphRunner(ProcessRunner):
    @cached_property
    def farm(self) -> FarmFolder:
        try:
            return open_farm(self.setup.farm, self.setup.key_file)
        except FarmError as error:
            raise CannotStart(str(error)) from None

    @cached_property
    def _step_results(self) -> StepResults:
        return StepResults(self.farm, JobFiles(self.farm, self.setup.token, self.setup.spec))

    def run(self, run: ChunkRun) -> None:
        _, raw, _, _, programs = run.chunk.items[run.position]
        task = TaskCommand.decode(raw)
        self.prepare(run, task.setup or self.setup.spec.setup)
        if run.chunk.values.get(run.task):  # Its prerequisites may have run on other machines.
            self.recorder.folders.refresh_all(is_deep=not task.step)
        if task.timeout_seconds is not None:
            run.timeout_seconds = task.timeout_seconds
        if task.step:
            run_step_task(self, run, task.step, self._step_results)
            return
        self.enter(self.farm.find(task.folder) if task.folder else self.setup.cwd)
        if isinstance(task.command, bytes):
            invocation = line_invocation(line := os.fsdecode(task.command))
            words = self.words_of(line, invocation)
        else:
            invocation = Invocation(list(map(os.fsdecode, task.command)), {}, None)
            words = words_of_arguments(invocation.argv)
        self.begin_record(run, words)
        if self.setup.key_file:
            verify_programs(programs)
        run.finish(self.execute(run, invocation))
