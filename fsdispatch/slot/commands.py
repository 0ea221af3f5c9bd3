"""Runs each shell line or filled-in template as a process of its own."""

import os
import re
import time
from functools import cache

from fsdispatch.commands.declared import Declared
from fsdispatch.commands.programs import verify_programs
from fsdispatch.commands.shell import Invocation, line_invocation
from fsdispatch.commands.words import Words, words_of_arguments, words_of_line
from fsdispatch.errors import FarmError
from fsdispatch.share.checkpoints import CHECKPOINT_VARIABLE
from fsdispatch.share.mount import leaves_mount
from fsdispatch.slot import temporary
from fsdispatch.slot.chunk_run import ChunkRun, Interrupted
from fsdispatch.slot.leftovers import Leftovers
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.recorder import Recorder
from fsdispatch.slot.runner import (
    EXIT_POLL_SECONDS,
    Outputs,
    Runner,
    SlotContext,
    allow_for_shutdown,
)
from fsdispatch.slot.spawn import CannotStart, start_program
from fsdispatch.system import processes
from fsdispatch.system.files import mount_point
from fsdispatch.system.processes import Child

CANNOT_EXECUTE = 126
MAY_HAVE_SAVED_SECONDS = 1.0  # A shorter task is not worth a look for a checkpoint.
_CLIMBING_WORD = re.compile(r"(?<![^\s=<>'\"])(?:[\w.-]+/)*\.\./[\w./-]*")
_CHANGES_FOLDER = re.compile(r"\b(cd|pushd)\b")
_mount_point = cache(mount_point)


class ProcessRunner(Runner):
    """The base of every runner that starts a program for each task."""

    def __init__(self, slot_context: SlotContext, setup: Setup, gpus: tuple[str, ...]) -> None:
        super().__init__(slot_context, setup, gpus)
        self.recorder = Recorder(slot_context.watch, setup)
        self._declared = Declared(setup.spec)
        self._creates: list[str] = []
        self._outputs = Outputs()
        self.stdin: int | None = None
        self.stdout: int | None = None

    def close(self) -> None:
        self._outputs.close()

    def begin_record(self, run: ChunkRun, words: Words) -> None:
        """Start the record of the current task, in the folder that was entered last."""
        run.recording = self.recorder
        if self.prepared:
            self.prepared.amend(words, self.env["PWD"])
        self.recorder.begin(self.env["PWD"], words)
        if self._declared:
            _, raw, number, *_ = run.chunk.items[run.position]
            depends, self._creates = self._declared.filled(self.values_of(raw), number)
            self.recorder.declare(depends, self._creates)
        run.started = time.monotonic()  # Our own work does not count toward --timeout.

    def words_of(self, line: str, invocation: Invocation) -> Words:
        if _is_direct(invocation):
            return words_of_arguments(invocation.argv)
        return words_of_line(line, self.env)

    def finish(self, run: ChunkRun, exit_code: int) -> None:
        """End the current task, which fails if it has not made what `--creates` names."""
        paths = (path for path in self._creates if not exit_code)
        lack = next((p for p in paths if not os.path.exists(os.path.join(self.setup.cwd, p))), "")
        run.finish(exit_code, lack and f"it did not make {lack}, which --creates names")

    def execute(self, run: ChunkRun, invocation: Invocation) -> int:
        """Run one process, and all that it starts, to the end. Raises Interrupted."""
        outputs, spared = self._outputs, self.slot_context.long_lived
        processes.take_usage()  # Whatever has ended so far was no part of this task.
        child = self._start(run, invocation)
        if child is None:
            return CANNOT_EXECUTE
        run.streams = outputs.streams
        try:
            fds = [*outputs.streams] if child.exit_fd is None else [*outputs.streams, child.exit_fd]
            exit_code = None
            while exit_code is None:
                pause = None
                if child.exit_fd is None:
                    pause = max(EXIT_POLL_SECONDS / 2, (time.monotonic() - run.started) / 20)
                outputs.pump(run, run.wait(fds, pause))
                exit_code = child.poll()
            outputs.await_leftovers(run, Leftovers(child, spared))
            self.conclude(run, exit_code)
            return exit_code
        except Interrupted:
            child.kill(spared)
            raise
        finally:
            outputs.drain(run)
            run.meter.add(*processes.take_usage())
            self.slot_context.temporary.task_ended()

    def task_variables(self, run: ChunkRun) -> dict[str, str]:
        """Return the variables that differ from one attempt to the next."""
        variables = {
            "FSDISPATCH_TASK": f"{self.setup.job}.{run.task + 1}",
            "FSDISPATCH_ATTEMPT": str(run.chunk.earlier.get(run.task, 0) + 1),
            CHECKPOINT_VARIABLE: run.checkpoint,
        }
        for name in temporary.VARIABLES:
            if name not in self.setup.spec.env:
                variables[name] = self.slot_context.temporary.path()
        return variables

    def conclude(self, run: ChunkRun, exit_code: int) -> None:
        """Follow up the end of all the task's processes. Raises Interrupted."""
        allow_for_shutdown(run, exit_code)
        if exit_code:
            return
        has_resumed = run.chunk.earlier.get(run.task, 0) > run.chunk.restarts.get(run.task, 0)
        if has_resumed or time.monotonic() - run.started > MAY_HAVE_SAVED_SECONDS:
            run.remove_checkpoint()

    def _start(self, run: ChunkRun, invocation: Invocation) -> Child | None:
        argv = invocation.argv
        if invocation.program and invocation.program != argv[0]:
            self.find_program(invocation.program)
        program = self.find_program(argv[0])
        env = {**self.env, **self.task_variables(run), **invocation.env}
        out, err = self._outputs.writers
        try:
            return start_program(program, argv, env, (self.stdin, self.stdout or out, err))
        except ValueError as error:
            run.output("err", os.fsencode(f"cannot start {argv[0][:80]}: {error}\n"))
            return None


