"""Sending a job's inputs, and then the files that are dropped into its folder."""

from collections import Counter
from functools import partial

from msgspec import structs

from fsdispatch.client.resuming import Resumption, candidates
from fsdispatch.core.job import JobState
from fsdispatch.core.lookup import job_named
from fsdispatch.core.messages import Listed, Submit
from fsdispatch.core.spec import JobSpec
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.share.retry import retry
from fsdispatch.share.session import Session
from fsdispatch.system.threads import BackgroundThread

SCAN_SECONDS = 0.25
SCAN_SHARE = 0.03  # A folder that is slow to list gets at most this share of the time.


class Submission(BackgroundThread):
    def __init__(self, session: Session, source: JobSource, spec: JobSpec) -> None:
        super().__init__("submission")
        self.source = source
        self.listed: int | None = None  # This is the serial of the request that ends the listing.
        self.first_batch = 0  # The job's batches before this one were only provisional.
        self._session = session
        self._spec = spec
        self._resumptions: dict[int, Resumption] = {}
        self._next_scan = 0.0
        self._watches_products = False

    def serve(self) -> None:
        session, spec = self._session, self._spec
        session.wait_until(lambda: session.has_caught_up or session.trouble)
        with session.changed:
            state = session.state
            earlier = (job_named(state, name) for name in spec.options.after)
            if any(not (job and job.succeeded) or job.unpublished for job in earlier):
                spec = structs.replace(spec, later=self.source.listing)
            self._resumptions = {job.number: Resumption(job) for job in candidates(state, spec)}
        if not spec.later:
            self.source.require_inputs()
        for each in self._resumptions.values():
            judge = partial(each.judge, state, session.store, spec, self.source)
            retry(session.farm, partial(judge, knows_variables=True), session.host.sleep)
        outdated = {number: each.outdated for number, each in self._resumptions.items()}
        session.send(Submit(spec, outdated))
        for batch in self.source.batches():
            if self.stopping.is_set():
                return
            session.send(batch)
            while session.trouble and not self.stopping.wait(0.25):
                pass  # Do not read a long input into memory while the share is away.
        serial = session.send(Listed())
        if spec.later and spec.attached:
            serial = self._start_later(serial) or serial
        self.listed = serial

    def reasons(self, job: JobState) -> Counter[str]:
        """Say why the tasks that were not kept have to run. Hold the session's lock."""
        resumption = self._resumptions.get(job.number)
        return resumption.count_reasons() if resumption else Counter()

    def pick_up_files(self, *, at_once: bool = False) -> bool:
        """Send the files that are new. Return whether one was found, or is still being copied."""
        source, session = self.source, self._session
        if self.listed is None or source.scan is None or not source.picks_up_files:
            return False
        if source.may_find_products and session.job and not self._watches_products:
            self._watches_products = True
            with session.changed:
                resumption = Resumption(session.job)
            resumption.leave_out_late_products(session.store, source)
        batches, host = [], session.host
        if at_once or host.now() >= self._next_scan:
            began = host.now()
            batches = source.late_batches(began)
            self._next_scan = host.now() + max(SCAN_SECONDS, (host.now() - began) / SCAN_SHARE)
        if batches:
            session.send(*batches)
        return bool(batches) or source.scan.pending

    def _start_later(self, serial: int) -> int | None:
        """Wait for the jobs that this one runs after, and then list and judge its inputs anew."""
        from fsdispatch.client.late_start import start_late

        session = self._session
        while not session.await_answer(serial, 0.1):
            if self.stopping.is_set():
                return None
        job = session.job
        assert job is not None
        while not session.wait_until(lambda: not session.state.prerequisites(job), 0.1):
            with session.changed:
                if self.stopping.is_set() or session.state.has_ended(job):
                    return None
        if job.spec.path:
            self.source, self.first_batch = JobSource(self.source.request), len(job.batches)
        source = self.source if job.spec.path else None
        with session.changed:
            self._resumptions = {job.number: Resumption(job)}
        return start_late(session, self._resumptions[job.number], source, knows_variables=True)
