"""A slot's main loop, which takes chunks from its slave and hands each to the job's runner."""

import os

from fsdispatch.errors import FarmError
from fsdispatch.slot.board import Board
from fsdispatch.slot.channel import Channel
from fsdispatch.slot.chunk_run import ChunkRun, Interrupted
from fsdispatch.slot.commands import CommandRunner
from fsdispatch.slot.protocol import Chunk, Setup, Update
from fsdispatch.slot.runner import Runner, SlotContext
from fsdispatch.slot.scripts import ScriptRunner
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system import processes
from fsdispatch.system.file_watch import FileWatch
from fsdispatch.system.limits import limit_behind
from fsdispatch.system.progress_file import ProgressFile

IDLE_SECONDS = 5.0
WARM_IDLE_SECONDS = 600.0  # This applies to a slot that has a long-lived program.
RUNNERS_KEPT = 3


def _runner_class(setup: Setup) -> type[Runner]:
    if setup.spec.action == "call":
        from fsdispatch.slot.calls import CallRunner

        return CallRunner
    if setup.spec.action == "filter":
        from fsdispatch.slot.filters import FilterRunner

        return FilterRunner
    if setup.spec.action == "graph":
        from fsdispatch.slot.graphs import GraphRunner

        return GraphRunner
    if setup.spec.source == "chunks":
        from fsdispatch.slot.piped import PipeRunner

        return PipeRunner
    return ScriptRunner if setup.spec.action == "script" else CommandRunner


class Slot:
    def __init__(
        self, channel: Channel, board: Board, scratch: str, watch: FileWatch | None
    ) -> None:
        self._board = board
        self._channel = channel
        self._slot_context = SlotContext(scratch, watch)
        self._progress_file = ProgressFile(self._slot_context.progress_path)
        self._runners: dict[object, Runner] = {}

    def serve(self) -> None:
        """Run chunks until idle. If the slave goes, this raises EOFError or BrokenPipeError."""
        wait = 0.0
        while True:
            idle_seconds = WARM_IDLE_SECONDS if self._slot_context.long_lived else IDLE_SECONDS
            messages = self._channel.await_messages(wait or idle_seconds)
            if not messages:
                if not wait:
                    return
                self._channel.send(Update(waits=False))
                wait = 0.0
            for index, message in enumerate(messages):
                if isinstance(message, Chunk):
                    wait = self._run_chunk(message, stopped=index + 1 < len(messages))

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

    def _run_chunk(self, chunk: Chunk, *, stopped: bool) -> float:
        """Run a chunk. Return how long to wait for another, if the slot holds results."""
        self._slot_context.slot = chunk.slot
        run = ChunkRun(self._channel, self._board, self._progress_file, chunk)
        if stopped:
            run.give_back(0)
        while run.has_more:
            try:
                self._run_tasks(self._runner(chunk), run)
            except Interrupted as interruption:
                run.abandon(interruption)
            except CannotStart as lack:
                run.refuse(str(lack))
            except FarmError as error:
                run.finish(None, str(error))
            except BrokenPipeError:
                raise
            except (OSError, UnicodeError, MemoryError) as error:
                limit = limit_behind(error, starting_process=True)
                run.refuse(f"this machine failed to start it: {limit or error}")
        os.chdir(self._slot_context.scratch)  # This lets the share be unmounted.
        latest = next(reversed(self._runners.values()), None)
        wait = latest.seconds_to_wait() if latest else 0.0
        run.update.waits = bool(wait)
        self._slot_context.temporary.remove()
        run.send(idle=True)
        return wait

    def _run_tasks(self, runner: Runner, run: ChunkRun) -> None:
        long_lived = self._slot_context.long_lived
        others = run.meter.others = long_lived - runner.long_lived
        try:
            if run.setup.spec.action != "graph":  # There each task may have its own setup.
                runner.prepare(run, run.setup.spec.setup)
            runner.run(run)
        finally:
            runner.long_lived, run.streams, run.before_sigterm = long_lived - others, {}, None

    def _runner(self, chunk: Chunk) -> Runner:
        setup, spec = chunk.setup, chunk.setup.spec
        cpus = spec.options.demand.cpus
        key: object = (setup.token, setup.slave, setup.edition, cpus, chunk.gpus)
        if spec.action == "call":  # A client that attaches to the job keeps its workers.
            key = (setup.token, spec.code and spec.code.digest, cpus, chunk.gpus)
        runner = self._runners.pop(key, None)
        if runner is None:
            # A program that holds a GPU must not linger once that GPU may be another's.
            for old, each in list(self._runners.items()):
                if len(self._runners) >= RUNNERS_KEPT or each.setup.spec.options.demand.gpus:
                    self._runners.pop(old).close()
            runner = _runner_class(setup)(self._slot_context, setup, chunk.gpus)
        self._runners[key] = runner
        return runner


def serve_slot(channel: Channel, board: Board, scratch: str, watch: FileWatch | None) -> bool:
    """Be a slot. Return True if it ended for lack of work, so that its pipes can be reused."""
    os.makedirs(scratch, exist_ok=True)
    processes.become_parent_of_orphans()
    if watch:
        watch.join()
    slot = Slot(channel, board, scratch, watch)
    try:
        slot.serve()
    except (EOFError, BrokenPipeError):
        return False
    finally:
        processes.kill_leftovers()
        slot.close()  # Without fork, this process goes on to serve again.
    return True
