"""A master as a thread, which serves one term after another.

A term is one master's time as the only writer of the ledger. It begins when the master creates the
next segment of the ledger, which only one process can do. Nothing stops another master from doing
the same later, as it will if this one seems dead. So a master can be deposed at any moment, and
learns of it at its next commit. That is why each step commits its decisions before it acts on them.

    state         event                                  next state    method of the next state
    electing      it creates the next segment            serving       _serve_until_stopped
                  a master is up, and it is no standby   stopped
    serving       it is asked to stop                    winding down  _wind_down
                  it finds a newer segment               deposed       _republish
    winding down  its orders are delivered, or time      stopped
                  is up, and it writes TermEnded
                  it finds a newer segment               deposed       _republish
    deposed       the result files that it was writing   electing if   _serve_when_elected
                  are sure to be written again           a standby,
                                                         else stopped

A master that is killed writes nothing more. Its term ends where the next one says that it does.
Each term has a `Role`, which says whose jobs the master serves in it.
"""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from fsdispatch.core.messages import Control, Goodbye, Role
from fsdispatch.core.ranges import Ranges
from fsdispatch.master.election import MasterLease, MasterSettings, elect, take_free_lease
from fsdispatch.master.io_pool import IoPool
from fsdispatch.master.loop import MasterLoop
from fsdispatch.share import file_events
from fsdispatch.share.disk import FULL
from fsdispatch.share.farm import OWN_MASTER, FarmFolder
from fsdispatch.share.feed_writer import FeedWriter
from fsdispatch.share.ledger import DeposedError
from fsdispatch.share.retry import retry, retrying
from fsdispatch.system.host import Host
from fsdispatch.system.threads import BackgroundThread

WIND_DOWN_SECONDS = 5.0
GATHER_SECONDS_PER_SLAVE = 4e-5
MAX_WATCHED_SLAVES = 32  # Past this, the events would cost more than the polls that they save.


class MasterThread(BackgroundThread):
    def __init__(self, farm: FarmFolder, settings: MasterSettings) -> None:
        super().__init__("master")
        self.loop: MasterLoop | None = None
        self.unconfirmed_tasks: dict[int, Ranges] = {}  # Their files must be written again.
        self._farm = farm
        self._settings = settings
        self._host = Host()
        self._wake = threading.Event()
        self._stepping = threading.Lock()
        self._finished = self._dismiss_slaves = False
        self._unwatch: Callable[[], None] | None = None

    def is_finished(self, feed: str, serial: int) -> bool:
        """Say whether every job has ended, after this request of a client that sends no more."""
        loop = self.loop
        with self._stepping:
            return (
                loop is not None and not self.unconfirmed_tasks and loop.is_finished(feed, serial)
            )

    def stop(self, *, finished: bool = False, dismiss_slaves: bool = False) -> None:
        self._finished, self._dismiss_slaves = finished, dismiss_slaves
        self.stopping.set()
        self._wake.set()

    def serve(self) -> None:
        while not self.stopping.is_set():
            try:
                self.see_through(retrying(self._farm, self._serve_when_elected, fatal=FULL))
            except DeposedError:
                self._republish()
                if not self._settings.standby:
                    raise

    def _serve_when_elected(self) -> None:
        if master_lease := self.see_through(elect(self._farm, self._host, self._settings)):
            self._serve_term(master_lease, self._settings, self._serve_until_stopped)

    def _serve_term(
        self,
        master_lease: MasterLease,
        settings: MasterSettings,
        work: Callable[[MasterLoop], None],
    ) -> None:
        with closing(master_lease):
            wake = self._wake.set
            loop = self.loop = MasterLoop(
                self._farm, self._host, settings, master_lease, IoPool(wake), wake
            )
            self._farm.listeners.append(loop.hear)
            self._farm.signalled.add(OWN_MASTER)
            try:
                work(loop)
            except DeposedError:
                loop.publisher.await_writes()
                self.unconfirmed_tasks = loop.publisher.unconfirmed_tasks
                raise
            finally:
                self.loop = None
                self._farm.signalled.discard(OWN_MASTER)
                self._farm.listeners.remove(loop.hear)
                self._watch(wanted=False)
                loop.close()

    def _republish(self) -> None:
        """Have the result files written again that this master was writing when it was deposed.

        Nothing stops such writes from landing on its successor's. It asks through a feed, like any
        client. If the successor has left by then, it does the work itself.
        """
        farm, sleep = self._farm, self._host.sleep
        while self.unconfirmed_tasks:
            with suppress(DeposedError, FileExistsError):  # A creation's reply may have been lost.
                feed = retry(farm, partial(FeedWriter, farm, self._host), sleep)
                for job, tasks in self.unconfirmed_tasks.items():
                    feed.add(Control("republish", job, tasks))
                feed.add(Goodbye())
                retry(farm, feed.flush, sleep)
                feed.close()
                retry(farm, self._publish_in_own_term, sleep)

    def _publish_in_own_term(self) -> None:
        def work(loop: MasterLoop) -> None:
            self._step_until(loop, lambda: loop.has_published_all)
            loop.resign(finished=False)

        if master_lease := take_free_lease(self._farm, self._host):
            self._serve_term(master_lease, MasterSettings(Role.LEDGER_ONLY), work)
        self.unconfirmed_tasks = {}

    def _serve_until_stopped(self, loop: MasterLoop) -> None:
        self._step_until(loop, self.stopping.is_set)
        self._wind_down(loop)

    def _wind_down(self, loop: MasterLoop) -> None:
        deadline = self._host.now() + WIND_DOWN_SECONDS
        loop.stop_serving()
        if self._dismiss_slaves:
            loop.slave_links.dismiss_all()

        def is_done() -> bool:
            settled = loop.slave_links.all_have_left if self._dismiss_slaves else loop.is_at_rest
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
        if len(live) > MAX_WATCHED_SLAVES or self._settings.role == Role.LEDGER_ONLY:
            return False
        return any(slave.profile.process != self._host.process for slave in live)

    def _watch(self, *, wanted: bool) -> None:
        if wanted and self._unwatch is None:
            names = {"": False, "inbox": False, "feeds": False, "slaves": True}
            self._unwatch = file_events.watch(self._farm, names)
        elif not wanted and self._unwatch:
            self._unwatch()
            self._unwatch = None
