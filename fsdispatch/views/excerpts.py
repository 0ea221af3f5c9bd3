"""The end of what a task printed."""

from collections.abc import Iterable

from fsdispatch.client.results import Row, output
from fsdispatch.core.job import JobState
from fsdispatch.core.records import Completed
from fsdispatch.errors import FarmError
from fsdispatch.share.packs import Store

TAIL_BYTES = 3000


def tail_of(pieces: Iterable[bytes], limit: int) -> tuple[bytes, int]:
    """Return the last `limit` bytes, and how many there were in all."""
    tail, size = b"", 0
    for data in pieces:
        tail, size = (tail + data)[-limit:], size + len(data)
    return tail, size


def stderr_tail(store: Store, job: JobState, task: int, completion: Completed | None) -> str:
    """Return the end of an attempt's standard error, or else say why it cannot be read."""
    if completion is None:
        return ""
    try:
        row = Row(task, store.input_of(job, task), completion, store.outcome(job, completion, task))
        tail, size = tail_of(output(store, job, row, "err"), TAIL_BYTES)
    except OSError as error:
        return f"(Cannot read it: {error.strerror}.)"
    except FarmError as error:
        return f"({error})"
    return ("..." if size > TAIL_BYTES else "") + tail.decode(errors="replace")
