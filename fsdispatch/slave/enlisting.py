"""Taking a slave id. Whoever creates the next incarnation's folder has it."""

import logging
import re
from collections.abc import Callable, Generator
from functools import partial
from itertools import count, islice
from typing import NamedTuple, TypeVar

from fsdispatch.core.silence import Silence
from fsdispatch.errors import FarmError
from fsdispatch.share import slaves
from fsdispatch.share.farm import Farm
from fsdispatch.share.flags import READY, Flag, FlagFile, HeartbeatFile
from fsdispatch.share.logs import Log
from fsdispatch.share.slaves import Incarnation
from fsdispatch.system.host import Host

log = logging.getLogger("fsdispatch")
T = TypeVar("T")
PROBE_SECONDS = 3 * slaves.BEAT_SECONDS
RETRY_SECONDS = 0.25
MAX_PROBES = 12  # Of heartbeats, for an id to use again.
ORDERLY_COLLISIONS = 2
MAX_SPREAD = 4096
_OWN_ID = re.compile(r"0[1-9]|[1-9][0-9]{1,3}")


class Enlistment(NamedTuple):
    who: Incarnation
    report: Log
    heartbeat: HeartbeatFile
    flag: FlagFile


def enlist(farm: Farm, host: Host, wanted: str | None) -> Generator[float, None, Enlistment]:
    """Yields the seconds to sleep between looks."""
    who = yield from _take_id(farm, host, wanted)
    report = yield from _persist(farm, partial(slaves.open_report, farm, who))
    heartbeat = yield from _persist(farm, partial(slaves.open_heartbeat, farm, who))
    flag = yield from _persist(farm, partial(FlagFile, farm, who.id))
    # Over any `quit` meant for another.
    yield from _persist(farm, partial(flag.write, Flag(READY, who.number)))
    return Enlistment(who, report, heartbeat, flag)


def _persist(farm: Farm, call: Callable[[], T]) -> Generator[float, None, T]:
    """A slave enlists again just after an outage, when the share may not be well yet."""
    has_warned = False
    while True:
        try:
            return call()
        except OSError as error:
            if isinstance(error, FileExistsError) or not farm.will_pass(error):
                raise
            if not farm.seems_deleted() and not has_warned:
                log.warning("Cannot use %s: %s. Trying again.", farm.root, error.strerror)
            has_warned = True
        yield RETRY_SECONDS


def _take_id(farm: Farm, host: Host, wanted: str | None) -> Generator[float, None, Incarnation]:
    chooser = _Chooser(farm, host)
    while True:
        newest = yield from _persist(farm, partial(slaves.newest_incarnations, farm))
        if wanted is None:
            who = yield from _persist(farm, partial(chooser.choose, newest))
        elif previous := newest.get(wanted.lower()):
            yield from _outwait(farm, host, previous)
            who = previous.successor
        else:
            who = Incarnation(wanted, 1)
        try:
            yield from _persist(farm, partial(slaves.begin_incarnation, farm, who))
            return who
        except FileExistsError:
            chooser.collisions += 1
            yield host.jitter(0.02)


class _Chooser:
    """Picks the lowest free number. In a crowd it picks at random, or all would race for each."""

    def __init__(self, farm: Farm, host: Host) -> None:
        self.collisions = 0
        self._farm = farm
        self._host = host
        self._unprobed: list[Incarnation] | None = None  # Any that begin later are alive.

    def choose(self, newest: dict[str, Incarnation]) -> Incarnation:
        spread = 2 ** max(0, self.collisions - ORDERLY_COLLISIONS)
        if self._unprobed is None:
            numbered = (who for who in newest.values() if _OWN_ID.fullmatch(who.id))
            self._unprobed = sorted(numbered, key=lambda who: int(who.id))
        probes = [who for who in self._unprobed if newest.get(who.id) == who]
        if spread > 1 or len(probes) > MAX_PROBES:
            probes = self._host.sample(probes, MAX_PROBES)
        for who in probes:
            if slaves.has_ended(self._host, slaves.read_first_beat(self._farm, who.key)):
                return who.successor
            self._unprobed.remove(who)
        unused = (name for number in count(1) if (name := f"{number:02}") not in newest)
        choices = list(islice(unused, min(spread, MAX_SPREAD)))
        return Incarnation(self._host.sample(choices, 1)[0], 1)


def _outwait(farm: Farm, host: Host, previous: Incarnation) -> Generator[float, None, None]:
    silence = Silence()
    while silence.seconds < PROBE_SECONDS:
        beat = yield from _persist(farm, partial(slaves.read_first_beat, farm, previous.key))
        if slaves.has_ended(host, beat):
            return
        silence.observe(beat.beat if beat else None, host.now())
        if beat and silence.advanced:
            process = beat.profile.process
            raise FarmError(
                f"Slave {previous.id} is already running on {process.host} (process "
                f"{process.pid}). Choose another --id, or leave it out to get a free one."
            )
        yield 0.1
