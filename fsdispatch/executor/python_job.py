"""One Executor's job. It sends the calls, and owns their promises."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any, Self

from msgspec import structs

from fsdispatch.calls import PYTHON
from fsdispatch.calls.encoding import BlobWriter, Encoder
from fsdispatch.calls.errors import add_note
from fsdispatch.calls.pickle_refs import Dependencies
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.racing import OpenPromise
from fsdispatch.calls.shared_session import SHUT_DOWN, SharedSession
from fsdispatch.client.connection import Connection
from fsdispatch.commands.programs import setup_line
from fsdispatch.core.job import JobState
from fsdispatch.core.lookup import job_named
from fsdispatch.core.messages import Control, Link
from fsdispatch.core.promises import call_name
from fsdispatch.core.spec import JobOptions, JobSpec
from fsdispatch.core.tasks import BLOCKED, HELD
from fsdispatch.errors import FarmError
from fsdispatch.executor.call_keys import key_of
from fsdispatch.executor.callbacks import Callbacks
from fsdispatch.executor.collector import Collector
from fsdispatch.executor.held_promises import HeldPromises
from fsdispatch.executor.loader import Loader, LoaderThread, Loading
from fsdispatch.executor.own_modules import CodeSender
from fsdispatch.executor.reclaimer import Reclaimer
from fsdispatch.executor.resuming import KnownCalls, continue_job, warn_of_namesake
from fsdispatch.executor.send_queue import SendQueue
from fsdispatch.farm import Farm
from fsdispatch.share.packs import JobFiles


class PythonJob:
    """This is an Executor's job. With `durable`, `submit` waits until the share has the call."""

    def __init__(
        self,
        farm: Farm,
        connection: Connection,
        spec: JobSpec,
        attached: JobState | None = None,
        *,
        durable: bool,
    ) -> None:
        assert isinstance(connection.session, SharedSession)
        self.farm = farm
        self.spec = spec
        self.known_calls: KnownCalls | None = None  # Only an Executor with `resume` has them.
        self.connection = connection
        self.session = session = connection.session
        self.feed = session.feed.name
        self.error: BaseException | None = None  # It fails every future, and every later call.
        self.is_closing = self.is_closed = False
        self._token = attached.token if attached else self.feed
        blobs = BlobWriter(JobFiles(farm.folder, self._token, spec), self.feed)
        self.send_queue = SendQueue(session, blobs)
        self.flush = self.send_queue.make_durable if durable else self.send_queue.flush
        self.code = CodeSender(farm.folder, spec, self.send_queue, has_job=attached is not None)
        self.encoder = Encoder(self._token, blobs, farm.folder, self.code.send_new)
        self.held = HeldPromises(self.send_queue)
        self.loader = Loader(farm.folder, self.promise_named, self._wake_if_closing)
        # A named job can be taken up later, and a spare attempt may start after its call has ended.
        self.reclaimer = None if durable or spec.options.speculate else Reclaimer(session)
        if self.reclaimer:
            blobs.values.hand_files_to(self.reclaimer.track_argument)
        self.collector = Collector(session, self.loader, self.reclaimer)
        self.callbacks = Callbacks()
        self._durable = durable
        self._promise_serials = count(1)
        self.callbacks.start()
        session.on_step = self._step
        connection.warns_if_stuck = False  # `_step` does it, also while nobody waits.

    @classmethod
    def create(
        cls,
        farm: Farm,
        slots: int,
        name: str,
        options: JobOptions,
        env: dict[str, str],
        setup: str,
        *,
        durable: bool,
        signature: str = "",
    ) -> Self:
        """Begin a job. It owns the `Farm` from now on, and closes it at the end.

        With a `signature`, it resumes the last job of this name if that has the same one.
        """
        with ExitStack() as on_error:
            on_error.callback(farm.close)
            spec = JobSpec(
                name=name,
                source="python",
                action="call",
                cwd=farm.folder.place(os.getcwd()),
                env=env,
                setup=setup_line(setup, os.getcwd(), has_key=bool(farm.folder.key_file)),
                options=options,
                attached=True,
                waits_for_slaves=False,
                python=PYTHON,
                signature=signature,
            )
            connection, job = farm.connect(slots, SharedSession), None
            on_error.callback(connection.close)
            connection.start()
            if signature:
                job = continue_job(connection, spec)
            elif durable:
                warn_of_namesake(connection, name)
            self = cls(farm, connection, job.spec if job else spec, job, durable=durable)
            self.known_calls = KnownCalls(self.session) if signature else None
            on_error.pop_all()
        return self

    @classmethod
    def attach(cls, farm: Farm, slots: int, name: str) -> Self:
        """Take up the newest Python job of this name."""
        connection = farm.connect(slots, SharedSession)
        try:
            connection.start()
            # Its answer comes after those to all that the first client left unanswered.
            connection.ask(Control("attach"))
            job = job_named(connection.session.state, name)
            if job is None or job.spec.action != "call":
                raise FarmError(
                    f"The farm has no Python job called {name}. See `fsdispatch status`."
                )
            if job.spec.python != PYTHON:
                raise FarmError(
                    f"Job {name} was made with Python {job.spec.python}, and this is {PYTHON}. "
                    "Attach with the same version."
                )
            connection.ask(Control("attach", job.number))
            return cls(farm, connection, job.spec, job, durable=True)
        except BaseException:
            connection.close()
            raise

    @property
    def job(self) -> JobState:
        job = self.session.job
        assert job is not None
        return job

    # ---- Calls and their results

    def submit(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        link: Link | None = None,
        *,
        flush: bool = True,
    ) -> Promise[Any]:
        encoder, name = self.encoder, ""
        if known := self.known_calls:
            name = known.name(key_of((self.code.revision, function, args, kwargs)))
            if known.has(name):
                promise = self.promise_named(name)
                promise._key = name
                return promise
            link = structs.replace(link or Link(0), promise=name)
        try:
            call = encoder.encode(encoder.pickle_function(function), args, kwargs)
        except Exception as error:
            return self.unsendable(error)
        promise = self.submit_encoded(call, link, flush=flush)
        if name:
            promise._key = name
        return promise

    def submit_encoded(
        self, call: tuple[bytes, Dependencies], link: Link | None = None, *, flush: bool = True
    ) -> Promise[Any]:
        was_idle, serial = self.collector.is_idle, self.send([call], link)
        promise = self._watched(call_name(self.feed, serial), serial)
        if was_idle or (self._durable and flush) or self.send_queue.is_full:
            self.flush()
        else:
            self.session.wake()  # Its thread sends this call with those that follow closely.
        return promise

    def send(self, calls: list[tuple[bytes, Dependencies]], link: Link | None = None) -> int:
        """Queue calls for sending, and return the serial number of the first."""
        if self.error:
            raise self.error
        first = self.send_queue.add_calls(calls, link)
        if self.reclaimer:
            self.reclaimer.note_calls(first, calls)
        if self.held.dependants:
            for serial, (_, dependencies) in enumerate(calls, first):
                self.held.note_call(call_name(self.feed, serial), dependencies.needs)
        return first

    def unsendable(self, error: Exception) -> Promise[Any]:
        """Return the failed future of a call that cannot be pickled."""
        if isinstance(error, FarmError):
            raise error
        promise: Promise[Any] = Promise("", "", self)
        if not isinstance(error, pickle.PicklingError):
            add_note(error, "Raised while a call's function and arguments were being pickled.")
        promise.set_exception(error)
        return promise

    def promise_named(self, name: str) -> Promise[Any]:
        promise = self._watched(name)
        self.session.wake()  # The ledger may have its result already.
        return promise

    def open_promise(self) -> OpenPromise[Any]:
        name = f"{self.feed}-p{next(self._promise_serials)}"
        promise: OpenPromise[Any] = OpenPromise(self._token, name, self)
        self.held.hold(name)
        self.collector.watch(promise)
        return promise

    def futures(self) -> list[Promise[Any]]:
        self.send_queue.flush()
        if not self.code.has_job:
            return []
        self.wait_until(self.is_answered)
        with self.session.changed:
            counts = dict(self.job.promises.call_counts) if self.job.promises else {}
        names = (call_name(feed, n) for feed, calls in counts.items() for n in range(calls))
        return list(map(self.promise_named, names))

    def emitted(self, timeout: float | None) -> Iterator[Any]:
        session, seen = self.session, 0

        def has_news() -> bool:
            return session.job is not None and len(session.job.emitted) > seen

        while self.wait_until(
            lambda: has_news() or self.has_ended() or self._is_stalled(), timeout
        ):
            with session.changed:
                record = self.job.emitted[seen] if has_news() else None
                is_stalled = self._is_stalled()
            if record:
                for each in session.store.emissions(self.job, record):
                    yield (
                        Loading(self.loader, each.pickled).result(timeout)
                        if each.pickled
                        else each.text
                    )
                seen += 1
            elif is_stalled:
                self.held.release_all()
            else:
                return
        raise TimeoutError(f"No task has emitted anything for {timeout} s.")

    def update_code(self) -> None:
        self.code.send_all_again()
        self.send_queue.flush()
        self.connection.ask()

    def _watched(self, name: str, serial: int | None = None) -> Promise[Any]:
        promise: Promise[Any] = Promise(self._token, name, self)
        if self.held.dependants:
            promise._notice_waiters()
        self.collector.watch(promise, serial)
        if self.is_closed or self.error:
            promise._fail(self.error or RuntimeError(SHUT_DOWN))
        return promise

    # ---- How the job stands

    def is_answered(self) -> bool:
        feed = self.session.feed
        return self.send_queue.is_sent and (not feed.serial or self.session.is_answered())

    def has_ended(self) -> bool:
        """Say whether every task so far has ended. Hold the session's lock."""
        job = self.session.job
        return self.is_answered() and (job is None or not job.tasks.unfinished)

    def is_settled(self) -> bool:
        """Say whether every future has its result. Hold the session's lock."""
        # The collector and the loader give each other work, so the first is asked twice.
        collector = self.collector
        return (
            self.is_answered() and collector.is_idle and self.loader.is_idle and collector.is_idle
        )

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        self.session.check_running()
        met = self.connection.wait(lambda: self.error or condition(), timeout)
        self.check()
        return met

    def check(self) -> None:
        if self.error:
            raise self.error

    def running_tasks(self) -> list[int]:
        """List the tasks that the ledger shows as running. Hold the session's lock."""
        bookings = self.job.bookings.values()
        return [
            task for booking in bookings for _, tasks in booking.running_tasks() for task in tasks
        ]

    def _wake_if_closing(self) -> None:
        if self.is_closing:
            self.session.wake()

    def _is_stalled(self) -> bool:
        """Say whether every task waits for a promise that this client holds. Hold the lock."""
        job = self.session.job
        return (
            bool(self.held.dependants)
            and self.is_answered()
            and job is not None
            and 0 < job.tasks.unfinished == job.tasks.counts[BLOCKED]
        )

    # ---- As the `PromiseOwner` of its promises

    def is_running(self, promise: Promise[Any]) -> bool:
        with self.session.changed:
            task = self._task_of(promise)
            if task is None:
                return False
            if self.job.tasks[task] != HELD:
                return self.job.completion_of(task) is not None
            return task in self.running_tasks()

    def task_id(self, promise: Promise[Any]) -> str | None:
        if self._task_of(promise) is None and not self.is_closed:
            self.send_queue.flush()
            self.wait_until(self.is_answered)
        task = self._task_of(promise)
        return None if task is None else self.job.label(task)

    def cancel_call(self, promise: Promise[Any]) -> None:
        feed, _, serial = promise._name.rpartition(":")
        if feed == self.feed:  # The ledger need not know this call yet.
            self.send_queue.add(Control("cancel", calls=[(int(serial), int(serial) + 1)]))
            return
        self.release(promise)
        if (task := self._task_of(promise)) is not None:
            self.send_queue.add(Control("cancel", tasks=[(task, task + 1)]))

    def about_to_wait(self, promise: Promise[Any]) -> None:
        if self.held.dependants:
            self.held.about_to_wait(promise._name)

    def release(self, promise: Promise[Any]) -> None:
        self.held.release(promise._name)

    def call_back(self, callback: Callable[[Any], object], promise: Promise[Any]) -> None:
        thread = threading.current_thread()
        if thread is self.session or isinstance(thread, LoaderThread):
            self.callbacks.add(lambda: callback(promise))
        else:
            callback(promise)

    def _task_of(self, promise: Promise[Any]) -> int | None:
        with self.session.changed:
            job = self.session.job
            node = job.promises.node(promise._name) if job and job.promises else None
        return node if isinstance(node, int) else None

    # ---- On the session's thread

    def _step(self) -> None:
        try:
            self.connection.check()
            self.connection.lend_slot()
            self.send_queue.flush()
            self.collector.step()
            self.loader.watch()
            if self.reclaimer:
                self.reclaimer.step()
            self.connection.warn_if_stuck()
        except Exception as error:
            self.error = self.error or error
        if self.error:
            for promise in self.collector.unsettled():
                promise._fail(self.error)
            self.loader.close()
        if self.error or self.is_closing:  # Those who wait then need more than the ledger's news.
            with self.session.changed:
                self.session.updates += 1
                self.session.changed.notify_all()
