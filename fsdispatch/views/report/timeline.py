"""A lane per slave: a bar per attempt while they are few, and shades of load beyond that."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby

from fsdispatch.views.report.axis import Axis
from fsdispatch.views.report.history import SlaveSession, Span
from fsdispatch.views.report.markup import job_colour, legend, note, percent, tag, text
from fsdispatch.views.text import duration, first_few, plural

MOST_LANES = 240
ROOMY_LANES = 32
MOST_BARS = 1200
MOST_ROWS = 8  # A lane can show this many slots, one above the other.
CELLS = 24_000  # All lanes share this many cells of shading, which bounds the page's size.
MARKS = 2400
SHADES = 4
LABEL_HEIGHT = 14
_FATES = {
    "failed": "failed",
    "lost": "lost with its slave",
    "returned": "handed back",
    "cancelled": "cancelled",
    "running": "running",
}

Namer = Callable[[Span], str]


class Lane:
    def __init__(self, sessions: list[SlaveSession]) -> None:
        self.sessions = sessions
        self.spans = [span for session in sessions for span in session.spans]
        slots = {session.slave.id: session.slave.profile.capacity.cpus for session in sessions}
        self.slots = max(1, sum(slots.values()))
        ids = list(slots)
        self.name = ids[0] if len(ids) == 1 else f"{ids[0]} +{len(ids) - 1}"
        profile = sessions[-1].slave.profile
        self.host, self.origin = profile.process.host, profile.origin
        self.lost = any(session.lost for session in sessions)

    @property
    def description(self) -> str:
        done = sum(session.slave.done for session in self.sessions)
        origin = f" ({self.origin})" if self.origin else ""
        slots = plural(self.slots, "slot")
        return f"Slave {self.name} on {self.host}{origin}: {slots}, {done:,} done"


def timeline(sessions: list[SlaveSession], axis: Axis, name: Namer) -> str:
    lanes = _lanes(sessions)
    roomy = len(lanes) <= ROOMY_LANES
    few = roomy and sum(span.width for lane in lanes for span in lane.spans) <= MOST_BARS
    height = (34 if len(lanes) <= 12 else 20) if roomy else max(4, 640 // len(lanes))
    gap = height // 5 or 1
    drawn, shaded = [], False
    for index, lane in enumerate(lanes):
        parts = [tag("title", "", text(lane.description)), *_presence(lane, axis)]
        if few and lane.slots <= MOST_ROWS:
            parts += _bars(lane, axis, name)
        else:
            shaded = True
            parts.append(_shading(lane, axis, min(300, CELLS // len(lanes))))
        parts += _marks(lane, axis, min(150, MARKS // len(lanes)))
        drawn.append(tag("svg", "lane", *parts, y=index * height + gap // 2, height=height - gap))
    total = height * len(lanes)
    names = tag("svg", "names", *_names(lanes, height), height=total)
    plot = tag("svg", "plot", *axis.backdrop(), *drawn, height=total, aria_label="Timeline")
    chart = tag("div", "chart", names, plot, axis.labels())
    hint = note("The deeper the shade, the more of a slave's slots were busy.") if shaded else ""
    return chart + _legend(lanes, plot) + hint


def _lanes(sessions: list[SlaveSession]) -> list[Lane]:
    by_slave: dict[tuple[str, int, str], list[SlaveSession]] = defaultdict(list)
    for session in sessions:
        by_slave[
            session.slave.profile.process.host, len(session.slave.id), session.slave.id
        ].append(session)
    groups = [by_slave[key] for key in sorted(by_slave)]
    size = math.ceil(len(groups) / MOST_LANES)
    return [
        Lane([session for group in groups[first : first + size] for session in group])
        for first in range(0, len(groups), size)
    ]


def _names(lanes: list[Lane], height: int) -> Iterator[str]:
    """Label the lanes. Where they are too thin for a label each, lost slaves come first."""
    taken: list[int] = []
    for index, lane in sorted(enumerate(lanes), key=lambda each: not each[1].lost):
        if any(abs(index - other) * height < LABEL_HEIGHT for other in taken):
            continue
        taken.append(index)
        y = min(max(index * height + height // 2 + 4, 10), len(lanes) * height - 2)
        name = tag("tspan", "failed strong" if lane.lost else "strong", text(lane.name, 24))
        tip = tag("title", "", text(lane.description))
        if height < 2 * LABEL_HEIGHT:
            yield tag("text", "", tip, name, " ", text(lane.host, 24), y=y)
        else:
            yield tag("text", "", tip, name, " ", text(lane.origin, 24), y=y - 6)
            yield tag("text", "", text(lane.host, 24), y=y + 7)


def _presence(lane: Lane, axis: Axis) -> Iterator[str]:
    extents = {
        (
            round(axis.place(session.joined), 3),
            1 if session.left is None else axis.place(session.left),
        )
        for session in lane.sessions
    }
    outline = "".join(f"M{low:.3f} 0H{high:.3f}V1H{low:.3f}z" for low, high in sorted(extents))
    yield _stretched(1, tag("path", "present", d=outline))


def _bars(lane: Lane, axis: Axis, name: Namer) -> Iterator[str]:
    ends = [0.0] * lane.slots
    for span in lane.spans:
        start, end = axis.extent(span)
        failures = span.width
        if record := span.completion:
            failures = math.ceil(span.width * len(record.failed + record.retried) / span.count)
        tip = tag("title", "", text(_story(span, name)))
        for nth in range(span.width):
            # The ledger does not name the slot: take the last to fall free, allowing for late news.
            free = [each for each in ends if each <= start + (end - start) / 4]
            row = ends.index(max(free, default=min(ends)))
            left = min(max(start, ends[row]), end)
            ends[row] = end
            kind = span.fate if nth < failures else job_colour(span.job)
            yield tag(
                "rect",
                f"bar {kind}",
                tip,
                x=percent(min(left, 0.998)),
                width=percent(max(end - left, 0.002)),
                y=percent(row / lane.slots),
                height=percent(1 / lane.slots),
            )


def _story(span: Span, name: Namer) -> str:
    more = f" and {span.count - 1:,} more" if span.count > 1 else ""
    record = span.completion
    if record is None:
        return f"{name(span)}{more}: {_FATES[span.fate]}"
    reasons = (f"; {failure.reason}" for failure in record.failed + record.retried)
    return f"{name(span)}{more}: {duration(record.seconds)}{next(reasons, '')}"


def _shading(lane: Lane, axis: Axis, columns: int) -> str:
    by_kind: dict[str, list[tuple[Span, float]]] = defaultdict(list)
    for session in lane.sessions:
        last_end = 0.0
        for span in session.spans:
            if span.completion:
                last_end = span.end
                by_kind[job_colour(span.job)].append((span, span.completion.seconds))
            else:  # Its ticket may be far older than the attempt.
                start = max(span.start, last_end)
                since = Span(start, span.end, span.width, span.job, span.task, 0, span.fate)
                by_kind[span.fate].append((since, (span.end - start) * span.width))
    loads = {kind: axis.spread(amounts, columns) for kind, amounts in by_kind.items()}
    full = axis.seconds / columns * lane.slots
    cells = []
    for column in zip(*loads.values(), strict=True):
        shade = min(SHADES, math.ceil(sum(column) / full * SHADES - 1e-6))
        cells.append(f"{list(loads)[column.index(max(column))]} s{shade}" if shade > 0 else "")
    if "running" in loads:
        now = min(int(axis.place(axis.end) * columns), columns - 1)
        cells[now:] = [f"running s{SHADES}"] * (columns - now)
    outlines: dict[str, str] = defaultdict(str)
    left = 0
    for kind, run in groupby(cells):
        width = len(list(run))
        outlines[kind] += f"M{left} 0h{width}v1H{left}z"
        left += width
    return _stretched(columns, *(tag("path", kind, d=d) for kind, d in outlines.items() if kind))


def _marks(lane: Lane, axis: Axis, columns: int) -> Iterator[str]:
    """Draw failures and losses so that even the briefest shows."""
    failed = (axis.place(span.end) for span in lane.spans if span.fate == "failed")
    places = {int(place * columns): place for place in failed}
    if places:
        strokes = "".join(f"M{place:.3f} 0v1" for place in places.values())
        yield _stretched(1, tag("path", "tick", d=strokes))
    losses = {
        int(axis.place(session.left) * columns): (session, percent(axis.place(session.left)))
        for session in lane.sessions
        if session.lost and session.left is not None
    }
    for session, x in losses.values():
        tip = tag("title", "", text(f"Slave {session.slave.id} was lost: {session.lost}"))
        yield tag("svg", "", tag("path", "cross", tip, d="M-4-4l8 8m0-8l-8 8"), x=x, y="50%")


def _stretched(width: int, *content: str) -> str:
    return tag("svg", "", *content, viewBox=f"0 0 {width} 1", preserveAspectRatio="none")


def _legend(lanes: list[Lane], plot: str) -> str:
    jobs: dict[str, list[str]] = defaultdict(list)
    for number in sorted({span.job for lane in lanes for span in lane.spans}):
        jobs[job_colour(number)].append(str(number))
    entries = {colour: f"job {first_few(numbers, 3)}" for colour, numbers in jobs.items()}
    fates = {span.fate for lane in lanes for span in lane.spans}
    entries |= {fate: words for fate, words in _FATES.items() if fate in fates}
    marks = {
        "cross": "slave lost",
        "present": "slave idle",
        "fold": "idle time, shortened",
        "term": "new master",
    }
    return legend(entries | {k: word for k, word in marks.items() if f'class="{k}"' in plot})
