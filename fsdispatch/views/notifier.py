"""`--notify`: runs the user's command for each event, in order, on a thread of its own."""

import json
import logging
import subprocess
import tempfile
from queue import SimpleQueue

from fsdispatch.client.job_run import Observer
from fsdispatch.core.job import JobState
from fsdispatch.core.records import Record
from fsdispatch.share.session import Session
from fsdispatch.system.process_tree import kill_trees
from fsdispatch.system.threads import BackgroundThread
from fsdispatch.views.events import Event, EventDetector, messages
from fsdispatch.views.text import duration, escape_controls

log = logging.getLogger("fsdispatch")
TIMEOUT_SECONDS = 60.0
QUIET_SECONDS = 3.0  # A longer wait at the end is explained.


class Notifier(BackgroundThread, Observer):
    def __init__(self, session: Session, command: str, *, all_jobs: bool) -> None:
        super().__init__("notifier")
        self._session = session
        self._command = command
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._detector = EventDetector(self._events.put, None if all_jobs else session.feed.name)

    def begin(self) -> None:
        # What the ledger holds by now is old news.
        self._session.wait_until(lambda: self._session.has_caught_up)
        self._detector.is_live = True
        self.start()

    def note(self, record: Record) -> None:
        session = self._session
        self._detector.note(session.state, record, is_replay=not session.has_caught_up)

    def look(self, jobs: list[JobState]) -> None:
        if self._session.has_caught_up:
            self._detector.look_over(self._session.state)

    def show(self) -> None:
        self.check()

    def finish(self) -> None:
        if self.ident is None:  # It was never started.
            return
        self._events.put(None)
        self.join(QUIET_SECONDS)
        if self.is_alive():
            log.warning("Waiting for --notify to finish. Ctrl-C twice gives up.")
            self.join()
        self.check()

    def serve(self) -> None:
        while event := self._events.get():
            try:
                for message in messages(event, self._session.store):
                    if trouble := send(self._command, message, TIMEOUT_SECONDS):
                        log.warning("--notify failed on %s: %s", message["event"], trouble)
            except OSError as error:
                log.warning("--notify missed an event of job %d: %s", event.row.id, error)


def send(command: str, message: object, timeout: float) -> str:
    """Run the command with the message on its input. Return what went wrong, if anything."""
    # A pipe would be held open by whatever the command leaves in the background.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as said:
        stdin.write(json.dumps(message).encode() + b"\n")
        stdin.seek(0)
        # It has a session of its own, so the Ctrl-C that ends a job spares the news of it.
        process = subprocess.Popen(
            command, shell=True, stdin=stdin, stdout=said, stderr=said, start_new_session=True
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            kill_trees([process.pid])
            process.wait()
            return f"it was killed after {duration(timeout)}"
        if not status:
            return ""
        said.seek(max(0, said.seek(0, 2) - 300))
        last_words = said.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"exit code {status}" + (f": {escape_controls(last_words)}" if last_words else "")
