"""The live console: slaves, progress, and the latest tasks to end."""

import sys
import time
from collections import deque
from contextlib import suppress

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group, OverflowMethod, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fsdispatch.client.job_run import JobRun
from fsdispatch.client.status import ABSENT, Counts, SlaveRow, name_tasks, slave_rows, why_stuck
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import SlaveBeat
from fsdispatch.core.records import Record, SlaveGone, SlaveJoined
from fsdispatch.core.slaves import slave_id
from fsdispatch.share import liveness
from fsdispatch.share.session import Session
from fsdispatch.system.keyboard import Keyboard
from fsdispatch.views.reporter import Ending, Reporter
from fsdispatch.views.text import duration, escape_controls, escape_controls_in_lines, plural, rate

FRAME_SECONDS = 0.2
MASTER_CHECK_SECONDS = 5.0
RATE_WINDOW_SECONDS = 30.0
COMPLETED_SHOWN = 5
FAILED_SHOWN = 3
NAME_CELLS = 32  # This is for a screen of 80 columns. Names get most of any further width.
_STYLES = {
    "busy": "green",
    "idle": "dim",
    "resting": "dim",
    "left": "dim",
    "leaving": "yellow",
    "set aside": "yellow",
    "stuck": "red",
    "lost": "red",
}
_URGENCY = ("stuck", "set aside", "busy", "leaving", "lost", "idle", "resting", "left")


