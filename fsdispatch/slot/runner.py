"""What all runners share: the task's environment, output pipes and long-lived programs."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fsdispatch.core.slaves import slave_id
from fsdispatch.core.spec import SetupLine
from fsdispatch.slot.channel import Channel
from fsdispatch.slot.chunk_run import ChunkRun
from fsdispatch.slot.leftovers import SAMPLE_SECONDS, Leftovers, await_leftovers
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.spawn import CannotStart, find_program
from fsdispatch.slot.temporary import TaskTemporary
from fsdispatch.system import processes
from fsdispatch.system.file_watch import FileWatch
from fsdispatch.system.processes import Child
from fsdispatch.system.progress_file import POSTS_VARIABLE

if TYPE_CHECKING:
    from fsdispatch.slot.login_shell import Prepared

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "JULIA_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
EXIT_POLL_SECONDS = 0.002
_SHUTDOWN_CODES = {-signal.SIGTERM, 128 + signal.SIGTERM}
_SHUTDOWN_GRACE_SECONDS = 0.5
# This is like `python -m`, but the programs that the module starts get the user's locale.
_RUN_MODULE = (
    "import runpy, sys; from fsdispatch.system.user_locale import restore_locale; "
    "restore_locale(); runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


class SlotContext:
    """What outlasts any one job in a slot."""

    def __init__(self, scratch: str, watch: FileWatch | None) -> None:
        self.watch = watch
        self.slot = 0  # The slot's number within the slave comes with the first chunk.
        self.scratch = scratch  # This is a private folder on the local disk.
        self.progress_path = os.path.join(scratch, "progress")
        self.temporary = TaskTemporary(scratch)
        self.long_lived: set[int] = set()  # A task's end must spare these processes.


class Runner:
    """Runs the tasks of one job in one slot."""

    def __init__(self, slot_context: SlotContext, setup: Setup, gpus: tuple[str, ...]) -> None:
        self.slot_context = slot_context
        self.setup = setup
        self.env = _environment(slot_context, setup, gpus)
        self.long_lived: set[int] = set()  # These of the slot's long-lived programs are its own.
        self.prepared: Prepared | None = None  # `env` began with the variables of this setup.
        self._gpus = gpus
        self._setup_line = ""
        self._setups: dict[str, Prepared] = {}
        self._programs: dict[str, str] = {}

    def prepare(self, run: ChunkRun, wanted: SetupLine) -> None:
        """Give the tasks from now on the variables of this setup. Raises Interrupted."""
        if wanted.line == self._setup_line:
            return
        context = self.slot_context
        if wanted.line and wanted.line not in self._setups:
            from fsdispatch.slot.login_shell import Prepared

            self.enter(self.setup.cwd)
            limit, run.timeout_seconds = run.timeout_seconds, None
            self._setups[wanted.line] = Prepared(wanted, run, context.scratch, context.long_lived)
            run.timeout_seconds, run.started = limit, time.monotonic()
        self.prepared, self._setup_line = self._setups.get(wanted.line), wanted.line
        self.env = _environment(context, self.setup, self._gpus, self.prepared)
        self._programs.clear()

    def run(self, run: ChunkRun) -> None:
        """Run the chunk's current task, and as many after it as suits the runner."""
        raise NotImplementedError

    def close(self) -> None:
        """End any long-lived program."""

    def seconds_to_wait(self) -> float:
        """Return how long to wait for another chunk before held results should be collected."""
        return 0.0

    def enter(self, folder: str) -> None:
        try:
            os.chdir(folder)
        except OSError as error:
            raise CannotStart(
                f"cannot enter {folder}: {error.strerror}. Keep tasks on the share, and mount it"
            ) from None
        self.env["PWD"] = folder

    def find_program(self, name: str) -> str:
        path = self._programs.get(name) or find_program(name, self.env.get("PATH"))
        if os.path.isabs(path):
            self._programs[name] = path
        return path

    def values_of(self, raw: bytes) -> list[str]:
        """Return a task's input as arguments. A folder's file gets the path that it has here."""
        return self.setup.spec.values_of(raw, self.setup.source)


