"""One run of a filter: its pipes, and the things that a slot waits for it to do."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cached_property
from typing import IO

from msgspec import Struct

from fsdispatch.slot.chunk_run import INLINE_BYTES, REASON_CHARACTERS, ChunkRun, last_line
from fsdispatch.slot.runner import Runner
from fsdispatch.system import processes
from fsdispatch.system.line_streams import (
    HAS_TERMINALS,
    LineInput,
    ReadCheck,
    make_terminal,
    make_waiter,
)
from fsdispatch.system.process_usage import any_has_threads, tree_of, usage_of
from fsdispatch.system.processes import Child

LARGE_BYTES = 1 << 20
_MEASURE_SECONDS, _IDLE_CPU_SECONDS = 1.0, 0.03  # Timers alone use less CPU in that time.
_EAGER_SECONDS = 0.0005  # The shortest pause of poll(2) is longer than this.


class BufferingMode(IntEnum):
    """The ways to get an answer out of a program's buffers, from the plainest to the surest."""

    PIPES = 0
    TERMINAL_OUT = 1
    TERMINAL_BOTH = 2
    ONE_LINE = 3

    @property
    def surer(self) -> "BufferingMode":
        return BufferingMode(self + 1) if HAS_TERMINALS else BufferingMode.ONE_LINE


class Printed(Struct, gc=False):
    """What a filter has printed for one line."""

    start: bytes = b""
    newlines: int = 0
    surplus: int = 0  # This counts the bytes after the first line.
    overflow: IO[bytes] | None = None  # This holds what came after a large `start`.

    def add(self, data: bytes) -> None:
        self.surplus += len(data if self.newlines else data.partition(b"\n")[2])
        self.newlines += data.count(b"\n")
        if len(self.start) < LARGE_BYTES:
            self.start += data
        else:
            self.overflow = self.overflow or tempfile.TemporaryFile()  # noqa: SIM115
            self.overflow.write(data)

    def replace(self, data: bytes) -> None:
        self.start, self.newlines, self.surplus = b"", 0, 0
        self.add(data)

    def pieces(self) -> Iterator[bytes]:
        """Yield the line with its end. It can be read only once."""
        yield self.start
        if self.overflow:
            with self.overflow as file:
                file.seek(0)
                yield from iter(lambda: file.read(INLINE_BYTES), b"")
        if not self.newlines:
            yield b"\n"


