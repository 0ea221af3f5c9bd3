"""Taking a slave id. Whoever creates the next incarnation's folder has it."""

import logging
from collections.abc import Callable, Generator
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar

from fsdispatch.core.messages import SlaveBeat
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
            if not has_warned:
                log.warning("Cannot use %s: %s. Trying again.", farm.root, error.strerror)
            has_warned = True
        yield RETRY_SECONDS


def _take_id(farm: Farm, host: Host, wanted: str | None) -> Generator[float, None, Incarnation]:
    taken: set[Incarnation] = set()
    while True:
        newest = yield from _persist(farm, partial(slaves.newest_incarnations, farm))
        if wanted is None:
            who = yield from _persist(farm, partial(_first_free, farm, host, newest, taken))
        elif previous := newest.get(wanted.lower()):
            yield from _outwait(farm, host, previous)
            who = Incarnation(previous.id, previous.number + 1)
        else:
            who = Incarnation(wanted, 1)
        try:
            yield from _persist(farm, partial(slaves.begin_incarnation, farm, who))
            return who
        except FileExistsError:
            yield host.jitter(0.02)


def _has_ended(host: Host, beat: SlaveBeat | None) -> bool:
    return beat is not None and (beat.gone or host.is_proven_dead(beat.profile.process))


def _first_free(
    farm: Farm, host: Host, newest: dict[str, Incarnation], taken: set[Incarnation]
) -> Incarnation:
    for slave_id in (f"{number:02}" for number in count(1)):
        previous = newest.get(slave_id)
        if previous is None:
            break
        if previous not in taken and _has_ended(host, slaves.read_first_beat(farm, previous.key)):
            return Incarnation(slave_id, previous.number + 1)
        taken.add(previous)
    return Incarnation(slave_id, 1)


def _outwait(farm: Farm, host: Host, previous: Incarnation) -> Generator[float, None, None]:
    silence = Silence()
    while silence.seconds < PROBE_SECONDS:
        beat = yield from _persist(farm, partial(slaves.read_first_beat, farm, previous.key))
        if _has_ended(host, beat):
            return
        silence.observe(beat.beat if beat else None, host.now())
        if beat and silence.advanced:
            process = beat.profile.process
            raise FarmError(
                f"Slave {previous.id} is already running on {process.host} (process "
                f"{process.pid}). Choose another --id, or leave it out to get a free one."
            )
        yield 0.1
