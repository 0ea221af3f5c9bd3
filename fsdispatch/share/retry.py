"""Repeating a call for as long as the share is full, unwell or away."""

import logging
import time
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from fsdispatch.share.farm import FarmFolder

log = logging.getLogger("fsdispatch")
T = TypeVar("T")

PAUSE_SECONDS = 0.25


def retrying(
    farm: FarmFolder, call: Callable[[], T], fatal: Collection[int] = ()
) -> Generator[float, None, T]:
    """Yields each pause, so that the caller can be stopped meanwhile. `fatal` holds errnos."""
    has_warned = False
    while True:
        try:
            return call()
        except FileExistsError:
            raise
        except OSError as error:
            if error.errno in fatal or not farm.will_pass(error):
                raise
            if farm.should_warn_of(error) and not has_warned:
                log.warning("Cannot use %s: %s. Trying again.", farm.root, error.strerror)
            has_warned = True
        yield PAUSE_SECONDS


def retry(
    farm: FarmFolder, call: Callable[[], T], sleep: Callable[[float], object] = time.sleep
) -> T:
    """Returns what the call returns, once the share lets it."""
    pauses = retrying(farm, call)
    try:
        while True:
            sleep(next(pauses))
    except StopIteration as end:
        result: T = end.value
        return result
