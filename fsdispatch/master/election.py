"""Becoming the master.

The lock and the heartbeat only decide *when* to try. What makes one master the only one is the
exclusive creation of the next ledger segment, which deposes any other.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple

from fsdispatch.core.messages import MasterBeat, Role
from fsdispatch.errors import FarmError
from fsdispatch.share import format1, masters
from fsdispatch.share.disk import FULL
from fsdispatch.share.farm import FORMAT, FarmFolder
from fsdispatch.share.flags import HeartbeatFile
from fsdispatch.share.ledger import LedgerWriter
from fsdispatch.share.liveness import Probe
from fsdispatch.system.host import Host

PROBE_SECONDS = 3.0
DEFAULT_LEASE_SECONDS = 30.0


class MasterSettings(NamedTuple):
    role: Role = Role.DEDICATED
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    standby: bool = False  # Wait for a live master to go, rather than be turned away.


class MasterLease(NamedTuple):
    ledger: LedgerWriter
    heartbeat: HeartbeatFile
    unlock: Callable[[], None]

    def close(self) -> None:
        self.heartbeat.close()
        self.ledger.close()
        self.unlock()


def elect(
    farm: FarmFolder, host: Host, settings: MasterSettings
) -> Generator[float, None, MasterLease]:
    """Become the master. The generator yields the seconds to sleep between looks."""
    watched, probe, locks_work = -1, Probe(host), None
    while True:
        term, present, beat = masters.look_for_master(farm)
        if term != watched:
            watched, probe, locks_work = term, Probe(host), None
        probe.note_master(present, beat)
        lease = beat.lease_seconds if beat else settings.lease_seconds
        vacant = probe.has_ended
        if beat and probe.is_alive and not probe.seconds:
            _turn_away(beat, settings)
            if locks_work is None and settings.role != Role.LEDGER_ONLY:
                locks_work = not _can_lock(farm)
        # Where locks work, a free lock shows that a silent master has died and is not just slow.
        patience = lease if probe.advanced and not locks_work else min(lease, PROBE_SECONDS)
        if vacant or probe.seconds >= patience:
            unlock = masters.try_lock(farm)
            stale_lock = probe.seconds >= (min(lease, PROBE_SECONDS) if vacant else lease)
            try:
                if (unlock or stale_lock) and (
                    master_lease := _take_lease(
                        farm, host, settings, term + 1, unlock or (lambda: None)
                    )
                ):
                    return master_lease
            except OSError as error:
                if (
                    error.errno not in FULL
                    or not settings.standby
                    or settings.role != Role.DEDICATED
                ):
                    raise
                yield PROBE_SECONDS  # A standby is left unattended, so it waits for room.
        yield host.jitter(
            0.5 if probe.advanced and beat and beat.role != Role.LEDGER_ONLY else 0.05
        )


def take_free_lease(farm: FarmFolder, host: Host) -> MasterLease | None:
    """Begin a term that hands out no work. It returns None if a master is up."""
    deadline = host.now() + 2 * PROBE_SECONDS
    election = elect(farm, host, MasterSettings(Role.LEDGER_ONLY))
    try:
        while host.now() < deadline:
            host.sleep(next(election))
    except StopIteration as end:
        master_lease: MasterLease = end.value
        return master_lease
    except FarmError:
        pass
    return None


def _turn_away(beat: MasterBeat, settings: MasterSettings) -> None:
    if not settings.standby and beat.role != Role.LEDGER_ONLY:
        raise FarmError(
            f"This farm already has a master, on {beat.process.host} (process "
            f"{beat.process.pid}). Give it work with `fsdispatch submit`, or add --standby."
        )


def _can_lock(farm: FarmFolder) -> bool:
    unlock = masters.try_lock(farm)
    if unlock:
        unlock()
    return unlock is not None


def _take_lease(
    farm: FarmFolder, host: Host, settings: MasterSettings, term: int, unlock: Callable[[], None]
) -> MasterLease | None:
    try:
        format1.upgrade(farm)
        ledger = LedgerWriter(farm, term)
        heartbeat = HeartbeatFile(farm, masters.heartbeat_name(term))
        heartbeat.write(
            MasterBeat(0, host.process, settings.role, settings.lease_seconds, format=FORMAT)
        )
    except OSError as error:
        unlock()
        if isinstance(error, FileExistsError):
            return None
        raise
    return MasterLease(ledger, heartbeat, unlock)
