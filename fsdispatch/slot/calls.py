"""A slot runs Python calls in a worker process that stays up between them."""

import mmap
import os
import pickle
import time
from collections.abc import Collection

from fsdispatch.calls import PYTHON
from fsdispatch.core.messages import Detail, Usage
from fsdispatch.slot.call_protocol import (
    FIRST_RESULT,
    RESULT_HEADER,
    STOP_FLAG,
    USED,
    CallResult,
    RunReply,
    RunRequest,
    open_result_buffer,
)
from fsdispatch.slot.chunk_run import ChunkRun, Interrupted, describe_exit
from fsdispatch.slot.leftovers import Leftovers, names_of
from fsdispatch.slot.protocol import Chunk
from fsdispatch.slot.runner import Runner, WorkerProcess, allow_for_shutdown
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system import processes
from fsdispatch.system.process_tree import children, kill_trees, trees
from fsdispatch.system.processes import Child

WORKER_MODULE = "fsdispatch.slot.call_worker"


class _CallLeftovers(Leftovers):
    """These are what a call left running, other than its worker and what that worker keeps."""

    def __init__(self, worker: Child, spared: Collection[int], pid: int, kept: set[int]) -> None:
        super().__init__(worker, spared)
        self._pid, self._kept = pid, kept  # On Windows, `worker` may only have launched this pid.

    def exist(self) -> bool:
        return bool(self.pids())

    def pids(self) -> list[int]:
        # A child that has ended stays listed until the worker asks for its exit code.
        running = [pid for pid in children(self._pid) if pid not in self._kept and names_of([pid])]
        others = {self._ended.pid, self._pid, *trees(self._kept)}
        return trees({*running, *super().pids()} - others)

    def kill(self) -> None:
        kill_trees(self.pids())


class CallRunner(Runner):
    _worker: WorkerProcess | None = None
    _result_buffer: mmap.mmap | None = None
    _has_chunk: Chunk | None = None
    _read = FIRST_RESULT
    _named: Collection[int] = ()  # A task's result has named these kept processes.

    def run(self, run: ChunkRun) -> None:
        self.setup = run.setup
        if self.setup.spec.python != PYTHON:
            raise CannotStart(
                f"the call was made with Python {self.setup.spec.python}, and this slave runs "
                f"{PYTHON}. Start the slave with the same version"
            )
        path = os.path.join(self.slot_context.scratch, "call-results")
        result_buffer = self._result_buffer = self._result_buffer or open_result_buffer(path)
        if self._worker and self._worker.child.poll() is not None:
            self.close()
        worker = self._worker = self._worker or WorkerProcess(self, WORKER_MODULE, path)
        words = memoryview(result_buffer).cast("q")
        words[STOP_FLAG], words[USED] = run.limit == run.position + 1, FIRST_RESULT
        self._read = FIRST_RESULT

        def catch_up() -> None:
            words[STOP_FLAG] = 1
            time.sleep(0.0002)  # A worker that missed the flag has by now shown where it is.
            self._read_results(run, result_buffer, words[USED])

        run.catch_up = catch_up
        run.has_returned = lambda: bool(processes.read_now(worker.channel.reader))
        try:
            reply = self._request_run(run, worker)
            self._read_results(run, result_buffer, words[USED])
            self._handle_reply(run, worker, reply)
            if isinstance(reply, RunReply) and reply.is_spent:
                self.close()
        except Interrupted:
            self._kill(run)
            raise
        finally:
            run.catch_up = run.has_returned = None

    def close(self) -> None:
        self._kill(None)

    def _kill(self, run: ChunkRun | None) -> None:
        worker, self._worker = self._worker, None
        self._has_chunk = None
        if worker:
            worker.kill(run)

    def _request_run(self, run: ChunkRun, worker: WorkerProcess) -> object:
        chunk = None if self._has_chunk is run.chunk else run.chunk
        self._has_chunk = run.chunk
        try:
            worker.channel.send(RunRequest(run.position, chunk))
        except BrokenPipeError:
            return None
        return worker.await_reply(run)

    def _handle_reply(self, run: ChunkRun, worker: WorkerProcess, reply: object) -> None:
        if not isinstance(reply, RunReply):
            exit_code = worker.child.poll() or 0
            self._kill(run)
            if run.has_more:
                allow_for_shutdown(run, exit_code)
                why = describe_exit(exit_code, run.last_error_line)
                run.finish(exit_code or None, f"its Python process died ({why})")
        elif reply.refusal:
            raise CannotStart(reply.refusal)
        elif reply.last:
            task, names = run.task, ""
            if reply.kept:
                pid, kept = reply.kept
                leftovers = _CallLeftovers(worker.child, self.slot_context.long_lived, pid, kept)
                worker.outputs.await_leftovers(run, leftovers)
                names, self._named = names_of(kept.difference(self._named)), kept
            worker.outputs.drain(run)
            self._record(run, reply.seconds, reply.cpu_seconds, reply.last)
            if names:
                run.update.results.details.setdefault(task, Detail()).kept = names

    def _read_results(self, run: ChunkRun, result_buffer: mmap.mmap, used: int) -> None:
        offset, unpack, items = self._read, RESULT_HEADER.unpack_from, run.chunk.items
        first = True
        while offset < used:
            seconds, cpu_seconds, has_details, length = unpack(result_buffer, offset)
            offset += RESULT_HEADER.size + length
            payload = result_buffer[offset - length : offset]
            if has_details or first:  # The first may have output from compiled code to go with it.
                result = pickle.loads(payload) if has_details else CallResult(payload)
                self._record(run, seconds, cpu_seconds, result)
                first = False
                continue
            results = run.update.results
            if cpu_seconds:
                results.usage[items[run.position][0]] = Usage(cpu_seconds)
            results.tasks.append(items[run.position][0])
            results.seconds.append(seconds)
            results.stdout.append(b"")
            results.values.append(payload)
            run.position += 1
        self._read = offset

    @staticmethod
    def _record(run: ChunkRun, seconds: float, cpu_seconds: float, result: CallResult) -> None:
        task = run.task
        if result.has_checkpoint:
            run.remove_checkpoint()
        if cpu_seconds:
            run.meter.add(cpu_seconds)
        run.finish(1 if result.reason else 0, result.reason, seconds=seconds, value=result.value)
        if result.delivered:
            run.update.results.details.setdefault(task, Detail()).delivered = result.delivered
        if result.effect:
            run.add_effect(result.effect, result.children)
