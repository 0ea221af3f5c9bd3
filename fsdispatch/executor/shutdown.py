"""How an Executor ends: by `shutdown`, by being dropped, or with the interpreter."""

import os
import sys
import threading
import weakref
from contextlib import ExitStack, suppress

from fsdispatch.core import ranges
from fsdispatch.core.messages import Control, Listed
from fsdispatch.executor.mapping import Map
from fsdispatch.executor.python_job import PythonJob

ABORT_SECONDS = 3.0

_unclosed: set["Shutdown"] = set()


class Shutdown:
    def __init__(self, owner: object, python_job: PythonJob) -> None:
        self.takes_calls = True
        self.maps: weakref.WeakSet[Map] = weakref.WeakSet()
        self._python_job = python_job
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._on_drop = weakref.finalize(owner, self.finish, wait=False)
        self._on_drop.atexit = False
        _unclosed.add(self)

    def finish(self, *, wait: bool, cancel: bool = False) -> None:
        if not self._stop_taking_calls():
            return
        if wait:
            self._wait_and_close(cancel)
        elif not self._python_job.is_closed:
            threading.Thread(target=self._wait_and_close, args=[cancel], name="shutdown").start()

    def terminate(self) -> None:
        python_job = self._python_job
        if not self._stop_taking_calls():
            return
        try:
            with suppress(RuntimeError):  # It is closed already.
                if python_job.code.has_job:
                    python_job.send_queue.flush()
                    python_job.send_queue.add(Control("cancel"))
                    python_job.session.wait_until(python_job.has_ended, ABORT_SECONDS)
        finally:
            self._close()

    def _stop_taking_calls(self) -> bool:
        """Return False in a forked child, which must leave its parent's job alone."""
        self.takes_calls = False
        self._on_drop.detach()
        return self._pid == os.getpid()

    def _wait_and_close(self, cancel: bool) -> None:
        python_job = self._python_job
        try:
            if cancel and python_job.code.has_job:
                self._cancel_all_but_running()
            if python_job.known_calls and (unwanted := python_job.known_calls.unwanted()):
                python_job.send_queue.add(Control("cancel", tasks=unwanted))
            python_job.held.release_all()
            python_job.send_queue.flush()
            python_job.wait_until(python_job.has_ended)
        except KeyboardInterrupt:
            self.terminate()
            raise
        except Exception:
            if not python_job.is_closed:
                raise
        finally:
            self._close()

    def _close(self) -> None:
        python_job = self._python_job
        try:
            with self._closing:
                if not python_job.is_closed:
                    self._disconnect()
        finally:  # The lock is not held here, because a callback may call `shutdown`.
            for promise in python_job.collector.unsettled():
                promise._mark_cancelled()
            python_job.loader.close()
            python_job.callbacks.finish()

    def _cancel_all_but_running(self) -> None:
        python_job = self._python_job
        python_job.send_queue.flush()
        python_job.wait_until(python_job.is_answered)
        with python_job.session.changed:
            spared = ranges.of(sorted(set(python_job.running_tasks())))
            rest = ranges.split([(0, len(python_job.job.tasks))], spared)[1]
        python_job.send_queue.add(Control("cancel", tasks=rest))

    def _disconnect(self) -> None:
        """If the job has ended, first read all its results and mark it complete."""
        python_job = self._python_job
        try:
            with python_job.session.changed:
                has_ended = (
                    python_job.code.has_job and python_job.error is None and python_job.has_ended()
                )
            if has_ended:
                for each in list(self.maps):
                    each.read_all()
                python_job.send_queue.add(Listed())
                python_job.is_closing = True
                python_job.wait_until(python_job.is_settled)
        finally:
            python_job.is_closed = True
            _unclosed.discard(self)
            python_job.connection.close()
            python_job.send_queue.blobs.close()
            python_job.farm.close()


def _finish_all() -> None:
    """As the standard pools do, wait for calls that are still pending, except after Ctrl-C."""
    last_error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    with ExitStack() as stack:
        for each in list(_unclosed):
            if isinstance(last_error, KeyboardInterrupt):
                stack.callback(each.terminate)
            else:
                stack.callback(each.finish, wait=True)


def _disown_all() -> None:
    while _unclosed:
        _unclosed.pop().takes_calls = False


# The standard pools use this hook too, because Python 3.12 starts no threads during `atexit`.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)
