"""Which slaves are alive, judged by watching their heartbeats move. It needs no master."""

from fsdispatch.client import presence
from fsdispatch.core.heartbeat_timer import HeartbeatTimer
from fsdispatch.core.messages import SlaveBeat
from fsdispatch.core.state import State
from fsdispatch.share import slaves
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system.host import Host

PROBE_SECONDS = 4 * slaves.BEAT_SECONDS
LEASE_SECONDS = 30.0  # For one that has been seen to beat.


class Pulses:
    def __init__(self, farm: FarmFolder, host: Host) -> None:
        self._farm = farm
        self._host = host
        self._beats: dict[str, SlaveBeat] = {}
        self._timers: dict[str, HeartbeatTimer] = {}

    @property
    def living(self) -> dict[str, SlaveBeat]:
        return {key: beat for key, beat in self._beats.items() if not self._is_silent(key)}

    @property
    def silent(self) -> dict[str, SlaveBeat]:
        """They never said goodbye, and nothing proves them dead."""
        return {key: beat for key, beat in self._beats.items() if self._is_silent(key)}

    def look(self, state: State) -> None:
        """Call it every second or so: longer gaps do not count as silence."""
        fresh, now = presence.slave_beats(self._farm, state), self._host.now()
        self._beats = {
            key: beat
            for key, beat in (self._beats | fresh).items()  # A read may catch one half written.
            if (key in state.live or key not in state.slaves)
            and not slaves.has_ended(self._host, beat)
        }
        self._timers = {key: self._timers.get(key) or HeartbeatTimer() for key in self._beats}
        for key, timer in self._timers.items():
            timer.observe(fresh[key].beat if key in fresh else None, now)

    def settle(self, state: State) -> "Pulses":
        """Look until each slave has either moved or kept still for too long."""
        self.look(state)
        deadline = self._host.now() + LEASE_SECONDS
        while self._host.now() < deadline and not all(
            self._timers[key].advanced for key in self.living
        ):
            self._host.sleep(0.2)
            self.look(state)
        return self

    def _is_silent(self, key: str) -> bool:
        timer = self._timers[key]
        return timer.seconds > (LEASE_SECONDS if timer.advanced else PROBE_SECONDS)
