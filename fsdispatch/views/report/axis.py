"""The time axis that the charts share. It folds long idle gaps, so the work keeps the room."""

import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import attrgetter

from fsdispatch.views.report.history import Clock, Span
from fsdispatch.views.report.markup import percent, tag, text
from fsdispatch.views.text import duration

GAP_SECONDS = 5.0  # A shorter pause is part of the work, and folding it would flatter the rates.
GAP_SHARE = 0.04  # One gap gets at most this share of the busy time.
ALL_GAPS_SHARE = 0.25
RUNNING_ROOM = 0.03  # This room on the right is for tasks that have only just begun.
MARKS_SHOWN = 60
TICKS = 4


class Axis:
    def __init__(self, spans: list[Span], clock: Clock) -> None:
        self._clock = clock
        self.start = self.end = min(span.start for span in spans)
        gaps = []
        for span in sorted(spans, key=attrgetter("start")):
            if span.start > self.end + GAP_SECONDS:
                gaps.append((self.end, span.start))
            if span.end > self.end:
                self.end = span.end
        self.busy = max(self.end - self.start - sum(end - start for start, end in gaps), 0.001)
        cap = self.busy * min(GAP_SHARE, ALL_GAPS_SHARE / max(len(gaps), 1))
        self._folds = [(start, end) for start, end in gaps if end - start > cap]
        # These are the corners of the line that maps moments to places.
        self._moments, self._places = [self.start], [0.0]
        for start, end in self._folds:
            place = self._places[-1] + start - self._moments[-1]
            self._moments += (start, end)
            self._places += (place, place + cap)
        last = max(self.end - self._moments[-1], 0.001)
        self._moments.append(self._moments[-1] + last)
        self._places.append(self._places[-1] + last)
        room = RUNNING_ROOM if any(span.fate == "running" for span in spans) else 0
        self.seconds = self._places[-1] / (1 - room)  # The whole width stands for this long.
        self._places = [place / self.seconds for place in self._places]

    def place(self, moment: float) -> float:
        """Return a moment's place, from 0 at the left edge to 1 at the right."""
        return _between(self._moments, self._places, moment)

    def extent(self, span: Span) -> tuple[float, float]:
        return self.place(span.start), 1.0 if span.fate == "running" else self.place(span.end)

    def spread(self, amounts: Iterable[tuple[Span, float]], columns: int) -> list[float]:
        """Share out each amount over the columns that its span covers."""
        direct, steps = [0.0] * columns, [0.0] * columns
        for span, amount in amounts:
            low, high = self.place(span.start) * columns, self.place(span.end) * columns
            first, last = min(int(low), columns - 1), min(int(high), columns - 1)
            if first == last:
                direct[first] += amount
                continue
            each = amount / (high - low)
            direct[first] += each * (first + 1 - low)
            direct[last] += each * (high - last)
            steps[first + 1] += each
            steps[last] -= each
        return [part + level for part, level in zip(direct, accumulate(steps), strict=True)]

    def backdrop(self) -> Iterator[str]:
        """Draw grid lines, folded gaps and changes of master, for a chart of any height."""
        for tick in range(TICKS + 1):
            x = percent(tick / TICKS)
            yield tag("line", "grid", x1=x, x2=x, y2="100%")
        for start, end in sorted(self._folds, key=lambda gap: gap[0] - gap[1])[:MARKS_SHOWN]:
            left, right = self.place(start), self.place(end)
            tip = tag("title", "", f"Nothing ran for {duration(end - start)}")
            yield tag(
                "rect", "fold", tip, x=percent(left), width=percent(right - left), height="100%"
            )
        changes = [m for m in self._clock.changes_of_master if self.start < m < self.end]
        for moment in changes[-MARKS_SHOWN:]:
            x, tip = percent(self.place(moment)), tag("title", "", "A new master began")
            yield tag("line", "term", tip, x1=x, x2=x, y2="100%")

    def labels(self) -> str:
        moments = (_between(self._places, self._moments, n / TICKS) for n in range(TICKS + 1))
        walls = [self._clock.wall(moment) for moment in moments]
        days = {time.localtime(wall)[:3] for wall in walls}
        form = "%b %d %H:%M" if len(days) > 1 else "%H:%M:%S"
        labels = []
        for tick, wall in enumerate(walls):
            tenths = f".{int(wall % 1 * 10)}" if self.seconds < 10 and len(days) == 1 else ""
            label = text(time.strftime(form, time.localtime(wall)) + tenths)
            kind = {0: "", TICKS: "end"}.get(tick, "middle wide" if tick % 2 else "middle")
            labels.append(tag("text", kind, label, x=percent(tick / TICKS), y=15))
        return tag("svg", "ticks", *labels, height=20)


def _between(given: list[float], wanted: list[float], value: float) -> float:
    index = bisect_right(given, value)
    if index == 0 or index == len(given):
        return wanted[-1 if index else 0]
    share = (value - given[index - 1]) / (given[index] - given[index - 1])
    return wanted[index - 1] + share * (wanted[index] - wanted[index - 1])
