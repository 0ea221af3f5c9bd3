"""How often to poll: quickly just after something happened, and cheaply when nothing has."""

from fsdispatch.share.farm import FarmFolder

LOCAL_MIN_SECONDS = 0.002
SHARE_MIN_SECONDS = 0.005


def poll_interval(farm: FarmFolder, quiet_seconds: float, longest: float, *sources: str) -> float:
    """Return the time until the next look. It is long if `sources` signal their changes anyway."""
    if not farm.signalled.isdisjoint(sources):
        return longest
    shortest = LOCAL_MIN_SECONDS if farm.disk.local else SHARE_MIN_SECONDS
    return min(longest, max(shortest, quiet_seconds / 3))
