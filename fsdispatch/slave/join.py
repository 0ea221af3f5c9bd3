"""Taking a slave id. Whoever creates the next incarnation's folder has it."""

import re
from collections.abc import Generator
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from fsdispatch.errors import FarmError
from fsdispatch.share import slaves
from fsdispatch.share.append_file import AppendFile
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.flags import READY, Flag, FlagFile, HeartbeatFile
from fsdispatch.share.liveness import Probe
from fsdispatch.share.retry import retrying
from fsdispatch.share.slaves import Incarnation
from fsdispatch.system.host import Host

PROBE_SECONDS = 3 * slaves.BEAT_SECONDS
MAX_PROBES = 12  # No more heartbeats are read in the search for an id to use again.
ORDERLY_COLLISIONS = 2
MAX_SPREAD = 4096
_OWN_ID = re.compile(r"0[1-9]|[1-9][0-9]{1,3}")


class JoinedSlave(NamedTuple):
    who: Incarnation
    report: AppendFile
    heartbeat: HeartbeatFile
    flag: FlagFile


def join_farm(
    farm: FarmFolder, host: Host, wanted: str | None
) -> Generator[float, None, JoinedSlave]:
    """Take an id and open its files. The generator yields the seconds to sleep between looks."""
    who = yield from _take_id(farm, host, wanted)
    report = yield from retrying(farm, partial(slaves.open_report, farm, who))
    heartbeat = yield from retrying(farm, partial(slaves.open_heartbeat, farm, who))
    flag = yield from retrying(farm, partial(FlagFile, farm, who.id))
    # This overwrites any `quit` that was meant for an earlier incarnation.
    yield from retrying(farm, partial(flag.write, Flag(READY, who.number)))
    return JoinedSlave(who, report, heartbeat, flag)


def _take_id(
    farm: FarmFolder, host: Host, wanted: str | None
) -> Generator[float, None, Incarnation]:
    chooser = _Chooser(farm, host)
    while True:
        newest = yield from retrying(farm, partial(slaves.newest_incarnations, farm))
        if wanted is None:
            who = yield from retrying(farm, partial(chooser.choose, newest))
        elif previous := newest.get(wanted.lower()):
            yield from _outwait(farm, host, previous)
            who = previous.successor
        else:
            who = Incarnation(wanted, 1)
        try:
            yield from retrying(farm, partial(slaves.begin_incarnation, farm, who))
            return who
        except FileExistsError:
            chooser.collisions += 1
            yield host.jitter(0.02)


class _Chooser:
    """Picks the lowest free number. In a crowd it picks at random, or all would race for each."""

    def __init__(self, farm: FarmFolder, host: Host) -> None:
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


def _outwait(farm: FarmFolder, host: Host, previous: Incarnation) -> Generator[float, None, None]:
    probe = Probe(host)
    while probe.seconds < PROBE_SECONDS:
        beat = yield from retrying(farm, partial(slaves.read_first_beat, farm, previous.key))
        probe.note_slave(beat)
        if probe.has_ended:
            return
        if beat and probe.is_alive:
            process = beat.profile.process
            raise FarmError(
                f"Slave {previous.id} is already running on {process.host} (process "
                f"{process.pid}). Choose another --id, or leave it out to get a free one."
            )
        yield 0.1
