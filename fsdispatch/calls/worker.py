"""The warm process that runs Python calls for one slot. `slot/calls.py` is its other half."""

import io
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from fsdispatch.calls import task as task_api
from fsdispatch.calls.code_bundle import SnapshotImporter
from fsdispatch.calls.copies import Functions, StoredValues, never
from fsdispatch.calls.encoding import Blobs, Encoder, pickle_in, pickle_result, split_input
from fsdispatch.calls.errors import one_line, pack_exception
from fsdispatch.calls.memmaps import call_maps
from fsdispatch.calls.pickle_refs import pickle_context, unpickle
from fsdispatch.calls.pickle_reuse import IMMUTABLE
from fsdispatch.calls.promise import Promise
from fsdispatch.core.messages import Effect
from fsdispatch.core.spec import Location
from fsdispatch.errors import FarmError
from fsdispatch.share.append_file import read_frame
from fsdispatch.share.locate import open_farm
from fsdispatch.share.packs import Frame, JobFiles
from fsdispatch.share.retry import retry
from fsdispatch.slot import calls
from fsdispatch.slot.calls import ENTRY, STOP_FLAG, USED, CallResult, RunReply, RunRequest
from fsdispatch.slot.channel import Channel
from fsdispatch.slot.protocol import Chunk
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system import processes
from fsdispatch.system.host import Host

if TYPE_CHECKING:
    from fsdispatch.calls.space import SpaceLink

T = TypeVar("T")
IDLE_SECONDS = 5.0
# The start of the last call's input, its function, and whether that may serve another call.
_LastFunction = tuple[bytes, Callable[..., Any], Callable[[], bool]]
_NO_FUNCTION: _LastFunction = b"", print, never


class _Unable(BaseException):
    """This machine cannot reach what the call needs. A call's own `except` must not catch it."""


class _WatchedStream(io.FileIO):
    """Standard output or error, which tells the worker that the running call has used it."""

    def write(self, data: Any) -> int:
        if task_api.worker:
            task_api.worker.needs_attention = True
        return super().write(data)


