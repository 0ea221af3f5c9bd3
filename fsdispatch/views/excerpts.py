"""The end of what a task wrote to standard error."""

from fsdispatch.client.results import Row, output
from fsdispatch.core.job import Job
from fsdispatch.core.records import Completed
from fsdispatch.share.packs import Store

TAIL_BYTES = 3000


def stderr_tail(store: Store, job: Job, task: int, completion: Completed | None) -> str:
    """Of the attempt that `completion` accepted. Trouble in reading it is told in its place."""
    if completion is None:
        return ""
    tail, size = b"", 0
    try:
        row = Row(task, store.input_of(job, task), completion, store.outcome(job, completion, task))
        for data in output(store, job, row, "err"):
            tail, size = (tail + data)[-TAIL_BYTES:], size + len(data)
    except OSError as error:
        return f"(Cannot read it: {error.strerror}.)"
    return ("..." if size > TAIL_BYTES else "") + tail.decode(errors="replace")
