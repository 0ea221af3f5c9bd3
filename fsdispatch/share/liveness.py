"""Telling whether a master, slave or client is alive, with no master to ask.

A process on this machine can be proven dead. One on another machine can only be watched: it is
alive if its heartbeat moves, and is given up once the heartbeat has stood still for long enough.
"""

from contextlib import suppress

from fsdispatch.core.heartbeat_timer import HeartbeatTimer
from fsdispatch.core.messages import MasterBeat, SlaveBeat
from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.share import feeds, masters, slaves
from fsdispatch.share.farm import FORMAT, FarmFolder
from fsdispatch.system.host import Host
from fsdispatch.system.process_id import ProcessId

MASTER_SECONDS = 6 * masters.BEAT_SECONDS
CLIENT_SECONDS = 3 * feeds.BEAT_SECONDS
SLAVE_SECONDS = 4 * slaves.BEAT_SECONDS
SLAVE_LEASE_SECONDS = 30.0  # A slave that has been seen to beat may stay silent for this long.


class Probe(HeartbeatTimer):
    """A probe watches one heartbeat. With `trusts_local`, a local process need not beat."""

    def __init__(self, host: Host, *, trusts_local: bool = False) -> None:
        super().__init__()
        self.has_ended = False  # This is certain, whereas a silent process may yet come back.
        self.is_alive = False
        self._host = host
        self._trusts_local = trusts_local

    def note(self, count: int | None, process: ProcessId | None, *, is_gone: bool = False) -> None:
        """Take in one reading. A count of None is a heartbeat that was missing or half written."""
        self.observe(count, self._host.now())
        self.has_ended = is_gone or (process is not None and self._host.is_proven_dead(process))
        is_trusted = self._trusts_local and process is not None and self._host.is_local(process)
        self.is_alive = count is not None and not self.has_ended and (self.advanced or is_trusted)

    def note_master(self, is_present: bool, beat: MasterBeat | None) -> None:
        count, process = (beat.beat, beat.process) if beat else (None, None)
        self.note(count, process, is_gone=not is_present)

    def note_slave(self, beat: SlaveBeat | None) -> None:
        count, process = (beat.beat, beat.profile.process) if beat else (None, None)
        self.note(count, process, is_gone=beat is not None and beat.gone)

    def is_decided(self, patience_seconds: float) -> bool:
        return self.has_ended or self.is_alive or self.seconds >= patience_seconds


def live_master(farm: FarmFolder, host: Host) -> MasterBeat | None:
    """Return the heartbeat of the master, if one lives. It takes a moment for a remote one."""
    probe = Probe(host, trusts_local=True)
    while True:
        _, is_present, beat = masters.look_for_master(farm)
        probe.note_master(is_present, beat)
        if probe.is_decided(MASTER_SECONDS):
            return beat if probe.is_alive else None
        host.sleep(0.04)


def refuse_old_master(farm: FarmFolder) -> None:
    """Raise FarmError if a master of an older format is up, because it would misread new work."""
    beat = masters.look_for_master(farm)[2]
    if beat and beat.format < FORMAT:
        beat = live_master(farm, Host())
    if beat and beat.format < FORMAT:
        raise FarmError(
            f"This farm's master runs an older fsdispatch, on {beat.process.host} (process "
            f"{beat.process.pid}). Stop it and upgrade it there. Its jobs will go on afterwards."
        )


def live_clients(farm: FarmFolder, host: Host, names: list[str]) -> set[str]:
    """Return the feeds whose clients live. A client's heartbeat is the growth of its feed."""
    probes, first_looks = {}, {}
    for name in names:
        with suppress(FileNotFoundError):
            first_looks[name] = feeds.read_author(farm, name), feeds.stored_bytes(farm, name)
            probes[name] = Probe(host, trusts_local=True)
            probes[name].note(0, first_looks[name][0])
    while undecided := [name for name in probes if not probes[name].is_decided(CLIENT_SECONDS)]:
        host.sleep(0.1)
        for name in undecided:
            author, size = first_looks[name]
            try:
                probes[name].note(int(feeds.has_grown(farm, name, size)), author)
            except FileNotFoundError:
                del probes[name]
    return {name for name, probe in probes.items() if probe.is_alive}


def slave_beats(farm: FarmFolder, state: State) -> dict[str, SlaveBeat]:
    """Read the heartbeat of each id's newest incarnation, unless the ledger says it has gone."""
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


class SlaveProbes:
    """These probes watch the heartbeats of all of a farm's slaves."""

    def __init__(self, farm: FarmFolder, host: Host) -> None:
        self._farm = farm
        self._host = host
        self._beats: dict[str, SlaveBeat] = {}
        self._probes: dict[str, Probe] = {}

    @property
    def living(self) -> dict[str, SlaveBeat]:
        return {key: beat for key, beat in self._beats.items() if not self._is_silent(key)}

    @property
    def silent(self) -> dict[str, SlaveBeat]:
        """These slaves have stopped beating, but nothing proves them dead."""
        return {key: beat for key, beat in self._beats.items() if self._is_silent(key)}

    def look(self, state: State) -> None:
        """Read every heartbeat. Call it each second or so, since a longer gap is not counted."""
        # The last good heartbeat stands in for one that was read half written.
        known = self._beats | slave_beats(self._farm, state)
        present = [key for key in known if key in state.live or key not in state.slaves]
        self._probes = {key: self._probes.get(key) or Probe(self._host) for key in present}
        for key, probe in self._probes.items():
            probe.note_slave(known[key])
        self._beats = {key: known[key] for key in present if not self._probes[key].has_ended}

    def settle(self, state: State) -> "SlaveProbes":
        """Look until each slave has either moved or kept still for too long."""
        self.look(state)
        deadline = self._host.now() + SLAVE_LEASE_SECONDS
        while self._host.now() < deadline and not all(
            probe.is_decided(SLAVE_SECONDS) for probe in self._probes.values()
        ):
            self._host.sleep(0.2)
            self.look(state)
        return self

    def _is_silent(self, key: str) -> bool:
        probe = self._probes[key]
        return probe.seconds >= (SLAVE_LEASE_SECONDS if probe.advanced else SLAVE_SECONDS)
