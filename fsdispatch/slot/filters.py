"""Gives each input as a line to a long-lived program, and takes one line back.

The next line goes in only when the program has come to rest, so that all it printed belongs to
the last. If it rests without an answer, its input is ended: one that was buffering then answers,
and its successor gets other plumbing.
"""

import os
import time

from fsdispatch.actions.programs import verify_programs
from fsdispatch.actions.shell import line_invocation
from fsdispatch.actions.stamps import files_stamp
from fsdispatch.core.messages import FIELD_SEPARATOR, Detail
from fsdispatch.slot.filter_program import FilterProgram, Outcome, Plumbing, Printed
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.runner import Runner, Workplace, allow_for_shutdown
from fsdispatch.slot.starting import CannotStart
from fsdispatch.slot.turn import TICK_SECONDS, Interrupted, Turn, describe_exit
from fsdispatch.system.line_streams import fits_terminal, line_buffered

PATIENCE_SECONDS = 10.0  # For an answer from a program that seems idle, but may not be.
FLUSH_SECONDS = 1.0  # An answer this soon after the end of input had been waiting in a buffer.
_NOT_STARTED = (126, 127)  # From a shell, stdbuf or env.
_QUICK_BYTES = 1 << 14
_QUICK_MILLISECONDS = 10
_RULE = "It must print one line for each input, and all else to standard error"