class FilterProgram:
    """A running filter. Each wait also ends if it exits or floods, and may raise Interrupted."""

    def __init__(
        self, runner: Runner, argv: list[str], env: dict[str, str], how: BufferingMode
    ) -> None:
        self.buffering = how
        self.printed = Printed()  # Its standard output goes here for now.
        self.errors = b""  # This is the end of its standard error.
        self.late_errors: bytearray | None = None  # If set, its standard error is added here.
        self.start_seconds = 0.0  # It took this long to read its first line.
        self._long_lived = runner.slot_context.long_lived
        self._unsent = memoryview(b"")
        on_terminal = how in (BufferingMode.TERMINAL_OUT, BufferingMode.TERMINAL_BOTH)
        if on_terminal:
            env = {**env, "TERM": "dumb", "NO_COLOR": "1"}
        self.stdin = LineInput(terminal=how is BufferingMode.TERMINAL_BOTH)
        self.out, out = make_terminal() if on_terminal else processes.make_pipe()
        self._err, err = processes.make_pipe()
        self.progress_fd = os.open(runner.slot_context.progress_path, os.O_RDONLY)
        self._fds = self.out, self._err, self.progress_fd, out, err
        try:
            self.child = Child(argv[0], argv, env, (self.stdin.reader, out, err))
        except OSError:
            self._close_streams()
            raise
        self._long_lived.add(self.child.pid)
        self.read_check = ReadCheck(self.child.pid)
        self.await_output = make_waiter([self.out, self._err])

    @property
    def ending(self) -> tuple[int | None, str]:
        """This is its exit code, or None while it runs, and its last line of stderr."""
        return self.child.exit_code, last_line(self.errors)

    @cached_property
    def has_stages(self) -> bool:
        """It is several processes, so one may read while another still prints."""
        return len(tree_of(self.child.pid)) > 1

    @cached_property
    def is_concurrent(self) -> bool:
        """It has threads or an event loop, so it may read while it works on a line."""
        return self.stdin.is_polled or any_has_threads(tree_of(self.child.pid))

    def give(self, data: bytes) -> None:
        self._unsent = memoryview(bytes(self._unsent) + data)

    def end_input(self, run: ChunkRun) -> None:
        self._exchange_until(run, lambda _: not self._unsent)
        if not self.stdin.has_ended:
            self.stdin.end()

    def await_reading(self, run: ChunkRun) -> None:
        """Wait until it has taken all that it was given."""
        self._exchange_until(run, lambda _: not (self._unsent or self.stdin.has_unread))

    def await_lines(self, run: ChunkRun, count: float, idle_seconds: float) -> None:
        """Wait until it has printed so many lines, or has neither printed nor worked for a time."""
        worked = time.monotonic()
        due, cpu_seconds, is_busy = worked + _MEASURE_SECONDS / 4, 0.0, False

        def is_over(silent_seconds: float) -> bool:
            nonlocal worked, due, cpu_seconds, is_busy
            now = time.monotonic()
            if now >= due:
                usages = usage_of(tree_of(self.child.pid)).values()
                before, cpu_seconds = cpu_seconds, sum(usage.cpu_seconds for usage in usages)
                is_busy = abs(cpu_seconds - before) > _IDLE_CPU_SECONDS
                due, worked = now + _MEASURE_SECONDS, now if is_busy else worked
            is_idle = not is_busy and min(silent_seconds, now - worked) > idle_seconds
            return is_idle or self.printed.newlines >= count

        self._exchange_until(run, is_over)

    def listen(self, run: ChunkRun, seconds: float) -> None:
        """Wait for so long, unless it prints more than its answer."""
        self._exchange_until(run, lambda silent: silent >= seconds or bool(self.printed.surplus))

    def collect(self, run: ChunkRun) -> bool:
        """Take what it has written, and return whether there was standard output."""
        has_printed = False
        for _ in range(64):  # This is more than any pipe holds, in case it still writes.
            if not self.await_output(0):
                break
            if output := processes.read_now(self.out):
                self.printed.add(output)
                has_printed = True
            if errors := processes.read_now(self._err):
                self.errors = (self.errors + errors)[-4 * REASON_CHARACTERS :]
                if self.late_errors is not None:
                    self.late_errors += errors[: max(0, LARGE_BYTES - len(self.late_errors))]
                elif not run.is_muted:
                    run.output("err", errors)
        return has_printed

    def kill(self) -> None:
        self._long_lived.discard(self.child.pid)
        self.child.kill(self._long_lived)
        self.read_check.close()
        self._close_streams()

    def _close_streams(self) -> None:
        self.stdin.close()
        for fd in self._fds:
            os.close(fd)

    def _exchange_until(self, run: ChunkRun, is_over: Callable[[float], bool]) -> None:
        """Pass input and output along. `is_over` is told how long it is since either moved."""
        moved, pause = time.monotonic(), 0.0
        while True:
            if self._exchange(run, pause):
                moved = time.monotonic()
            silent_seconds = time.monotonic() - moved
            is_flooding = self.printed.surplus > LARGE_BYTES
            if is_flooding or self.child.poll() is not None or is_over(silent_seconds):
                self.child.poll()
                self.collect(run)  # Only now is it known to be all.
                return
            # Nothing signals that a program has read, so ask ever less often.
            pause = silent_seconds / 8
            if silent_seconds < _EAGER_SECONDS:
                pause = 0.0
                time.sleep(_EAGER_SECONDS / 50)  # To yield would lose a busy machine's time slice.

    def _exchange(self, run: ChunkRun, seconds: float) -> bool:
        """Move what can be moved, and return whether any input or standard output did."""
        sent = processes.write_now(self.stdin.writer, bytes(self._unsent)) if self._unsent else 0
        self._unsent = self._unsent[sent:]
        fds = [self.out, self._err, *filter(None, [self.child.exit_fd])]
        ready = run.wait(fds, seconds, self.stdin.writer if self._unsent else None)
        return (any(fd in ready for fd in fds) and self.collect(run)) or bool(sent)
