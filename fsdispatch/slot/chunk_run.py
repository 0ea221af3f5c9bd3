"""A slot's run through one chunk: it times the tasks, gathers output, and listens to the slave.

Short tasks cost one message for the whole chunk. Once a chunk has run for a moment, the slot
reports what is done and gives back what has not started, so that nothing waits behind a task
that turned out to be long.
"""

import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import ceil
from typing import NamedTuple, Protocol

from fsdispatch.core.messages import Detail, Effect, Emission, Results
from fsdispatch.share.checkpoints import checkpoint_folder
from fsdispatch.slot.board import Board
from fsdispatch.slot.channel import Channel
from fsdispatch.slot.memory_guard import why_stop
from fsdispatch.slot.meter import Meter
from fsdispatch.slot.protocol import Chunk, Stop, Update
from fsdispatch.system import processes
from fsdispatch.system.process_memory import resident_mb
from fsdispatch.system.progress_file import ProgressFile

TICK_SECONDS = 0.1
FIRST_TICK_SECONDS = 0.03  # A slave means a chunk to take a little less than this.
GRACE_POLL_SECONDS = 0.005
INLINE_SECONDS = 1.0
INLINE_BYTES = 1 << 17
MAX_UNSENT_BYTES = 1 << 22
REASON_CHARACTERS = 300
TIMED_OUT = 124  # This is the exit code that timeout(1) gives.
OUT_OF_MEMORY = 137  # Shells give this exit code when the kernel kills a program for that.
_LIMIT_SIGNALS = {
    "SIGXFSZ": " at the limit on a file's size; raise `ulimit -f`",
    "SIGXCPU": " at the limit on CPU time; raise `ulimit -t`",
}


class Interrupted(Exception):
    """The running task must be killed, and then passed to `ChunkRun.abandon`."""

    def __init__(self, *, timed_out: bool, shortage: str = "") -> None:
        self.timed_out = timed_out
        self.shortage = shortage  # It says where memory is about to run out, if that is the cause.


class Stderr(NamedTuple):
    """The standard error of a task whose result is held."""

    unsent: bytes
    is_in_file: bool


class Recording(Protocol):
    """Adds to each result the record of what it was made from."""

    def tick(self) -> None: ...

    def count_output(self, size: int) -> None: ...

    def task_ended(self, results: Results, task: int) -> None: ...

    def sending(self, results: Results, *, is_idle: bool) -> None: ...


