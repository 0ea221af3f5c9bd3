"""Runs a job's inputs through a filter, and holds their results until those are proven.

A task whose answer is unproven is reported as held, and the slave goes on sending chunks. When it
is time for the proof, the slave sends the held tasks again, in chunks that collect their results.
"""

import os
import time
from typing import NamedTuple

from fsdispatch.commands.programs import verify_programs
from fsdispatch.commands.shell import line_invocation
from fsdispatch.core.messages import FIELD_SEPARATOR
from fsdispatch.slot.chunk_run import TICK_SECONDS, ChunkRun, Stderr
from fsdispatch.slot.filter_answers import Answers, Line
from fsdispatch.slot.filter_program import BufferingMode, FilterProgram
from fsdispatch.slot.filter_record import FilterRecord
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.runner import Runner, SlotContext
from fsdispatch.system.line_streams import line_buffered

RUN_PER_START = 20  # A filter runs this many times as long as it takes to start it again.
SHORTEST_RUN_SECONDS = 1.0
MAX_WAIT_SECONDS = 3.0  # A slot that holds results waits this long for the next chunk.
MAX_HELD_BYTES = 1 << 27
_BYTES_PER_HELD_LINE = 500  # Our own objects take this much.
_QUICK_BYTES = 1 << 14
_QUICK_MILLISECONDS = 10


class _Held(NamedTuple):
    line: Line
    stderr: Stderr


class FilterRunner(Runner):
    def __init__(self, slot_context: SlotContext, setup: Setup, gpus: tuple[str, ...]) -> None:
        super().__init__(slot_context, setup, gpus)
        self._answers = Answers(self._start)
        self._held: dict[int, _Held] = {}
        self._record = FilterRecord(self)
        self._held_bytes = 0
        self._unproven_seconds = 0.0

    def run(self, run: ChunkRun) -> None:
        self.enter(self.setup.cwd)
        self._record.begin(run)
        if self._held and not (run.chunk.holds or run.position):  # They were cancelled.
            self._answers.forget()
            self._held.clear()
        try:
            while run.has_more:
                held = self._held.pop(run.task, None)
                if held and run.chunk.collects:
                    self._collect(run, held)
                else:
                    self._run_line(run)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the filter. A held task whose answer is lost runs again when it is collected."""
        self._answers.forget()
        self._held = {task: held for task, held in self._held.items() if held.line.is_decided}

    def seconds_to_wait(self) -> float:
        """Return how long to wait for more lines, which is about as long as a new start takes."""
        lines = self._answers.unproven
        if not lines or self._held_bytes > MAX_HELD_BYTES or self.setup.spec.options.at_most_once:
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

    def _start(self, run: ChunkRun, buffering: BufferingMode) -> FilterProgram:
        if self.setup.key_file:
            verify_programs(run.chunk.items[run.position][4])
        argv, env, needed, _ = line_invocation(self.setup.spec.command)
        self.find_program(needed or argv[0])
        env = {"PYTHONUNBUFFERED": "1", **self.env, **env}
        return FilterProgram(self, line_buffered(argv, self.find_program), env, buffering)

    def _run_line(self, run: ChunkRun) -> None:
        answers = self._answers
        line = Line(self._text(run.chunk.items[run.position][1]))
        answers.ask(run, line)
        self._conclude(run, line)
        program = answers.program
        if program and program.is_blocked and program.stdin_probe.is_simple:
            self._run_quick_lines(run, program)

    def _conclude(self, run: ChunkRun, line: Line) -> None:
        task = run.task
        if line.is_decided:
            _finish(run, line)
        else:
            if len(self._answers.unproven) == 1:
                self._held_bytes, self._unproven_seconds = 0, 0.0
            held = self._held[task] = _Held(line, run.hold(line.seconds))
            self._held_bytes += len(line.text) + line.answer.size + len(held.stderr.unsent)
            self._held_bytes += _BYTES_PER_HELD_LINE
            self._unproven_seconds += line.seconds
        if self._held and not run.chunk.collects and not self.seconds_to_wait():
            run.give_back(run.position)

    def _collect(self, run: ChunkRun, held: _Held) -> None:
        if not held.line.is_decided:
            self._answers.prove(run)
        run.resume(held.stderr)
        _finish(run, held.line)

    def _run_quick_lines(self, run: ChunkRun, program: FilterProgram) -> None:
        """Do what `_run_line` does in one tight loop, while lines are short and quick."""
        is_plain = (
            self.setup.spec.source != "folder" and program.buffering < BufferingMode.TERMINAL_BOTH
        )
        if not (is_plain and run.has_more) or run.chunk.collects:
            return
        results, first, last = run.update.results, run.position, run.started
        answers, seconds = results.stdout, results.seconds
        stdin, out, await_output = program.stdin.writer, program.out, program.await_output
        is_starved, progress = program.stdin_probe.is_simply_starved, program.progress_fd
        write, read, clock = os.write, os.read, time.monotonic
        deadline, known = last + TICK_SECONDS, len(answers)
        unfinished: bytes | None = None
        os.lseek(progress, 0, os.SEEK_SET)
        for _, raw, _, _, _ in run.chunk.items[first : run.limit]:
            text = raw.replace(FIELD_SEPARATOR, b"\t") + b"\n"
            if len(text) > _QUICK_BYTES or last > deadline:
                break
            sent = write(stdin, text)
            if sent < len(text) or not await_output(_QUICK_MILLISECONDS) or not is_starved():
                unfinished = b""
                break
            try:
                answer = read(out, _QUICK_BYTES)
            except BlockingIOError:
                answer = b""
            is_one_line = 0 <= answer.find(b"\n") == len(answer) - 1
            if not is_one_line or await_output(0) or read(progress, 1):
                unfinished = answer
                break
            now = clock()
            answers.append(answer)
            seconds.append(now - last)
            last = now
        run.position, run.started = first + len(answers) - known, last
        results.tasks += [item[0] for item in run.chunk.items[first : run.position]]
        if unfinished is not None:
            line = Line(text[:-1])
            line.answer.add(unfinished)
            program.give(text[sent:])
            self._answers.take_over(run, line)
            self._conclude(run, line)


def _finish(run: ChunkRun, line: Line) -> None:
    for piece in () if line.reason else line.answer.pieces():
        run.output("out", piece)
    run.finish(line.exit_code, line.reason, seconds=line.seconds)
