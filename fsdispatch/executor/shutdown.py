"""How an Executor ends: by `shutdown`, by being dropped, or with the interpreter."""

import os
import sys
import threading
import weakref
from contextlib import ExitStack, suppress

from fsdispatch.core import ranges
from fsdispatch.core.messages import Control, Listed
from fsdispatch.executor.client import Client
from fsdispatch.executor.mapping import Map

ABORT_SECONDS = 3.0

_unclosed: set["Shutdown"] = set()


class Shutdown:
    def __init__(self, owner: object, client: Client) -> None:
        self.takes_calls = True
        self.maps: weakref.WeakSet[Map] = weakref.WeakSet()
        self._client = client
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
        elif not self._client.is_closed:
            threading.Thread(target=self._wait_and_close, args=[cancel], name="shutdown").start()

    def terminate(self) -> None:
        client = self._client
        if not self._stop_taking_calls():
            return
        try:
            with suppress(RuntimeError):  # It is closed already.
                if client.code.has_job:
                    client.outbox.flush()
                    client.outbox.add(Control("cancel"))
                    client.session.wait_until(client.has_ended, ABORT_SECONDS)
        finally:
            self._close()

    def _stop_taking_calls(self) -> bool:
        """False in a forked child, which must leave its parent's job alone."""
        self.takes_calls = False
        self._on_drop.detach()
        return self._pid == os.getpid()

    def _wait_and_close(self, cancel: bool) -> None:
        client = self._client
        try:
            if cancel and client.code.has_job:
                self._cancel_all_but_running()
            client.holds.let_go_of_all()
            client.outbox.flush()
            client.wait_until(client.has_ended)
        except KeyboardInterrupt:
            self.terminate()
            raise
        except Exception:
            if not client.is_closed:
                raise
        finally:
            self._close()

    def _close(self) -> None:
        client = self._client
        try:
            with self._closing:
                if not client.is_closed:
                    self._disconnect()
        finally:  # Without the lock, because a callback may call `shutdown`.
            for promise in client.collector.unsettled():
                promise._mark_cancelled()
            client.loader.close()
            client.callbacks.finish()

    def _cancel_all_but_running(self) -> None:
        client = self._client
        client.outbox.flush()
        client.wait_until(client.is_answered)
        with client.session.changed:
            spared = ranges.of(sorted(set(client.running_tasks())))
            rest = ranges.split([(0, len(client.job.tasks))], spared)[1]
        client.outbox.add(Control("cancel", tasks=rest))

    def _disconnect(self) -> None:
        """If the job has ended, first bring all its results home and mark it complete."""
        client = self._client
        try:
            with client.session.changed:
                has_ended = client.code.has_job and client.error is None and client.has_ended()
            if has_ended:
                for each in list(self.maps):
                    each.read_all()
                client.outbox.add(Listed())
                client.is_closing = True
                client.wait_until(client.is_settled)
        finally:
            client.is_closed = True
            _unclosed.discard(self)
            client.connection.close()
            client.outbox.blobs.close()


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


# The hook that the standard pools use. By the time of `atexit`, Python 3.12 starts no threads.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)
