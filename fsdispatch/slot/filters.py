"""Runs a job's inputs through a filter, and holds their results until those are proven.

A task whose answer is unproven is reported as held, and the slave goes on sending chunks. When it
is time for the proof, the slave sends the held tasks again, in chunks that collect their results.
"""

import os
import time

from fsdispatch.commands.programs import verify_programs
from fsdispatch.commands.shell import line_invocation
from fsdispatch.core.messages import FIELD_SEPARATOR
from fsdispatch.slot.chunk_run import TICK_SECONDS, ChunkRun
from fsdispatch.slot.filter_answers import Answers, Line
from fsdispatch.slot.filter_pace import WORK_PER_COST
from fsdispatch.slot.filter_program import BufferingMode, FilterProgram, Printed
from fsdispatch.slot.filter_record import FilterRecord
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.runner import Runner, SlotContext
from fsdispatch.system.line_streams import line_buffered

SHORTEST_RUN_SECONDS = 0.25
MAX_WAIT_SECONDS = 3.0  # A slot that holds results waits this long for the next chunk.
MAX_HELD_BYTES = 1 << 27
_BYTES_PER_HELD_LINE = 500  # Our own objects take this much.
_QUICK_BYTES = 1 << 12  # An empty pipe takes this much at once.
_QUICK_MILLISECONDS = 10


class FilterRunner(Runner):
    def __init__(self, slot_context: SlotContext, setup: Setup, gpus: tuple[str, ...]) -> None:
        super().__init__(slot_context, setup, gpus)
        self._answers = Answers(self._start)
        self._held: dict[int, Line] = {}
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
                if run.chunk.collects and run.task in self._held:
                    self._collect(run)
                else:
                    self._run_line(run)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the filter. A held task whose answer is lost runs again when it is collected."""
        self._answers.forget()
        self._held = {task: line for task, line in self._held.items() if line.is_decided}

    def seconds_to_wait(self) -> float:
        """Return how long to wait for more lines, which is about as long as a new start takes."""
        lines, program = self._answers.unproven, self._answers.program
        if not program or self._held_bytes > MAX_HELD_BYTES or self.setup.spec.options.at_most_once:
            return 0.0
        # The first line took as long as the others, and the start too.
        usual = (self._unproven_seconds - lines[0].seconds) / max(1, len(lines) - 1)
        restart = max(program.start_seconds, lines[0].seconds - usual) + self._answers.end_seconds
        if self._unproven_seconds > max(SHORTEST_RUN_SECONDS, WORK_PER_COST * restart):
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
        printed = self._run_quick_lines(run)
        if run.has_more:
            line = Line(self._text(run.chunk.items[run.position][1]), Printed())
            line.answer.add(printed or b"")
            self._held.pop(run.task, None)
            answers.ask(run, line, is_sent=printed is not None)
            if line.is_decided:
                _finish(run, line)
            else:
                if len(answers.unproven) == 1:
                    self._held_bytes, self._unproven_seconds = 0, 0.0
                self._held[run.task] = line
                line.stderr = run.hold(line.seconds)
                self._count([line], len(line.stderr.unsent))
        if self._held and not run.chunk.collects and not self.seconds_to_wait():
            run.give_back(run.position)

    def _count(self, lines: list[Line], other_bytes: int = 0) -> None:
        self._held_bytes += sum(len(line.text) + len(line.answer.start) for line in lines)
        self._held_bytes += len(lines) * _BYTES_PER_HELD_LINE + other_bytes
        self._unproven_seconds += sum(line.seconds for line in lines)

    def _collect(self, run: ChunkRun) -> None:
        """Finish the current task, and then in one tight loop those that have only an answer."""
        if not self._held[run.task].is_decided:
            self._answers.prove(run)
        _finish(run, self._held.pop(run.task))
        results, held = run.update.results, self._held
        for task, _, _, _, _ in run.chunk.items[run.position : run.limit]:
            line = held.get(task)
            if not (line and line.is_decided and line.answer.newlines) or line.answer.overflow:
                break
            if line.reason or line.stderr or line.late_errors:
                break
            results.tasks.append(task)
            results.seconds.append(line.seconds)
            results.stdout.append(held.pop(task).answer.start)
            run.position += 1

    def _run_quick_lines(self, run: ChunkRun) -> bytes | None:
        """Do what `Answers.ask` does in one tight loop, while lines are short and quick.

        A filter that is seen reading again gets each line in one piece, which saves a round trip.
        If the loop stops at a line that the filter has got, return what it has printed for that.
        """
        answers, program = self._answers, self._answers.program
        if not program or answers.pause or run.chunk.collects or self.setup.spec.source == "folder":
            return None
        is_reading, await_output = program.read_check.is_reading, program.await_output
        if program.buffering >= BufferingMode.TERMINAL_BOTH or not is_reading() or await_output(0):
            return None
        stdin, out, progress = program.stdin.writer, program.out, program.progress_fd
        write, read, clock = os.write, os.read, time.monotonic
        last, deadline = run.started, run.started + TICK_SECONDS
        items = run.chunk.items[run.position : run.limit]
        lines: list[Line] = []
        unfinished: bytes | None = None
        os.lseek(progress, 0, os.SEEK_SET)
        for _, raw, _, _, _ in items:
            if len(raw) >= _QUICK_BYTES or last > deadline:
                break
            text = raw.replace(FIELD_SEPARATOR, b"\t")
            write(stdin, text + b"\n")
            if not await_output(_QUICK_MILLISECONDS) or not is_reading():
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
            lines.append(Line(text, Printed(answer, 1), now - last))
            last = now
        for (task, _, _, _, _), line in zip(items, lines, strict=False):
            self._held[task] = line
            run.update.held[task] = line.seconds
        answers.unproven += lines
        self._count(lines)
        run.position, run.started = run.position + len(lines), last
        return unfinished


def _finish(run: ChunkRun, line: Line) -> None:
    if line.stderr:
        run.resume(line.stderr)
    run.output("err", bytes(line.late_errors or b""))
    for piece in () if line.reason else line.answer.pieces():
        run.output("out", piece)
    run.finish(line.exit_code, line.reason, seconds=line.seconds)