class FilterRunner(Runner):
    def __init__(self, workplace: Workplace, setup: Setup, gpus: tuple[str, ...]) -> None:
        super().__init__(workplace, setup, gpus)
        self._program: FilterProgram | None = None
        self._plumbing = Plumbing.PIPES
        self._patience = PATIENCE_SECONDS
        self._empty_run: tuple[Printed, int | None] | None = None
        self._unconfirmed: list[int] = []  # Tasks whose answers a surplus would put in doubt.

    def run(self, turn: Turn) -> None:
        self.enter(self.setup.cwd)
        if not turn.holds_results:
            self._unconfirmed.clear()
        try:
            while turn.has_more:
                self._run_line(turn)
                if self._program and self._program.appetite.is_simple:
                    self._sprint(turn, self._program)
        except Interrupted:
            if self._program:
                self._program.collect(turn, Printed())
            self.close()
            raise

    def close(self) -> None:
        program, self._program = self._program, None
        if program:
            program.kill()

    def _line(self, raw: bytes) -> bytes:
        if self.setup.spec.source == "folder":
            return os.fsencode(self.values_of(raw)[0]) + b"\n"
        return raw.replace(FIELD_SEPARATOR, b"\t") + b"\n"

    def _seen(self, turn: Turn) -> str:
        _, raw, _, files, _ = turn.chunk.items[turn.position]
        return files_stamp(self.values_of(raw)) if files else ""

    def _start(self, turn: Turn, plumbing: Plumbing) -> FilterProgram:
        self.close()
        if self.setup.key_file:
            verify_programs(turn.chunk.items[turn.position][4])
        argv, env, needed = line_invocation(self.setup.spec.command)
        self.find_program(needed or argv[0])
        env = {"PYTHONUNBUFFERED": "1", **self.env, **env}
        self._program = FilterProgram(self, line_buffered(argv, self.find_program), env, plumbing)
        return self._program

    def _run_line(self, turn: Turn) -> None:
        """If the program turns out to have ended before the line, the task stays where it is."""
        line = self._line(turn.chunk.items[turn.position][1])
        program, plumbing, printed = self._program, self._plumbing, Printed()
        if plumbing is Plumbing.TERMINAL_BOTH and not fits_terminal(line):
            program, plumbing = None, Plumbing.ONE_LINE
        if program is None:
            program = self._start(turn, plumbing)
            if plumbing is not Plumbing.ONE_LINE:
                outcome = program.await_start(turn, printed)
                if program.child.exit_code in _NOT_STARTED:
                    self.close()
                    raise CannotStart(f"cannot start the filter: {turn.last_error_line}")
                if outcome is Outcome.ENDED:
                    return self._bury(turn, program, printed, "before it read a line")
                if outcome is Outcome.FLOODED:
                    self.close()
        elif program.collect(turn, printed):
            self._doubt(turn)
        if printed.size:
            return self._fail(turn, f"printed {printed.excerpt} before it got the line. {_RULE}")
        program.give(line)
        return self._conclude(turn, program, printed)

    def _sprint(self, turn: Turn, program: FilterProgram) -> None:
        """What `_run_line` does, for as long as lines are short, quick and uneventful."""
        if program.plumbing is Plumbing.TERMINAL_BOTH or not turn.has_more:
            return
        results, first, last = turn.update.results, turn.position, turn.started
        answers, seconds = results.stdout, results.seconds
        stdin, out, await_output = program.stdin.writer, program.out, program.await_output
        is_starved, posts = program.appetite.is_simply_starved, program.posts
        write, read, clock, line_of = os.write, os.read, time.monotonic, self._line
        deadline, known = last + TICK_SECONDS, len(answers)
        unfinished: bytes | None = None
        os.lseek(posts, 0, os.SEEK_SET)
        for _, raw, _, files, _ in turn.chunk.items[first : turn.limit]:
            line = line_of(raw)
            if files or len(line) > _QUICK_BYTES or last > deadline:
                break
            if (sent := write(stdin, line)) < len(line):
                program.give(line[sent:])
            if sent < len(line) or not await_output(_QUICK_MILLISECONDS) or not is_starved():
                unfinished = b""
                break
            try:
                answer = read(out, _QUICK_BYTES)
            except BlockingIOError:
                answer = b""
            if not 0 <= answer.find(b"\n") == len(answer) - 1 or await_output(0) or read(posts, 1):
                unfinished = answer
                break
            now = clock()
            answers.append(answer)
            seconds.append(now - last)
            last = now
        turn.position, turn.started = first + len(answers) - known, last
        results.tasks += [item[0] for item in turn.chunk.items[first : turn.position]]
        program.answers += turn.position - first
        if unfinished is not None:
            printed = Printed()
            printed.add(unfinished)
            self._conclude(turn, program, printed)

    def _conclude(self, turn: Turn, program: FilterProgram, printed: Printed) -> None:
        """See the line that has been given to its end."""
        if program.plumbing is Plumbing.ONE_LINE:
            return self._force_answer(turn, program, printed, Outcome.STARVED)
        outcome = program.await_answer(turn, printed, self._patience)
        if outcome is Outcome.ENDED:
            if program.answers and not printed.size and program.stdin.was_left_unread():
                return self.close()
            if program.child.exit_code or not printed.size:
                return self._bury(turn, program, printed, "without an answer")
        elif not printed.newlines:
            return self._force_answer(turn, program, printed, outcome)
        if printed.surplus and not program.is_trusted:
            self._doubt(turn)
        program.answers += 1
        program.is_trusted = outcome is Outcome.STARVED
        if outcome is Outcome.QUIET and not printed.surplus:
            self._unconfirmed.append(turn.task)
        else:
            self._unconfirmed.clear()
            if outcome is not Outcome.STARVED or program.lost_a_stage:
                self.close()
        turn.holds_results = bool(self._unconfirmed)
        # The wait for a surplus is no part of the task: counting it would keep chunks tiny.
        seconds = program.answered_at - turn.started if outcome is Outcome.QUIET else None
        return self._accept(turn, printed, seconds)

    def _force_answer(
        self, turn: Turn, program: FilterProgram, printed: Printed, rest: Outcome
    ) -> None:
        ended, had_begun = time.monotonic(), bool(printed.size)
        program.await_end(turn, printed)
        if not printed.size:
            return self._bury(turn, program, printed, "")
        exit_code, now = program.child.exit_code, time.monotonic()
        self.close()
        if printed.surplus:
            self._doubt(turn)
        elif rest is Outcome.QUIET and now - ended > FLUSH_SECONDS:  # It was only slow.
            self._patience = 4 * (now - turn.started)
        elif rest is Outcome.STARVED and program.answers and not had_begun:
            return self._fail(turn, f"gave no answer, and {printed.excerpt} as it ended. {_RULE}")
        elif program.plumbing is not Plumbing.ONE_LINE:
            self._plumbing = program.plumbing.surer
        if not printed.surplus:
            unasked, usual_code = self._run_empty(turn)
            if unasked.size:
                return self._fail(turn, f"prints {unasked.excerpt} even with no input. {_RULE}")
            if exit_code and exit_code != usual_code:
                return self._bury(turn, program, printed, "")
        return self._accept(turn, printed)

    def _run_empty(self, turn: Turn) -> tuple[Printed, int | None]:
        """What comes out only as the program ends may be a heading or a total, and no answer."""
        if self._empty_run is None:
            program, printed = self._start(turn, Plumbing.ONE_LINE), Printed()
            program.is_on_task = False
            program.await_end(turn, printed)
            self._empty_run = printed, program.child.exit_code
            self.close()
        return self._empty_run

    def _accept(self, turn: Turn, printed: Printed, seconds: float | None = None) -> None:
        if printed.surplus:
            return self._fail(turn, f"printed more than one line: {printed.excerpt}. {_RULE}")
        turn.output("out", bytes(printed.data) + (b"" if printed.newlines else b"\n"))
        return turn.finish(seen=self._seen(turn), seconds=seconds)

    def _fail(self, turn: Turn, what: str, exit_code: int | None = None) -> None:
        turn.finish(exit_code, f"the filter {what}", seen=self._seen(turn))

    def _bury(self, turn: Turn, program: FilterProgram, printed: Printed, when: str) -> None:
        """Fail the line that the program ended on."""
        exit_code = program.child.exit_code or 0
        self.close()
        if printed.surplus:
            self._doubt(turn)
        how = describe_exit(exit_code, turn.last_error_line)
        allow_for_shutdown(turn, exit_code)
        if printed.size and exit_code:
            self._fail(turn, f"died after printing {printed.excerpt} ({how})", exit_code)
        elif when:
            self._fail(turn, f"ended {when} ({how})", exit_code or None)
        else:
            detail = f" ({how})" if exit_code else ""
            self._fail(turn, f"printed no answer{detail}. {_RULE}", exit_code or None)

    def _doubt(self, turn: Turn) -> None:
        """A surplus has come that may belong to any line since the program was seen at rest."""
        self.close()
        results, doubted = turn.update.results, set(self._unconfirmed)
        for index, task in enumerate(results.tasks):
            if task in doubted:
                results.stdout[index] = b""
                detail = results.details.setdefault(task, Detail())
                detail.exit_code = None
                detail.reason = f"the filter printed an extra line here or nearby. {_RULE}"
        self._unconfirmed.clear()
