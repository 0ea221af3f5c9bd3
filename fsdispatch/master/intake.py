"""Reading clients' feeds, and answering each request with one record."""

from collections import deque
from functools import partial

from msgspec import structs

from fsdispatch.core import messages, ranges, records
from fsdispatch.core.job import Job
from fsdispatch.core.lookup import job_named, job_to_resume
from fsdispatch.core.members import Feed
from fsdispatch.core.messages import AnyRequest, Batch, Control
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.silence import Silence
from fsdispatch.core.spec import JobSpec, Location
from fsdispatch.master.context import Context
from fsdispatch.master.resuming import Matcher
from fsdispatch.share import feeds
from fsdispatch.share.pacing import poll_interval
from fsdispatch.system.identity import ProcessId

POLL_SECONDS = 0.2
MIN_LEASE_SECONDS = 5.0


class _Reader:
    def __init__(self, context: Context, name: str, offset: int, *, is_new: bool) -> None:
        self.name = name
        self.offset = offset
        self.requests: deque[tuple[Location, AnyRequest]] = deque()
        self.process: ProcessId | None = None
        self.silence = Silence(context.own_silence)
        self.alive = is_new
        self.caught_up = False  # It has been read to its end at least once.
        self.is_busy = False
        self.next_look = 0.0
        self.last_activity = context.host.now()
        self.matcher: Matcher | None = None
        self.not_before = 0.0  # When to try again to answer its next request.


