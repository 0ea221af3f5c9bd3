"""A client's calls and requests on their way to its feed, in order and in batches."""

import threading
from collections import deque

from fsdispatch.calls.encoding import BlobWriter
from fsdispatch.calls.pickle_refs import Dependencies
from fsdispatch.calls.shared_session import SharedSession
from fsdispatch.core.messages import Batch, Link, Request

BATCH_CALLS = 4096
BATCH_BYTES = 1 << 18
RETRY_SECONDS = 0.05


class SendQueue:
    def __init__(self, session: SharedSession, blobs: BlobWriter) -> None:
        self.calls = 0  # This many have been added.
        self.is_full = False  # Too much waits to leave it to the session's thread.
        self.blobs = blobs  # They are written first, since the calls point into them.
        self._session = session
        self._requests: deque[Request] = deque()
        self._batch: Batch | None = None
        self._batch_bytes = 0
        self._lock = threading.RLock()
        self._sending = threading.RLock()

    @property
    def is_sent(self) -> bool:
        return not self._requests

    def add_calls(self, calls: list[tuple[bytes, Dependencies]]) -> int:
        """Queue calls, and return the serial number of the first."""
        with self._lock:
            first, batch = self.calls, self._batch
            try:
                for raw, dependencies in calls:
                    if (
                        batch is None
                        or len(batch.inputs) >= BATCH_CALLS
                        or self._batch_bytes > BATCH_BYTES
                    ):
                        self.is_full = batch is not None
                        batch = Batch([], batch.first + len(batch.inputs) if batch else first)
                        self._requests.append(batch)
                        self._batch, self._batch_bytes = batch, 0
                    batch.inputs.append(raw)
                    self._batch_bytes += len(raw)
                    if dependencies.needs or dependencies.senders:
                        position = len(batch.inputs) - 1
                        batch.links.append(
                            Link(position, "", [*dependencies.needs], [*dependencies.senders])
                        )
            finally:  # A miscount after Ctrl-C would give later futures the wrong results.
                self.calls = batch.first + len(batch.inputs) if batch else first
            self.is_full = self.is_full or self.blobs.unflushed_bytes > BATCH_BYTES
            return first

    def add(self, request: Request) -> None:
        with self._lock:
            self._requests.append(request)
            self._batch = None
        self._session.wake()

    def flush(self) -> bool:
        """Send all that is queued. If that fails, return False; the session will try again."""
        with self._sending:
            with self._lock:
                count, self._batch, self.is_full = len(self._requests), None, False
            if count:
                try:
                    self.blobs.flush()
                except OSError as error:
                    self._session.trouble = error
                    return False
                self._session.send_from(self._requests, count)
            return self._session.feed.is_flushed

    def make_durable(self) -> None:
        while not self.flush():
            self._session.wait_until(lambda: False, RETRY_SECONDS)
