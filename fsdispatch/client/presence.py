"""Who is there right now, from the heartbeats. The ledger knows that only while a master is up."""

from contextlib import suppress

from fsdispatch.core.heartbeat_timer import HeartbeatTimer
from fsdispatch.core.messages import MasterBeat, SlaveBeat
from fsdispatch.core.state import State
from fsdispatch.share import feeds, masters, slaves
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.flags import QUIT, Flag, FlagFile
from fsdispatch.share.slaves import Incarnation
from fsdispatch.system.host import Host

MASTER_PROBE_SECONDS = 6 * masters.BEAT_SECONDS
QUIT_SECONDS = 5.0


def live_master(farm: FarmFolder, host: Host) -> MasterBeat | None:
    """Takes a moment if it is on another machine, because only a beat proves that it lives."""
    timer = HeartbeatTimer()
    while timer.seconds < MASTER_PROBE_SECONDS:
        _, present, beat = masters.look_for_master(farm)
        if not present or (beat and host.is_proven_dead(beat.process)):
            return None
        timer.observe(beat.beat if beat else None, host.now())
        if beat and (timer.advanced or host.is_local(beat.process)):
            return beat
        host.sleep(0.04)
    return None


def live_clients(farm: FarmFolder, host: Host, names: list[str]) -> set[str]:
    """Those of the feeds that someone still beats in. Takes a moment for another machine's."""
    live, sizes = set(), {}
    for name in names:
        with suppress(FileNotFoundError):
            author = feeds.read_author(farm, name)
            if author is None or not host.is_local(author):
                sizes[name] = feeds.stored_bytes(farm, name)
            elif not host.is_proven_dead(author):
                live.add(name)
    deadline = host.now() + 3 * feeds.BEAT_SECONDS
    while sizes.keys() - live and host.now() < deadline:
        host.sleep(0.1)
        with suppress(FileNotFoundError):
            live.update(name for name in sizes if feeds.has_grown(farm, name, sizes[name]))
    return live


def slave_beats(farm: FarmFolder, state: State) -> dict[str, SlaveBeat]:
    """By key, for each id's newest incarnation, unless the ledger already says it has gone."""
    keys = (who.key for who in slaves.newest_incarnations(farm).values())
    beats = {}
    for key in keys:
        if key in state.live:
            beat = slaves.read_beat(farm, key)
        else:
            beat = None if key in state.slaves else slaves.read_first_beat(farm, key)
        if beat:
            beats[key] = beat
    return beats


def tell_to_quit(farm: FarmFolder, host: Host, targets: list[Incarnation]) -> list[Incarnation]:
    """Write `quit` until each slave shows that it has heard. Returns those that did not in time."""
    flags = {who: FlagFile(farm, who.id) for who in targets}
    deadline = host.now() + QUIT_SECONDS
    while flags and host.now() < deadline:
        for who, file in list(flags.items()):
            beat, flag = slaves.read_first_beat(farm, who.key), file.read()
            heard = (beat and beat.leaving) or slaves.has_ended(host, beat)
            if heard or (flag and (flag.incarnation or 0) > who.number):
                flags.pop(who).close()
            elif not (flag and flag.tells_to_quit(who.number) and not flag.rejoin):
                file.write(Flag(QUIT, who.number))
        host.sleep(0.05 if flags else 0)
    for file in flags.values():
        file.close()
    return list(flags)
