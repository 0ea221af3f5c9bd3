"""A master as a thread."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress

from fsdispatch.core.ranges import Ranges
from fsdispatch.master.election import MasterSettings, Seat, elect, take_vacant_seat
from fsdispatch.master.errands import Errands
from fsdispatch.master.loop import MasterLoop
from fsdispatch.service.amends import ask_to_republish, insist
from fsdispatch.service.threads import Service
from fsdispatch.share import watching
from fsdispatch.share.disk import FULL
from fsdispatch.share.farm import OWN_MASTER, Farm
from fsdispatch.share.ledger import DeposedError
from fsdispatch.system.host import Host

WIND_DOWN_SECONDS = 5.0
GATHER_SECONDS_PER_SLAVE = 4e-5
MAX_WATCHED_SLAVES = 32  # Past this, the events would cost more than the polls that they save.


class MasterService(Service):
    def __init__(self, farm: Farm, settings: MasterSettings) -> None:
        super().__init__("master")
        self.loop: MasterLoop | None = None
        self.doubts: dict[int, Ranges] = {}  # What it has yet to make amends for.
        self._farm = farm
        self._settings = settings
        self._host = Host()
        self._wake = threading.Event()
        self._stepping = threading.Lock()
        self._finished = self._dismiss_slaves = False
        self._unwatch: Callable[[], None] | None = None

    def is_finished(self, feed: str, serial: int) -> bool:
        """Whether every job has ended, after this request of a client that will send no more."""
        loop = self.loop
        with self._stepping:
            return loop is not None and not self.doubts and loop.is_finished(feed, serial)

    def stop(self, *, finished: bool = False, dismiss_slaves: bool = False) -> None:
        self._finished, self._dismiss_slaves = finished, dismiss_slaves
        self.stopping.set()
        self._wake.set()

    def serve(self) -> None:
        while not self.stopping.is_set():
            try:
                if seat := self.see_through(elect(self._farm, self._host, self._settings)):
                    self._serve_term(seat, self._settings, self._serve_until_stopped)
            except DeposedError:
                self._make_amends()
                if not self._settings.standby:
                    raise
            except OSError as error:
                if error.errno in FULL or not self._farm.will_pass(error):
                    raise
                self.stopping.wait(1)

    def _serve_term(
        self, seat: Seat, settings: MasterSettings, work: Callable[[MasterLoop], None]
    ) -> None:
        with closing(seat):
            wake = self._wake.set
            loop = self.loop = MasterLoop(
                self._farm, self._host, settings, seat, Errands(wake), wake
            )
            self._farm.listeners.append(loop.hear)
            self._farm.signalled.add(OWN_MASTER)
            try:
                work(loop)
            except DeposedError:
                loop.publisher.await_writes()
                self.doubts = loop.publisher.doubts
                raise
            finally:
                self.loop = None
                self._farm.signalled.discard(OWN_MASTER)
                self._farm.listeners.remove(loop.hear)
                self._watch(wanted=False)
                loop.close()

    def _make_amends(self) -> None:
        """If its successor has come and gone, it stands in as a clerk to do the work."""
        farm, host = self._farm, self._host
        while self.doubts:
            ask_to_republish(farm, host, self.doubts)
            with suppress(DeposedError):
                insist(farm, host, self._publish_as_clerk)

    def _publish_as_clerk(self) -> None:
        def work(loop: MasterLoop) -> None:
            self._step_until(loop, lambda: loop.has_published_all)
            loop.resign(finished=False)

        if seat := take_vacant_seat(self._farm, self._host):
            self._serve_term(seat, MasterSettings("clerk"), work)
        self.doubts = {}

    def _serve_until_stopped(self, loop: MasterLoop) -> None:
        self._step_until(loop, self.stopping.is_set)
        deadline = self._host.now() + WIND_DOWN_SECONDS
        loop.stop_serving()
        if self._dismiss_slaves:
            loop.roster.dismiss_all()

        def is_done() -> bool:
            settled = loop.roster.all_have_left if self._dismiss_slaves else loop.is_at_rest
            return settled or self._host.now() > deadline

        self._step_until(loop, is_done)
        loop.resign(finished=self._finished)

    def _step_until(self, loop: MasterLoop, is_done: Callable[[], bool]) -> None:
        while True:
            self._wake.clear()
            with self._stepping:
                pause = loop.step()
            if is_done():
                return
            if self._farm.disk.local:
                self._watch(wanted=self._gains_from_watching(loop))
            self._wake.wait(pause)
            # A step goes through all slaves, so with many it must gather more than one's news.
            if (slaves := len(loop.state.live)) > MAX_WATCHED_SLAVES:
                self._host.sleep(slaves * GATHER_SECONDS_PER_SLAVE)

    def _gains_from_watching(self, loop: MasterLoop) -> bool:
        live = loop.state.live.values()
        if len(live) > MAX_WATCHED_SLAVES or self._settings.role == "clerk":
            return False
        return any(slave.profile.process != self._host.process for slave in live)

    def _watch(self, *, wanted: bool) -> None:
        if wanted and self._unwatch is None:
            names = {"": False, "inbox": False, "feeds": False, "slaves": True}
            self._unwatch = watching.watch(self._farm, names)
        elif not wanted and self._unwatch:
            self._unwatch()
            self._unwatch = None
