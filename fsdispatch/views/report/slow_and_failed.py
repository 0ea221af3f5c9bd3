"""The tasks worth a look: the slowest, and those that failed. What is read once is kept."""

import heapq
from collections import defaultdict
from itertools import chain, islice, zip_longest

from fsdispatch.client.status import label_or_blank
from fsdispatch.core.job import JobState
from fsdispatch.core.records import Completed
from fsdispatch.core.slaves import slave_id
from fsdispatch.core.spec import Location
from fsdispatch.core.state import State
from fsdispatch.core.tasks import FAILED
from fsdispatch.share.packs import Store
from fsdispatch.views.excerpts import stderr_tail
from fsdispatch.views.report.history import Span
from fsdispatch.views.report.markup import block, job_colour, meter, note, table, tag, text
from fsdispatch.views.text import duration, plural

SLOWEST_SHOWN = 10
FRAMES_READ = 3000
FAILURES_SHOWN = 20
FAILURES_OF_A_KIND = 6
FAILURES_OPEN = 2


class SlowAndFailed:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._slowest_in: dict[Location, list[tuple[float, int]]] = {}
        self._tails: dict[tuple[Location, int], str] = {}

    def name(self, job: JobState, task: int) -> str:
        return f"{job.label(task)} {label_or_blank(self._store, job, task)[:120]}"

    def slowest(self, state: State, spans: list[Span]) -> str:
        """List the slowest tasks. None took longer than its batch, so few batches are read."""
        best: list[tuple[float, int, int, str]] = []
        batches = ((span.completion, span) for span in spans if span.completion)
        longest = heapq.nlargest(FRAMES_READ, batches, key=lambda batch: batch[0].seconds)
        is_certain = len(longest) < FRAMES_READ
        for record, span in longest:
            if len(best) == SLOWEST_SHOWN and record.seconds <= best[-1][0]:
                is_certain = True
                break
            job = state.jobs[span.job]
            for seconds, task in self._times(job, record, span):
                if job.completion_of(task) is record:
                    best.append((seconds, job.number, task, record.slave))
            best = heapq.nlargest(SLOWEST_SHOWN, best)
        rows = []
        for seconds, number, task, slave in best:
            job = state.jobs[number]
            kind = "failed" if job.tasks[task] == FAILED else job_colour(number)
            bar = meter((kind, seconds / (best[0][0] or 1)))
            rows.append([self._title(job, task), bar, duration(seconds), text(slave_id(slave), 16)])
        heads = {"Task": "name", "": "fill", "Time": "number", "Slave": "number wide"}
        caveat = "" if is_certain else note(f"Of the {FRAMES_READ:,} batches that took longest.")
        return table(heads, rows) + caveat if rows else ""

    def failures(self, state: State) -> str:
        """List one failure of each kind before a second, and causes before consequences."""
        kinds: dict[tuple[bool, int, str], list[tuple[JobState, int]]] = defaultdict(list)
        for job in reversed(state.jobs.values()):
            for task, failure in job.failures.items():
                if job.tasks.is_listed(task):
                    never_ran = job.completion_of(task) is None
                    kinds[never_ran, job.number, failure.reason].append((job, task))
        order = sorted(kinds, key=lambda kind: (kind[0], -len(kinds[kind])))[:FAILURES_SHOWN]
        rounds = zip_longest(*(kinds[kind][:FAILURES_OF_A_KIND] for kind in order))
        in_turn = filter(None, chain.from_iterable(rounds))
        shown = [
            self._failure(state, job, task, is_open=index < FAILURES_OPEN)
            for index, (job, task) in enumerate(islice(in_turn, FAILURES_SHOWN))
        ]
        if more := sum(map(len, kinds.values())) - len(shown):
            common = max(kinds, key=lambda kind: len(kinds[kind]))
            shown.append(
                note(
                    f"And {more:,} more; `fsdispatch results JOB --failed` lists them. "
                    f"Most common, with {plural(len(kinds[common]), 'task')}: {common[2]}"
                )
            )
        return "".join(shown)

    def _times(self, job: JobState, record: Completed, span: Span) -> list[tuple[float, int]]:
        if span.count == 1:
            return [(record.seconds, span.task)]
        if record.at not in self._slowest_in:
            try:
                results = self._store.frame(job, record.at).results
            except OSError:
                return []
            times = zip(results.seconds, results.tasks, strict=True)
            self._slowest_in[record.at] = heapq.nlargest(SLOWEST_SHOWN, times)
        return self._slowest_in[record.at]

    def _title(self, job: JobState, task: int) -> str:
        label = text(label_or_blank(self._store, job, task), 100)
        return f"{tag('span', 'id', job.label(task))} {label}"

    def _failure(self, state: State, job: JobState, task: int, *, is_open: bool) -> str:
        reason = tag("span", "failed", text(job.failures[task].reason, 300))
        facts, tail = plural(job.attempts_of(task), "attempt"), ""
        if record := job.completion_of(task):
            slave = state.slaves[record.slave]
            facts += f", the last on slave {slave.id} ({slave.profile.process.host})"
            if (record.at, task) not in self._tails:
                self._tails[record.at, task] = stderr_tail(self._store, job, task, record)
            tail = self._tails[record.at, task].rstrip()
        return tag(
            "details",
            "failure",
            tag("summary", "", self._title(job, task), " ", reason),
            tag("pre", "", block(tail)) if tail else "",
            note(f"{facts}. For more: fsdispatch show {job.label(task)}"),
            open="open" if is_open else "",
        )
