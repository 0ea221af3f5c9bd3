"""Gets one answer for each line out of a filter, and proves whose answer is whose.

A run gives the filter one line at a time, each once the line before has an answer. Then it ends the
input. The answers are accepted only if the filter has printed nothing more by the time it exits.
Otherwise the lines run again in smaller groups, and a line fails only when it has run alone.

That count leaves one doubt: an extra line may have stood in for a later missing one. So each line's
end is kept back until the filter has read the rest of that line. A filter that reads, answers and
reads again has by then printed all that it will about the line before.

For one that reads ahead, only a second run in reverse order removes the doubt: the missing line
then comes first, and nothing can stand in for it. That doubles the work, so it is done only after
a wrong count. Until then, `Pace` plans pauses in which an extra line shows.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

from msgspec import Struct

from fsdispatch.slot.chunk_run import TIMED_OUT, ChunkRun, Interrupted, Stderr, describe_exit
from fsdispatch.slot.filter_pace import Pace
from fsdispatch.slot.filter_program import LARGE_BYTES, BufferingMode, FilterProgram, Printed
from fsdispatch.slot.runner import allow_for_shutdown
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system.line_streams import fits_terminal

ANSWER_SECONDS = 0.5  # Input is ended if an answer is this late. A slow filter can still give it.
SKIP_SECONDS = 0.05  # This takes its place once a line has had no answer.
IDLE_SECONDS = 10.0  # A filter gets this long to answer or exit before it is known not to.
EXIT_SECONDS = 2.0  # One that is known not to exit gets this long to print more.
STUCK_SECONDS = 30.0  # One that is known not to exit gets this long to answer.
_WARY_RUNS = 10  # After a wrong count, this many runs are repeated in reverse order.
_SUSPICIOUS_SURPLUSES = 3  # After this many lines get extra ones, a footer is suspected.
_NOT_STARTED = (126, 127)  # A shell, stdbuf and env exit with these.
_RULE = "It must print one line for each input, and all else to standard error"


class Line(Struct, gc=False, eq=False):
    """An input, and what has become of it."""

    text: bytes  # This lacks the line's end.
    answer: Printed
    seconds: float = 0.0
    is_decided: bool = False
    reason: str = ""  # This says why it failed.
    exit_code: int | None = 0
    stderr: Stderr | None = None
    late_errors: bytearray | None = None  # The filter wrote this to stderr after the answer.

    def fail(self, reason: str, exit_code: int | None = None) -> None:
        self.is_decided, self.reason, self.exit_code = True, reason, exit_code


class _Group(NamedTuple):
    """Lines that must run again, and what their run is to find out."""

    lines: list[Line]
    is_reversed: bool = False  # They have all had answers in the opposite order.
    is_patient: bool = False  # The line may have lacked its answer because input ended too soon.
    is_unsplit: bool = False  # The line may have had two answers because it came in two parts.


class _EmptyRun(NamedTuple):
    """What the filter does with no input."""

    printed: bytes
    ending: tuple[int | None, str]


class Answers:
    """Decides each line's answer. A method raises Interrupted only if its task is cancelled."""

    def __init__(self, start: Callable[[ChunkRun, BufferingMode], FilterProgram]) -> None:
        self.program: FilterProgram | None = None
        self.unproven: list[Line] = []  # The running program has been given these.
        self._pace = Pace()
        self.pause = 0.0  # The next line waits for this long.
        self.end_seconds = 0.0  # The program last took this long to exit.
        self._splits_lines = True
        self._start = start
        self._doubted: list[_Group] = []  # The last one runs first.
        self._group = _Group([])  # This one is running again now.
        self._wary_runs = 0
        self._buffering = BufferingMode.PIPES
        self._flushes = False  # It has answered before the end of its input.
        self._least_patience = ANSWER_SECONDS
        self._may_quit = False  # It may have dropped its latest line because input ended.
        self._skips = False  # It has left a line unanswered, however long we waited.
        self._exits: bool | None = None
        self._empty_run: _EmptyRun | None = None
        self._banner = b""
        self._has_accepted = False
        self._lone_surpluses = 0
        self._fails_always = ""  # This is the reason, once it is plain that every line would fail.

    def ask(self, run: ChunkRun, line: Line, *, is_sent: bool) -> None:
        """Get a line decided, or else last in `unproven`. The filter may have it already."""
        while not self._give(run, line, is_sent=is_sent):
            self._run_doubted(run)
            line.answer, is_sent, run.started = Printed(), False, time.monotonic()
        self._run_doubted(run)

    def prove(self, run: ChunkRun) -> None:
        """Decide every line."""
        with run.muted():
            self._end_run(run)
        self._run_doubted(run)

    def forget(self) -> None:
        self._kill()
        self.unproven, self._doubted, self._group = [], [], _Group([])

    def _idle_seconds(self, least: float) -> float:
        return least + 2 * self._pace.longest + (self.program.start_seconds if self.program else 0)

    def _kill(self) -> None:
        program, self.program = self.program, None
        if program:
            program.kill()

    def _run_doubted(self, run: ChunkRun) -> None:
        while self._doubted:
            with run.muted():
                self._group = self._doubted.pop()
                lines, depth = self._group.lines, len(self._doubted)
                for position, line in enumerate(lines):
                    line.answer, run.started = Printed(), time.monotonic()
                    done = position + self._give(run, line)
                    if not self.program:
                        self._doubted[depth:depth] = [_Group(lines[done:])] if lines[done:] else []
                        break
                self._end_run(run)
            self._group, run.started = _Group([]), time.monotonic()

    # ---- Running

    def _give(self, run: ChunkRun, line: Line, *, is_sent: bool = False) -> bool:
        """Give a line and await its answer. Return False if the run ended before this line."""
        if self._fails_always:
            line.fail(self._fails_always)
            return True
        buffering, program = self._buffering, self.program
        if buffering is BufferingMode.TERMINAL_BOTH and not fits_terminal(line.text + b"\n"):
            buffering = BufferingMode.ONE_LINE
        is_given = program is None
        try:
            if program is None:
                program = self._begin(run, line, buffering)
            elif is_sent or (program.buffering is buffering and self._offer(run, program, line)):
                self.unproven.append(line)
                is_given, program.errors = True, b""
            else:
                self._end_run(run)
                return False
            program.printed, program.late_errors = line.answer, None
            program.give(b"" if is_sent else b"\n")
            self._await_answer(run, program, line)
        except Interrupted as interruption:
            self._time_out(run, interruption)
        return is_given

    def _give_start(self, run: ChunkRun, program: FilterProgram, text: bytes) -> None:
        """Give a line but for its end."""
        is_split = self._splits_lines and not self._group.is_unsplit
        if is_split and program.buffering is not BufferingMode.ONE_LINE:
            program.give(program.stdin.unended(text))
            program.await_reading(run)
        else:
            program.give(text)

    def _begin(self, run: ChunkRun, line: Line, buffering: BufferingMode) -> FilterProgram:
        program = self.program = self._start(run, buffering)
        self.unproven, self.pause = [line], 0.0
        if self._banner and buffering is not BufferingMode.ONE_LINE:
            program.await_lines(run, self._banner.count(b"\n"), self._idle_seconds(IDLE_SECONDS))
        program.printed = printed = line.answer
        self._give_start(run, program, line.text)
        program.start_seconds = time.monotonic() - run.started
        if printed.start:  # It may be a banner, or the start of an answer as from `cat`.
            unasked = self._run_empty(run).printed
            banner = printed.start[: printed.start.rfind(b"\n") + 1] or printed.start
            if unasked and (printed.newlines or banner == unasked):
                self._banner = self._banner or banner
                printed.replace(printed.start.removeprefix(banner))
            elif printed.newlines:
                self._splits_lines = False
        return program

    def _offer(self, run: ChunkRun, program: FilterProgram, line: Line) -> bool:
        """Give a line but for its end. Return whether the filter is done with the line before."""
        last = self._turn_to_last(program)
        # An empty line has no start for the filter to read.
        pause = self.pause + (0.0 if line.text else SKIP_SECONDS + 2 * self._pace.usual)
        with _unless_timed_out():
            program.listen(run, pause)
        run.started = time.monotonic()
        if last.answer.surplus or program.child.exit_code is not None:
            return False
        program.printed = line.answer
        self._give_start(run, program, line.text)
        if not line.answer.newlines and program.child.exit_code is None:
            return True
        last.answer.add(line.answer.start)
        return False

    def _turn_to_last(self, program: FilterProgram) -> Line:
        """Add what the filter writes from now on to the last line that it got."""
        last = self.unproven[-1]
        program.printed = last.answer
        if not self._group.lines:
            program.late_errors = last.late_errors = last.late_errors or bytearray()
        return last

    def _await_answer(self, run: ChunkRun, program: FilterProgram, line: Line) -> None:
        asked = time.monotonic()
        if program.buffering is not BufferingMode.ONE_LINE:
            least = IDLE_SECONDS if self._group.is_patient else self._least_patience
            left = (run.timeout_seconds or inf) - (asked - run.started)
            program.await_lines(run, 1, min(self._idle_seconds(least), 0.8 * left))
        is_late, ended = not line.answer.newlines, time.monotonic()
        if is_late and program.child.exit_code is None:
            self._may_quit = not self._skips and program.is_concurrent
            program.end_input(run)
            program.await_lines(run, 1, inf if run.timeout_seconds else STUCK_SECONDS)
            if not line.answer.newlines and self._may_yet_exit(run, program):
                program.await_lines(run, 1, inf)
        now = time.monotonic()
        line.seconds = now - run.started
        self._flushes = self._flushes or not is_late
        # An answer right after the end of input had been waiting in a buffer.
        if line.answer.start and not self._flushes and now - ended < (ended - asked) / 4:
            if program.stdin.has_ended and program.buffering is not BufferingMode.ONE_LINE:
                self._buffering = program.buffering.surer
                self._least_patience += (now - asked) / 2  # It may have been done just then.
        elif line.answer.start:
            self._pace.note(now - asked, is_first=len(self.unproven) == 1)
        if is_late or line.answer.surplus or program.child.exit_code is not None:
            self._end_run(run, is_late=is_late)
        elif program.has_stages or program.is_concurrent:
            self.pause = self._pace.take_pause(has_stages=program.has_stages)

    def _may_yet_exit(self, run: ChunkRun, program: FilterProgram) -> bool:
        """Tell a slow filter from one that has skipped a line and will never exit."""
        if self._exits is not None or program.child.exit_code is not None:
            return bool(self._exits)
        # If there are earlier lines, they will show it when they run again.
        return not self.unproven[1:] and self._run_empty(run).ending[0] is not None

    def _end_run(self, run: ChunkRun, *, is_late: bool = False) -> None:
        """End the input, let the filter print all that it will, and judge the count."""
        if not (program := self.program):
            return
        answer = self._turn_to_last(program).answer
        began = run.started = time.monotonic()
        if answer.newlines and not answer.surplus and program.child.poll() is None:
            with _unless_timed_out():
                program.end_input(run)
                program.await_lines(run, inf, self._idle_seconds(EXIT_SECONDS))
                may_exit = program.child.exit_code is None and self._exits is not False
                if may_exit and self._run_empty(run).ending[0] is not None:
                    program.await_lines(run, inf, self._idle_seconds(IDLE_SECONDS))
            self._exits = program.child.exit_code is not None
            if program.child.exit_code:  # It complains of the end of input, as with EOFError.
                self.unproven[-1].late_errors = None
            self.end_seconds = time.monotonic() - began
        program.collect(run)
        ending = program.ending
        self._kill()
        if ending[0] in _NOT_STARTED and not (answer.start or self.unproven[1:]):
            raise CannotStart(f"cannot start the filter: {ending[1]}")
        allow_for_shutdown(run, ending[0] or 0)
        lines, self.unproven = self.unproven, []
        self._judge(run, lines, ending, was_ended=program.stdin.has_ended, is_late=is_late)

    def _time_out(self, run: ChunkRun, interruption: Interrupted) -> None:
        if self.program:
            self.program.collect(run)
        if not interruption.timed_out:
            raise interruption
        self._kill()
        lines, self.unproven = self.unproven, []
        lines[-1].seconds = time.monotonic() - run.started
        self._blame(lines, run.timeout_reason, TIMED_OUT, is_last_suspect=True)
        run.started = time.monotonic()

    def _run_empty(self, run: ChunkRun) -> _EmptyRun:
        if self._empty_run is None:
            spent, run.started = time.monotonic() - run.started, time.monotonic()
            program = self._start(run, BufferingMode.ONE_LINE)
            try:
                with run.muted(), _unless_timed_out():
                    program.end_input(run)
                    program.await_lines(run, inf, IDLE_SECONDS + 2 * (spent + self._pace.longest))
                self._empty_run = _EmptyRun(program.printed.start, program.ending)
            finally:
                program.kill()
            run.started = time.monotonic() - spent
        return self._empty_run

    # ---- Judging

    def _judge(
        self,
        run: ChunkRun,
        lines: list[Line],
        ending: tuple[int | None, str],
        *,
        was_ended: bool,
        is_late: bool,
    ) -> None:
        """Accept, fail or rerun the lines of a run. Each but the last had one answer in time."""
        answer, exit_code = lines[-1].answer, ending[0]
        how = describe_exit(exit_code or 0, ending[1])
        if answer.surplus and exit_code is not None and not answer.overflow:
            footer = self._run_empty(run).printed.removeprefix(self._banner)
            if answer.surplus == len(footer) and answer.start.endswith(footer):
                answer.replace(answer.start.removesuffix(footer))
                is_late = False
        if answer.surplus:
            return self._judge_surplus(run, lines, is_last_suspect=not was_ended)
        if not answer.start and not was_ended:
            reason = f"the filter ended without an answer ({how})"
        elif not answer.start:
            return self._judge_silence(lines, exit_code, how)
        elif exit_code and not (was_ended and ending == self._run_empty(run).ending):
            reason = f"the filter died after printing {_excerpt(answer.start)} ({how})"
        elif not (is_late and (reason := self._unasked_output(run))):
            return self._accept(lines)
        return self._blame(lines, reason, exit_code or None, is_last_suspect=True)

    def _judge_surplus(self, run: ChunkRun, lines: list[Line], *, is_last_suspect: bool) -> None:
        printed, self._wary_runs = lines[-1].answer.start, _WARY_RUNS
        if len(lines) == 1 and not self._has_accepted:
            unasked = self._run_empty(run).printed
            is_banner = unasked.endswith(b"\n") and printed.startswith(unasked)
            if is_banner and len(unasked) < LARGE_BYTES and not self._banner:
                self._banner, self._wary_runs = unasked, 0  # It reads before it prints its banner.
                return self._doubted.append(_Group(lines))
            if not (unasked or self._group.is_unsplit):
                return self._doubted.append(_Group(lines, is_unsplit=True))
            self._lone_surpluses += 1
            if self._lone_surpluses == _SUSPICIOUS_SURPLUSES:
                self._fails_always = self._unasked_output(run)
        reason = f"the filter printed more than one line: {_excerpt(printed)}. {_RULE}"
        return self._blame(lines, reason, None, is_last_suspect=is_last_suspect)

    def _judge_silence(self, lines: list[Line], exit_code: int | None, how: str) -> None:
        self._wary_runs, self._least_patience = _WARY_RUNS, SKIP_SECONDS
        may_have_quit, self._may_quit = self._may_quit and exit_code is not None, False
        if exit_code is None and not self._flushes and self._buffering is BufferingMode.PIPES:
            self._buffering = self._buffering.surer  # One that never exits cannot flush that way.
            return self._doubted.append(_Group(lines))
        if may_have_quit and not self._group.is_patient:
            return self._doubt(_Group(lines[-1:], is_patient=True), _reverse(lines[:-1]))
        self._skips = self._skips or self._group.is_patient
        reason = f"the filter printed no answer{f' ({how})' * bool(exit_code)}. {_RULE}"
        if exit_code is None:
            reason = f"the filter was idle for {STUCK_SECONDS:g} s with no answer. {_RULE}. "
            reason += "If it needs longer, give --timeout"
        return self._blame(lines, reason, exit_code or None, is_last_suspect=True)

    def _unasked_output(self, run: ChunkRun) -> str:
        """Return a reason for failure if the filter prints a total even with no input."""
        printed = self._run_empty(run).printed
        if printed.count(b"\n") > self._banner.count(b"\n") or (printed and not self._banner):
            return f"the filter prints {_excerpt(printed)} even with no input. {_RULE}"
        return ""

    def _accept(self, lines: list[Line]) -> None:
        group = self._group
        if self._wary_runs and lines[1:] and not (group.is_reversed and lines == group.lines):
            self._wary_runs -= not group.lines
            return self._doubt(_reverse(lines))
        for line in lines:
            line.is_decided = True
        if self._banner and not self._has_accepted:
            lines[0].fail(
                f"the filter printed {_excerpt(self._banner)} before it got the line. {_RULE}"
            )
        if group.is_unsplit:
            self._splits_lines, self._wary_runs = False, 0
        self._has_accepted = True
        return None

    def _blame(
        self, lines: list[Line], reason: str, exit_code: int | None, *, is_last_suspect: bool
    ) -> None:
        if len(lines) == 1:
            return lines[0].fail(reason, exit_code)
        # If the first guess was wrong, halving keeps the number of starts small.
        cut = -1 if is_last_suspect and not self._group.lines else len(lines) // 2
        return self._doubt(_Group(lines[cut:]), _reverse(lines[:cut]))

    def _doubt(self, *groups: _Group) -> None:
        self._doubted += (group for group in groups if group.lines)


def _reverse(lines: list[Line]) -> _Group:
    """Return the second run of lines that began a run, and each had an answer before the next."""
    return _Group(lines[::-1], is_reversed=True)


@contextmanager
def _unless_timed_out() -> Iterator[None]:
    """Let --timeout merely cut short a wait that may be in vain."""
    try:
        yield
    except Interrupted as interruption:
        if not interruption.timed_out:
            raise


def _excerpt(printed: bytes) -> str:
    return repr(printed[:80].decode(errors="replace").removesuffix("\n"))
