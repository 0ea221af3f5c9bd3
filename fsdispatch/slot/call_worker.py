"""This process runs one job's Python calls for one slot. `calls.py` is the slot's side of it."""

import gc
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

from fsdispatch.calls import running, task  # noqa: F401 (It declares stored names.)
from fsdispatch.calls.code_bundle import BundleImporter, WorkerRules
from fsdispatch.calls.copies import Functions, StoredValues, never
from fsdispatch.calls.encoding import BlobWriter, Encoder, split_input, store_result
from fsdispatch.calls.errors import one_line, pack_exception
from fsdispatch.calls.log_records import send_records
from fsdispatch.calls.memmaps import call_maps
from fsdispatch.calls.pickle_refs import pickle_context, unpickle
from fsdispatch.calls.pickle_reuse import IMMUTABLE
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.value_files import FILE_BYTES, ValueFile, ValueReader
from fsdispatch.core.messages import AttemptId, Effect, Load
from fsdispatch.core.spec import Location
from fsdispatch.errors import FarmError
from fsdispatch.share.append_file import read_frame
from fsdispatch.share.checkpoints import checkpoint_folder
from fsdispatch.share.locate import open_farm
from fsdispatch.share.packs import JobFiles, Store
from fsdispatch.share.retry import retry
from fsdispatch.slot import call_streams
from fsdispatch.slot.call_processes import StartedProcesses, let_pools_send_scripts
from fsdispatch.slot.call_protocol import (
    FIRST_RESULT,
    RESULT_BUFFER_BYTES,
    RESULT_HEADER,
    STOP_FLAG,
    USED,
    CallResult,
    RunReply,
    RunRequest,
    open_result_buffer,
)
from fsdispatch.slot.channel import Channel
from fsdispatch.slot.process_state import ProcessState
from fsdispatch.slot.protocol import Chunk
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system import processes
from fsdispatch.system.host import Host

if TYPE_CHECKING:
    from fsdispatch.calls.shared_session import SharedSession

T = TypeVar("T")
IDLE_SECONDS = 5.0
LOAD_FRESH_SECONDS = 1.0
TRIVIAL_SECONDS = 1e-5
MEASURED_SECONDS = 2e-4  # Asking for the CPU time would slow down a shorter call.
# It holds the start of the last input, its function, and a test of whether that may be reused.
_LastFunction = tuple[bytes, Callable[..., Any], Callable[[], bool]]
_NO_FUNCTION: _LastFunction = b"", print, never


class _Unreachable(BaseException):
    """This machine cannot reach what the call needs. A call's own `except` must not catch it."""


class _CpuClock:
    """It counts this process and its ended children, and is read only after a long call."""

    def __init__(self) -> None:
        self._read_at, self._total = time.perf_counter(), 0.0
        self.used_since(self._read_at)

    def used_since(self, began: float) -> float:
        """Return a call's CPU seconds. The brief calls before it are taken to have used a core."""
        times, before, brief_calls = os.times(), self._total, began - self._read_at
        self._total = time.process_time() + times.children_user + times.children_system
        self._read_at = time.perf_counter()
        return max(self._total - before - brief_calls, 1e-6)


