"""`Executor.map` makes no future for each call, and reads the results off the packs in order."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, islice
from typing import Any

from fsdispatch.calls.pickle_refs import Dependencies
from fsdispatch.calls.promise import Promise, countdown
from fsdispatch.client.results import finished_runs
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control
from fsdispatch.core.promises import call_name
from fsdispatch.core.records import Completed
from fsdispatch.core.tasks import UNFINISHED
from fsdispatch.executor.loader import Loading, runs_no_code
from fsdispatch.executor.python_job import PythonJob

FIRST_BATCH = 64  # It is small, so that work starts while a slow iterable is still being read.
LARGEST_BATCH = 4096
READ_AHEAD = 4096
# No code of the user's runs between the items of these, so none can change an item.
_PASSIVE_ITERABLES = ("list", "tuple", "range", "repeat", "ndarray", "product")


class Map:
    def __init__(self, python_job: PythonJob, timeout: float | None) -> None:
        self._python_job = python_job
        self._seconds_left = countdown(timeout)
        # It holds runs of serial numbers, and futures of the calls that could not be sent.
        self._unread: deque[range | Promise[Any]] = deque()
        # It holds pickles of plain data, other values, and futures of calls that did more.
        self._read: deque[bytes | Loading | Promise[Any]] = deque()
        self._lock = threading.Lock()
        self._is_abandoned = False

    def send(self, function: Callable[..., Any], iterables: tuple[Iterable[Any], ...]) -> None:
        try:
            self._send_all(function, iterables)
        except BaseException:
            self._cancel_rest()  # Nobody will ever read them.
            raise

    def results(self) -> Iterator[Any]:
        read, load, left = self._read, pickle.loads, self._seconds_left
        try:
            while self._unread or read:  # The order matters, as `read_all` may be moving them.
                if not read:
                    self._read_more(left())
                    continue
                entry = read.popleft()
                yield load(entry) if isinstance(entry, bytes) else entry.result(left())
        finally:
            self._cancel_rest()

    def read_all(self) -> None:
        """Read every result before a private farm is removed. Every call must have ended."""
        while self._unread and not self._is_abandoned:
            self._read_more(None)

    def _send_all(self, function: Callable[..., Any], iterables: tuple[Iterable[Any], ...]) -> None:
        python_job, rows, size = self._python_job, zip(*iterables, strict=False), FIRST_BATCH
        try:
            pickled = python_job.encoder.pickle_function(function, repeated=True)
        except Exception as error:
            for _ in islice(rows, 1):
                self._unread.append(python_job.unsendable(error))
            return
        are_passive = all(type(each).__name__ in _PASSIVE_ITERABLES for each in iterables)
        unchanging: dict[int, Any] | None = {} if are_passive else None
        encode = python_job.encoder.encode
        batch: list[tuple[bytes, Dependencies]] = []
        for args in rows:
            try:
                batch.append(encode(pickled, args, None, unchanging))
            except Exception as error:
                self._send_batch(batch)
                self._unread.append(python_job.unsendable(error))
            if len(batch) >= size:
                self._send_batch(batch)
                size = min(2 * size, LARGEST_BATCH)
        self._send_batch(batch)

    def _send_batch(self, batch: list[tuple[bytes, Dependencies]]) -> None:
        if batch:
            self._python_job.code.send_new()
            first = self._python_job.send(batch)
            self._unread.append(range(first, first + len(batch)))
            self._python_job.flush()
            batch.clear()

    def _cancel_rest(self) -> None:
        rest = [(each.start, each.stop) for each in self._unread.copy() if isinstance(each, range)]
        self._is_abandoned = True
        if rest and not self._python_job.is_closed:
            self._python_job.send_queue.add(Control("cancel", calls=rest))

    def _read_more(self, timeout: float | None) -> None:
        with self._lock:
            calls = self._unread[0] if self._unread else range(0)
            if isinstance(calls, Promise):
                self._read.append(calls)
                self._unread.popleft()
                return
            if not calls:
                return
            self._python_job.held.about_to_wait(call_name(self._python_job.feed, calls.start))
            if not self._python_job.wait_until(lambda: self._tasks_if_first_ended(calls), timeout):
                raise TimeoutError
            with self._python_job.session.changed:
                job = self._python_job.job
                first, stop = self._tasks_if_first_ended(calls) or (0, 0)
                runs, _ = finished_runs(job, first, stop)
            for start, end, completion in runs:
                self._read_run(job, range(start, end), completion, calls.start - first)
                rest = range(calls.start + end - first, calls.stop)
                if rest:
                    self._unread[0] = rest
                else:
                    self._unread.popleft()

    def _tasks_if_first_ended(self, calls: range) -> tuple[int, int] | None:
        """Return the range of tasks that the first calls became, once the very first has ended."""
        job, feed = self._python_job.session.job, self._python_job.feed
        span = job and job.promises and job.promises.span_of_call(feed, calls.start)
        if not (job and span) or job.tasks[span[0]] in UNFINISHED:
            return None
        return span[0], min(span[1], span[0] + min(len(calls), READ_AHEAD))

    def _read_run(
        self, job: JobState, tasks: range, completion: Completed | None, shift: int
    ) -> None:
        """Read tasks that ended together. A task's number plus `shift` is its call's serial."""
        python_job = self._python_job
        plain, values = self._plain_results(job, tasks, completion) if completion else ({}, [])
        on_file = python_job.reclaimer.track if python_job.reclaimer else None
        for task in tasks:
            if task not in plain:
                self._read.append(
                    python_job.promise_named(call_name(python_job.feed, task + shift))
                )
            elif runs_no_code(pickled := values[plain[task]]):
                self._read.append(pickled)
            else:
                self._read.append(Loading(python_job.loader, pickled, on_file))

    def _plain_results(
        self, job: JobState, tasks: range, completion: Completed
    ) -> tuple[dict[int, int], list[bytes]]:
        """Return stored values, and the place among them of each call that only returned one."""
        try:
            frame = self._python_job.session.store.frame(job, completion.at)
        except OSError:
            return {}, []  # Futures know how to wait for the share, and how to give up.
        results, places = frame.results, frame.positions
        has_details = {*results.details, *(effect.task for effect in completion.effects)}
        if any(results.stdout):
            has_details.update(compress(results.tasks, results.stdout))
        if has_details:
            places = {task: places[task] for task in tasks if task not in has_details}
        return places, results.values
