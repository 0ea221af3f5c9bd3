"""Runs each script file in its own folder."""

import os
from functools import cached_property
from io import FileIO

from fsdispatch.commands import scripts
from fsdispatch.commands.environment import PYTHON
from fsdispatch.commands.programs import altered
from fsdispatch.commands.shell import Invocation
from fsdispatch.commands.stamps import content_stamp, pieces_of
from fsdispatch.commands.words import words_of_arguments
from fsdispatch.slot.chunk_run import ChunkRun, Interrupted
from fsdispatch.slot.commands import ProcessRunner
from fsdispatch.slot.leftovers import Leftovers
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.runner import SlotContext, WorkerProcess
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system import files, processes

# This runs a private copy of a Python script as if it were the original.
_PYTHON_LOADER = (
    "import sys, os; __file__ = sys.argv[0] = sys.argv.pop(); "
    "sys.path[0] = os.path.dirname(__file__); "
    "exec(compile(open(sys.argv.pop(), 'rb').read(), __file__, 'exec'))"
)
_PRELOADER = os.path.join(os.path.dirname(__file__), "preload.py")
_HEAD_BYTES = 1 << 20  # A longer script is held in memory only if it must be.


class ScriptRunner(ProcessRunner):
    def __init__(self, slot_context: SlotContext, setup: Setup, gpus: tuple[str, ...]) -> None:
        super().__init__(slot_context, setup, gpus)
        self._preloader: WorkerProcess | None = None

    @cached_property
    def _python(self) -> str:
        return scripts.default_python(self.env)  # A setup may have activated an environment.

    def run(self, run: ChunkRun) -> None:
        _, raw, _, submitted, _ = run.chunk.items[run.position]
        path = os.path.join(self.setup.source, os.fsdecode(raw))
        folder, name = os.path.split(path)
        self.enter(folder)
        self.begin_record(run, words_of_arguments([os.path.join(os.curdir, name)]))
        try:
            command, content, stamp = self._read(path)
        except OSError as error:
            raise CannotStart(f"cannot read {path}: {error.strerror}") from None
        if self.setup.key_file and stamp != submitted:
            raise altered(name)
        if command[0] == self._python:
            self.recorder.add_program(PYTHON)
        self.recorder.add(words_of_arguments(command[command[0] == self._python :]))
        if self._is_preloaded(command):
            exit_code = self._fork_from_preloader(run, path, content)
        else:
            argv = self._arguments(command, path, content)
            exit_code = self.execute(run, Invocation(argv, {}, None))
        self.finish(run, exit_code)

    def close(self) -> None:
        super().close()
        self._stop_preloader()

    def _read(self, path: str) -> tuple[list[str], bytes, str]:
        """Return the interpreter, content and stamp. A script run in place gives only its start."""
        name = os.path.basename(path)
        with _open(path) as file:
            content = files.read_up_to(file.fileno(), _HEAD_BYTES)
            interpreter = self.setup.spec.command or None
            command = scripts.script_command(name, content, interpreter, self._python)
            if len(content) == _HEAD_BYTES and (
                self.setup.key_file
                or self._is_preloaded(command)
                or scripts.cleaned(name, content, command) is not None
            ):
                content += files.read_up_to(file.fileno())
            return command, content, content_stamp(content, pieces_of(file.fileno()))

    def _arguments(self, command: list[str], path: str, content: bytes) -> list[str]:
        name = os.path.basename(path)
        cleaned = scripts.cleaned(name, content, command)
        # With a key, what runs is the very bytes that were checked.
        if cleaned is None and not self.setup.key_file:
            return [*command, path]
        copy = os.path.join(self.slot_context.scratch, "script" + os.path.splitext(name)[1])
        with open(copy, "wb") as file:
            file.write(content if cleaned is None else cleaned)
        if os.path.basename(command[0]).startswith("python"):
            return [*command, "-c", _PYTHON_LOADER, copy, path]
        return scripts.cleaned_invocation(command, path, copy)

    def _is_preloaded(self, command: list[str]) -> bool:
        if not (self.setup.spec.preload and processes.CAN_PRELOAD):
            return False
        if len(command) > 1 or not os.path.basename(command[0]).startswith("python"):
            return False
        program = self.find_program(command[0])
        # Virtual environments share one program file, so the folder tells them apart.
        same_folder = os.path.dirname(program) == os.path.dirname(self._python)
        return same_folder and os.path.samefile(program, self._python)

    def _fork_from_preloader(self, run: ChunkRun, path: str, content: bytes) -> int:
        is_new = self._preloader is None
        if self._preloader is None:
            modules = ",".join(self.setup.spec.preload)
            self._preloader = WorkerProcess(self, _PRELOADER, modules, python=self._python)
        preloader = self._preloader
        variables = self.task_variables(run)
        try:
            reply = preloader.await_reply(run) if is_new else ""
            if reply == "":  # The modules are loaded.
                if is_new:
                    self.recorder.keep_reads_so_far()
                processes.take_usage()  # Whatever has ended so far was no part of this task.
                preloader.channel.send((path, content, variables))
                reply = preloader.await_reply(run)
            if isinstance(reply, tuple):
                leftovers = Leftovers(preloader.child, self.slot_context.long_lived)
                preloader.outputs.await_leftovers(run, leftovers)
        except BrokenPipeError:
            reply = None
        except Interrupted:
            self._stop_preloader(run)
            raise
        finally:
            self.slot_context.temporary.task_ended()
        if isinstance(reply, tuple):
            run.meter.add(*reply[1:])
            run.meter.add(*processes.take_usage())
            preloader.outputs.drain(run)
            self.conclude(run, reply[0])
            return int(reply[0])
        exit_code = preloader.child.poll()
        self._stop_preloader(run)
        if isinstance(reply, str):
            raise CannotStart(reply)
        return exit_code or 1

    def _stop_preloader(self, run: ChunkRun | None = None) -> None:
        preloader, self._preloader = self._preloader, None
        if preloader:
            preloader.kill(run)
            self.recorder.forget_kept()


def _open(path: str) -> FileIO:
    try:
        return FileIO(path)
    except FileNotFoundError:
        files.list_afresh(os.path.dirname(path))  # NFS may remember that the name was missing.
        return FileIO(path)
