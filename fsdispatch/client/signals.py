"""Ctrl-C and other signals, as requests to stop that the waiting loops can see."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from fsdispatch.system.threads import BackgroundThread

INTERRUPTED = 130  # Shells report this exit status for Ctrl-C.
ABORT_SECONDS = 4.0  # This is the time for handing tasks back, once they have ended.


class Signals:
    """A first Ctrl-C asks for an orderly end. A second, or SIGTERM, demands one at once.

    Only `run` installs handlers, so a Python program that never calls it keeps its own.
    """

    def __init__(self) -> None:
        self.interrupted = False
        self.aborted = False
        self.on_signal: Callable[[], None] = lambda: None  # It must not block.
        self.on_forced_exit: Callable[[], None] = lambda: None
        self.is_in_grace: Callable[[], bool] = lambda: False  # It must not block.
        self._deadline = float("inf")

    def run(self, work: Callable[[], object]) -> None:
        """Do the work on another thread, because a call on a hung share cannot be interrupted."""
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK", "SIGUSR1", "SIGUSR2"):
            number = getattr(signal, name, None)
            if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
                signal.signal(number, self._handle)
        thread = BackgroundThread("work", work)
        thread.start()
        while thread.is_alive():
            thread.join(0.5)
            if self.aborted and self.is_in_grace():
                self._deadline = time.monotonic() + ABORT_SECONDS
            if time.monotonic() > self._deadline:
                with suppress(Exception):
                    self.on_forced_exit()
                os._exit(INTERRUPTED)
        thread.check()

    def _handle(self, number: int, _: object) -> None:
        self.aborted = self.interrupted or number != signal.SIGINT
        self.interrupted = True
        if self.aborted:
            self._deadline = min(self._deadline, time.monotonic() + ABORT_SECONDS)
        self.on_signal()