class LiveConsole(Reporter):
    def __init__(self, session: Session, *, on_stdout: bool = False) -> None:
        super().__init__(session)
        self.footer = ""
        self._console = Console(file=sys.stdout if on_stdout else sys.stderr, highlight=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
            vertical_overflow="crop",
        )
        self._completed: deque[Ending] = deque(maxlen=COMPLETED_SHOWN)
        self._failed: deque[Ending] = deque(maxlen=FAILED_SHOWN)
        self._samples: deque[tuple[float, int]] = deque()
        self._beats: dict[str, SlaveBeat] = {}
        self._beats_read = self._next_frame = float("-inf")
        self._frame_is_due = False
        self._rows: list[SlaveRow] = []
        self._notice = ""
        self._partial = {"out": b"", "err": b""}
        self._seen_present: set[str] = set()  # Slaves that went before this began get no row.
        self._first_seen: dict[tuple[str, str], float] = {}  # The key is slave and task.

    def attach(self, job_run: JobRun) -> None:
        super().attach(job_run)
        job_run.connection.warns_if_stuck = False  # The console shows that in a line of its own.
        job_run.signals.on_forced_exit = self._live.stop

    def say(self, text: str) -> None:
        self._console.print(Text(escape_controls_in_lines(text)), soft_wrap=True)

    def write_piece(self, stream: str, data: bytes) -> None:
        if not self.streams[stream].is_terminal:
            super().write_piece(stream, data)
            return
        # Only whole lines are written, since the console is drawn again below them.
        lines, newline, self._partial[stream] = (self._partial[stream] + data).rpartition(b"\n")
        if newline:
            self.say(lines.decode(errors="surrogateescape"))

    def look(self, jobs: list[JobState]) -> None:
        now, state = time.monotonic(), self.session.state
        self._frame_is_due = now >= self._next_frame or self.session.stopping.is_set()
        if self._frame_is_due:
            super().look(jobs)
            self._rows = slave_rows(state, self._beats, now - self._beats_read)
            self._notice = escape_controls(state.low_space) or why_stuck(state, jobs)

    def show(self) -> None:
        if not self._frame_is_due:
            return
        now, session = time.monotonic(), self.session
        for ending in self.endings(COMPLETED_SHOWN):
            (self._failed if ending.reason else self._completed).append(ending)
        self._seen_present.update(row.id for row in self._rows if row.state not in ABSENT)
        rows = [row for row in self._rows if row.id in self._seen_present]
        self._time_new_tasks(rows, now)
        if not self._live.is_started:
            self._live.start()
            self._console.show_cursor()  # Nothing could bring it back after Ctrl-Z or a kill.
        frame = self._frame(self.jobs, self.counts, rows, self._notice or self.footer, now)
        self._live.update(frame, refresh=True)
        if now - self._beats_read >= max(1.0, len(self._beats) / 100):
            with suppress(OSError):
                self._beats = liveness.slave_beats(session.farm, session.state)
                self._beats_read = now
        self._next_frame = time.monotonic() + FRAME_SECONDS

    def finish(self) -> None:
        try:
            for rest in filter(None, self._partial.values()):
                self.say(rest.decode(errors="surrogateescape"))
            self.show()
        finally:
            self._live.stop()

    def note(self, record: Record) -> None:
        if isinstance(record, SlaveJoined) and self.session.has_caught_up:
            self._seen_present.add(slave_id(record.slave))
        super().note(record)

    def is_newsworthy(self, record: Record) -> bool:
        """Leave out the slaves' routine coming and going, which the table shows."""
        routine = isinstance(record, SlaveJoined | SlaveGone) and not getattr(record, "lost", "")
        return not routine and super().is_newsworthy(record)

    def _time_new_tasks(self, rows: list[SlaveRow], now: float) -> None:
        """Time the tasks that have started since their slave's last heartbeat."""
        held = {(row.id, task.task): task for row in rows for task in row.tasks}
        self._first_seen = {key: self._first_seen.get(key, now) for key in held}
        for key, task in held.items():
            if task.seconds is None:
                task.seconds = now - self._first_seen[key]

    def _frame(
        self, jobs: list[JobState], counts: Counts, rows: list[SlaveRow], notice: str, now: float
    ) -> RenderableType:
        still_failed = [e for e in self._failed if e.task in e.job.failures]
        above: list[RenderableType] = [self._title(jobs, counts), self._bar(counts, now)]
        above += [self._cell(notice, "yellow")] if notice else []
        completed = list(self._completed)
        if len(rows) + len(completed) + len(still_failed) + 10 > self._console.height:
            del completed[:-2]  # The slaves need the room more.
        below = [
            *self._endings("Completed", completed, counts.done),
            *self._endings("Failed", still_failed, counts.failed),
            Text(),  # A ^C echoed at the end of a full line would push the next frame down.
        ]
        room = self._console.height - len(above) - len(below) - 3
        return Group(*above, *self._slaves(rows, max(2, room)), *below)

    def _printable(self, text: str) -> str:
        """Spell the text as it will be written, so that its width is known."""
        encoding = self._console.encoding
        return escape_controls(text).encode(encoding, "backslashreplace").decode(encoding)

    def _short_name(self, name: str, cells: int = NAME_CELLS, sharing: int = 1) -> str:
        """Cut out a long name's middle, since a job's names tend to differ at the end.

        `sharing` names stand on one line, and divide the width that it has beyond 80 columns.
        """
        cells += max(0, self._console.width - 80) * 3 // 4 // sharing
        name = self._printable(name)
        if cell_len(name) <= cells:
            return name
        tail = set_cell_size(name[::-1], cells // 3).rstrip()[::-1]
        return f"{set_cell_size(name, cells - cell_len(tail) - 3)}...{tail}"

    def _cell(self, text: str, style: str = "") -> Text:
        plain = self._console.options.ascii_only  # An ellipsis is not ASCII.
        overflow: OverflowMethod = "crop" if plain else "ellipsis"
        return Text(self._printable(text), style, no_wrap=True, overflow=overflow)

    def _title(self, jobs: list[JobState], counts: Counts) -> Text:
        what = (
            f"Job {jobs[0].number} ({self._short_name(jobs[0].spec.name, 24)})"
            if len(jobs) == 1
            else plural(len(jobs), "job")
        )
        title = self._cell(f"{what}: {counts}")
        title.stylize("bold", 0, len(what))
        title.highlight_regex(r"[\d,]+ failed(?=,|$)", "bold red")
        return title

    def _bar(self, counts: Counts, now: float) -> Table:
        samples = self._samples
        if samples and counts.ended < samples[-1][1]:
            samples.clear()
        if counts.total and (not samples or counts.ended > samples[-1][1]):
            samples.append((now, counts.ended))
        while len(samples) > 10 and now - samples[0][0] > RATE_WINDOW_SECONDS:
            samples.popleft()
        facts = [f"{counts.ended * 100 // max(counts.total, 1):3}%"]
        left = counts.total - counts.ended
        if len(samples) > 1:
            until = now if left else samples[-1][0]
            per_second = (counts.ended - samples[0][1]) / (until - samples[0][0])
            facts.append(rate(per_second))
            if left:
                time_left = duration(max(1, round(left / per_second))).replace(".0s", "s")
                facts.append(f"{time_left} left")
        grid = Table.grid(expand=True, padding=(0, 1))
        grid.add_column(ratio=1)
        grid.add_column(width=30)
        bar = ProgressBar(
            max(counts.total, 1), counts.ended, complete_style="cyan", finished_style="green"
        )
        grid.add_row(bar, self._cell("  ".join(facts)))
        return grid

    def _slaves(self, rows: list[SlaveRow], room: int) -> list[RenderableType]:
        shown = rows
        if len(rows) > room:
            urgent = sorted(rows, key=lambda row: _URGENCY.index(row.state))[: room - 1]
            shown = [row for row in rows if any(row is each for each in urgent)]
        if not shown:
            return []
        name_tasks(self.session.state, self.session.store, shown)
        table = Table(
            box=None, pad_edge=False, expand=True, header_style="bold dim", padding=(0, 1)
        )
        widest = max(14, self._console.width // 6)
        for name in ("SLAVE", "HOST", "STATE", "SLOTS", "DONE", "FOR"):
            right = name in ("SLOTS", "DONE", "FOR")
            table.add_column(
                name, no_wrap=True, max_width=widest, justify="right" if right else "left"
            )
        table.add_column("TASK", no_wrap=True, ratio=1)
        for row in shown:
            table.add_row(*self._slave_cells(row))
        parts: list[RenderableType] = [Text(), table]
        if len(shown) < len(rows):
            states = [row.state for row in rows]
            tally = ", ".join(f"{states.count(s)} {s}" for s in _URGENCY if s in states)
            parts.append(self._cell(f"and {len(rows) - len(shown)} more; in all {tally}", "dim"))
        return parts

    def _slave_cells(self, row: SlaveRow) -> list[Text]:
        tasks = sorted(row.tasks, key=lambda task: -(task.seconds or 0))
        holds = ", ".join(
            f"{self._short_name(task.input, 18, len(tasks))} [{task.progress}]"
            if task.progress
            else self._short_name(task.input, sharing=len(tasks))
            for task in tasks
        )
        return [
            self._cell(row.id, "bold"),
            self._cell(row.host),
            self._cell(row.state, _STYLES[row.state]),
            self._cell(f"{len(tasks)}/{row.slots}"),
            self._cell(f"{row.done:,}"),
            self._cell(
                duration(tasks[0].seconds) if tasks and tasks[0].seconds is not None else ""
            ),
            self._cell(row.note or holds, _STYLES[row.state] if row.note else ""),
        ]

    def _endings(self, title: str, endings: list[Ending], total: int) -> list[RenderableType]:
        if not endings:
            return []
        lines: list[RenderableType] = [
            self._cell(
                f"{title}{f' (the last {len(endings)})' if total > len(endings) else ''}",
                "bold dim",
            )
        ]
        labels = [ending.job.label(ending.task) for ending in endings]
        names = [self._short_name(self.name(ending)) for ending in endings]
        label_cells, name_cells = max(map(len, labels)), max(map(cell_len, names))
        for ending, label, name in zip(endings, labels, names, strict=True):
            head = f"  {label:{label_cells}}  {set_cell_size(name, name_cells)}  "
            line = self._cell(head + (ending.reason or self.where(ending)))
            line.stylize("red" if ending.reason else "dim", len(head))
            lines.append(line)
        return [Text(), *lines] if title == "Completed" or not self._completed else lines


class FarmConsole(LiveConsole):
    """The console of `top`, which also says when no master is running."""

    def __init__(self, session: Session) -> None:
        super().__init__(session, on_stdout=True)
        self._next_check = 0.0
        self.keyboard = Keyboard()

    def attach(self, job_run: JobRun) -> None:
        super().attach(job_run)
        self.keyboard.callback(self._live.stop)
        job_run.signals.on_forced_exit = self.keyboard.close

    def wants_to_leave(self) -> bool:
        return b"q" in self.keyboard.pressed().lower()

    def show(self) -> None:
        super().show()
        session = self.session
        if time.monotonic() >= self._next_check and not session.trouble:
            is_live = liveness.live_master(session.farm, session.host)
            self.footer = "" if is_live else "No master is running."
            self._next_check = time.monotonic() + MASTER_CHECK_SECONDS