class Worker:
    def __init__(self, slate_path: str, chunk: Chunk) -> None:
        setup = chunk.setup
        self.chunk = chunk
        self.chunk_arrived = time.monotonic()
        self.needs_attention = False  # The slot must collect this call's output before the next.
        self.farm = open_farm(setup.farm, setup.key_file)
        self._result_buffer = calls.open_result_buffer(slate_path)
        self._host = Host()
        self._name = self._host.new_token()[-12:]
        self._names_made = 0
        self._position = 0
        self._call: task_api.Call | None = None
        self._encoder: Encoder | None = None
        self._functions = Functions()
        self._stored = StoredValues(self._read, os.path.dirname(slate_path))
        self._last = _NO_FUNCTION
        self._frame = lru_cache(8)(lambda at: Frame(self._read(at)))
        self._link: SpaceLink | None = None
        if setup.spec.code:
            SnapshotImporter(self.farm, unpickle(self._read(setup.spec.code.at))).install()
        pickle_context.load_stored, pickle_context.value_of = self._stored.load, self._value_of
        pickle_context.is_worker, call_maps.farm = True, self.farm
        pickle_context.promise_named = lambda name: Promise(pickle_context.job, name, None)

    @property
    def call(self) -> task_api.Call:
        """Made only for a call that asks, so that the others pay nothing."""
        self._call = self._call or task_api.Call(self, self.chunk.items[self._position][0])
        return self._call

    @property
    def encoder(self) -> Encoder:
        setup = self.chunk.setup
        if self._encoder is None or self._encoder.job != setup.token:
            self._drop_encoder()
            blobs = Blobs(JobFiles(self.farm, setup.token, setup.spec), self.new_name())
            self._encoder = Encoder(setup.token, blobs, self.farm)
        return self._encoder

    def new_name(self) -> str:
        self._names_made += 1
        return f"{self._name}-{self._names_made}"

    def link_to_spaces(self) -> "SpaceLink":
        from fsdispatch.calls.shared_session import SharedSession
        from fsdispatch.calls.space import SpaceLink

        if self._link is None:
            session = self._patiently(lambda: SharedSession(self.farm))
            session.start()
            session.watch_ledger()
            self._link = SpaceLink(session, lambda: task_api.running_call("A tuple space"))
        return self._link

    def rest(self) -> None:
        """Let go of what is only worth keeping between calls that follow closely."""
        link, self._link = self._link, None
        if link:
            link.session.close()
        self._drop_encoder()
        os.chdir(os.sep)  # So that the share can be unmounted.
        self._stored.clear()
        self._functions.clear()
        self._last = _NO_FUNCTION
        self._frame.cache_clear()

    def run_leg(self, leg: RunRequest) -> RunReply:
        """All in one loop, since this is what each call costs."""
        if leg.chunk:
            self.chunk, self.chunk_arrived = leg.chunk, time.monotonic()
        pickle_context.job = self.chunk.setup.token
        folder = _enter(self.chunk.setup.cwd)
        items, result_buffer, clock = self.chunk.items, self._result_buffer, time.perf_counter
        words, used = memoryview(result_buffer).cast("q"), calls.FIRST_ENTRY
        for self._position in range(leg.start, len(items)):
            raw, began = items[self._position][1], clock()
            self.needs_attention, self._call = False, None
            result: CallResult | bytes
            try:
                value = self.run_call(raw)
                plain = self._call is None and type(value) in IMMUTABLE
                result = pickle.dumps(value) if plain else self._conclude(value)
            except (_Unable, CannotStart) as lack:
                return RunReply(refusal=str(lack))
            except BaseException as error:
                result = _failure(error)
            value = None
            seconds = clock() - began
            if _flush_streams() or _current_folder() != folder:
                self.needs_attention = True
            payload = result if isinstance(result, bytes) else pickle.dumps(result)
            end = used + ENTRY.size + len(payload)
            if self.needs_attention or end > calls.RESULT_BUFFER_BYTES:
                return RunReply(
                    seconds, CallResult(result) if isinstance(result, bytes) else result
                )
            result_buffer[used:end] = (
                ENTRY.pack(seconds, payload is not result, len(payload)) + payload
            )
            words[USED] = used = end
            if words[STOP_FLAG]:
                break
        return RunReply()

    def run_call(self, raw: bytes) -> object:
        """Load a call's input, and run it on copies that no other call has changed."""
        self._stored.in_use.clear()
        call_maps.why_read_only = ""
        head, function, is_unchanged = self._last
        if not (head and raw.startswith(head)):
            head, is_unchanged = raw[: split_input(raw)[1]], never
        # The arguments come first, because they may bring an older state of the function's classes.
        arguments = unpickle(raw[len(head) :])
        if not is_unchanged():
            function, is_unchanged = self._functions.get(raw[slice(*split_input(raw))])
            self._last = head, function, is_unchanged
        try:
            if type(arguments) is tuple:
                return function(*arguments)
            return function(*arguments[0], **arguments[1])
        finally:
            if call_maps.unflushed:
                call_maps.flush()

    def _drop_encoder(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            encoder.blobs.close()

    def _conclude(self, value: object) -> CallResult | bytes:
        if isinstance(value, Promise) and value._job == pickle_context.job:
            self.call.effect.forward, value = value._name, None
        try:
            pickled = pickle_result(value)
        except Exception as error:
            kind = type(value).__name__
            raise pickle.PicklingError(
                f"The result, a {kind}, cannot be pickled: {error}"
            ) from error
        call = self._call
        if call is None or call.effect == Effect(call.effect.task):
            return pickled
        if call.children:
            self._patiently(self.encoder.blobs.flush)
        return CallResult(pickled, "", call.effect, call.children, call.delivered)

    def _value_of(self, name: str) -> Any:
        value = self.chunk.values[self.chunk.items[self._position][0]][name]
        return unpickle(pickle_in(self._frame(value.at).outcome(value.task), value))

    def _read(self, at: Location) -> bytes:
        return self._patiently(lambda: read_frame(self.farm, at))

    def _patiently(self, operation: Callable[[], T]) -> T:
        try:
            return retry(self.farm, operation)
        except OSError as error:
            raise _Unable(f"cannot use {error.filename}: {error.strerror}") from None


def _failure(error: BaseException) -> CallResult:
    call_maps.explain(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    with suppress(Exception):
        sys.stderr.write(text)
    return CallResult(pack_exception(error, text), one_line(error))


def _flush_streams() -> bool:
    """True if a call has spoiled them."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:
        _open_streams()
        return True
    return False


def _enter(folder: str) -> str:
    """The folder that a client on another machine stood in need not exist here."""
    with suppress(OSError):
        os.chdir(folder if os.path.isdir(folder) else os.path.expanduser("~"))
    return os.getcwd()


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _open_streams() -> None:
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_WatchedStream(fd, "w", closefd=False)),
            "utf-8",
            "backslashreplace",
            line_buffering=True,
        )
        for fd in (1, 2)
    )


def serve(slate_path: str, channel: Channel) -> None:
    _open_streams()
    while True:
        for leg in channel.await_messages(IDLE_SECONDS) or [None]:
            worker = task_api.worker
            if leg is None:
                if worker:
                    worker.rest()
                continue
            try:
                worker = task_api.worker = worker or Worker(slate_path, leg.chunk)
            except (_Unable, FarmError, OSError) as lack:
                channel.send(RunReply(refusal=str(lack)))
                continue
            channel.send(worker.run_leg(leg))


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        slate_file, *fds = sys.argv[1:]
        del sys.argv[1:]
        serve(slate_file, Channel(*map(processes.adopt_fd, fds)))
    os._exit(0)
