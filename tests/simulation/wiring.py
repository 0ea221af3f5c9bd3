"""Puts the simulation in place of all that the services ask of a real machine."""

import logging
import threading
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent

from fsdispatch.master.io_pool import attempt
from fsdispatch.master.state_writer import StateWriter
from simulation.share import Lock
from simulation.slot_pool import FakeSlotPool
from simulation.world import Event, this_process


class FakeIoPool:
    def __init__(self, wake):
        self._wake = wake
        self._process = this_process()
        self._results = deque()
        self._idle = []

    def run(self, call, then, *, inline=False):
        if inline:
            then(attempt(call))
            return
        thread = self._idle.pop() if self._idle else self._process.spawn(self._work)
        thread.io_call = call, then
        self._process.world.schedule(thread, self._process.world.now)

    def finish(self):
        while self._results:
            result, then = self._results.popleft()
            if isinstance(result, Exception) and not isinstance(result, OSError):
                raise result
            then(result)

    def _work(self):
        thread = getcurrent()
        while True:
            call, then = thread.io_call
            thread.sees_no_mount = False
            self._results.append((attempt(call), then))
            self._wake()
            self._idle.append(thread)
            thread.parent.switch()


class WatchedStateWriter(StateWriter):
    """Notes the last record that its master takes to be committed, and so will act on."""

    def __init__(self, truth, *arguments):
        self._truth = truth
        super().__init__(*arguments)

    def add(self, record):
        super().add(record)
        self._last = record

    def commit(self):
        super().commit()
        self._truth.committed[self._ledger.term] = self._last


@contextmanager
def wired(truth):
    threads = SimpleNamespace(Event=Event, Lock=threading.Lock, Condition=threading.Condition)
    replacements = {
        "filelock.FileLock": Lock,
        "fsdispatch.share.file_events.watch": lambda farm, names: lambda: None,
        "fsdispatch.master.thread.IoPool": FakeIoPool,
        "fsdispatch.slave.thread.SlotPool": partial(FakeSlotPool, truth),
    }
    replacements["fsdispatch.master.loop.StateWriter"] = partial(WatchedStateWriter, truth)
    for module in ("master.thread", "slave.thread", "share.session"):
        replacements[f"fsdispatch.{module}.Host"] = this_process
    for module in ("master.thread", "share.session", "system.threads"):
        replacements[f"fsdispatch.{module}.threading"] = threads
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(patch.object(logging.getLogger("fsdispatch"), "disabled", True))
        yield