class Outputs:
    """The pipes for a program's standard output and error."""

    def __init__(self) -> None:
        out, err = processes.make_pipe(), processes.make_pipe()
        self.streams = {out[0]: "out", err[0]: "err"}
        self.writers = out[1], err[1]

    def pump(self, run: ChunkRun, ready: Sequence[int]) -> None:
        for fd in ready:
            if fd in self.streams and (data := processes.read_now(fd)):
                run.output(self.streams[fd], data)

    def await_leftovers(self, run: ChunkRun, leftovers: Leftovers) -> None:
        """Keep taking output until what the program left running has ended. Raises Interrupted."""
        began: float | None = time.monotonic()

        def pause() -> bool:
            nonlocal began
            if began and time.monotonic() - began > SAMPLE_SECONDS:
                began, run.update.progress = None, "waiting for what it left running"
            ready = run.wait([*self.streams], 5 * EXIT_POLL_SECONDS)
            self.pump(run, ready)
            return any(fd in self.streams for fd in ready)

        run.before_sigterm = leftovers.note_signalled
        await_leftovers(leftovers, self.writers, pause, run.add_note)
        run.before_sigterm = None

    def drain(self, run: ChunkRun) -> None:
        for fd, stream in self.streams.items():
            for _ in range(64):  # This is more than any pipe holds, in case a thread still writes.
                if not (data := processes.read_now(fd)):
                    break
                run.output(stream, data)

    def close(self) -> None:
        for fd in (*self.streams, *self.writers):
            os.close(fd)


class WorkerProcess:
    """A long-lived Python process that a runner talks to."""

    def __init__(self, runner: Runner, *arguments: str, python: str = "") -> None:
        """Start one of our modules, or a file if another `python` is to run it."""
        self._long_lived = runner.slot_context.long_lived
        self.outputs = Outputs()
        requests = processes.make_pipe(writer_waits=False)
        replies = processes.make_pipe()
        argv = [python] if python else [sys.executable, "-P", "-c", _RUN_MODULE]
        argv += arguments
        try:
            self.child = Child(
                argv[0], argv, runner.env, (None, *self.outputs.writers), (requests[0], replies[1])
            )
        finally:
            os.close(requests[0])
            os.close(replies[1])
        self.channel = Channel(replies[0], requests[1])
        self._long_lived.add(self.child.pid)

    def await_reply(self, run: ChunkRun) -> object | None:
        """Return the next reply, or None if the process has ended. Raises Interrupted."""
        channel, run.streams = self.channel, self.outputs.streams
        exit_fd = [] if self.child.exit_fd is None else [self.child.exit_fd]
        while True:
            fds = [channel.reader, *self.outputs.streams, *exit_fd]
            ready = run.wait(fds, writable=channel.writer if channel.unsent else None)
            try:
                channel.send_more()
                if channel.reader in ready and (replies := channel.receive()):
                    reply: object = replies[0]
                    return reply
            except (EOFError, BrokenPipeError):
                time.sleep(EXIT_POLL_SECONDS)
            if self.child.poll() is not None:
                return None
            if any(fd in self.outputs.streams for fd in ready):
                run.give_back_rest()  # Only then is it certain which task is writing.
                self.outputs.pump(run, ready)

    def kill(self, run: ChunkRun | None = None) -> None:
        self._long_lived.discard(self.child.pid)
        self.child.kill(self._long_lived)
        if run and run.has_more:
            self.outputs.drain(run)
        self.outputs.close()
        self.channel.close()


def allow_for_shutdown(run: ChunkRun, exit_code: int) -> None:
    """Give the slave time to hand a task back, if a scheduler may have signalled them both."""
    if exit_code in _SHUTDOWN_CODES:
        deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            run.wait((), left)


def _environment(
    slot_context: SlotContext,
    setup: Setup,
    gpus: tuple[str, ...],
    prepared: "Prepared | None" = None,
) -> dict[str, str]:
    cpus = str(setup.spec.options.demand.cpus)
    env = dict(prepared.variables) if prepared else processes.task_environment(setup.spec.env)
    # The libraries fall back on OMP_NUM_THREADS, so a user's choice of that must reach them.
    threads = env.get("OMP_NUM_THREADS", cpus).partition(",")[0]
    for name in THREAD_VARIABLES:
        env.setdefault(name, threads)
    if gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if setup.key_file:
        env["FSDISPATCH_KEY_FILE"] = setup.key_file
    env[POSTS_VARIABLE] = slot_context.progress_path
    env["FSDISPATCH_FLAGS"] = setup.farm
    env["FSDISPATCH_SLAVE"] = slave_id(setup.slave)
    env["FSDISPATCH_SLOT"] = str(slot_context.slot)
    env["FSDISPATCH_JOB"] = str(setup.job)
    env["FSDISPATCH_CPUS"] = cpus
    return env
