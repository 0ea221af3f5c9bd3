"""`Executor.map`, with no future for each call: results are read off the packs in order."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fsdispatch.api.promise import Promise
from fsdispatch.core.job import Job
from fsdispatch.core.messages import Control
from fsdispatch.core.promises import call_name
from fsdispatch.core.records import Completed
from fsdispatch.core.tasks import UNFINISHED

if TYPE_CHECKING:
    from fsdispatch.api.client import Client

READ_AHEAD = 4096


class MapResults:
    def __init__(self, client: "Client") -> None:
        self._client = client
        # Runs of serial numbers, and futures of the calls that could not even be sent.
        self._unread: deque[range | Promise[Any]] = deque()
        self._read: deque[bytes | Promise[Any]] = deque()
        self._lock = threading.Lock()
        self._is_abandoned = False

    def add(self, calls: range | Promise[Any]) -> None:
        self._unread.append(calls)

    def read_all(self) -> None:
        """Before a private farm is removed. Every call must have ended."""
        while self._unread and not self._is_abandoned:
            self._read_more(None)

    def values(self, deadline: float | None) -> Iterator[Any]:
        read, load = self._read, self._client.settlement.load
        try:
            while self._unread or read:  # In this order: `read_all` may be moving them.
                if not read:
                    self._read_more(deadline)
                    continue
                entry = read.popleft()
                yield load(entry) if isinstance(entry, bytes) else entry.result(_left(deadline))
        finally:
            self.cancel_rest()

    def cancel_rest(self) -> None:
        rest = [(each.start, each.stop) for each in self._unread.copy() if isinstance(each, range)]
        self._is_abandoned = True
        if rest and not self._client.is_closed:
            self._client.outbox.add(Control("cancel", calls=rest))

    def _read_more(self, deadline: float | None) -> None:
        with self._lock:
            calls = self._unread[0] if self._unread else range(0)
            if isinstance(calls, Promise):
                self._read.append(calls)
                self._unread.popleft()
                return
            if not calls:
                return
            self._client.holds.about_to_wait(call_name(self._client.session.feed.name, calls.start))
            if not self._client.wait_until(lambda: self._ended(calls), _left(deadline)):
                raise TimeoutError
            with self._client.session.changed:
                job, (first, stop) = self._client.job, self._ended(calls) or (0, 0)
                runs = list(job.result_runs(first, stop))
            for start, end, completion in runs:
                self._read_run(job, range(start, end), completion, calls.start - first)
                rest = range(calls.start + end - first, calls.stop)
                if rest:
                    self._unread[0] = rest
                else:
                    self._unread.popleft()

    def _ended(self, calls: range) -> tuple[int, int] | None:
        """The tasks of the first calls, as far as they have ended and have adjacent numbers."""
        session = self._client.session
        job = session.job
        span = job and job.promises and job.promises.span_of_call(session.feed.name, calls.start)
        if not (job and span):
            return None
        first, stop = span[0], min(span[1], span[0] + min(len(calls), READ_AHEAD))
        if job.tasks[first] in UNFINISHED:
            return None
        blockers = job.tasks.find(*UNFINISHED, within=[(first, stop)])
        return first, blockers[0][0] if blockers else stop

    def _read_run(self, job: Job, tasks: range, completion: Completed | None, shift: int) -> None:
        client = self._client
        plain: dict[int, int] = {}
        values: list[bytes] = []
        if completion:
            try:
                frame = client.session.store.frame(job, completion.at)
            except OSError:
                frame = None  # Futures know how to wait for the share, and how to give up.
            if frame:
                results, plain, values = frame.results, frame.positions, frame.results.values
                special = {*results.details, *(effect.task for effect in completion.effects)}
                if any(results.stdout):
                    special.update(
                        t for t, out in zip(results.tasks, results.stdout, strict=True) if out
                    )
                if special:
                    plain = {task: plain[task] for task in tasks if task not in special}
        feed = client.session.feed.name
        self._read += [
            values[plain[task]]
            if task in plain
            else client.promise_named(call_name(feed, task + shift))
            for task in tasks
        ]


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())
