"""Runs a job's inputs through a filter, and holds their results until those are proven.

A task whose answer is unproven is reported as held, and the slave goes on sending chunks. When it
is time for the proof, the slave sends the held tasks again, in chunks that collect their results.
"""

import os
import time
from typing import NamedTuple

from fsdispatch.actions.programs import verify_programs
from fsdispatch.actions.shell import line_invocation
from fsdispatch.actions.stamps import files_stamp
from fsdispatch.core.messages import FIELD_SEPARATOR
from fsdispatch.slot.filter_answers import Answers, Line
from fsdispatch.slot.filter_program import FilterProgram, Plumbing
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.runner import Runner, Workplace
from fsdispatch.slot.turn import TICK_SECONDS, Stderr, Turn
from fsdispatch.system.line_streams import line_buffered

RUN_PER_START = 20  # A filter runs this many times as long as it takes to start it again.
SHORTEST_RUN_SECONDS = 1.0
MAX_WAIT_SECONDS = 3.0  # For the next chunk, while results are held.
MAX_HELD_BYTES = 1 << 27
_BYTES_PER_HELD_LINE = 500  # Our own objects.
_QUICK_BYTES = 1 << 14
_QUICK_MILLISECONDS = 10


class _Held(NamedTuple):
    line: Line
    stderr: Stderr
    seen: str


class FilterRunner(Runner):
    def __init__(self, workplace: Workplace, setup: Setup, gpus: tuple[str, ...]) -> None:
        super().__init__(workplace, setup, gpus)
        self._answers = Answers(self._start)
        self._held: dict[int, _Held] = {}
        self._held_bytes = 0
        self._unproven_seconds = 0.0

    def run(self, turn: Turn) -> None:
        self.enter(self.setup.cwd)
        if self._held and not (turn.chunk.holds or turn.position):  # They were cancelled.
            self._answers.forget()
            self._held.clear()
        try:
            while turn.has_more:
                held = self._held.pop(turn.task, None)
                if held and turn.chunk.collects:
                    self._collect(turn, held)
                else:
                    self._run_line(turn)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """A held task whose answer is lost here runs again when the slave comes to collect it."""
        self._answers.forget()
        self._held = {task: held for task, held in self._held.items() if held.line.is_decided}

    def seconds_to_wait(self) -> float:
        """It is worth waiting for more lines about as long as a new start would take."""
        lines = self._answers.unproven
        if not lines or self._held_bytes > MAX_HELD_BYTES or self.setup.spec.terms.at_most_once:
            return 0.0
        # The first line took as long as the others, and the start too.
        usual = (self._unproven_seconds - lines[0].seconds) / max(1, len(lines) - 1)
        restart = max(0.0, lines[0].seconds - usual) + self._answers.end_seconds
        if self._unproven_seconds > max(SHORTEST_RUN_SECONDS, RUN_PER_START * restart):
            return 0.0
        return min(restart + TICK_SECONDS, MAX_WAIT_SECONDS)

    def _text(self, raw: bytes) -> bytes:
        if self.setup.spec.source == "folder":
            return os.fsencode(self.values_of(raw)[0])
        return raw.replace(FIELD_SEPARATOR, b"\t")

    def _start(self, turn: Turn, plumbing: Plumbing) -> FilterProgram:
        if self.setup.key_file:
            verify_programs(turn.chunk.items[turn.position][4])
        argv, env, needed = line_invocation(self.setup.spec.command)
        self.find_program(needed or argv[0])
        env = {"PYTHONUNBUFFERED": "1", **self.env, **env}
        return FilterProgram(self, line_buffered(argv, self.find_program), env, plumbing)

    def _run_line(self, turn: Turn) -> None:
        answers = self._answers
        line = Line(self._text(turn.chunk.items[turn.position][1]))
        answers.ask(turn, line)
        self._conclude(turn, line)
        program = answers.program
        if program and program.is_at_rest and program.appetite.is_simple:
            self._sprint(turn, program)

    def _conclude(self, turn: Turn, line: Line) -> None:
        _, raw, _, files, _ = turn.chunk.items[turn.position]
        seen, task = files_stamp(self.values_of(raw)) if files else "", turn.task
        if line.is_decided:
            _finish(turn, line, seen)
        else:
            if len(self._answers.unproven) == 1:
                self._held_bytes, self._unproven_seconds = 0, 0.0
            held = self._held[task] = _Held(line, turn.hold(line.seconds), seen)
            self._held_bytes += len(line.text) + line.answer.size + len(held.stderr.unsent)
            self._held_bytes += _BYTES_PER_HELD_LINE
            self._unproven_seconds += line.seconds
        if self._held and not turn.chunk.collects and not self.seconds_to_wait():
            turn.give_back(turn.position)

    def _collect(self, turn: Turn, held: _Held) -> None:
        if not held.line.is_decided:
            self._answers.prove(turn)
        turn.resume(held.stderr)
        _finish(turn, held.line, held.seen)

    def _sprint(self, turn: Turn, program: FilterProgram) -> None:
        """What `_run_line` does, for as long as lines are short, quick and uneventful."""
        is_plain = self.setup.spec.source != "folder" and program.plumbing < Plumbing.TERMINAL_BOTH
        if not (is_plain and turn.has_more) or turn.chunk.collects:
            return
        results, first, last = turn.update.results, turn.position, turn.started
        answers, seconds = results.stdout, results.seconds
        stdin, out, await_output = program.stdin.writer, program.out, program.await_output
        is_starved, posts = program.appetite.is_simply_starved, program.posts
        write, read, clock = os.write, os.read, time.monotonic
        deadline, known = last + TICK_SECONDS, len(answers)
        unfinished: bytes | None = None
        os.lseek(posts, 0, os.SEEK_SET)
        for _, raw, _, files, _ in turn.chunk.items[first : turn.limit]:
            text = raw.replace(FIELD_SEPARATOR, b"\t") + b"\n"
            if files or len(text) > _QUICK_BYTES or last > deadline:
                break
            sent = write(stdin, text)
            if sent < len(text) or not await_output(_QUICK_MILLISECONDS) or not is_starved():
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
        if unfinished is not None:
            line = Line(text[:-1])
            line.answer.add(unfinished)
            program.give(text[sent:])
            self._answers.take_over(turn, line)
            self._conclude(turn, line)


def _finish(turn: Turn, line: Line, seen: str) -> None:
    for piece in () if line.reason else line.answer.pieces():
        turn.output("out", piece)
    turn.finish(line.exit_code, line.reason, seen=seen, seconds=line.seconds)
