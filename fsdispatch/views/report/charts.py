"""Throughput, and each machine's share of the work."""

from collections import defaultdict

from fsdispatch.views.report.axis import Axis
from fsdispatch.views.report.history import SlaveSession, Span
from fsdispatch.views.report.markup import meter, note, percent, table, tag, text
from fsdispatch.views.text import duration, plural, rate

HEIGHT = 96
MACHINES_SHOWN = 10


def throughput(spans: list[Span], axis: Axis) -> str:
    ended = [span for span in spans if span.completion]
    if not ended:
        return ""
    columns = min(100, max(20, len(ended) // 4))
    seconds = axis.seconds / columns
    tried = axis.spread(((span, span.count) for span in ended), columns)
    failed = axis.spread(
        (
            (span, len(span.completion.failed + span.completion.retried))
            for span in ended
            if span.completion and span.fate == "failed"
        ),
        columns,
    )
    peak = max(tried)
    bars = [
        tag(
            "rect",
            f"bar {kind}",
            tag("title", "", f"{rate(count / seconds)} {words}"),
            x=percent(column / columns),
            width=percent(1 / columns),
            y=percent(1 - count / peak),
            height=percent(count / peak),
        )
        for kind, words, counts in (("rate", "ended", tried), ("failed", "failed", failed))
        for column, count in enumerate(counts)
        if count > peak / 1000
    ]
    scale = (
        tag("text", "strong", f"{rate(peak / seconds)} peak", y=11),
        tag("text", "", f"{rate(sum(tried) / axis.busy)} mean", y=27),
    )
    plot = tag("svg", "plot", *axis.backdrop(), *bars, height=HEIGHT, aria_label="Throughput")
    return tag("div", "chart", tag("svg", "names", *scale, height=HEIGHT), plot, axis.labels())


def machines(sessions: list[SlaveSession]) -> str:
    """Compare the machines' shares of the work, or the slaves' if there is one machine."""
    alone = len({session.slave.profile.process.host for session in sessions}) == 1
    groups: dict[str, list[SlaveSession]] = defaultdict(list)
    for session in sessions:
        host = session.slave.profile.process.host
        groups[f"{session.slave.id} on {host}" if alone else host].append(session)
    work = sorted(((*_work(group), name) for name, group in groups.items()), reverse=True)
    total = sum(seconds for seconds, _, _ in work)
    if not total:
        return ""
    rows = []
    for seconds, tasks, name in work[:MACHINES_SHOWN]:
        lost = sum(bool(session.lost) for session in groups[name])
        remark = tag("small", "failed", " lost" if alone else f" {lost} lost") if lost else ""
        bar = meter(("rate", seconds / work[0][0]))
        share = f"{seconds / total:.{0 if len(work) <= MACHINES_SHOWN else 1}%}"
        rows.append([text(name, 40) + remark, bar, share, duration(seconds), f"{tasks:,}"])
    heads = {"Slave" if alone else "Machine": "name", "": "fill"}
    shown = table(heads | {"Share": "number", "Time": "number wide", "Attempts": "number"}, rows)
    if rest := work[MACHINES_SHOWN:]:
        others = plural(len(rest), "more slave" if alone else "more machine")
        shown += note(f"{others} did {sum(each[0] for each in rest) / total:.0%}.")
    return shown


def _work(sessions: list[SlaveSession]) -> tuple[float, int]:
    ended = [
        (s.completion.seconds, s.count)
        for session in sessions
        for s in session.spans
        if s.completion
    ]
    return sum(seconds for seconds, _ in ended), sum(count for _, count in ended)
