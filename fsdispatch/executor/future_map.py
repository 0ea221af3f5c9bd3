"""This `map` makes a future for each call, so it can submit them one at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import index
from typing import Any

from fsdispatch.calls.promise import Promise, countdown
from fsdispatch.core.messages import Link
from fsdispatch.executor.python_job import PythonJob


def check_sizes(chunksize: int, buffersize: int | None) -> None:
    if chunksize < 1:
        raise ValueError("chunksize must be >= 1.")
    if buffersize is not None and index(buffersize) < 1:
        raise ValueError("buffersize must be None or > 0.")


def map_by_futures(
    open_job: Callable[[], PythonJob],
    function: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    timeout: float | None,
    buffersize: int | None,
    link: Link | None = None,
) -> Iterator[Any]:
    """Submit `buffersize` calls, or all, and one more for each result that is taken."""
    seconds_left, rows = countdown(timeout), zip(*iterables, strict=False)
    pending: deque[Promise[Any]] = deque()

    def submit(count: int | None) -> None:
        before = len(pending)
        for args in islice(rows, count):
            pending.append(open_job().submit(function, args, {}, link, flush=False))
        if len(pending) > before:
            open_job().flush()

    def cancel_rest() -> None:
        while pending:
            pending.pop().cancel()

    def results() -> Iterator[Any]:
        try:
            while pending:
                pending[0].result(seconds_left())
                if buffersize:
                    submit(1)
                yield pending.popleft().result()
        finally:
            cancel_rest()

    try:
        submit(buffersize)
    except BaseException:
        cancel_rest()
        raise
    return results()
