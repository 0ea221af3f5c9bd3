"""Taking a slave id. Whoever creates the next incarnation's folder has it."""

from collections.abc import Generator
from itertools import count
from typing import NamedTuple

from fsdispatch.core.silence import Silence
from fsdispatch.errors import FarmError
from fsdispatch.share import slaves
from fsdispatch.share.farm import Farm
from fsdispatch.share.flags import HeartbeatFile
from fsdispatch.share.logs import Log
from fsdispatch.share.slaves import Incarnation
from fsdispatch.system.host import Host

PROBE_SECONDS = 3 * slaves.BEAT_SECONDS


class Enlistment(NamedTuple):
    who: Incarnation
    report: Log
    heartbeat: HeartbeatFile


def enlist(farm: Farm, host: Host, wanted: str | None) -> Generator[float, None, Enlistment]:
    """Yields the seconds to sleep between looks."""
    taken: set[Incarnation] = set()
    while True:
        newest = slaves.newest_incarnations(farm)
        if wanted is None:
            who = _first_free(farm, host, newest, taken)
        elif previous := newest.get(wanted.lower()):
            yield from _outwait(farm, host, previous)
            who = Incarnation(previous.id, previous.number + 1)
        else:
            who = Incarnation(wanted, 1)
        try:
            return Enlistment(who, *slaves.begin_incarnation(farm, who))
        except FileExistsError:
            yield host.jitter(0.02)


def _has_ended(farm: Farm, host: Host, who: Incarnation) -> bool:
    beat = slaves.read_first_beat(farm, who.key)
    return beat is not None and (beat.gone or host.is_proven_dead(beat.profile.process))


def _first_free(
    farm: Farm, host: Host, newest: dict[str, Incarnation], taken: set[Incarnation]
) -> Incarnation:
    for slave_id in (f"{number:02}" for number in count(1)):
        previous = newest.get(slave_id)
        if previous is None:
            break
        if previous not in taken and _has_ended(farm, host, previous):
            return Incarnation(slave_id, previous.number + 1)
        taken.add(previous)
    return Incarnation(slave_id, 1)


def _outwait(farm: Farm, host: Host, previous: Incarnation) -> Generator[float, None, None]:
    silence = Silence()
    while silence.seconds < PROBE_SECONDS and not _has_ended(farm, host, previous):
        beat = slaves.read_first_beat(farm, previous.key)
        silence.observe(beat.beat if beat else None, host.now())
        if beat and silence.advanced and not beat.gone:
            process = beat.profile.process
            raise FarmError(
                f"Slave {previous.id} is already running on {process.host} (process "
                f"{process.pid}). Choose another --id, or leave it out to get a free one."
            )
        yield 0.1