class CallWorker:
    def __init__(self, buffer_path: str, chunk: Chunk) -> None:
        setup = chunk.setup
        self._chunk = chunk
        self._chunk_arrived = time.monotonic()
        self.has_output = False
        self.farm = open_farm(setup.farm, setup.key_file)
        self._result_buffer = open_result_buffer(buffer_path)
        slave_scratch = os.path.dirname(os.path.dirname(buffer_path))
        self._values = ValueReader(self.farm, os.path.join(slave_scratch, "values"))
        self._name, self._serials = Host().new_token()[-12:], count(1)
        self._files = JobFiles(self.farm, setup.token, setup.spec)
        self._position = 0
        self._call: running.RunningCall | None = None
        self._encoder: Encoder | None = None
        self._session: SharedSession | None = None
        self._start_caches()
        rules = WorkerRules()
        if setup.spec.code:
            bundle = unpickle(self._read(setup.spec.code.at))
            BundleImporter(self.farm, bundle, os.path.dirname(buffer_path)).install()
            rules = bundle.rules
            send_records(bundle.log_levels)
        self._calls_left = rules.max_tasks or sys.maxsize
        self.state = ProcessState(setup.cwd)
        self._started = StartedProcesses(self.state)
        self.run_call: Callable[[bytes], object] = self._run_call
        if rules.initializer:
            from fsdispatch.slot.initializer import Initializer  # It is slow to import.

            self._initializer = Initializer(self._read(rules.initializer), self.state)
            self.run_call = self._run_call_after_initializer
        pickle_context.job, pickle_context.value_of = setup.token, self._value_of
        pickle_context.is_worker, call_maps.farm = True, self.farm
        pickle_context.promise_named = lambda name: Promise(pickle_context.job, name, None)

    @property
    def call(self) -> running.RunningCall:
        """Return the running call's record, which is made only if asked for, to save time."""
        if self._call is None:
            chunk, task = self._chunk, self._chunk.items[self._position][0]
            attempt = AttemptId(chunk.setup.job, task, chunk.setup.slave, chunk.ticket)
            self._call = running.RunningCall(self, attempt, chunk.earlier.get(task, 0) + 1)
        return self._call

    @property
    def encoder(self) -> Encoder:
        if self._encoder is None:
            blobs = BlobWriter(self._files, self.new_name())
            self._encoder = Encoder(self._files.token, blobs, self.farm)
        return self._encoder

    def new_name(self) -> str:
        return f"{self._name}-{next(self._serials)}"

    def checkpoint(self) -> str:
        chunk, number = self._chunk, self.call.attempt.task
        restarts = chunk.restarts.get(number, 0)
        return checkpoint_folder(self.farm.root, chunk.setup.token, number, restarts)

    def pickle_result(self, value: object) -> bytes:
        return store_result(value, self.encoder.blobs.values)

    def session(self) -> "SharedSession":
        """Return the session that tuple spaces need. It is slow to import, so it starts late."""
        from fsdispatch.calls.shared_session import SharedSession

        if self._session is None:
            self._session = self._retry(lambda: SharedSession(self.farm))
            self._session.start()
            self._session.watch_ledger()
        return self._session

    def known_load(self) -> tuple[Load, bool]:
        """Return the farm's load as the chunk stated it, and whether that is recent."""
        return self._chunk.load, time.monotonic() - self._chunk_arrived < LOAD_FRESH_SECONDS

    def release_caches(self) -> None:
        """Drop what is only worth keeping between calls that follow closely."""
        if self._session:
            self._session.close()
        if self._encoder:
            self._encoder.blobs.close()
        self._session = self._encoder = None
        os.chdir(os.sep)  # A working folder on the share would keep it from being unmounted.
        self._start_caches()
        gc.collect()  # The old caches are in cycles, and an idle process collects none.

    def _start_caches(self) -> None:
        self._store = Store(self.farm, frames_kept=8)
        self._functions, self._last = Functions(), _NO_FUNCTION
        self._stored = StoredValues(self._read)
        pickle_context.load_stored, pickle_context.read_file = self._stored.load, self._read_file

    def run_chunk(self, request: RunRequest) -> RunReply:
        reply = self._run_calls(request)
        self._calls_left -= self._position + 1 - request.start
        reply.is_spent = self._calls_left <= 0
        return reply

    def _run_calls(self, request: RunRequest) -> RunReply:
        """Run calls until the slot is needed. It is one loop, since each call pays for it."""
        if request.chunk:
            self._chunk, self._chunk_arrived = request.chunk, time.monotonic()
        self.state.enter_folder()
        items, result_buffer, clock = self._chunk.items, self._result_buffer, time.perf_counter
        words, used = memoryview(result_buffer).cast("q"), FIRST_RESULT
        cpu_clock = _CpuClock()
        stop = min(len(items), request.start + self._calls_left)
        for self._position in range(request.start, stop):
            raw, began = items[self._position][1], clock()
            self.has_output, self._call = False, None
            result: CallResult | bytes
            try:
                value = self.run_call(raw)
                plain = self._call is None and type(value) in IMMUTABLE
                if not plain or len(result := pickle.dumps(value)) >= FILE_BYTES:
                    result = self._result_of(value)
            except (_Unreachable, CannotStart) as error:
                return RunReply(refusal=str(error))
            except BaseException as error:
                result = _failure(error)
            value = None
            seconds, cpu_seconds = clock() - began, 0.0
            call_streams.flush()
            if seconds > TRIVIAL_SECONDS:
                self.state.check_folder()
                if seconds > MEASURED_SECONDS:
                    cpu_seconds = cpu_clock.used_since(began)
            payload = result if isinstance(result, bytes) else pickle.dumps(result)
            end = used + RESULT_HEADER.size + len(payload)
            if self.has_output or end > RESULT_BUFFER_BYTES:
                last = CallResult(result) if isinstance(result, bytes) else result
                kept = self._started.kept()
                return RunReply(
                    seconds, cpu_seconds, last, kept=None if kept is None else (os.getpid(), kept)
                )
            result_buffer[used:end] = (
                RESULT_HEADER.pack(seconds, cpu_seconds, payload is not result, len(payload))
                + payload
            )
            words[USED] = used = end
            if words[STOP_FLAG]:
                break
        return RunReply()

    def _run_call_after_initializer(self, raw: bytes) -> object:
        self._initializer.run_once()
        try:
            return self._run_call(raw)
        finally:
            if self._initializer.keep_assignments():
                self._functions, self._last = Functions(), _NO_FUNCTION

    def _run_call(self, raw: bytes) -> object:
        """Load a call's input, and run it on copies that no other call has changed."""
        self.state.reset()
        self._stored.in_use.clear()
        call_maps.why_read_only = ""
        prefix, function, is_unchanged = self._last
        if not (prefix and raw.startswith(prefix)):
            prefix, is_unchanged = raw[: split_input(raw)[1]], never
        # The arguments come first, because they may bring an older state of the function's classes.
        arguments = unpickle(raw[len(prefix) :])
        if not is_unchanged():
            function, is_unchanged = self._functions.get(raw[slice(*split_input(raw))])
            self._last = prefix, function, is_unchanged
        run = self.state.new_context().run
        try:
            if type(arguments) is tuple:
                return run(function, *arguments)
            return run(function, *arguments[0], **arguments[1])
        finally:
            if call_maps.unflushed:
                call_maps.flush()

    def _result_of(self, value: object) -> CallResult | bytes:
        if isinstance(value, Promise) and value._job == pickle_context.job:
            self.call.effect.forward, value = value._name, None
        try:
            pickled = self.pickle_result(value)
        except Exception as error:
            kind = type(value).__name__
            raise pickle.PicklingError(
                f"The result, a {kind}, cannot be pickled: {error}"
            ) from error
        call = self._call
        if call is None or (call.effect == Effect(call.effect.task) and not call.has_checkpoint):
            return pickled
        if call.children:
            self._retry(self.encoder.blobs.flush)
        effect = None if call.effect == Effect(call.effect.task) else call.effect
        return CallResult(pickled, "", effect, call.children, call.delivered, call.has_checkpoint)

    def _value_of(self, name: str) -> Any:
        value = self._chunk.values[self._chunk.items[self._position][0]][name]
        return unpickle(self._retry(lambda: self._store.outcome_behind(self._files, value)).value)

    def _read(self, at: Location) -> bytes:
        return self._retry(lambda: read_frame(self.farm, at))

    def _read_file(self, file: ValueFile) -> memoryview:
        self._stored.garbage.make_room_for(file.size)
        return self._retry(lambda: self._values.read(file))

    def _retry(self, operation: Callable[[], T]) -> T:
        try:
            return retry(self.farm, operation)
        except OSError as error:
            raise _Unreachable(f"cannot use {error.filename}: {error.strerror}") from None


def _failure(error: BaseException) -> CallResult:
    call_maps.explain(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    with suppress(Exception):
        sys.stderr.write(text)
    return CallResult(pack_exception(error, text), one_line(error))


def serve(buffer_path: str, channel: Channel) -> None:
    call_streams.open_anew()
    let_pools_send_scripts()
    worker: CallWorker | None = None
    while True:
        requests = channel.await_messages(IDLE_SECONDS)
        if worker and not requests:
            worker.release_caches()
            requests = channel.await_messages()
        for request in requests:
            try:
                running.worker = worker = worker or CallWorker(buffer_path, request.chunk)
            except (_Unreachable, FarmError, OSError) as error:
                channel.send(RunReply(refusal=str(error)))
            else:
                channel.send(worker.run_chunk(request))
                worker.state.reset()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        buffer_file, *fds = sys.argv[1:]
        del sys.argv[1:]
        serve(buffer_file, Channel(*map(processes.adopt_fd, fds)))
    os._exit(0)
