"""One Executor's job: opening it, sending its calls, and keeping its promises."""

import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import structs

from fsdispatch.api.callbacks import Callbacks
from fsdispatch.api.connection import Connection
from fsdispatch.api.encoding import Blobs, Encoder
from fsdispatch.api.holds import Holds
from fsdispatch.api.outbox import Outbox
from fsdispatch.api.promise import OpenPromise, Promise
from fsdispatch.api.session import SHUT_DOWN
from fsdispatch.api.settlement import Settlement, fail
from fsdispatch.api.snapshot import Photographer, Snapshot, SnapshotImporter
from fsdispatch.api.travel import Ties
from fsdispatch.core import health, ranges
from fsdispatch.core.job import Job
from fsdispatch.core.messages import Control, Listed, Submit
from fsdispatch.core.promises import call_name
from fsdispatch.core.spec import Code, JobSpec
from fsdispatch.core.tasks import BLOCKED, HELD, first_of
from fsdispatch.errors import FarmError
from fsdispatch.share.logs import read_frame
from fsdispatch.share.packs import JobFiles

if TYPE_CHECKING:
    from fsdispatch.api.mapping import MapResults

log = logging.getLogger("fsdispatch")
STUCK_SECONDS = 5.0


class Client:
    """The job is opened by the first call, so that a client of tuple spaces alone has none."""

    def __init__(self, connection: Connection, spec: JobSpec, attached: Job | None = None) -> None:
        self.session = session = connection.session
        self.is_open = attached is not None
        self.is_closed = False
        self.token = attached.token if attached else session.feed.name
        self.blobs = Blobs(JobFiles(connection.farm, self.token, spec), session.feed.name)
        self.encoder = Encoder(self.token, self.blobs)
        self.outbox = Outbox(session, self.blobs)
        self.holds = Holds(self.outbox)
        self.callbacks = Callbacks()
        self.settlement = Settlement(session, self.promise_named)
        self._connection = connection
        self._spec = spec
        self._error: BaseException | None = None
        self._promises_made = 0
        self._winding_up = False
        self._code_lock = threading.RLock()
        self._modules_seen = 0
        self._stuck_since: float | None = None
        earlier = pickle.loads(read_frame(connection.farm, spec.code.at)) if spec.code else None
        self._photographer = Photographer(connection.farm, earlier)
        self.encoder.on_new_function = self.prepare
        self.callbacks.start()
        session.on_step = self._step

    @property
    def job(self) -> Job:
        job = self.session.job
        assert job is not None
        return job

    def prepare(self, function: object = None) -> None:
        """Open the job, and see that its snapshot has the modules that are in use by now."""
        if function is None and self._modules_seen == len(sys.modules):
            return
        if SnapshotImporter.importing:  # Each worker would start workers of its own, without end.
            raise RuntimeError(
                f"The module {SnapshotImporter.importing[-1]} submits calls when it is imported, "
                "and slaves must import it. Move that code into a function or the main script."
            )
        with self._code_lock:
            modules = len(sys.modules)  # Another thread may be importing more.
            grown = self._modules_seen != modules and self._photographer.look()
            grown = (function is not None and self._photographer.look(function)) or grown
            if not self.is_open:
                self.outbox.add(Submit(structs.replace(self._spec, code=self._store_code())))
                self.is_open = True
            elif grown:
                self.outbox.add(Control("upgrade", code=self._store_code()))
            self._modules_seen = modules

    def update_code(self) -> None:
        self.prepare()
        with self._code_lock:
            names = list(self._photographer.snapshot.modules)
            self._photographer = Photographer(self._connection.farm)
            self._photographer.take(names)
            self._photographer.look()
            self.outbox.add(Control("upgrade", code=self._store_code()))
        self.outbox.flush()
        self.session.await_answer(self.session.feed.serial)

    def send(self, calls: list[tuple[bytes, Ties]]) -> int:
        """Returns the serial number of the first."""
        self.check()
        first = self.outbox.add_calls(calls)
        if self.holds.dependants:
            for serial, (_, ties) in enumerate(calls, first):
                self.holds.note_call(call_name(self.session.feed.name, serial), ties.needs)
        return first

    def promise_named(self, name: str) -> Promise[Any]:
        promise = self.promise_of_new_call(name)
        self.session.wake()
        return promise

    def promise_of_new_call(self, name: str) -> Promise[Any]:
        """The ledger's answer to the call will wake the session."""
        promise: Promise[Any] = Promise(self.token, name, self)
        if self.holds.dependants:
            promise._notice_waiters()
        self.settlement.watch(promise)
        if self.is_closed or self._error:
            fail(promise, self._error or RuntimeError(SHUT_DOWN))
        return promise

    def open_promise(self) -> OpenPromise[Any]:
        self.prepare()
        with self._code_lock:
            self._promises_made += 1
            name = f"{self.session.feed.name}-p{self._promises_made}"
        promise: OpenPromise[Any] = OpenPromise(self.token, name, self)
        self.holds.hold(name)
        self.settlement.watch(promise)
        return promise

    def call_names(self) -> list[str]:
        """Of every call that any client of the job has made, oldest first."""
        self.outbox.flush()
        if not self.is_open:
            return []
        self.wait_until(self.is_answered)
        with self.session.changed:
            counts = dict(self.job.promises.call_counts) if self.job.promises else {}
        return [
            call_name(feed, serial) for feed, count in counts.items() for serial in range(count)
        ]

    def is_answered(self) -> bool:
        feed = self.session.feed
        return self.outbox.is_sent and (
            not feed.serial or feed.is_answered(self.session.state, feed.serial)
        )

    def has_ended(self) -> bool:
        """Every task so far has ended. Call it with the session's lock held."""
        job = self.session.job
        return self.is_answered() and (job is None or not job.tasks.unfinished)

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        met = self.session.wait_until(lambda: self._error or condition(), timeout)
        self.check()
        return met

    def check(self) -> None:
        if self._error:
            raise self._error

    def is_stalled(self) -> bool:
        """Only this client could give the job anything to run. Hold the session's lock."""
        job = self.session.job
        return (
            bool(self.holds.dependants)
            and self.is_answered()
            and job is not None
            and 0 < job.tasks.unfinished == job.tasks.counts[BLOCKED]
        )

    def running_tasks(self) -> list[int]:
        """A slave starts its tasks in order, so the first on each of its lanes are running."""
        running: list[int] = []
        with self.session.changed:
            job = self.session.job
            for stint in job.stints.values() if job else ():
                held = [span for ticket in stint.tickets.values() for span in ticket.open]
                running += first_of(held, stint.lanes)
        return running

    def cancel_all(self, *, spare_running: bool) -> None:
        self.outbox.flush()
        if not spare_running:
            self.outbox.add(Control("cancel"))
            return
        self.wait_until(self.is_answered)
        with self.session.changed:
            spared = ranges.of(sorted(set(self.running_tasks())))
            rest = ranges.split([(0, len(self.job.tasks))], spared)[1]
        self.outbox.add(Control("cancel", tasks=rest))

    def wind_up(self, maps: list["MapResults"]) -> None:
        """If the job has ended, bring all its results home and mark it complete."""
        with self.session.changed:
            has_ended = self.is_open and self._error is None and self.has_ended()
        if has_ended:
            for results in maps:
                results.read_all()
            self.outbox.add(Listed())
            self._winding_up = True
            self.wait_until(lambda: self.is_answered() and self.settlement.is_idle)

    # ---- For promises

    def is_running(self, promise: Promise[Any]) -> bool:
        with self.session.changed:
            job = self.session.job
            task = job.promises.node(promise._name) if job and job.promises else None
            if job is None or not isinstance(task, int):
                return False
            if job.tasks[task] != HELD:
                return job.completion_of(task) is not None
            return task in self.running_tasks()

    def cancelled(self, promise: Promise[Any]) -> None:
        feed, _, serial = promise._name.rpartition(":")
        if feed == self.session.feed.name:
            self.outbox.add(Control("cancel", calls=[(int(serial), int(serial) + 1)]))
            return
        self.let_go(promise)
        with self.session.changed:
            job = self.session.job
            task = job.promises.node(promise._name) if job and job.promises else None
        if isinstance(task, int):
            self.outbox.add(Control("cancel", tasks=[(task, task + 1)]))

    def about_to_wait(self, promise: Promise[Any]) -> None:
        if self.holds.dependants:
            self.holds.about_to_wait(promise._name)

    def let_go(self, promise: Promise[Any]) -> None:
        self.holds.let_go(promise._name)

    def call_back(self, callback: Callable[[Any], object], promise: Promise[Any]) -> None:
        if threading.current_thread() is self.session:
            self.callbacks.add(lambda: callback(promise))
        else:
            callback(promise)

    def _store_code(self) -> Code:
        snapshot: Snapshot = self._photographer.snapshot
        return Code(snapshot.digest, self.blobs.store(pickle.dumps(snapshot)))

    def _step(self) -> None:
        try:
            self.session.check()
            self._connection.check()
            self.session.check_refusal()
            self.outbox.flush()
            self.settlement.step()
            self._mind_the_job()
        except Exception as error:
            self._error = self._error or error
        if self._error:
            for promise in self.settlement.unsettled():
                fail(promise, self._error)
        if self._error or self._winding_up:
            with self.session.changed:
                self.session.changed.notify_all()

    def _mind_the_job(self) -> None:
        job, now = self.session.job, self.session.host.now()
        if job is None or job.lanes or not job.tasks.unfinished:
            self._stuck_since = None
            return
        self._stuck_since = self._stuck_since or now
        if now - self._stuck_since > STUCK_SECONDS:
            self._stuck_since = float("inf")
            why = health.lack_of_slaves(self.session.state, job)
            if why and self._connection.is_private and self.session.state.live:
                raise FarmError(f"The calls cannot run on this machine: {why}.")
            if why:
                log.warning("Job %d waits: %s.", job.number, why)


def default_name() -> str:
    return os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "python")
