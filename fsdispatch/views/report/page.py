"""The page. It has no script and fetches nothing, and its policy forbids both."""

import os
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256

from fsdispatch.client.status import Counts, JobRow, count_tasks, job_row
from fsdispatch.core.state import State
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Store
from fsdispatch.views.report import charts, drawing
from fsdispatch.views.report.axis import Axis
from fsdispatch.views.report.graph import Grapher
from fsdispatch.views.report.history import History, SlaveSession, Span
from fsdispatch.views.report.markup import job_colour, meter, note, styles, table, tag, text
from fsdispatch.views.report.slow_and_failed import SlowAndFailed
from fsdispatch.views.report.timeline import timeline
from fsdispatch.views.text import duration, first_few, plural, timestamp
from fsdispatch.views.usage import job_usage

FORMS = (".html", ".dot", ".svg")
GRAPH_NODES = {".html": 60, ".svg": 400, ".dot": 2000}
JOBS_SHOWN = 12
JOBS_LISTED = 500
LOSSES_NAMED = 3
PAGE_START = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8">\n'
    '<meta http-equiv="Content-Security-Policy" content="'
)
RELOAD_SECONDS = 5  # An SMB client that looks more than once a second keeps the old file.

# The first of these states that any job is in gives the headline.
_HEADLINES = {
    "running": "Running",
    "waiting": "Waiting",
    "paused": "Paused",
    "interrupted": "Interrupted",
    "stopped": "Stopped by failures",
    "failed": "Finished with failures",
    "held": "Held",
    "incomplete": "Incomplete",
    "cancelled": "Cancelled",
    "done": "All done",
}


class Report:
    def __init__(self, farm: FarmFolder) -> None:
        self.history = History(farm)
        self._root = farm.root
        store = Store(farm)
        self._slow_and_failed, self._grapher = SlowAndFailed(store), Grapher(store)

    def render(self, form: str, *, reloads: bool = False) -> str:
        if form == ".html":
            return self._page(reloads=reloads)
        graph = self._grapher.graph(self.history.state, GRAPH_NODES[form])
        return drawing.as_dot(graph) if form == ".dot" else drawing.as_svg(graph, standalone=True)

    def _page(self, *, reloads: bool) -> str:
        state = self.history.state
        rows = [job_row(state, job) for job in state.jobs.values()]
        states = {row.state for row in rows}
        condition = next((each for each in _HEADLINES if each in states), "waiting")
        headline = _HEADLINES[condition] if rows else "No jobs yet"
        counts = count_tasks(state.jobs.values())
        style = styles("colours", "page", "graph")
        digest = b64encode(sha256(style.encode()).digest()).decode()
        policy = (
            f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
        )
        header = tag(
            "header",
            f"is-{condition}",
            tag("p", "note", f"fsdispatch · {text(os.path.abspath(self._root))}"),
            tag("h1", "", headline),
            tag("p", "counts", str(counts)),
            _progress(counts),
        )
        body = tag("main", "", header, *self._sections(rows), self._footer(reloads=reloads))
        return "\n".join(
            [
                f'{PAGE_START}{policy}">',
                '<meta name="viewport" content="width=device-width, initial-scale=1">',
                f'<meta http-equiv="refresh" content="{RELOAD_SECONDS}">' if reloads else "",
                tag("title", "", f"{headline}: {counts}"),
                f"<style>{style}</style></head><body>{body}</body></html>\n",
            ]
        )

    def _sections(self, rows: list[JobRow]) -> Iterator[str]:
        history, slow_and_failed = self.history, self._slow_and_failed
        state, sessions = history.state, history.sessions()
        spans = [span for session in sessions for span in session.spans]
        axis = Axis(spans, history.clock) if spans else None
        if axis:
            # A slave that came and went while nothing ran had no part in this work.
            sessions = [
                s for s in sessions if s.spans or s.left is None or axis.start < s.left <= axis.end
            ]
            yield _figures(sessions, spans, axis)
        yield from (tag("p", "warning", text(each)) for each in self._warnings(sessions))
        yield _section("Jobs", _jobs(state, rows))
        if axis:
            lanes = timeline(
                sessions, axis, lambda s: slow_and_failed.name(state.jobs[s.job], s.task)
            )
            yield _section("Timeline", lanes, ("Throughput", charts.throughput(spans, axis)))
        yield _section("Failures", slow_and_failed.failures(state))
        shares = _section("Share of the work", charts.machines(sessions))
        yield tag(
            "div", "pair", shares, _section("Slowest tasks", slow_and_failed.slowest(state, spans))
        )
        yield _section("Tasks, promises and results", self._graph(state))

    def _warnings(self, sessions: list[SlaveSession]) -> Iterator[str]:
        state = self.history.state
        yield from self.history.replica.damage[:LOSSES_NAMED]
        yield from filter(None, [state.low_space])
        if state.term_ended and not state.all_have_ended:
            yield "No master is running, so no more tasks start."
        if stopped := [s.slave.id for s in sessions if any(t.fate == "returned" for t in s.spans)]:
            names = first_few(stopped, LOSSES_NAMED)
            yield f"{plural(len(stopped), 'slave')} stopped midway and handed tasks back: {names}."
        lost = [session for session in sessions if session.lost]
        if len(lost) > LOSSES_NAMED:
            reason, count = Counter(session.lost for session in lost).most_common(1)[0]
            yield f"{len(lost):,} slaves were lost, {count:,} of them for this reason: {reason}."
            return
        for session in lost:
            who = f"Slave {session.slave.id} on {session.slave.profile.process.host}"
            held = sum(span.count for span in session.spans if span.fate == "lost")
            yield f"{who} was lost with {plural(held, 'task')} running: {session.lost}."

    def _graph(self, state: State) -> str:
        graph = self._grapher.graph(state, GRAPH_NODES[".html"])
        if not graph.nodes:
            return ""
        words = "A solid arrow leads to what needs a result, and a dashed one to what was started."
        if graph.is_merged:
            words += " Calls of one function share a box."
        if graph.jobs_left_out:
            words += f" Not shown: {plural(graph.jobs_left_out, 'older job')}."
        return tag("div", "scroll", drawing.as_svg(graph, standalone=False)) + note(words)

    def _footer(self, *, reloads: bool) -> str:
        clock = self.history.clock
        words = f"This page reloads every {RELOAD_SECONDS} seconds. " if reloads else ""
        if clock.now:
            wall = clock.wall(clock.now)
            zone = time.strftime("%Z", time.localtime(wall))
            words += f"Last news at {timestamp(wall)} {zone}, by the master's clock."
        return tag("footer", "", note(words))


