"""One run of a filter: gives it a line, and finds out when it has said all it will about it."""

import os
import time
from enum import Enum, IntEnum, auto

from fsdispatch.slot.runner import Runner
from fsdispatch.slot.turn import SPILL_BYTES, Turn
from fsdispatch.system import processes
from fsdispatch.system.appetite import Look, appetite_of
from fsdispatch.system.line_streams import HAS_TERMINALS, LineInput, make_terminal, make_waiter
from fsdispatch.system.processes import Child

BACKGROUND_SECONDS = 2.0  # A thread that stays active this long is taken to be so for good.
UNSEEN_START_SECONDS = 10.0  # For a program to be seen reading, before it gets a line anyway.
LAST_WORD_SECONDS = 0.02  # For a surplus to show, when the program's rest cannot be seen.
FLOOD_BYTES = 1 << 20
_EAGER_SECONDS = 0.0005  # The shortest real pause is longer than this.


class Plumbing(IntEnum):
    """From the plainest to the surest way of getting an answer out of a program's buffers."""

    PIPES = 0
    TERMINAL_OUT = 1
    TERMINAL_BOTH = 2
    ONE_LINE = 3

    @property
    def surer(self) -> "Plumbing":
        return Plumbing(self + 1) if HAS_TERMINALS else Plumbing.ONE_LINE


class Outcome(Enum):
    STARVED = auto()  # It can do nothing more until it gets input.
    QUIET = auto()  # It seems to have finished, but might yet print.
    ENDED = auto()
    FLOODED = auto()


class Printed:
    """What a filter has printed for one line."""

    def __init__(self) -> None:
        self.data = bytearray()  # Less the start of a long answer, which has been passed on.
        self.size = 0
        self.newlines = 0
        self.surplus = 0  # Bytes after the first line.

    def add(self, data: bytes) -> None:
        self.surplus += len(data if self.newlines else data.partition(b"\n")[2])
        self.newlines += data.count(b"\n")
        self.size += len(data)
        self.data += data

    @property
    def excerpt(self) -> str:
        return repr(self.data[:80].decode(errors="replace").removesuffix("\n"))