class ChunkRun:
    def __init__(
        self, channel: Channel, board: Board, progress_file: ProgressFile, chunk: Chunk
    ) -> None:
        self.setup = chunk.setup
        self.chunk = chunk
        self.position = 0  # This is the index of the running task, or of the next.
        self.limit = len(chunk.items)  # No task from here on is to start.
        self.started = time.monotonic()  # The running task started at this time.
        # A runner may change this for the running task alone.
        self.timeout_seconds = self.setup.spec.options.timeout_seconds
        self.update = Update()
        self.meter = Meter()
        # A runner whose program works ahead by itself sets this. It must stop that program from
        # starting more, and bring `position` up to date.
        self.catch_up: Callable[[], None] | None = None
        # A runner may set these three for the grace period.
        self.streams: dict[int, str] = {}  # These are the task's output pipes.
        self.before_sigterm: Callable[[], None] | None = None
        self.has_returned: Callable[[], bool] | None = None  # Its long-lived program goes on.
        self.is_muted = False
        self.recording: Recording | None = None  # A runner of programs sets this.
        self._channel = channel
        self._board = board
        self._progress_file = progress_file
        self._next_tick = self.started + (FIRST_TICK_SECONDS if self.limit > 1 else TICK_SECONDS)
        self._output = {"out": bytearray(), "err": bytearray()}
        self._stderr_tail = b""
        self._output_files: dict[str, str] = {}
        self._announced = -1
        self._bytes_held = 0

    @property
    def has_more(self) -> bool:
        return self.position < self.limit

    @property
    def task(self) -> int:
        return self.chunk.items[self.position][0]

    @property
    def checkpoint(self) -> str:
        setup, task = self.setup, self.task
        return checkpoint_folder(setup.farm, setup.token, task, self.chunk.restarts.get(task, 0))

    def wait(
        self, fds: Sequence[int], seconds: float | None = None, writable: int | None = None
    ) -> list[int]:
        """Wait, and return those of `fds` that are ready, which may be none. Raises Interrupted."""
        limit = self.timeout_seconds
        if limit is not None and time.monotonic() - self.started >= limit and self.has_more:
            position = self.position
            self.give_back_rest()
            if position == self.position:
                self._let_task_end()
                raise Interrupted(timed_out=True)
        ready = self._wait(fds, seconds, writable)
        # This comes last, since a task that a scheduler has signalled may exit as if it were done.
        if self._board.stop_by:
            self.give_back_rest()
            if self.has_more:
                self._let_task_end()
                raise Interrupted(timed_out=False)
        return ready

    def _let_task_end(self) -> None:
        """Send the task SIGTERM, and wait until all its processes are gone or its grace is over."""
        grace, pids = self.setup.spec.options.grace_seconds, self.meter.pids()
        if self.before_sigterm:
            self.before_sigterm()
        if not (grace and pids and processes.ask_to_end(pids)):
            return
        began, quiet_looks = time.monotonic(), 0
        # One look could miss a process whose parent has just ended.
        while quiet_looks < 2 and not (self.has_returned and self.has_returned()):
            now = time.monotonic()
            if now >= min(began + grace, self._board.stop_by or began + grace):
                self.add_note(f"fsdispatch: killed {now - began:.1f} s after SIGTERM; see --grace")
                return
            pause = 0.0 if quiet_looks else max(GRACE_POLL_SECONDS, (now - began) / 20)
            for fd in self._wait([*self.streams], pause):
                if fd in self.streams and (data := processes.read_now(fd)):
                    self.output(self.streams[fd], data)
            pids = list(filter(resident_mb, pids)) or list(filter(resident_mb, self.meter.pids()))
            quiet_looks = 0 if pids else quiet_looks + 1

    def _wait(
        self, fds: Sequence[int], seconds: float | None, writable: int | None = None
    ) -> list[int]:
        channel, now = self._channel, time.monotonic()
        if now >= self._next_tick:
            self._tick(now)
        pause = self._next_tick - now if seconds is None else min(seconds, self._next_tick - now)
        if len(channel.unsent) > MAX_UNSENT_BYTES:
            fds = ()  # The share is slow or hung. Let the task wait at its own output.
        ready = processes.wait_for(
            [channel.reader, *fds], pause, channel.writer if channel.unsent else writable
        )
        if channel.unsent:
            channel.send_more()
        if channel.reader in ready:
            stops: list[Stop] = channel.receive()
            self.give_back_rest()
            is_stopped = self.has_more and any(self.task in stop.tasks for stop in stops)
            if is_stopped and not self._board.stop_by:  # Then it gets its grace all the same.
                raise Interrupted(timed_out=False)
        return ready

    def output(self, stream: str, data: bytes) -> None:
        """Add to the running task's "out" or "err"."""
        buffer = self._output[stream]
        buffer += data
        if self.recording:
            self.recording.count_output(len(data))
        if stream == "err":
            self._stderr_tail = (self._stderr_tail + data)[-4 * REASON_CHARACTERS :]
        if len(buffer) >= INLINE_BYTES:
            self._send_output(stream)
            self.send()

    def add_note(self, line: str) -> None:
        """Add a line of our own to the task's stderr. It never becomes the reason for a failure."""
        start = b"" if self._stderr_tail[-1:] in (b"", b"\n") else b"\n"
        self._output["err"] += start + line.encode(errors="backslashreplace") + b"\n"

    def finish(
        self,
        exit_code: int | None = 0,
        reason: str = "",
        *,
        seconds: float | None = None,
        value: bytes = b"",
    ) -> None:
        """End the running task. Without a `reason`, a failure's is its last line of stderr."""
        now, task, results = time.monotonic(), self.task, self.update.results
        self._collect_progress()
        self._progress_file.empty()
        for stream in self._output_files:
            self._send_output(stream)
        stdout, stderr = bytes(self._output["out"]), bytes(self._output["err"])
        if exit_code and not reason:
            reason = describe_exit(exit_code, self.last_error_line)
        if reason or stderr or self._output_files:
            reason = reason[:REASON_CHARACTERS].encode(errors="backslashreplace").decode()
            results.details[task] = Detail(exit_code, reason, stderr, "", self._output_files)
        if self.recording:
            self.recording.task_ended(results, task)
        if usage := self.meter.take():
            results.usage[task] = usage
        results.tasks.append(task)
        results.seconds.append(now - self.started if seconds is None else seconds)
        results.stdout.append(stdout)
        if self.setup.spec.action in ("call", "graph"):
            results.values.append(value)
        self._bytes_held += len(stdout) + len(stderr) + len(value)
        self._advance(now)
        if self._bytes_held > MAX_UNSENT_BYTES or (reason and self.setup.spec.options.max_fails):
            self._next_tick = now
            if not self.catch_up:
                self.give_back(self.position)

    def remove_checkpoint(self) -> None:
        if not self.setup.spec.options.speculate:  # A copy of the task may still be using it.
            shutil.rmtree(self.checkpoint, ignore_errors=True)

    def add_effect(self, effect: Effect, children: list[bytes]) -> None:
        """Record what a task created. `children` holds the inputs of the tasks that it added."""
        for link in effect.children:
            link.position += len(self.update.children)
        self.update.effects.append(effect)
        self.update.children += children

    def hold(self, seconds: float) -> Stderr:
        """Go on to the next task, and leave this one to be finished in a later chunk."""
        self._collect_progress()
        self._progress_file.empty()
        self.update.held[self.task] = seconds
        stderr = Stderr(bytes(self._output["err"]), "err" in self._output_files)
        self._advance(time.monotonic())
        return stderr

    def resume(self, stderr: Stderr) -> None:
        self._output["err"] += stderr.unsent
        if stderr.is_in_file:
            self._output_files["err"] = ""

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Drop the progress and emitted results of a program that works on other tasks."""
        self._collect_progress()
        was_muted, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self._collect_progress()
            self.is_muted = was_muted

    def refuse(self, reason: str) -> None:
        """Report that the running task cannot start on this machine, though it may on another."""
        self.update.refused.append((self.task, reason))
        self._advance(time.monotonic())

    def abandon(self, interruption: Interrupted) -> None:
        if interruption.timed_out:
            self.finish(TIMED_OUT, self.timeout_reason)
        elif interruption.shortage:
            task, used_mb = self.task, ceil(self.meter.memory_mb)
            booked_mb = self.setup.spec.options.demand.memory_mb
            asked = f"{booked_mb:,} MB" if booked_mb else "none"
            reason = f"it used {used_mb:,} MB with {asked} booked, and {interruption.shortage}"
            self.finish(OUT_OF_MEMORY, f"out of memory: {reason}")
            self.update.results.details[task].outgrown_mb = used_mb
        else:
            if self._board.stop_by:
                self.update.stopped = True
                with suppress(OSError):
                    self.update.has_checkpoint = bool(os.listdir(self.checkpoint))
            self._progress_file.collect()
            self._progress_file.empty()
            self._advance(time.monotonic())

    @property
    def last_error_line(self) -> str:
        return last_line(self._stderr_tail)

    @property
    def timeout_reason(self) -> str:
        return f"timed out after {self.timeout_seconds:g} s"

    def give_back_rest(self) -> None:
        """Give back every task after the running one."""
        if self.limit > self.position + 1:
            if self.catch_up:
                self.catch_up()
            self.give_back(self.position + 1)

    def send(self, *, idle: bool = False) -> None:
        update, self.update = self.update, Update()
        if self.recording:
            self.recording.sending(update.results, is_idle=idle)
        update.idle = idle
        if idle:
            self._board.clear(self.chunk.slot)
        if self.has_more:
            update.running, update.running_seconds = self.task, time.monotonic() - self.started
            self._announced = self.position
        self._channel.send(update)

    def give_back(self, limit: int) -> None:
        self.update.unstarted += [item[0] for item in self.chunk.items[limit : self.limit]]
        self.limit = min(limit, self.limit)

    def _advance(self, now: float) -> None:
        self.position += 1
        self.meter.take()
        self._board.clear(self.chunk.slot)
        self.started = now
        self.timeout_seconds = self.setup.spec.options.timeout_seconds
        self._output["out"].clear()
        self._output["err"].clear()
        self._stderr_tail, self._output_files = b"", {}

    def _tick(self, now: float) -> None:
        self._next_tick = now + TICK_SECONDS
        self.give_back_rest()
        if not self.has_more:
            return
        self._collect_progress()
        self._guard_memory(now)
        if self.recording:
            self.recording.tick()
        if now - self.started >= INLINE_SECONDS:
            for stream in (name for name, buffer in self._output.items() if buffer):
                self._send_output(stream)
        update = self.update
        if self._announced != self.position or update.output or update.emitted or update.progress:
            self.send()

    def _guard_memory(self, now: float) -> None:
        self.meter.sample(now)
        chunk, booked_mb = self.chunk, self.setup.spec.options.demand.memory_mb
        used_mb = self.meter.memory_mb
        if shortage := why_stop(self._board, chunk.slot, used_mb, booked_mb, chunk.offered_mb):
            raise Interrupted(timed_out=False, shortage=shortage)

    def _send_output(self, stream: str) -> None:
        self._output_files[stream] = ""
        self.update.output.append((self.task, stream, bytes(self._output[stream])))
        self._output[stream].clear()

    def _collect_progress(self) -> None:
        progress, results = self._progress_file.collect()
        if self.is_muted:
            return
        self.update.progress = progress or self.update.progress
        self.update.emitted += [(self.task, Emission(*result)) for result in results]


def last_line(text: bytes) -> str:
    lines = text.decode(errors="replace").strip().splitlines()
    return lines[-1].strip() if lines else ""


def describe_exit(exit_code: int, last_error_line: str) -> str:
    what = f"exit {exit_code}"
    if exit_code < 0:
        known = -exit_code in set(signal.Signals)
        name = signal.Signals(-exit_code).name if known else str(-exit_code)
        what = f"killed by {name}{_LIMIT_SIGNALS.get(name, '')}"
    return f"{what}: {last_error_line}" if last_error_line else what
