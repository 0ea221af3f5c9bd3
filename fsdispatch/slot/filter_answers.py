"""Gets one answer for each line out of a filter, and proves whose answer is whose.

The filter gets one line at a time, so it cannot reorder them. Its answers are accepted only once it
can print no more, and their count is right. There are two ways to know that it can print no more:

- It has exited. So its input is ended from time to time, and it is started again.
- Linux shows that all its threads wait for input. That is the same proof without a new start, and
  it comes after every line.

Where the count is wrong, the lines since the last proof run again in smaller groups. A line fails
only when it is the one line since a proof.

A count cannot show an extra line that a later missing one makes up for. So a filter that is not
seen waiting gets each line's end only after it has read the rest of that line. One that reads,
answers and reads again has by then printed all that it will about the line before.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

from fsdispatch.slot.chunk_run import TIMED_OUT, ChunkRun, Interrupted, describe_exit
from fsdispatch.slot.filter_program import BufferingMode, FilterProgram, Printed
from fsdispatch.slot.runner import allow_for_shutdown
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system.line_streams import fits_terminal

IDLE_ANSWER_SECONDS = 10.0  # A program that only seems idle gets this long to answer.
EXIT_SECONDS = 2.0  # A program gets at least this long to exit after its last answer.
FLUSH_SECONDS = 1.0  # An answer this soon after the end of input had been waiting in a buffer.
_SUSPICIOUS_SURPLUSES = 3  # After this many lines get extra ones, a footer is suspected.
_NOT_STARTED = (126, 127)  # A shell, stdbuf and env exit with these.
_RULE = "It must print one line for each input, and all else to standard error"


class Line:
    """An input, and what has become of it."""

    __slots__ = ("answer", "exit_code", "is_decided", "reason", "seconds", "text", "was_unanswered")

    def __init__(self, text: bytes) -> None:
        self.text = text  # This lacks the line's end.
        self.answer = Printed()
        self.seconds = 0.0
        self.was_unanswered = False  # If an earlier run gave no answer, waiting is of no use.
        self.is_decided = False
        self.reason = ""  # This says why it failed.
        self.exit_code: int | None = 0

    def fail(self, reason: str, exit_code: int | None = None) -> None:
        self.is_decided, self.reason, self.exit_code = True, reason, exit_code


class _EmptyRun(NamedTuple):
    """What the filter does with no input."""

    printed: Printed
    ending: tuple[int | None, str]


class Answers:
    """Decides each line's answer. A method raises Interrupted only if its task is cancelled."""

    def __init__(self, start: Callable[[ChunkRun, BufferingMode], FilterProgram]) -> None:
        self.program: FilterProgram | None = None
        self.unproven: list[Line] = []  # The program has been given these since the last proof.
        self.end_seconds = 0.0  # The program last took this long to exit.
        self._start = start
        self._doubted: list[list[Line]] = []  # These groups must run again, the last one first.
        self._buffering = BufferingMode.PIPES
        self._idle_seconds = IDLE_ANSWER_SECONDS
        self._longest_seconds = 0.0  # No line has taken longer, even with a start before it.
        self._shows_blocking = True
        self._empty_run: _EmptyRun | None = None
        self._has_failed_for_banner = False
        self._has_accepted = False
        self._never_exits = False  # It stays after its input has ended, once it has had a line.
        self._lone_surpluses = 0
        self._fails_always = ""  # This is the reason, once it is plain that every line would fail.

    def ask(self, run: ChunkRun, line: Line) -> None:
        """Give the filter a line, which is then either decided or the last of `unproven`."""
        while not self._give(run, line):
            self._run_doubted(run)
            run.started = time.monotonic()
        self._run_doubted(run)

    def take_over(self, run: ChunkRun, line: Line) -> None:
        """Await the answer to a line that the program was given while it waited for input."""
        assert self.program
        self.program.printed, self.program.errors = line.answer, b""
        self.unproven.append(line)
        try:
            self._await_answer(run, self.program, line)
        except Interrupted as interruption:
            self._time_out(run, interruption)
        self._run_doubted(run)

    def prove(self, run: ChunkRun) -> None:
        """Decide every line."""
        with run.muted():
            self._end_group(run)
        self._run_doubted(run)

    def forget(self) -> None:
        self._kill()
        self.unproven, self._doubted = [], []

    def _kill(self) -> None:
        program, self.program = self.program, None
        if program:
            program.kill()

    def _run_doubted(self, run: ChunkRun) -> None:
        while self._doubted:
            with run.muted():
                group = self._doubted.pop()
                for position, line in enumerate(group):
                    run.started = time.monotonic()
                    depth = len(self._doubted)
                    rest = position + self._give(run, line)
                    if rest == position or len(self._doubted) > depth:
                        self._doubted[depth:depth] = filter(None, [group[rest:]])
                        break
                self._end_group(run)
            run.started = time.monotonic()

    def _end_group(self, run: ChunkRun) -> None:
        if self.program and self.unproven:
            run.started = time.monotonic()
            try:
                self._end_input(run, self.program)
            except Interrupted as interruption:
                self._time_out(run, interruption)

    def _give(self, run: ChunkRun, line: Line) -> bool:
        """Give a line and await its answer. Return False if the program never got the line."""
        if self._fails_always:
            line.fail(self._fails_always)
            return True
        line.answer = Printed()
        try:
            if not self._prepare(run, line):
                return False
            assert self.program
            self._await_answer(run, self.program, line)
        except Interrupted as interruption:
            self._time_out(run, interruption)
        return line.is_decided or self._holds(line)

    def _holds(self, line: Line) -> bool:
        return any(group[-1] is line for group in (self.unproven, *self._doubted) if group)

    def _prepare(self, run: ChunkRun, line: Line) -> bool:
        """Give the line, unless the program turns out not to be ready for it."""
        buffering, program = self._buffering, self.program
        if buffering is BufferingMode.TERMINAL_BOTH and not fits_terminal(line.text + b"\n"):
            buffering = BufferingMode.ONE_LINE
        if program is None:
            self._begin(run, line, buffering)
            return True
        program.collect(run)
        is_ready = program.child.poll() is None and program.buffering is buffering
        if not self.unproven:  # It was seen waiting for input.
            if not is_ready or program.printed.size:
                self._kill()
                return False
            program.give(line.text + b"\n")
        else:
            if not is_ready or program.printed.surplus:
                self._end_input(run, program)
                return False
            program.printed = line.answer
            program.give(line.text)
            program.await_reading(run)
            if line.answer.newlines or program.child.exit_code is not None:
                program.printed = self.unproven[-1].answer
                if line.answer.size:
                    program.printed.add(next(line.answer.pieces()))
                self._judge(run, program)
                return False
            program.give(b"\n")
        program.printed, program.errors = line.answer, b""
        self.unproven.append(line)
        return True

    def _begin(self, run: ChunkRun, line: Line, buffering: BufferingMode) -> None:
        program = self.program = self._start(run, buffering)
        self.unproven.append(line)
        unsent = line.text + b"\n"
        if buffering is not BufferingMode.ONE_LINE:
            if self._shows_blocking:
                program.await_blocking(run)
            if not program.is_blocked:
                program.give(line.text)
                program.await_reading(run)
                unsent = b"\n"
            # Less than a line may be the start of an answer, as from `cat`.
            if program.printed.newlines or program.is_blocked:
                program.banner, program.printed = program.printed, Printed()
                self._shows_blocking = self._shows_blocking and program.is_blocked  # See `_judge`.
        line.answer = program.printed
        program.give(unsent)

    def _await_answer(self, run: ChunkRun, program: FilterProgram, line: Line) -> None:
        if program.buffering is not BufferingMode.ONE_LINE and not line.was_unanswered:
            program.await_answer(run, self._idle_seconds, may_block=self._shows_blocking)
        line.seconds = time.monotonic() - run.started
        if not line.answer.newlines:
            return self._end_input(run, program)
        if self._shows_blocking:
            with _unless_timed_out():
                program.await_blocking(run)
            self._shows_blocking = program.is_blocked or program.child.exit_code is not None
        if program.child.exit_code is not None or (line.answer.surplus and not program.is_blocked):
            return self._judge(run, program)
        if program.is_blocked:
            self.unproven = []
            self._accept(program, [line])
            program.printed = Printed()
            if program.lost_a_stage:
                self._kill()
        return None

    def _end_input(self, run: ChunkRun, program: FilterProgram) -> None:
        line, was_blocked, began = self.unproven[-1], program.is_blocked, time.monotonic()
        if line.answer.surplus or program.child.poll() is not None:
            program.collect(run)
            return self._judge(run, program)
        if line.answer.newlines:
            self._await_exit(run, program)
            self.end_seconds = time.monotonic() - began
            return self._judge(run, program)
        program.await_end(run, inf)
        line.seconds = time.monotonic() - run.started
        if line.answer.size and not (line.answer.surplus or line.was_unanswered):
            is_late = time.monotonic() - began > FLUSH_SECONDS
            if not was_blocked and (is_late or self.unproven[1:]):  # It was only slow.
                self._idle_seconds = max(self._idle_seconds, 4 * line.seconds)
            elif program.buffering is not BufferingMode.ONE_LINE and not program.has_answered:
                self._buffering = program.buffering.surer
        return self._judge(run, program, answered_at_end=True)

    def _await_exit(self, run: ChunkRun, program: FilterProgram) -> None:
        """Wait for the exit. Some filters never exit, so only one that usually does gets long."""
        longest = max(line.seconds for line in self.unproven)
        if self._empty_run and self._empty_run.ending[0] is not None and not self._never_exits:
            program.await_end(run, self._idle_seconds + 2 * longest)
            self._never_exits = program.child.poll() is None  # As with an open pool of threads.
        else:
            with _unless_timed_out():
                program.await_end(run, max(EXIT_SECONDS, 2 * longest))

    def _judge(
        self, run: ChunkRun, program: FilterProgram, *, answered_at_end: bool = False
    ) -> None:
        """Accept, fail or rerun the unproven lines, once the program can print no more."""
        lines, ending, was_ended = self.unproven, program.ending, program.stdin.has_ended
        line, exit_code = lines[-1], ending[0]
        answer, how = line.answer, describe_exit(exit_code or 0, ending[1])
        self._kill()
        self._longest_seconds = max(self._longest_seconds, *(each.seconds for each in lines))
        if exit_code in _NOT_STARTED and not (program.has_answered or answer.size or lines[1:]):
            raise CannotStart(f"cannot start the filter: {ending[1]}")
        allow_for_shutdown(run, exit_code or 0)
        self.unproven = []
        banner = program.banner
        if banner.size and not (self._shows_blocking or self._run_empty(run).printed.size):
            # It came after the start of the first line, and so may be an answer to that.
            lines[0].fail(_banner_reason(banner))
            return self._doubted.extend(filter(None, [lines[1:]]))
        if answer.surplus:
            reason = _surplus_reason(answer)
            self._lone_surpluses += len(lines) == 1
            if self._lone_surpluses == _SUSPICIOUS_SURPLUSES and not self._has_accepted:
                self._fails_always = self._unasked_output(run, program)
        elif not answer.size:
            if exit_code == 0:  # Each of the others had a line before this one was given.
                self._accept(program, lines[:-1])
                if lines[1:]:
                    line.was_unanswered = True
                    return self._doubted.append([line])
            reason = f"the filter printed no answer{f' ({how})' * bool(exit_code)}. {_RULE}"
            if not was_ended:
                reason = f"the filter ended without an answer ({how})"
        elif exit_code != 0 and not (was_ended and self._is_usual(run, ending)):
            reason = f"the filter died after printing {answer.excerpt} ({how})"
            if exit_code is None:  # It is now known to exit, so it will be given longer.
                return self._doubted.append(lines)
        elif not (answered_at_end and (reason := self._unasked_output(run, program))):
            return self._accept(program, lines)
        return self._blame(run, lines, reason, exit_code or None, is_last_suspect=not was_ended)

    def _accept(self, program: FilterProgram, lines: list[Line]) -> None:
        for line in lines:
            line.is_decided = program.has_answered = self._has_accepted = True
            if line.answer.surplus:
                line.fail(_surplus_reason(line.answer))
            elif program.banner.size and not self._has_failed_for_banner:
                self._has_failed_for_banner = True
                line.fail(_banner_reason(program.banner))

    def _blame(
        self,
        run: ChunkRun,
        lines: list[Line],
        reason: str,
        exit_code: int | None,
        *,
        is_last_suspect: bool,
    ) -> None:
        if len(lines) == 1:
            return lines[0].fail(reason, exit_code)
        # If the first guess was wrong, halving keeps the number of starts small.
        cut = -1 if is_last_suspect and not run.is_muted else len(lines) // 2
        return self._doubted.extend((lines[cut:], lines[:cut]))

    def _time_out(self, run: ChunkRun, interruption: Interrupted) -> None:
        if self.program:
            self.program.collect(run)
        if not interruption.timed_out:
            raise interruption
        self._kill()
        lines, self.unproven = self.unproven, []
        lines[-1].seconds = time.monotonic() - run.started
        self._blame(run, lines, run.timeout_reason, TIMED_OUT, is_last_suspect=True)
        run.started = time.monotonic()

    def _is_usual(self, run: ChunkRun, ending: tuple[int | None, str]) -> bool:
        """Return whether the filter always ends so, as one does that lets EOFError go uncaught."""
        usual = self._run_empty(run).ending
        return ending == usual or (ending[0] is None and (usual[0] is None or self._never_exits))

    def _unasked_output(self, run: ChunkRun, program: FilterProgram) -> str:
        """Return a reason for failure if the filter prints a heading or a total with no input."""
        printed = self._run_empty(run).printed
        if printed.size and (printed.newlines > program.banner.newlines or not program.banner.size):
            return f"the filter prints {printed.excerpt} even with no input. {_RULE}"
        return ""

    def _run_empty(self, run: ChunkRun) -> _EmptyRun:
        if self._empty_run is None:
            with run.muted():
                run.started = time.monotonic()
                program = self.program = self._start(run, BufferingMode.ONE_LINE)
                with _unless_timed_out():
                    program.await_end(run, self._idle_seconds + 2 * self._longest_seconds)
                self._empty_run = _EmptyRun(program.printed, program.ending)
                self._kill()
                run.started = time.monotonic()
        return self._empty_run


@contextmanager
def _unless_timed_out() -> Iterator[None]:
    """Let --timeout merely cut short a wait that may be in vain."""
    try:
        yield
    except Interrupted as interruption:
        if not interruption.timed_out:
            raise


def _banner_reason(banner: Printed) -> str:
    return f"the filter printed {banner.excerpt} before it got the line. {_RULE}"


def _surplus_reason(answer: Printed) -> str:
    return f"the filter printed more than one line: {answer.excerpt}. {_RULE}"
