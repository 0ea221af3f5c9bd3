"""One run of a filter: its pipes, and the things that a slot waits for it to do."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from math import inf
from typing import IO

from fsdispatch.slot.chunk_run import INLINE_BYTES, REASON_CHARACTERS, ChunkRun, last_line
from fsdispatch.slot.runner import Runner
from fsdispatch.system import processes
from fsdispatch.system.line_streams import HAS_TERMINALS, LineInput, make_terminal, make_waiter
from fsdispatch.system.processes import Child
from fsdispatch.system.stdin_probe import Look

# A program gets this long to block on its input: the first limit counts while a thread waits for
# input, and the second overall. To give up costs only time, since its exit proves the count too.
LISTENING_SECONDS, BLOCKING_SECONDS = 1.0, 10.0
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


class Printed:
    """What a filter has printed for one line."""

    __slots__ = ("_overflow", "_start", "newlines", "size", "surplus")

    def __init__(self) -> None:
        self.size = 0
        self.newlines = 0
        self.surplus = 0  # This counts the bytes after the first line.
        self._start = b""
        self._overflow: IO[bytes] | None = None

    def add(self, data: bytes) -> None:
        self.surplus += len(data if self.newlines else data.partition(b"\n")[2])
        self.newlines += data.count(b"\n")
        self.size += len(data)
        if len(self._start) < LARGE_BYTES:
            self._start += data
        else:
            self._overflow = self._overflow or tempfile.TemporaryFile()  # noqa: SIM115
            self._overflow.write(data)

    def pieces(self) -> Iterator[bytes]:
        """Yield the line with its end. It can be read only once."""
        yield self._start
        if self._overflow:
            with self._overflow as file:
                file.seek(0)
                yield from iter(lambda: file.read(INLINE_BYTES), b"")
        if not self.newlines:
            yield b"\n"

    @property
    def excerpt(self) -> str:
        return repr(self._start[:80].decode(errors="replace").removesuffix("\n"))


class FilterProgram:
    """A running filter. Each wait also ends if it exits or floods, and may raise Interrupted."""

    def __init__(
        self, runner: Runner, argv: list[str], env: dict[str, str], how: BufferingMode
    ) -> None:
        self.buffering = how
        self.printed = Printed()  # Its standard output goes here for now.
        self.banner = Printed()  # It printed this before it read anything.
        self.errors = b""  # This is the end of its standard error.
        self.has_answered = False  # An answer of this run has been accepted.
        self.is_blocked = False  # It can do nothing more until it gets input.
        self.lost_a_stage = False  # Part of a pipe has ended, and may swallow the next line.
        self._long_lived = runner.slot_context.long_lived
        self._stages: frozenset[str] | None = None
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
        self.stdin_probe = processes.stdin_probe_of(
            self.child.pid, self.stdin.reader, self._long_lived
        )
        self.await_output = make_waiter([self.out, self._err])

    @property
    def ending(self) -> tuple[int | None, str]:
        """This is its exit code, or None while it runs, and its last line of stderr."""
        return self.child.exit_code, last_line(self.errors)

    def give(self, data: bytes) -> None:
        self._unsent, self.is_blocked = memoryview(data), False

    def await_reading(self, run: ChunkRun) -> None:
        """Wait until it has taken all that it was given."""
        self._exchange_until(run, lambda _: self._has_read_all)

    def await_blocking(self, run: ChunkRun) -> None:
        """Wait until it is seen blocked on its input, or it is clear that this cannot be seen."""
        listening_since = began = time.monotonic()
        longest = min(BLOCKING_SECONDS, (run.setup.spec.options.timeout_seconds or inf) / 4)

        def is_over(_: float) -> bool:
            nonlocal listening_since
            look, now = self._look(), time.monotonic()
            if look is None or self.is_blocked:
                return True
            listening_since = listening_since if look.listening else now
            return now - listening_since > LISTENING_SECONDS or now - began > longest

        self._exchange_until(run, is_over)

    def await_answer(self, run: ChunkRun, idle_seconds: float, *, may_block: bool) -> None:
        """Wait until it has printed a line, is blocked, or has seemed idle for `idle_seconds`."""
        worked = measured = time.monotonic()
        cpu_seconds = 0.0

        def is_over(silent_seconds: float) -> bool:
            nonlocal worked, measured, cpu_seconds
            if self.printed.newlines or silent_seconds < _EAGER_SECONDS:
                return bool(self.printed.newlines)
            if may_block:
                self._look()
            now = time.monotonic()
            if not self._has_read_all:
                worked = now
            elif now - measured >= _MEASURE_SECONDS:
                from fsdispatch.system.process_usage import tree_cpu_seconds

                before, cpu_seconds = cpu_seconds, tree_cpu_seconds(self.child.pid)
                measured = now
                worked = now if abs(cpu_seconds - before) > _IDLE_CPU_SECONDS else worked
            return self.is_blocked or min(silent_seconds, now - worked) > idle_seconds

        self._exchange_until(run, is_over)

    def await_end(self, run: ChunkRun, idle_seconds: float) -> None:
        """End its input. Wait until it exits, or has been silent for `idle_seconds`."""

        def is_over(silent_seconds: float) -> bool:
            if not self._unsent and not self.stdin.has_ended:
                self.stdin.end()
            return silent_seconds > idle_seconds

        self.is_blocked = False
        self._exchange_until(run, is_over)

    def collect(self, run: ChunkRun) -> bool:
        """Take what it has written, and return whether there was standard output."""
        size = self.printed.size
        for _ in range(64):  # This is more than any pipe holds, in case it still writes.
            if not self.await_output(0):
                break
            self.printed.add(processes.read_now(self.out) or b"")
            if errors := processes.read_now(self._err):
                self.errors = (self.errors + errors)[-4 * REASON_CHARACTERS :]
                if not run.is_muted:
                    run.output("err", errors)
        return self.printed.size > size

    def kill(self) -> None:
        self._long_lived.discard(self.child.pid)
        self.child.kill(self._long_lived)
        self.stdin_probe.close()
        self._close_streams()

    @property
    def _has_read_all(self) -> bool:
        return not (self._unsent or self.stdin.has_unread)

    def _close_streams(self) -> None:
        self.stdin.close()
        for fd in self._fds:
            os.close(fd)

    def _look(self) -> Look | None:
        has_read_all = self._has_read_all
        look = self.stdin_probe.look()
        if look and look.listening and not look.may_act and has_read_all:
            self.is_blocked = True
            self._stages = look.piped if self._stages is None else self._stages
            self.lost_a_stage = not all(map(os.path.exists, self._stages - look.piped))
        return look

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
            # Nothing signals that a program has read or blocked, so ask ever less often.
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