class Intake:
    def __init__(self, context: Context) -> None:
        self.stop_requested = False
        self.next_listing = 0.0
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
        alive = (name for name, reader in self._readers.items() if reader.alive)
        return {name for name in alive if name in feeds and feeds[name].job}

    def is_watched(self, job: Job) -> bool:
        return any(feed in self._readers and self._readers[feed].alive for feed in job.feeds)

    def hear(self, name: str) -> None:
        """A file has changed. Any thread may call it."""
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
                self._context.errands.run(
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
                self._context.errands.run(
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
            self._readers[name] = _Reader(self._context, name, offset, is_new=self._has_listed)
        self._announcements.update(fresh)  # Last, since one with no reader is withdrawn.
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
        alive = not dead and (reader.alive or local or bool(requests and reader.caught_up))
        context.replan = context.replan or alive != reader.alive
        reader.alive = alive
        if requests:
            reader.offset = requests[-1][0].offset + requests[-1][0].size
            reader.requests += (r for r in requests if not isinstance(r[1], messages.Alive))
        else:
            reader.caught_up = True
        reader.silence.observe(reader.offset, now)
        silent = reader.silence.seconds > max(context.lease_seconds, MIN_LEASE_SECONDS)
        if not requests and (dead or silent):
            self._close(reader, abandoned=True)
        if reader.requests:
            reader.last_activity = now
        sources = "feeds", feeds.feed_file(reader.name)
        pause = poll_interval(context.farm, now - reader.last_activity, POLL_SECONDS, *sources)
        reader.next_look = min(reader.next_look, now + pause if reader.caught_up else 0.0)

    def _close(self, reader: _Reader, *, abandoned: bool) -> None:
        serial = self._feed(reader).serial
        self._context.journal.add(
            records.FeedClosed(feed=reader.name, serial=serial, abandoned=abandoned)
        )
        reader.requests.clear()
        del self._readers[reader.name]

    def _feed(self, reader: _Reader) -> Feed:
        return self._context.state.feeds.get(reader.name) or Feed()

    def _answer_all(self, reader: _Reader) -> None:
        while reader.requests and not reader.is_busy:
            at, request = reader.requests[0]
            if isinstance(request, messages.Goodbye):
                self._close(reader, abandoned=False)
            elif isinstance(request, messages.Submit | Control) and self._must_queue(reader):
                reader.not_before = self._context.host.now() + 0.002
                return
            elif record := self._answer(reader, at, request):
                self._record(reader, record)
            else:
                return

    def _must_queue(self, reader: _Reader) -> bool:
        """Commands take effect in the order they were typed, also when no master was up."""
        return any(name < reader.name and not r.caught_up for name, r in self._readers.items())

    def _record(self, reader: _Reader, record: records.FromFeed) -> None:
        at, _ = reader.requests.popleft()
        record.feed, record.serial = reader.name, self._feed(reader).serial + 1
        record.end = at.offset + at.size
        self._context.journal.add(record)

    def _answer(
        self, reader: _Reader, at: Location, request: AnyRequest
    ) -> records.FromFeed | None:
        """None if the answer takes an errand."""
        job = self._context.state.jobs.get(self._feed(reader).job or 0)
        # Once the same command has been typed again, the newer listing is the one that counts.
        lists = job is not None and (job.feed == reader.name or job.promises is not None)
        match request:
            case messages.Submit(spec):
                return self._open(reader, spec)
            case Batch() if job and lists and request.inputs:
                return self._list(reader, job, at, request)
            case messages.Listed() if job and lists:
                reader.matcher = reader.matcher if job.spec.source == "folder" else None
                return records.ListingClosed(job=job.number)
            case Control():
                return self._control(reader, job, request)
            case messages.Hold() if job:
                return records.PromiseHeld(job=job.number, hold=request)
            case messages.Put() | messages.Seek() | messages.Withdraw() | messages.Settle():
                return records.SpaceUsed(request=request)
            case messages.StopMaster(term):
                self.stop_requested = self.stop_requested or term == self._context.term
        return records.Answered()

    def _open(self, reader: _Reader, spec: JobSpec) -> records.FromFeed:
        state = self._context.state
        job = job_to_resume(state, spec, self.is_watched)
        after = []
        for name in spec.terms.after:
            earlier = job_named(state, name)
            if earlier is None:
                return records.Answered(
                    refusal=f"--after names no job: {name}. `fsdispatch status` lists the jobs."
                )
            if job and earlier.number >= job.number:
                job = None  # A job waits only for older ones, which rules out cycles.
            after.append(earlier.number)
        if job is None:
            return records.JobOpened(
                job=state.last_job + 1, token=reader.name, spec=spec, after=after
            )
        spec = structs.replace(spec, results=job.spec.results)
        return records.JobOpened(job=job.number, token=job.token, spec=spec, after=after)

    def _list(
        self, reader: _Reader, job: Job, at: Location, batch: Batch
    ) -> records.FromFeed | None:
        size = len(job.tasks)
        if not job.listing_start and not (job.complete and job.spec.source == "folder"):
            tasks = [(size, size + len(batch.inputs))]
            return records.TasksListed(job=job.number, at=at, tasks=tasks, links=batch.links)

        def matched(match: tuple[Ranges, Ranges] | OSError) -> None:
            reader.is_busy = False
            if isinstance(match, OSError):
                self._context.trouble(match)
                reader.matcher, reader.not_before = None, self._context.host.now() + 1
            elif job.feed == reader.name and len(job.tasks) == size:
                record = records.TasksListed(job=job.number, at=at, tasks=match[0], rerun=match[1])
                self._record(reader, record)
            else:
                reader.matcher = None

        reader.matcher = reader.matcher or Matcher(self._context.store, job)
        reader.is_busy = True
        self._context.errands.run(partial(reader.matcher.match, batch), matched)
        return None

    def _control(self, reader: _Reader, own: Job | None, control: Control) -> records.FromFeed:
        job = own if control.job is None else self._context.state.jobs.get(control.job)
        if job is None:
            return records.Answered(
                refusal=f"There is no job {control.job}." if control.job else ""
            )
        if control.verb in ("interrupt", "abort") and control.job is None:
            others = (self._readers.get(feed) for feed in job.feeds if feed != reader.name)
            if any(other and other.alive for other in others):
                return records.Answered()  # The same command still runs elsewhere.
        if control.calls is not None and (promises := job.promises):
            found = (promises.task_of_call(reader.name, n) for n in ranges.each(control.calls))
            tasks = ranges.of(sorted(task for task in found if task is not None))
            control = Control(control.verb, tasks=tasks)
        return records.Controlled(job=job.number, control=control)
