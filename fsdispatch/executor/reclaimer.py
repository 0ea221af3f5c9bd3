"""A client removes the file of a large value once nothing can need it any more.

Python's own reference counts decide that. A `ValueFile` object is held by the `Reference` or the
future that stands for its value, and by each call that takes it, until that call has ended.
"""

from collections import deque
from weakref import WeakValueDictionary, finalize

from fsdispatch.calls.pickle_refs import Dependencies
from fsdispatch.calls.value_files import ValueFile, remove
from fsdispatch.core.tasks import DONE, UNFINISHED
from fsdispatch.share.session import Session

RECENT_BYTES = 1 << 28  # The last arguments stay, since the next call may well take them again.
_CALLS_PER_STEP = 64


class Reclaimer:
    """`step` runs on the session's thread, so nothing is removed once the client has left."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._tracked: WeakValueDictionary[str, ValueFile] = WeakValueDictionary()
        self._dropped: deque[str] = deque()
        self._calls: deque[tuple[int, Dependencies]] = deque()
        self._for_retry: list[Dependencies] = []
        self._recent: deque[ValueFile] = deque()
        self._recent_bytes = 0
        self._new: deque[ValueFile] = deque()

    def track(self, file: ValueFile) -> ValueFile:
        """Return the one object whose end removes this file."""
        tracked = self._tracked.setdefault(file.name, file)
        if tracked is file:
            finalize(file, self._dropped.append, file.name).atexit = False
        return tracked

    def track_argument(self, file: ValueFile) -> None:
        self._new.append(self.track(file))

    def note_calls(self, first: int, calls: list[tuple[bytes, Dependencies]]) -> None:
        self._calls += [(serial, it) for serial, (_, it) in enumerate(calls, first) if it.kept]

    def step(self) -> None:
        self._let_go_of_ended_calls()
        while self._new:
            self._recent.append(self._new.popleft())
            self._recent_bytes += self._recent[-1].size
            while self._recent_bytes - self._recent[-1].size >= RECENT_BYTES:
                self._recent_bytes -= self._recent.popleft().size
        while self._dropped:
            remove(self._session.farm, self._dropped.popleft())

    def _let_go_of_ended_calls(self) -> None:
        """Look at the calls in turn, and at only so many that have not ended."""
        session, calls = self._session, self._calls
        unfinished = min(len(calls), _CALLS_PER_STEP)
        with session.changed:
            job = session.job
            while unfinished and calls and job and job.promises and session.has_caught_up:
                serial, dependencies = calls.popleft()
                task = job.promises.task_of_call(session.feed.name, serial)
                if task is None or job.tasks[task] in UNFINISHED:
                    calls.append((serial, dependencies))
                    unfinished -= 1
                elif job.tasks[task] != DONE and not session.farm.manifest.temporary:
                    self._for_retry.append(dependencies)
