"""Reading clients' feeds, and entering the answer to each request in the ledger."""

from collections import deque
from functools import partial

from fsdispatch.core import messages, ranges, records
from fsdispatch.core.heartbeat_timer import HeartbeatTimer
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import AnyRequest, Batch, Control
from fsdispatch.core.requests import answer
from fsdispatch.core.spec import Location
from fsdispatch.master.input_matcher import InputMatcher
from fsdispatch.master.same_inputs import jobs_with_same_inputs
from fsdispatch.master.shared import MasterContext
from fsdispatch.share import feeds
from fsdispatch.share.polling import poll_interval
from fsdispatch.system.process_id import ProcessId

POLL_SECONDS = 0.2
MIN_LEASE_SECONDS = 5.0


class _Reader:
    def __init__(self, context: MasterContext, name: str, offset: int) -> None:
        self.name = name
        self.offset = offset
        self.requests: deque[tuple[Location, AnyRequest]] = deque()
        self.process: ProcessId | None = None
        self.timer = HeartbeatTimer(context.own_timer)
        self.caught_up = False  # It has been read to its end at least once.
        self.is_busy = False
        self.next_look = 0.0
        self.last_activity = context.host.now()
        self.matcher: InputMatcher | None = None
        self.not_before = 0.0  # Its next request is not tried again before this time.


