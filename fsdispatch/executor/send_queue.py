"""A client's calls and requests on their way to its feed, in order and in batches."""

import threading
from collections import deque

from msgspec import structs

from fsdispatch.calls.encoding import BlobWriter
from fsdispatch.calls.pickle_refs import Dependencies
from fsdispatch.calls.shared_session import SharedSession
from fsdispatch.core.messages import Batch, Link, Request
from fsdispatch.share.locate import explained
from fsdispatch.share.retry import retry

BATCH_CALLS = 4096
BATCH_BYTES = 1 << 18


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

    def add_calls(self, calls: list[tuple[bytes, Dependencies]], link: Link | None = None) -> int:
        """Queue calls, and return the serial number of the first. Each gets a copy of `link`."""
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
                    if link or dependencies.needs or dependencies.senders:
                        own = structs.replace(link or Link(0), position=len(batch.inputs) - 1)
                        own.needs, own.senders = [*dependencies.needs], [*dependencies.senders]
                        batch.links.append(own)
            finally:  # A miscount after Ctrl-C would give later futures the wrong results.
                self.calls = batch.first + len(batch.inputs) if batch else first
            self.is_full = self.is_full or self.blobs.unflushed_bytes > BATCH_BYTES
            return first

    def add(self, request: Request) -> None:
        with self._lock:
            self._requests.append(request)
            self._batch = None
        self._session.wake()

    def flush(self) -> None:
        """Send all that is queued. If the share fails, the session's thread tries again."""
        try:
            self._send()
        except OSError as error:
            self._session.trouble = error

    def make_durable(self) -> None:
        """Send all that is queued, and wait until the share has it."""
        session = self._session

        def store() -> None:
            self._send()
            session.flush_feed()

        try:
            retry(session.farm, store, lambda seconds: session.wait_until(lambda: False, seconds))
        except OSError as error:
            raise explained(error, session.farm.root) from None

    def _send(self) -> None:
        with self._sending:
            with self._lock:
                count, self._batch, self.is_full = len(self._requests), None, False
            if count:
                self.blobs.flush()
                self._session.send_from(self._requests, count)
