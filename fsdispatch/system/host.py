"""The clock, randomness and identity of this machine. The simulation replaces this class."""

import os
import random
import time
from collections.abc import Sequence
from typing import TypeVar

from fsdispatch.system import process_id
from fsdispatch.system.process_id import ProcessId

T = TypeVar("T")


class Host:
    def __init__(self) -> None:
        self.process = process_id.this_process()
        self._random = random.Random()

    def now(self) -> float:
        return time.monotonic()

    def wall_time(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def jitter(self, seconds: float) -> float:
        """Return a little less than `seconds`, so that machines started together drift apart."""
        return seconds * self._random.uniform(0.8, 1.0)

    def sample(self, items: Sequence[T], most: int) -> list[T]:
        return self._random.sample(items, min(most, len(items)))

    def new_token(self) -> str:
        """Return a name that was never used before. Those made on one machine sort by age."""
        return f"{int(self.wall_time() * 1000):011x}{os.urandom(5).hex()[:9]}"

    def is_local(self, process: ProcessId) -> bool:
        return process_id.is_local(process)

    def is_proven_dead(self, process: ProcessId) -> bool:
        return process != self.process and process_id.is_proven_dead(process)