def _section(title: str, content: str, *more: tuple[str, str]) -> str:
    parts = [tag("h2", "", head) + body for head, body in ((title, content), *more) if body]
    return tag("section", "", *parts) if parts else ""


def _progress(counts: Counts) -> str:
    kinds = ("done", "failed", "cancelled", "running")
    return meter(*((kind, getattr(counts, kind) / max(counts.total, 1)) for kind in kinds))


def _figures(sessions: list[SlaveSession], spans: list[Span], axis: Axis) -> str:
    work = sum(span.completion.seconds for span in spans if span.completion)
    hosts = {session.slave.profile.process.host for session in sessions}
    slaves = {(session.slave.id, session.slave.profile.process.host) for session in sessions}
    figures = [
        (duration(axis.busy), "elapsed, less idle gaps"),
        (duration(work), "of work in all"),
        (f"{work / axis.busy:,.1f}", "tasks at once, on average"),
        (plural(len(slaves), "slave"), f"on {plural(len(hosts), 'machine')}"),
    ]
    cards = (tag("p", "", tag("b", "", value), words) for value, words in figures)
    return tag("div", "figures", *cards)


def _jobs(state: State, rows: list[JobRow]) -> str:
    """Make the table of jobs, with the unfinished ones first and then the newest."""
    if not rows:
        return ""
    rows = sorted(rows, key=lambda row: (row.tasks.ended == row.tasks.total, -row.id))
    shown = _job_table(state, sorted(rows[:JOBS_SHOWN], key=lambda row: row.id))
    if older := rows[JOBS_SHOWN:JOBS_LISTED]:
        rest = len(rows) - JOBS_LISTED
        unlisted = note(f"`fsdispatch status --json` lists {rest:,} more.") if rest > 0 else ""
        summary = tag("summary", "", plural(len(rows) - JOBS_SHOWN, "more job"))
        shown += tag("details", "", summary, _job_table(state, older), unlisted)
    return shown


def _job_table(state: State, rows: list[JobRow]) -> str:
    cells = [
        [
            f"{tag('i', job_colour(row.id))}{tag('span', 'id', str(row.id))} {text(row.name, 60)}",
            tag("span", f"pill is-{row.state}", row.state),
            _progress(row.tasks),
            str(row.tasks)
            + "".join(map(note, filter(None, [row.note, job_usage(state.jobs[row.id])]))),
        ]
        for row in rows
    ]
    return table({"Job": "name", "State": "", "": "fill wide", "Tasks": "words"}, cells)