class RequestReader:
    def __init__(self, context: MasterContext) -> None:
        self.stop_requested = False
        self.next_listing = 0.0
        self.present: set[str] = set()  # The clients of these feeds are still there.
        self._context = context
        self._readers: dict[str, _Reader] = {}
        self._announcements: dict[str, str] = {}
        self._withdrawn: set[str] = set()
        self._has_listed = False

    @property
    def next_look(self) -> float:
        free = (reader for reader in self._readers.values() if not reader.is_busy)
        looks = (reader.not_before if reader.requests else reader.next_look for reader in free)
        return min([self.next_listing, *looks])

    @property
    def is_caught_up(self) -> bool:
        return self._has_listed and all(reader.caught_up for reader in self._readers.values())

    @property
    def job_clients(self) -> set[str]:
        """The feeds of the clients that have a job and are still there."""
        feeds = self._context.state.feeds
        return {name for name in self.present if name in feeds and feeds[name].job}

    def hear(self, name: str) -> None:
        """Take note that a file has changed. Any thread may call it."""
        if reader := self._readers.get(name.removeprefix("feeds/").removesuffix(".feed")):
            reader.next_look = 0.0
        elif name.startswith("inbox/"):
            self.next_listing = 0.0

    def look(self, now: float) -> None:
        if now >= self.next_listing:
            self.next_listing = now + self._context.host.jitter(POLL_SECONDS)
            self._discover()
        for reader in list(self._readers.values()):
            if not (reader.is_busy or reader.requests) and now >= reader.next_look:
                reader.is_busy, reader.next_look = True, float("inf")
                self._context.io_pool.run(
                    partial(self._read, reader),
                    partial(self._heard, reader),
                    inline=self._context.farm.disk.local,
                )
            if now >= reader.not_before:
                self._answer_all(reader)

    def act(self) -> None:
        """Clear the inbox of feeds whose closing is committed."""
        for name, feed in list(self._announcements.items()):
            if feed not in self._readers:
                del self._announcements[name]
                self._withdrawn.add(name)
                call = partial(feeds.withdraw, self._context.farm, name)
                self._context.io_pool.run(
                    call, lambda _: None, inline=self._context.farm.disk.local
                )

    def _discover(self) -> None:
        farm, known = self._context.farm, self._context.state.feeds
        announced = feeds.announcements(farm)
        self._withdrawn.intersection_update(announced)
        fresh = {name: feed for name, feed in announced.items() if name not in self._withdrawn}
        names = set(fresh.values())
        if not self._has_listed:
            for name in feeds.stored_feeds(farm):
                closed = name in known and known[name].closed
                if not closed or closed.serial != known[name].serial:
                    names.add(name)
        for name in sorted(names - self._readers.keys()):
            offset = known[name].end if name in known else 0
            self._readers[name] = _Reader(self._context, name, offset)
            if self._has_listed:  # An older feed may be that of a client that died long ago.
                self.present.add(name)
        self._announcements.update(fresh)  # This is last, as one with no reader is withdrawn.
        self._has_listed = True

    def _read(self, reader: _Reader) -> tuple[bool, list[tuple[Location, AnyRequest]]]:
        farm, host = self._context.farm, self._context.host
        try:
            if reader.process is None:
                reader.process = feeds.read_author(farm, reader.name)
            dead = reader.process is not None and host.is_proven_dead(reader.process)
            return dead, feeds.read_requests(farm, reader.name, reader.offset)
        except FileNotFoundError:
            return reader.name not in feeds.stored_feeds(farm), []

    def _heard(
        self, reader: _Reader, news: tuple[bool, list[tuple[Location, AnyRequest]]] | OSError
    ) -> None:
        context, now = self._context, self._context.host.now()
        reader.is_busy = False
        if isinstance(news, OSError):
            context.trouble(news)
            reader.caught_up, reader.next_look = True, now + 1
            return
        dead, requests = news
        local = reader.process is not None and context.host.is_local(reader.process)
        was_present = reader.name in self.present
        is_present = not dead and (was_present or local or bool(requests and reader.caught_up))
        if is_present != was_present:
            self.present ^= {reader.name}
            context.replan = True
        if requests:
            reader.offset = requests[-1][0].offset + requests[-1][0].size
            reader.requests += (r for r in requests if not isinstance(r[1], messages.Alive))
        else:
            reader.caught_up = True
        reader.timer.observe(reader.offset, now)
        silent = reader.timer.seconds > max(context.lease_seconds, MIN_LEASE_SECONDS)
        if not requests and (dead or silent):
            self._close(reader, abandoned=True)
        if reader.requests:
            reader.last_activity = now
        sources = "feeds", feeds.feed_file(reader.name)
        pause = poll_interval(context.farm, now - reader.last_activity, POLL_SECONDS, *sources)
        reader.next_look = min(reader.next_look, now + pause if reader.caught_up else 0.0)

    def _close(self, reader: _Reader, *, abandoned: bool) -> None:
        serial = self._context.state.last_answered(reader.name)
        self._context.state_writer.add(
            records.FeedClosed(feed=reader.name, serial=serial, abandoned=abandoned)
        )
        reader.requests.clear()
        del self._readers[reader.name]
        self.present.discard(reader.name)

    def _answer_all(self, reader: _Reader) -> None:
        while reader.requests and not reader.is_busy:
            at, request = reader.requests[0]
            if isinstance(request, messages.Goodbye):
                self._close(reader, abandoned=False)
            elif isinstance(request, messages.Submit | Control) and self._must_queue(reader):
                reader.not_before = self._context.host.now() + 0.002
                return
            else:
                self._answer(reader, at, request)

    def _answer(self, reader: _Reader, at: Location, request: AnyRequest) -> None:
        context = self._context
        reply = answer(context.state, reader.name, at, request, self.present)
        if isinstance(reply, JobState):
            assert isinstance(request, Batch)
            self._match(reader, reply, at, request)
            return
        self._record(reader, reply)
        if request == messages.StopMaster(context.term):
            self.stop_requested = True
        elif isinstance(reply, records.Controlled) and reply.control.verb == "republish":
            tasks = ranges.each(reply.control.tasks or [])
            context.cut_short.update((reply.job, task) for task in tasks)
        elif isinstance(reply, records.JobOpened):  # A job with `--after` is opened twice.
            reader.matcher = None
        # A matcher's index is large, and only a folder gets more inputs later.
        elif isinstance(reply, records.ListingClosed):
            is_folder = context.state.jobs[reply.job].spec.source == "folder"
            reader.matcher = reader.matcher if is_folder else None

    def _must_queue(self, reader: _Reader) -> bool:
        """Say whether an older feed is unread. Commands take effect in the order of typing."""
        return any(name < reader.name and not r.caught_up for name, r in self._readers.items())

    def _record(self, reader: _Reader, record: records.FromFeed) -> None:
        at, _ = reader.requests.popleft()
        record.feed, record.serial = reader.name, self._context.state.last_answered(reader.name) + 1
        record.end = at.offset + at.size
        self._context.state_writer.add(record)

    def _match(self, reader: _Reader, job: JobState, at: Location, batch: Batch) -> None:
        size = len(job.tasks)

        store, others = self._context.store, self._context.state.earlier_jobs_beside_files(job)
        matcher = reader.matcher = reader.matcher or InputMatcher(store, job)

        def list_tasks() -> records.TasksListed:
            behind = jobs_with_same_inputs(store, job, batch, others)
            tasks, rerun = matcher.match(batch)
            return records.TasksListed(
                job=job.number, at=at, tasks=tasks, rerun=rerun, links=batch.links, behind=behind
            )

        def matched(match: records.TasksListed | OSError) -> None:
            reader.is_busy = False
            if isinstance(match, OSError):
                self._context.trouble(match)
                reader.matcher, reader.not_before = None, self._context.host.now() + 1
            elif job.feed == reader.name and len(job.tasks) == size:
                self._record(reader, match)
            else:
                reader.matcher = None

        reader.is_busy = True
        self._context.io_pool.run(list_tasks, matched)
