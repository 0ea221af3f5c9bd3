"""Sending a job's inputs, and then the files that are dropped into its folder."""

from fsdispatch.core.messages import Listed, Submit
from fsdispatch.core.spec import JobSpec
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.share.session import Session
from fsdispatch.system.threads import BackgroundThread

SCAN_SECONDS = 0.25
SCAN_SHARE = 0.03  # A folder that is slow to list gets at most this share of the time.


class Submission(BackgroundThread):
    def __init__(self, session: Session, source: JobSource, spec: JobSpec) -> None:
        super().__init__("submission")
        self.source = source
        self.listed: int | None = None  # This is the serial of the request that ends the listing.
        self._session = session
        self._spec = spec
        self._next_scan = 0.0

    def serve(self) -> None:
        session = self._session
        session.send(Submit(self._spec))
        for batch in self.source.batches():
            if self.stopping.is_set():
                return
            session.send(batch)
            while session.trouble and not self.stopping.wait(0.25):
                pass  # Do not read a long input into memory while the share is away.
        self.listed = session.send(Listed())

    def pick_up_files(self, *, at_once: bool = False) -> bool:
        """Send the files that are new. Return whether one was found, or is still being copied."""
        source, host = self.source, self._session.host
        if self.listed is None or source.scan is None or not source.picks_up_files:
            return False
        batches = []
        if at_once or host.now() >= self._next_scan:
            began = host.now()
            batches = source.late_batches(began)
            self._next_scan = host.now() + max(SCAN_SECONDS, (host.now() - began) / SCAN_SHARE)
        if batches:
            self._session.send(*batches)
        return bool(batches) or source.scan.pending
