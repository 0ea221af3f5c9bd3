"""`--notify`: runs the user's command for each event, in order, on a thread of its own."""

import json
import logging
import subprocess
import tempfile
from contextlib import suppress
from queue import SimpleQueue

import psutil

from fsdispatch.core.records import Record
from fsdispatch.share.session import Session
from fsdispatch.system.threads import BackgroundThread
from fsdispatch.views.events import Event, EventDetector, messages
from fsdispatch.views.text import duration, escape_controls

log = logging.getLogger("fsdispatch")
TIMEOUT_SECONDS = 60.0
QUIET_SECONDS = 3.0  # A longer wait at the end is explained.


class Notifier(BackgroundThread):
    def __init__(self, session: Session, command: str, *, all_jobs: bool) -> None:
        super().__init__("notifier")
        self._session = session
        self._command = command
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._lookout = EventDetector(self._events.put, None if all_jobs else session.feed.name)

    def begin(self) -> None:
        """What the ledger holds by now is old news."""
        self._session.wait_until(lambda: self._session.has_caught_up)
        self._lookout.is_live = True
        self.start()

    def note(self, record: Record) -> None:
        session = self._session
        self._lookout.note(session.state, record, is_replay=not session.has_caught_up)

    def tick(self) -> None:
        self.check()
        with self._session.changed:
            if self._session.has_caught_up:
                self._lookout.look_over(self._session.state)

    def finish(self) -> None:
        self.tick()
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
    """Returns what went wrong, if anything."""
    # Files, since a pipe would be held open by whatever the command leaves in the background.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(json.dumps(message).encode() + b"\n")
        given.seek(0)
        # In a session of its own, so that the Ctrl-C which ends a job spares the news of it.
        process = subprocess.Popen(
            command, shell=True, stdin=given, stdout=said, stderr=said, start_new_session=True
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            _kill_tree(process)
            return f"it was killed after {duration(timeout)}"
        if not status:
            return ""
        said.seek(max(0, said.seek(0, 2) - 300))
        last_words = said.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"exit code {status}" + (f": {escape_controls(last_words)}" if last_words else "")


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    process.wait()
