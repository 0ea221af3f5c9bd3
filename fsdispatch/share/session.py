"""A client as a thread: sends requests, and follows the ledger for the answers."""

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Fields, Goodbye, Request
from fsdispatch.core.records import Record
from fsdispatch.core.state import Changes, State
from fsdispatch.errors import FarmError
from fsdispatch.share import file_events
from fsdispatch.share.farm import OWN_MASTER, FarmFolder
from fsdispatch.share.feed_writer import FeedWriter
from fsdispatch.share.ledger import Rewritten
from fsdispatch.share.packs import Store
from fsdispatch.share.polling import poll_interval
from fsdispatch.share.replica import Replica
from fsdispatch.system.host import Host
from fsdispatch.system.threads import BackgroundThread

log = logging.getLogger("fsdispatch")
POLL_SECONDS = 0.2
FARM_CHECK_SECONDS = 1.0


class Session(BackgroundThread):
    """A session follows the ledger. Hold `changed`, which each update notifies, to read `state`."""

    def __init__(self, farm: FarmFolder, *, read_only: bool = False) -> None:
        super().__init__("session")
        self.farm = farm
        self.host = Host()
        self.store = Store(farm)
        self.changed = threading.Condition()
        # The next two are called with `changed` held, and `on_step` without.
        self.on_record: Callable[[Record], None] | None = None
        self.on_changes: Callable[[Changes], None] | None = None
        self.answers: dict[str, Fields | None] = {}  # These answer its own requests for tuples.
        self.on_step: Callable[[], None] = lambda: None
        self.after_step: Callable[[], None] = lambda: None  # The connection sets this one.
        self.has_caught_up = False
        self.updates = 0  # This counts the groups of records that have been applied.
        self.trouble: OSError | None = None
        self._replica = Replica(farm)
        self._feed = None if read_only else FeedWriter(farm, self.host)
        self._feed_lock = threading.Lock()
        self._queued: SimpleQueue[Request] = SimpleQueue()
        self._wake = threading.Event()
        self._last_activity = self.host.now()
        self._next_farm_check = self._last_activity + FARM_CHECK_SECONDS
        self._unwatch: Callable[[], None] | None = None

    def __enter__(self) -> "Session":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def state(self) -> State:
        return self._replica.state

    @property
    def feed(self) -> FeedWriter:
        assert self._feed is not None
        return self._feed

    @property
    def job(self) -> JobState | None:
        """This is the job that the session has submitted or attached to."""
        return self.state.job_of(self._feed.name) if self._feed else None

    def send(self, *requests: Request) -> int:
        """Write requests now, or as soon as the share allows. Return the last one's serial."""
        with self._feed_lock:
            self._add_queued()
            for request in requests:
                self.feed.add(request)
            self._flush()
            self._last_activity = self.host.now()
            serial = self.feed.serial
        if OWN_MASTER not in self.farm.signalled:  # The answer must then be polled for.
            self.wake()
        return serial

    def send_later(self, request: Request) -> None:
        """Queue a request. It never blocks, so a signal handler may call it."""
        self._queued.put(request)
        self._wake.set()

    def wake(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def watch_ledger(self) -> None:
        """Hear at once from a master in another process on this machine."""
        self._unwatch = self._unwatch or file_events.watch(self.farm, {"ledger": False})

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with self.changed:
            met = self.changed.wait_for(lambda: self.error or condition(), timeout)
        self.check()
        return bool(met)

    def await_update(self, seen: int, timeout: float) -> None:
        """Wait until `updates` has moved on from the count that the caller has seen."""
        self.wait_until(lambda: self.updates != seen, timeout)

    def is_answered(self, serial: int | None = None) -> bool:
        """Say whether the ledger has answered a request, which by default is the last one."""
        return self.feed.is_answered(self.state, self.feed.serial if serial is None else serial)

    def await_answer(self, serial: int, timeout: float | None = None) -> bool:
        """Wait for a request's answer. Raise FarmError if the master has refused one."""
        answered = self.wait_until(lambda: self.is_answered(serial), timeout)
        self.check_refusal()
        return answered

    def check_refusal(self) -> None:
        known = self._feed and self.state.feeds.get(self._feed.name)
        if known and known.refusal:
            raise FarmError(known.refusal)

    def say_goodbye(self) -> None:
        if self._feed and not self._feed.is_closed:
            self.send(Goodbye())

    def close(self, seconds: float | None = None) -> None:
        self.stopping.set()
        self._wake.set()
        if self.is_alive() and threading.current_thread() is not self:
            self.join(seconds)

    def run(self) -> None:
        super().run()
        with self.changed:
            self.changed.notify_all()

    def serve(self) -> None:
        self.farm.listeners.append(self._hear)
        try:
            while True:
                self._wake.clear()
                last = self.stopping.is_set()
                self._step()
                if last:
                    return
                quiet = self.host.now() - self._last_activity
                pause = poll_interval(self.farm, quiet, POLL_SECONDS, OWN_MASTER, "ledger")
                self._wake.wait(pause)
        finally:
            self.farm.listeners.remove(self._hear)
            if self._unwatch:
                self._unwatch()
            if self._feed:
                self.say_goodbye()
                self._feed.close()

    def _hear(self, name: str) -> None:
        if name.startswith("ledger/"):
            self._wake.set()

    def _step(self) -> None:
        if self.host.now() >= self._next_farm_check:
            self._next_farm_check = self.host.now() + FARM_CHECK_SECONDS
            self.farm.require_not_deleted()
        try:
            self._apply(self._replica.read())
        except Rewritten:
            with self.changed:
                self.has_caught_up = False
                self._replica.start_over()
            self._wake.set()
        except OSError as error:
            self._note(error)
        self.on_step()
        self.after_step()
        if self._feed and self._feed_lock.acquire(blocking=False):
            try:
                self._add_queued()
                self._feed.keep_alive(self.state)
                self._flush()
            finally:
                self._feed_lock.release()

    def _apply(self, records: list[Record]) -> None:
        if not records and self.has_caught_up:
            return
        self._last_activity = self.host.now()
        with self.changed:
            for record in records:
                changes = self.state.apply(record)
                for feed, name, fields in changes.answers:
                    if self._feed and feed == self._feed.name:
                        self.answers[name] = fields
                if self.on_changes:
                    self.on_changes(changes)
                if self.on_record:
                    self.on_record(record)
            self.has_caught_up = True
            self.updates += 1
            self.changed.notify_all()

    def _add_queued(self) -> None:
        try:
            while True:
                self.feed.add(self._queued.get_nowait())
        except Empty:
            pass

    def _flush(self) -> None:
        try:
            self.feed.flush()
            self.trouble = None
        except OSError as error:
            self._note(error)

    def _note(self, error: OSError) -> None:
        if self.trouble is None and self.farm.should_warn_of(error):
            log.warning(
                "Cannot use %s: %s. Trying again.", error.filename or "the share", error.strerror
            )
        self.trouble = error
