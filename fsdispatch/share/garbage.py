"""Which files nothing needs any more.

A master and slaves may be at work, so a file is a leftover only for a reason that no later record
can undo. The farm's folders are listed before the ledger is read: what is newer is never seen.
"""

import errno
import os
import re
from collections.abc import Iterator

from fsdispatch.core import ranges, records
from fsdispatch.core.job import JobState
from fsdispatch.share import checkpoints, feeds, masters, result_files, slaves
from fsdispatch.share.farm import SLAVE_ID, TOKEN, FarmFolder
from fsdispatch.share.ledger import list_terms
from fsdispatch.share.packs import Store
from fsdispatch.share.replica import Replica
from fsdispatch.share.slaves import Incarnation

_ATTEMPT = rf"(?P<token>{TOKEN.pattern})-(?P<slave>{SLAVE_ID.pattern}\.\d+)-(?P<ticket>\d+)"
_OUTPUT_FILE = re.compile(rf"(?:\.fsdispatch-)?{_ATTEMPT}-(?P<task>\d+)\.(?:out|err)")
_PACK = re.compile(rf"{_ATTEMPT}\.pack")
_STORED = re.compile(rf"(?P<token>{TOKEN.pattern})-[0-9a-f]+(?:-\d+)*\.data")
_DRAFT = re.compile(rf"\.fsdispatch-(?P<token>{TOKEN.pattern})-(?P<term>\d+)-\d+\.json")