class FilterProgram:
    def __init__(self, runner: Runner, argv: list[str], env: dict[str, str], how: Plumbing) -> None:
        self.plumbing = how
        self.answers = 0
        self.answered_at = 0.0
        self.is_on_task = True  # Otherwise nothing that it writes is kept.
        self.was_seen_reading = False
        self.is_trusted = True  # It was seen to starve after the last line.
        self.lost_a_stage = False  # As `a | head -1` does, which would swallow the next line.
        self._residents = runner.workplace.residents
        self._stages: frozenset[str] = frozenset()
        self._background: frozenset[str] = frozenset()
        self._unsent = memoryview(b"")
        on_terminal = how in (Plumbing.TERMINAL_OUT, Plumbing.TERMINAL_BOTH)
        if on_terminal:
            env = {**env, "TERM": "dumb", "NO_COLOR": "1"}
        self.stdin = LineInput(terminal=how is Plumbing.TERMINAL_BOTH)
        self.out, out = make_terminal() if on_terminal else processes.make_pipe()
        self._err, err = processes.make_pipe()
        self.posts = os.open(runner.workplace.posts, os.O_RDONLY)  # Empty until it posts.
        self._fds = self.out, self._err, self.posts, out, err
        try:
            self.child = Child(argv[0], argv, env, (self.stdin.reader, out, err))
        except OSError:
            self._close_streams()
            raise
        self._residents.add(self.child.pid)
        self.appetite = appetite_of(self.child.pid, self.stdin.reader, self._residents)
        self.await_output = make_waiter([self.out, self._err])

    def give(self, line: bytes) -> None:
        self._unsent = memoryview(line)

    def await_start(self, turn: Turn, printed: Printed) -> Outcome:
        return self._attend(turn, printed, None)

    def await_answer(self, turn: Turn, printed: Printed, patience: float) -> Outcome:
        """`patience` is how long it may seem idle without an answer."""
        return self._attend(turn, printed, patience)

    def await_end(self, turn: Turn, printed: Printed) -> Outcome:
        """End its input."""
        while self.child.poll() is None:
            if not self._unsent and not self.stdin.has_ended:
                self.stdin.end()
            self._exchange(turn, printed, 0.01)
            if printed.surplus > FLOOD_BYTES:
                return Outcome.FLOODED
        self.collect(turn, printed)
        return Outcome.ENDED

    def collect(self, turn: Turn, printed: Printed) -> bool:
        """Take what it has written. True if there was standard output."""
        size = printed.size
        for _ in range(64):  # More than any pipe holds, in case it still writes.
            if not self.await_output(0):
                break
            printed.add(processes.read_now(self.out) or b"")
            if (errors := processes.read_now(self._err)) and self.is_on_task:
                turn.output("err", errors)
        if len(printed.data) > SPILL_BYTES and not printed.newlines:
            if self.is_on_task:
                turn.output("out", bytes(printed.data))
            printed.data.clear()
        return printed.size > size

    def kill(self) -> None:
        self._residents.discard(self.child.pid)
        self.child.kill(self._residents)
        self.appetite.close()
        self._close_streams()

    def _close_streams(self) -> None:
        self.stdin.close()
        for fd in self._fds:
            os.close(fd)

    def _exchange(self, turn: Turn, printed: Printed, seconds: float) -> bool:
        """True if any input or standard output moved."""
        sent = processes.write_now(self.stdin.writer, bytes(self._unsent)) if self._unsent else 0
        self._unsent = self._unsent[sent:]
        fds = [self.out, self._err, *filter(None, [self.child.exit_fd])]
        ready = turn.wait(fds, seconds, self.stdin.writer if self._unsent else None)
        return (any(fd in ready for fd in fds) and self.collect(turn, printed)) or bool(sent)

    def _attend(self, turn: Turn, printed: Printed, patience: float | None) -> Outcome:
        moved = worked = time.monotonic()
        pause = 0.0
        while True:
            has_moved = self._exchange(turn, printed, pause)
            now = time.monotonic()
            if has_moved:
                moved = worked = now
            if printed.surplus > FLOOD_BYTES:
                return Outcome.FLOODED
            if self.child.poll() is not None:
                self.collect(turn, printed)
                return Outcome.ENDED
            if self._unsent or self.stdin.has_unread:
                worked = now
            else:
                look = self.appetite.look()
                if look and look.running:
                    worked = now
                outcome = self._judge(look, turn, printed, patience, now - moved, now - worked)
                if outcome:
                    self.collect(turn, printed)  # Only after the look is it known to be all.
                    if self.child.poll() is not None:
                        continue
                    self.answered_at = moved
                    return outcome
            # Nothing signals that a program has come to rest, so look again, ever less often.
            pause = (now - moved) / 8
            if now - moved < _EAGER_SECONDS and (printed.size or has_moved):
                pause = 0.0
                processes.give_way()

    def _judge(
        self,
        look: Look | None,
        turn: Turn,
        printed: Printed,
        patience: float | None,
        silent_seconds: float,
        idle_seconds: float,
    ) -> Outcome | None:
        if look and look.listening:
            self.was_seen_reading = True
            self._background -= look.piped
            if not look.active:
                if patience is None:
                    self._stages = look.piped
                self.lost_a_stage = not all(map(os.path.exists, self._stages - look.piped))
                return Outcome.STARVED
            if silent_seconds >= BACKGROUND_SECONDS and (printed.newlines or patience is None):
                self._background |= look.active
        elif look and self.was_seen_reading:
            return None
        if patience is None:
            if look and not look.listening:
                return Outcome.QUIET if silent_seconds >= UNSEEN_START_SECONDS else None
            needed = BACKGROUND_SECONDS if look else LAST_WORD_SECONDS
        elif not printed.newlines:
            return Outcome.QUIET if idle_seconds >= patience else None
        elif look and look.listening and not look.active <= self._background:
            return None
        else:
            needed = LAST_WORD_SECONDS if turn.position + 1 == turn.limit else 0.0
        return Outcome.QUIET if silent_seconds >= needed else None
