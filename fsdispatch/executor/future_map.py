"""This `map` makes a future for each call, so it can submit them one at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import index
from typing import Any

from fsdispatch.calls.promise import Promise, countdown


def check_sizes(chunksize: int, buffersize: int | None) -> None:
    if chunksize < 1:
        raise ValueError("chunksize must be >= 1.")
    if buffersize is not None and index(buffersize) < 1:
        raise ValueError("buffersize must be None or > 0.")


def map_by_futures(
    submit: Callable[[tuple[Any, ...]], Promise[Any]],
    iterables: tuple[Iterable[Any], ...],
    timeout: float | None,
    buffersize: int | None,
) -> Iterator[Any]:
    """Submit `buffersize` calls, or all, and one more for each result that is taken."""
    seconds_left, rows = countdown(timeout), zip(*iterables, strict=False)
    pending: deque[Promise[Any]] = deque()

    def cancel_rest() -> None:
        while pending:
            pending.pop().cancel()

    def results() -> Iterator[Any]:
        try:
            while pending:
                pending[0].result(seconds_left())
                pending.extend(map(submit, islice(rows, 1)))
                yield pending.popleft().result()
        finally:
            cancel_rest()

    try:
        pending.extend(map(submit, islice(rows, buffersize)))
    except BaseException:
        cancel_rest()
        raise
    return results()