class GarbageScan:
    """One look at a farm. Each method yields paths, with a folder's files before the folder."""

    def __init__(self, farm: FarmFolder) -> None:
        self.farm = farm
        # A client stores arguments before its job is in the ledger, but after it has made its feed.
        self._job_folders = list(filter(TOKEN.fullmatch, farm.list("jobs")))
        self.feeds = feeds.stored_feeds(farm)
        self._announcements = feeds.announcements(farm)
        self._incarnations = slaves.incarnations(farm)
        self.terms = list_terms(farm)
        self._store = Store(farm)
        self._jobs: dict[int, JobState] = {}  # The forgotten ones too.
        self._named_files: set[str] = set()
        self._replica = Replica(farm)
        self.state = self._replica.catch_up(self._note)

    def _note(self, record: records.Record) -> None:
        jobs = self._replica.state.jobs
        if isinstance(record, records.JobOpened) and record.job in jobs:
            self._jobs[record.job] = jobs[record.job]
        elif isinstance(record, records.Completed | records.Emitted):
            self._named_files.add(record.at.file.rpartition("/")[2])

    @property
    def forgotten(self) -> list[JobState]:
        """Return the forgotten jobs that may still have files. Their feeds are the last to go."""
        gone = (job for job in self._jobs.values() if job.number not in self.state.jobs)
        return [job for job in gone if not set(job.feeds).isdisjoint(self.feeds)]

    def all_files_of(self, job: JobState) -> Iterator[str]:
        files = self._store.files(job)
        if job.spec.results == "beside":
            for _, name in self._task_names(job):
                yield from result_files.own_files(self.farm, self._store.files(job), name)
        yield from (path for path, _ in self._named_after(job))
        yield from checkpoints.stored_files(self.farm, job.token)
        yield files.folder
        if job.spec.results == "packed":
            yield self.farm.path(f"jobs/{job.token}")

    def unaccepted_files_of(self, job: JobState, *, has_master: bool) -> Iterator[str]:
        newest_term = max(self.terms, default=0)
        for path, name in self._named_after(job):
            if name.re is _DRAFT:
                if int(name["term"]) < newest_term + (not has_master):
                    yield path
            elif name.re is _OUTPUT_FILE:
                if self._is_void(job, name["slave"], int(name["ticket"]), int(name["task"]) - 1):
                    yield path
            elif (
                name.re is _PACK
                and self._has_gone(name["slave"])
                and name[0] not in self._named_files
            ):
                yield path

    def stray_job_folders(self) -> Iterator[str]:
        """Yield what a slave that was cut off wrote for a job that the ledger no longer has."""
        known = {*self.feeds, *(job.token for job in self.state.jobs.values())}
        for token in sorted(set(self._job_folders) - known):
            folder = self.farm.path(f"jobs/{token}")
            yield from (path for path, _ in self._matching(folder, token))
            yield from checkpoints.stored_files(self.farm, token)
            yield folder

    def files_of_gone_slaves(self) -> Iterator[str]:
        """Yield their files, but not each id's newest folder, which numbers the next one."""
        newest = {who.id.lower(): who for who in self._incarnations}

        def is_over(who: Incarnation) -> bool:
            if who.key in self.state.slaves:
                return self._has_gone(who.key)
            return who.number < newest.get(who.id.lower(), who).number

        for slave_id in sorted({who.id for who in self._incarnations}):
            folder = self.farm.path(f"tickets/{slave_id}")
            for name in filter(None, map(slaves.TICKET.fullmatch, self._list(folder))):
                if is_over(Incarnation(slave_id, int(name["incarnation"]))):
                    yield os.path.join(folder, name[0])
        for who in filter(is_over, self._incarnations):
            folder = self.farm.path(f"slaves/{who.key}")
            if who != newest[who.id.lower()]:
                yield from (os.path.join(folder, name) for name in ("report.jsonl", "heartbeat"))
                yield folder
            elif (gone := self.state.slaves[who.key].gone) and not gone.lost:
                yield os.path.join(folder, "report.jsonl")

    def old_heartbeats(self) -> Iterator[str]:
        for term in masters.terms_with_heartbeats(self.farm):
            if term < max(self.terms, default=0):
                yield self.farm.path(masters.heartbeat_name(term))

    def spent_feeds(self, keep: list[JobState], dead: set[str]) -> Iterator[str]:
        """Yield the feeds that nothing needs. `dead` holds clients that cannot come back."""
        jobs = [*self.state.jobs.values(), *keep]
        needed = {feeds.feed_file(feed) for job in jobs for feed in job.feeds}
        needed.update(job.spec.code.at.file for job in jobs if job.spec.code)
        for name in self.feeds:
            feed = self.state.feeds.get(name)
            closed = feed and feed.closed
            if not (feed and closed) or feeds.feed_file(name) in needed:
                continue
            if closed.serial == feed.serial and (not closed.abandoned or feed.job or name in dead):
                announced = (each for each, of in self._announcements.items() if of == name)
                yield from (self.farm.path(f"inbox/{each}") for each in announced)
                yield self.farm.path(feeds.feed_file(name))

    def _has_gone(self, key: str) -> bool:
        return key in self.state.slaves and key not in self.state.live

    def _is_void(self, job: JobState, key: str, ticket: int, task: int) -> bool:
        """Say whether an attempt is over, and is not the one whose result counts."""
        slave = self.state.live.get(key)
        if slave is None and not self._has_gone(key):
            return False
        if slave and ticket > slave.last_ticket:
            return False
        if slave and ticket in slave.tickets and ranges.contains(slave.tickets[ticket].open, task):
            return False
        accepted = job.completion_of(task) if 0 <= task < len(job.tasks) else None
        return accepted is None or (accepted.slave, accepted.ticket) != (key, ticket)

    def _task_names(self, job: JobState) -> Iterator[tuple[int, str]]:
        for inputs in job.inputs_of(range(len(job.tasks))):
            try:
                listed = list(self._store.listed(inputs))
            except OSError as error:  # A killed clean had removed the feed, or it is damaged.
                if error.errno not in (errno.ENOENT, errno.EBADMSG):
                    raise
                continue
            yield from ((task, os.fsdecode(raw)) for task, raw in listed)

    def _named_after(self, job: JobState) -> Iterator[tuple[str, re.Match[str]]]:
        files, folders = self._store.files(job), set()
        if job.spec.results == "beside":
            folders = {os.path.dirname(files.task_file(name)) for _, name in self._task_names(job)}
        for folder in [*sorted(folders), files.folder]:
            yield from self._matching(folder, job.token)

    def _matching(self, folder: str, token: str) -> Iterator[tuple[str, re.Match[str]]]:
        for name in sorted(self._list(folder)):
            matches = (kind.fullmatch(name) for kind in (_PACK, _OUTPUT_FILE, _DRAFT, _STORED))
            match = next(filter(None, matches), None)
            if match and match["token"] == token:
                yield os.path.join(folder, name), match

    def _list(self, folder: str) -> list[str]:
        try:
            return self.farm.disk.list(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
