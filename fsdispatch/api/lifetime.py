"""How an Executor ends: by `shutdown`, by being dropped, or with the interpreter."""

import os
import sys
import threading
import weakref
from contextlib import ExitStack, suppress

from fsdispatch.api.client import Client
from fsdispatch.api.connection import Connection
from fsdispatch.api.mapping import MapResults

ABORT_SECONDS = 3.0

_unclosed: set["Lifetime"] = set()


class Lifetime:
    def __init__(self, owner: object, connection: Connection, client: Client) -> None:
        self.takes_calls = True
        self.maps: weakref.WeakSet[MapResults] = weakref.WeakSet()
        self._connection = connection
        self._client = client
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._on_drop = weakref.finalize(owner, self.shutdown, wait=False)
        self._on_drop.atexit = False
        _unclosed.add(self)

    def shutdown(self, *, wait: bool, cancel: bool = False) -> None:
        if not self._stop_taking_calls():
            return
        if wait:
            self._finish(cancel)
        elif not self._client.is_closed:
            threading.Thread(target=self._finish, args=[cancel], name="shutdown").start()

    def terminate(self) -> None:
        client = self._client
        if not self._stop_taking_calls():
            return
        try:
            with suppress(RuntimeError):  # It is closed already.
                if client.is_open:
                    client.cancel_all(spare_running=False)
                    client.session.wait_until(client.has_ended, ABORT_SECONDS)
        finally:
            self._close()

    def _stop_taking_calls(self) -> bool:
        """False in a forked child, which must leave its parent's job alone."""
        self.takes_calls = False
        self._on_drop.detach()
        return self._pid == os.getpid()

    def _finish(self, cancel: bool) -> None:
        client = self._client
        try:
            if cancel and client.is_open:
                client.cancel_all(spare_running=True)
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
                    self._wind_up()
        finally:  # Without the lock, because a callback may call `shutdown`.
            for promise in client.settlement.unsettled():
                promise._mark_cancelled()
            client.callbacks.finish()

    def _wind_up(self) -> None:
        client = self._client
        try:
            client.wind_up(list(self.maps))
        finally:
            client.is_closed = True
            _unclosed.discard(self)
            self._connection.close()
            client.blobs.close()


def _finish_all() -> None:
    """As the standard pools do, wait for calls that are still pending, except after Ctrl-C."""
    last_error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    with ExitStack() as stack:
        for each in list(_unclosed):
            if isinstance(last_error, KeyboardInterrupt):
                stack.callback(each.terminate)
            else:
                stack.callback(each.shutdown, wait=True)


def _disown_all() -> None:
    while _unclosed:
        _unclosed.pop().takes_calls = False


# The hook that the standard pools use. By the time of `atexit`, Python 3.12 starts no threads.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)
