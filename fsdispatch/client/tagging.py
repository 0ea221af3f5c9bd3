"""`--tag-output`, which puts a task's input and a tab before each line that it printed."""

import os
from collections.abc import Iterable, Iterator

from fsdispatch.client.escaping import escape_controls
from fsdispatch.client.results import Ended, run_output
from fsdispatch.core.job import JobState
from fsdispatch.share.spool import SpoolingStore

_TAGGED_BYTES = 1 << 14  # A long tag before many short lines takes far more room than they do.


def tagged(label: str, output: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
    """Tag one task's streams. A last line gets its newline, so that the next tag begins a line."""
    tag, open_stream = os.fsencode(escape_controls(label)) + b"\t", None
    for stream, data in output:
        for at in range(0, len(data), _TAGGED_BYTES):
            if open_stream not in (None, stream):
                yield str(open_stream), b"\n"
            piece, start = data[at : at + _TAGGED_BYTES], b"" if open_stream == stream else tag
            yield stream, start + piece[:-1].replace(b"\n", b"\n" + tag) + piece[-1:]
            open_stream = None if piece.endswith(b"\n") else stream
    if open_stream:
        yield open_stream, b"\n"


def tagged_output(
    store: SpoolingStore, job: JobState, ended: Ended, feed: str
) -> Iterator[tuple[str, bytes]]:
    for task, completion in ended.items():
        yield from tagged(store.label(job, task), run_output(store, job, {task: completion}, feed))