class CommandRunner(ProcessRunner):
    def __init__(self, slot_context: SlotContext, setup: Setup, gpus: tuple[str, ...]) -> None:
        super().__init__(slot_context, setup, gpus)
        spec = setup.spec
        self._template = None
        if spec.action == "command":
            from fsdispatch.commands.placeholders import Columns
            from fsdispatch.commands.template import Template

            try:
                self._template = Template(spec.command, Columns(spec.columns, spec.width))
            except FarmError as error:  # It passed when submitted, so another system can run it.
                self.close()
                raise CannotStart(str(error)) from None

    def run(self, run: ChunkRun) -> None:
        self.enter(self.setup.cwd)
        while run.has_more:
            _, raw, number, _, programs = run.chunk.items[run.position]
            values = self.values_of(raw)
            if self.setup.cwd != self.setup.spec.cwd.absolute:
                self._refuse_paths_off_the_share(values)
            if self._template:
                invocation = self._template.fill(values, number, self.slot_context.slot)
                line = "" if _is_direct(invocation) else self._template.preview(values, number)
            else:
                invocation = line_invocation(line := " ".join(values))
            words = self.words_of(line, invocation)
            if self._template:  # An input counts even if the command takes only a part of its name.
                words.plain += (value for value in values if value not in words.plain)
            self.begin_record(run, words)
            if self.setup.key_file:
                verify_programs(programs)
            self.finish(run, self.execute(run, invocation))

    def _refuse_paths_off_the_share(self, values: list[str]) -> None:
        """The share has another mount point here, so what lies beside it is not the same."""
        cwd, line = self.setup.cwd, self.setup.spec.command or values[0]
        words = [] if _CHANGES_FOLDER.search(line) else _CLIMBING_WORD.findall(line)
        for path in [*words, *values] if self._template else words:
            if leaves_mount(cwd, path, _mount_point(cwd)):
                raise CannotStart(
                    f"{path} lies outside the share, which this machine has mounted elsewhere. "
                    "Move it onto the share, or give a full path that holds on every machine"
                )


def _is_direct(invocation: Invocation) -> bool:
    """Say whether the program starts with no shell, so that its arguments are all its words."""
    return invocation.program == invocation.argv[0] and invocation.argv[1:2] != ["-c"]
