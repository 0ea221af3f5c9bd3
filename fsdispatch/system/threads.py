"""A thread whose failure its owner can see."""

import threading
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")


class BackgroundThread(threading.Thread):
    def __init__(self, name: str, work: Callable[[], object] | None = None) -> None:
        """The thread runs `work`, unless a subclass overrides `serve`."""
        # A daemon, because a call on a hung share cannot be interrupted.
        super().__init__(target=work, name=name, daemon=True)
        self.error: BaseException | None = None
        self.stopping = threading.Event()

    def serve(self) -> None:
        super().run()

    def run(self) -> None:
        try:
            self.serve()
        except BaseException as error:
            self.error = error

    def check(self) -> None:
        if self.error:
            raise self.error

    def see_through(self, steps: Generator[float, None, T]) -> T | None:
        """Run a procedure that yields its pauses. Return None if this thread is stopped first."""
        try:
            while not self.stopping.wait(next(steps)):
                pass
        except StopIteration as end:
            result: T = end.value
            return result
        return None
