"""Timing a heartbeat on the observer's own clock."""

STALL_SECONDS = 3.0
MAX_GRACE_SECONDS = 120.0


class HeartbeatTimer:
    """How long a heartbeat has stood still, counting only time in which it could be read.

    A long gap between two looks means that the observer or the server was stalled. The other
    side may need as long again to recover, so the gap is credited to it instead.
    `observer` times the observer's own beat, for the stalls that came before the first look.
    """

    def __init__(self, observer: "HeartbeatTimer | None" = None) -> None:
        self._observer = observer or self
        self.seconds = 0.0
        self.advanced = False  # It has been seen to move.
        self._beat: int | None = None
        self._looked_at: float | None = None
        self._grace_until = 0.0

    def observe(self, beat: int | None, now: float) -> None:
        """Note a look that the share answered. None is a heartbeat that was missing or garbled."""
        gap = 0.0 if self._looked_at is None else now - self._looked_at
        self._looked_at = now
        if gap > STALL_SECONDS:
            self._grace_until = max(self._grace_until, now + min(gap, MAX_GRACE_SECONDS))
        if beat is not None and beat != self._beat:
            self.advanced = self.advanced or self._beat is not None
            self._beat, self.seconds = beat, 0.0
        elif now >= max(self._grace_until, self._observer._grace_until):
            self.seconds += gap
