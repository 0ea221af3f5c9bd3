"""Reclaiming a farm's space.

A job is forgotten in the ledger first. Then its results go, then its feeds, which name those
results, and its records last. So whatever a killed clean leaves, the next one can still find.
"""

from collections.abc import Callable
from contextlib import suppress

from fsdispatch.client.request import deliver
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control
from fsdispatch.errors import FarmError
from fsdispatch.master.compact import compact_ledger
from fsdispatch.share import feeds, ledger, liveness
from fsdispatch.share.delete import Deleter
from fsdispatch.share.disk import FULL
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.garbage import GarbageScan
from fsdispatch.share.session import Session
from fsdispatch.system.host import Host

ROOM_TO_RECORD_BYTES = 1 << 16


class Cleaning:
    def __init__(self, farm: FarmFolder, preview: Callable[[str], None] | None = None) -> None:
        self.garbage_scan = GarbageScan(farm)
        self.deleter = Deleter(farm, preview)
        self.ledger_bytes_freed = 0
        self._farm = farm
        self._host = Host()
        self._is_preview = preview is not None
        self._ledger_bytes = ledger.stored_bytes(farm)
        self._has_master = liveness.live_master(farm, self._host) is not None
        known = self.garbage_scan.state.feeds
        self._open_feeds = [
            f for f in self.garbage_scan.feeds if f not in known or not known[f].closed
        ]
        self._clients = liveness.live_clients(farm, self._host, self._open_feeds)
        self._own_feeds: set[str] = set()

    def reason_to_keep(self, job: JobState, going: list[JobState]) -> str:
        """Why the job cannot be removed along with those that are `going`, if that is so."""
        state = self.garbage_scan.state
        if not state.has_ended(job):
            return f"it has not ended. Wait for it, or run `fsdispatch cancel {job.number}`"
        if not self._clients.isdisjoint(job.feeds):
            return "the command that submitted it is still running. Stop that first"
        for other in state.held_back_by(job):
            if other not in going:
                return f"job {other.number} waits for it to succeed. Cancel or clean that one too"
        for other in state.active.values():
            beside = job.spec.results == other.spec.results == "beside"
            if beside and job.spec.path == other.spec.path and not state.has_ended(other):
                return f"job {other.number} is at work in the same folder. Wait for it"
        return ""

    def run(self, jobs: list[JobState]) -> None:
        """Remove the leftovers and these jobs, which must be in order from newest to oldest."""
        if self._is_preview:
            self._sweep(jobs)
            return
        self._sweep([])
        if jobs or (not self._has_master and set(self._open_feeds) - self._clients):
            has_room = self._farm.disk.space(self._farm.root)[0] >= ROOM_TO_RECORD_BYTES
            if not (has_room and self._record(jobs)) and jobs:
                self._sweep(jobs)  # To make room for saying that they are gone.
                if not self._record(jobs):
                    raise FarmError(
                        "The results are removed, but the ledger could not record that. "
                        "If the share is still full, free some space; then run this again."
                    )
            self.garbage_scan = GarbageScan(self._farm)
            self._sweep([])
        if not (self._has_master or self._clients) and self._ledger_may_shrink:
            self._compact()

    @property
    def _ledger_may_shrink(self) -> bool:
        return len(self.garbage_scan.terms) > 1 or bool(
            self.garbage_scan.forgotten or self.deleter.files
        )

    def _sweep(self, doomed: list[JobState]) -> None:
        garbage_scan, remove = self.garbage_scan, self.deleter.remove
        stuck = [
            job
            for job in (*garbage_scan.forgotten, *doomed)
            if not remove(garbage_scan.all_files_of(job))
        ]
        for job in garbage_scan.state.jobs.values():
            if job not in doomed:
                remove(garbage_scan.unaccepted_files_of(job, has_master=self._has_master))
        remove(garbage_scan.stray_job_folders())
        remove(garbage_scan.files_of_gone_slaves())
        remove(garbage_scan.old_heartbeats())
        dead = {feed for feed in garbage_scan.feeds if self._was_left_by_the_dead(feed)}
        own = Deleter(self._farm)  # What this clean wrote itself is no gain to report.
        for path in garbage_scan.spent_feeds(stuck, dead):
            is_own = any(feed in path for feed in self._own_feeds)
            (own.remove if is_own else remove)([path])

    def _was_left_by_the_dead(self, name: str) -> bool:
        feed = self.garbage_scan.state.feeds.get(name)
        if feed and feed.closed and feed.closed.abandoned:
            with suppress(FileNotFoundError):
                author = feeds.read_author(self._farm, name)
                return author is not None and self._host.is_proven_dead(author)
        return False

    def _record(self, jobs: list[JobState]) -> bool:
        """Have the ledger forget the jobs, after it has answered all older requests."""
        try:
            with Session(self._farm) as session:
                self._own_feeds.add(session.feed.name)
                requests = [Control("forget", job.number) for job in jobs] or [Control("forget")]
                serial = session.send(*requests)
                session.say_goodbye()
                return not session.trouble and deliver(session, serial)
        except OSError as error:
            if error.errno not in FULL:
                raise
            return False

    def _compact(self) -> None:
        try:
            compact_ledger(self._farm, self._host)
        except OSError as error:
            if error.errno not in FULL:
                raise
        self.deleter.remove(GarbageScan(self._farm).old_heartbeats())
        self.ledger_bytes_freed = max(0, self._ledger_bytes - ledger.stored_bytes(self._farm))
