"""The client prints what its calls print, while they run and when they end."""

import codecs
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

from fsdispatch.calls.log_records import MARK, log_line
from fsdispatch.client.results import Row, output
from fsdispatch.core.job import JobState
from fsdispatch.share.packs import Outcome
from fsdispatch.share.result_files import output_so_far
from fsdispatch.share.session import Session
from fsdispatch.views.text import escape_controls_in_lines

LOOK_SECONDS = 0.5
TASKS_PER_LOOK = 32  # Each costs requests to the share, so in a large job they take turns.
_Attempt = tuple[str, int, int]  # It holds a slave, a ticket and a task.


class Relay:
    """It runs on the session's thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._next_look = 0.0
        self._running: dict[_Attempt, None] = {}  # The one that has waited longest comes first.
        self._begun: dict[_Attempt, list[_Stream]] = {}  # Some of their output has been printed.

    def follow(self, job: JobState) -> None:
        """Print the news of running calls. With a key, output is checked only once it is whole."""
        session, now = self._session, time.monotonic()
        if now < self._next_look or session.farm.manifest.key_check:
            return
        self._next_look = now + LOOK_SECONDS
        with session.changed:
            spawned = job.promises.parents if job.promises else {}
            running = dict.fromkeys(
                (ticket.record.slave, ticket.record.ticket, task)
                for booking in job.bookings.values()
                for ticket, tasks in booking.running_tasks()
                for task in tasks
                if task not in spawned
            )
        due = [each for each in self._running if each in running]
        self._running = dict.fromkeys([*due[TASKS_PER_LOOK:], *running])
        for attempt in due[:TASKS_PER_LOOK]:
            streams = self._begun.get(attempt) or _new_streams()
            for stream in streams:
                path = session.store.files(job).output_file(*attempt, stream.name)
                with suppress(OSError):  # It is read again when the call ends.
                    stream.add(output_so_far(session.farm, path, stream.offset))
            if any(stream.offset for stream in streams):
                self._begun[attempt] = streams

    def finish(self, job: JobState, task: int, outcome: Outcome) -> None:
        """Print the rest of what a call printed, as a local pool would have."""
        completion = job.completion_of(task)
        begun = completion and self._begun.pop((completion.slave, completion.ticket, task), None)
        for stream in begun or _new_streams():
            # The exception has the traceback.
            stream.only_records = stream.name == "err" and bool(outcome.detail.reason)
            row = Row(task, b"", completion, outcome)
            stream.add(output(self._session.store, job, row, stream.name), skip=stream.offset)
            stream.end()


class _Stream:
    def __init__(self, name: str) -> None:
        self.name = name
        self.offset = 0
        self.only_records = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # It may be the start of a record.

    def add(self, pieces: Iterable[bytes], skip: int = 0) -> None:
        for piece in pieces:
            new, skip = piece[skip:], max(0, skip - len(piece))
            self.offset += len(new)
            text = self._decoder.decode(new)
            self._print(self._without_records(text) if self.name == "err" else text)

    def end(self) -> None:
        self._print(self._held + self._decoder.decode(b"", final=True))

    def _without_records(self, new: str) -> str:
        """Log the whole records and print what precedes them. Return the text that is left."""
        text, self._held = self._held + new, ""
        start = 0
        while (mark := text.find(MARK, start)) >= 0 and (end := text.find("\n", mark) + 1):
            self._print(text[start:mark])
            if not log_line(text[mark + len(MARK) : end]):
                self._print(text[mark:end])
            start = end
        if mark < 0:
            sizes = (n for n in reversed(range(len(MARK))) if text.endswith(MARK[:n], start))
            mark = len(text) - next(sizes)
        self._held = text[mark:]
        return text[start:mark]

    def _print(self, text: str) -> None:
        stream = sys.stdout if self.name == "out" else sys.stderr
        if text and not self.only_records:
            # A stream that is closed, absent or full is no fault of the call.
            with suppress(ValueError, AttributeError, OSError):
                stream.write(escape_controls_in_lines(text) if stream.isatty() else text)
                stream.flush()


def _new_streams() -> list[_Stream]:
    return [_Stream("out"), _Stream("err")]
