"""A client's calls and requests on their way to its feed, in order and in batches."""

import threading

from fsdispatch.api.encoding import Blobs
from fsdispatch.api.travel import Ties
from fsdispatch.core.messages import Batch, Link, Request
from fsdispatch.service.session import Session

BATCH_CALLS = 4096
BATCH_BYTES = 1 << 18


class Outbox:
    def __init__(self, session: Session, blobs: Blobs) -> None:
        self.calls = 0  # How many have been added.
        self.is_heavy = False
        self._session = session
        self._blobs = blobs
        self._requests: list[Request] = []
        self._batch: Batch | None = None
        self._batch_bytes = 0
        self._in_hand = False
        self._lock = threading.RLock()
        self._sending = threading.RLock()

    @property
    def is_sent(self) -> bool:
        return not (self._requests or self._in_hand)

    def add_calls(self, calls: list[tuple[bytes, Ties]]) -> int:
        """Returns the serial number of the first."""
        with self._lock:
            first, batch = self.calls, self._batch
            for raw, ties in calls:
                if (
                    batch is None
                    or len(batch.inputs) >= BATCH_CALLS
                    or self._batch_bytes > BATCH_BYTES
                ):
                    self.is_heavy = batch is not None
                    batch, self._batch_bytes = Batch([], self.calls), 0
                    self._requests.append(batch)
                if ties.needs or ties.senders:
                    batch.links.append(Link(len(batch.inputs), "", [*ties.needs], [*ties.senders]))
                batch.inputs.append(raw)
                self._batch_bytes += len(raw)
                self.calls += 1
            self._batch = batch
            self.is_heavy = self.is_heavy or self._blobs.unflushed_bytes > BATCH_BYTES
            return first

    def add(self, request: Request) -> None:
        with self._lock:
            self._requests.append(request)
            self._batch = None
        self._session.wake()

    def flush(self) -> None:
        with self._sending:
            with self._lock:
                self._in_hand = bool(self._requests)
                requests, self._requests = self._requests, []
                self._batch, self.is_heavy = None, False
            try:
                if requests:
                    self._blobs.flush()
                    self._session.send(*requests)
            except OSError as error:
                self._session.trouble = error
                with self._lock:
                    self._requests[:0] = requests
            finally:
                self._in_hand = False
