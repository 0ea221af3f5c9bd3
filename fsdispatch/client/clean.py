"""Reclaiming a farm's space.

A job is forgotten in the ledger first. Then its results go, then its feeds, which name those
results, and its records last. So whatever a killed clean leaves, the next one can still find.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from fsdispatch.client.control import deliver
from fsdispatch.client.reader import find_job
from fsdispatch.client.results import rows
from fsdispatch.client.status import CleanedJob, CleanResult
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control
from fsdispatch.core.tasks import DONE
from fsdispatch.errors import FarmError
from fsdispatch.master.compact import compact_ledger
from fsdispatch.share import codec, feeds, ledger, liveness
from fsdispatch.share.delete import Deleter
from fsdispatch.share.disk import FULL
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.garbage import GarbageScan
from fsdispatch.share.packs import Store
from fsdispatch.share.session import Session
from fsdispatch.steps.results_folder import SUFFIX, ResultsFolder
from fsdispatch.steps.superseded import superseded_paths
from fsdispatch.steps.tasks import StepResult
from fsdispatch.system.host import Host

ROOM_TO_RECORD_BYTES = 1 << 16
STARTED_AGAIN = "it has been started again"


def clean(
    farm: FarmFolder, names: Sequence[str], *, everything: bool, dry_run: bool
) -> CleanResult:
    if names and everything:
        raise FarmError("Name the jobs to remove, or give --all, but not both.")
    paths: list[str] = []
    cleaning = Cleaning(farm, paths.append if dry_run else None)
    state = cleaning.garbage_scan.state
    asked = list(state.jobs.values()) if everything else {find_job(state, name) for name in names}
    going: list[JobState] = []
    kept = {}
    for job in sorted(asked, key=lambda job: -job.number):  # A job waits only for older ones.
        if not (reason := cleaning.reason_to_keep(job, going)):
            going.append(job)
        elif everything:
            kept[job.number] = reason
        else:
            raise FarmError(f"Job {job.number} cannot be removed: {reason}.")
    cleaning.run(going)
    left, deleter = cleaning.garbage_scan.state.jobs, cleaning.deleter
    kept.update((job.number, STARTED_AGAIN) for job in going if job.number in left and not dry_run)
    jobs = [
        CleanedJob(job.number, job.spec.name, job.spec.is_workflow, kept.get(job.number, ""))
        for job in asked
    ]
    return CleanResult(
        sorted(jobs),
        len(left),
        deleter.files,
        deleter.bytes,
        cleaning.ledger_bytes_freed,
        deleter.errors,
        paths,
    )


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
        """Say why the job cannot be removed along with those that are `going`, or say nothing."""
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
        self.deleter.remove(self._superseded_attempts())
        if self._is_preview:
            self._remove_files(jobs)
            return
        self._remove_files([])
        if jobs or (not self._has_master and set(self._open_feeds) - self._clients):
            has_room = self._farm.disk.space(self._farm.root)[0] >= ROOM_TO_RECORD_BYTES
            if not (has_room and self._record(jobs)) and jobs:
                self._remove_files(jobs)  # This makes room for saying that they are gone.
                if not self._record(jobs):
                    raise FarmError(
                        "The results are removed, but the ledger could not record that. "
                        "If the share is still full, free some space; then run this again."
                    )
            self.garbage_scan = GarbageScan(self._farm)
            self._remove_files([])
        if not (self._has_master or self._clients) and self._ledger_may_shrink:
            self._compact()

    @property
    def _ledger_may_shrink(self) -> bool:
        return len(self.garbage_scan.terms) > 1 or bool(
            self.garbage_scan.forgotten or self.deleter.files
        )

    def _superseded_attempts(self) -> Iterator[str]:
        state, farm = self.garbage_scan.state, self._farm
        flows = [job for job in state.jobs.values() if job.spec.is_workflow and job.spec.prefix]
        busy = {job.spec.path for job in flows if not state.has_ended(job)}
        for job in flows:
            results = ResultsFolder(farm, farm.find(job.spec.cwd), f"{job.spec.prefix}{SUFFIX}")
            # Only the latest job owns the folder, and that may be a job of another farm.
            with suppress(OSError, ValueError, FarmError):
                if job.spec.path not in busy and results.belongs_to(job.token):
                    outcomes = (row.outcome for row in rows(Store(farm), job, DONE))
                    made = (codec.decode(each.value, StepResult) for each in outcomes if each)
                    in_use = {each.attempt for each in made if each.attempt}
                    yield from superseded_paths(results, job.token, in_use)

    def _remove_files(self, going: list[JobState]) -> None:
        garbage_scan, remove = self.garbage_scan, self.deleter.remove
        stuck = [
            job
            for job in (*garbage_scan.forgotten, *going)
            if not remove(garbage_scan.all_files_of(job))
        ]
        for job in garbage_scan.state.jobs.values():
            if job not in going:
                remove(garbage_scan.unaccepted_files_of(job, has_master=self._has_master))
        remove(garbage_scan.stray_job_folders())
        remove(garbage_scan.files_of_gone_slaves())
        remove(garbage_scan.old_heartbeats())
        dead = {feed for feed in garbage_scan.feeds if self._has_dead_client(feed)}
        own = Deleter(self._farm)  # What this clean wrote itself is no gain to report.
        for path in garbage_scan.spent_feeds(stuck, dead):
            is_own = any(feed in path for feed in self._own_feeds)
            (own.remove if is_own else remove)([path])

    def _has_dead_client(self, name: str) -> bool:
        feed = self.garbage_scan.state.feeds.get(name)
        if feed and feed.closed and feed.closed.abandoned:
            with suppress(FileNotFoundError):
                author = feeds.read_author(self._farm, name)
                return author is not None and self._host.is_proven_dead(author)
        return False

    def _record(self, jobs: list[JobState]) -> bool:
        """Have the ledger forget the jobs, after it has answered all older requests."""
        try:
            session = Session(self._farm)
            self._own_feeds.add(session.feed.name)
            requests = [Control("forget", job.number) for job in jobs] or [Control("forget")]
            return deliver(session, requests)
        except FarmError:
            if session.trouble is None:
                raise
            return False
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
