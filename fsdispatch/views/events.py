"""What `--notify` tells of: a job's end, its first failure, and each result that it emits."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import to_builtins

from fsdispatch.client.status import JobRow, job_row, label_or_blank
from fsdispatch.core import records
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Failure
from fsdispatch.core.slaves import slave_id
from fsdispatch.core.state import State
from fsdispatch.core.tasks import FAILED
from fsdispatch.share.packs import Store
from fsdispatch.views.excerpts import stderr_tail
from fsdispatch.views.text import escape_controls


class Event(NamedTuple):
    """An event is noted without I/O. With neither `failure` nor `emitted`, it is a job's end."""

    job: JobState
    row: JobRow
    time: float
    failure: Failure | None = None
    completion: records.Completed | None = None
    emitted: records.Emitted | None = None


class _Told:
    def __init__(self, emitted: int) -> None:
        self.emitted = emitted
        self.failed = self.ended = False


class EventDetector:
    """This compares jobs with what was told of them, so a compacted ledger repeats nothing."""

    def __init__(self, tell: Callable[[Event], None], only_feed: str | None) -> None:
        self.is_live = False  # Until then, records are history.
        self._tell = tell
        self._only_feed = only_feed
        self._told: dict[str, _Told] = {}
        self._has_missed_some = False

    def note(self, state: State, record: records.Record, *, is_replay: bool) -> None:
        job = state.jobs.get(getattr(record, "job", 0))
        is_ours = job and (self._only_feed is None or self._only_feed in job.feeds)
        if job and is_ours and job.token not in self._told:
            self._told[job.token] = _Told(len(job.emitted))
        if is_replay and self.is_live:
            self._has_missed_some = True
            return
        # Another job can end by this one's failure, or by what names no job.
        has_ended = job is not None and self._review(state, job)
        if has_ended or isinstance(record, records.FeedClosed | records.SlaveGone):
            self._has_missed_some = True
        self.look_over(state)

    def look_over(self, state: State) -> None:
        if self._has_missed_some:
            self._has_missed_some = False
            for job in state.jobs.values():
                self._review(state, job)

    def _review(self, state: State, job: JobState) -> bool:
        """Tell what is new about a job, and return whether it has ended."""
        ended = state.has_ended(job) or (job.cancelled and not job.running and not job.unpublished)
        told = self._told.get(job.token)
        if told is None:
            return ended
        failed = job.tasks.counts[FAILED] > 0
        news: list[dict[str, Any]] = [{"emitted": each} for each in job.emitted[told.emitted :]]
        if failed and not told.failed:
            first = next(each for task, each in job.failures.items() if job.tasks.is_listed(task))
            news.append({"failure": first, "completion": job.completion_of(first.task)})
        if ended and not told.ended:
            news.append({})
        told.emitted, told.failed, told.ended = len(job.emitted), failed, ended
        for facts in news if self.is_live else ():
            self._tell(Event(job, job_row(state, job), job.last_time, **facts))
        return ended


def messages(event: Event, store: Store) -> Iterator[dict[str, object]]:
    """Yield the event as the user's command gets it. This reads the share."""
    job, row = event.job, event.row

    def message(name: str, words: str, **facts: object) -> dict[str, object]:
        summary = escape_controls(f"Job {row.id} ({row.name}) {words}", 200)
        common = {"time": event.time, "farm": store.farm.root, "job": to_builtins(row)}
        return {"event": name, "summary": summary, **common, **facts}

    def about(task: int, record: records.FromReport | None) -> dict[str, object]:
        return {
            "task": job.label(task),
            "input": label_or_blank(store, job, task),
            "slave": slave_id(record.slave) if record else None,
        }

    if emitted := event.emitted:
        for each in store.emissions(job, emitted):
            facts = about(emitted.task, emitted)
            yield message("emitted", f"emitted: {each.text}", **facts, text=each.text)
    elif failure := event.failure:
        yield message(
            "first_failure",
            f"has a failed task: {failure.reason}",
            **about(failure.task, event.completion),
            reason=failure.reason,
            exit_code=failure.exit_code,
            stderr=stderr_tail(store, job, failure.task, event.completion),
        )
    else:
        yield message("job_ended", f"ended, {row.state}: {row.tasks}")
