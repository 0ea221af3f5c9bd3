"""Who is in a swarm: what the scheduler lists, and every slave with a live heartbeat."""

from collections.abc import Mapping, Sequence

from fsdispatch.core.messages import SlaveBeat
from fsdispatch.swarm.launcher import Member, origin


def with_heartbeats(
    kind: str, listed: Sequence[Member], beats: Mapping[str, SlaveBeat]
) -> list[Member]:
    """Join the scheduler's list with the heartbeats of the living slaves, given by key."""
    prefix = origin(kind, "")
    ending = {member.name for member in listed if member.state == "leaving"}
    living = [
        Member(
            name := beat.profile.origin.removeprefix(prefix),
            "leaving" if beat.leaving or name in ending else "serving",
            beat.trouble or beat.resting,
            key,
            beat,
        )
        for key, beat in sorted(beats.items(), key=lambda each: (len(each[0]), each[0]))
        if beat.profile.origin.startswith(prefix)
    ]
    names = {member.name for member in living}
    return living + [member for member in listed if member.name not in names]


def in_service(members: Sequence[Member]) -> list[Member]:
    """Return the members that take work, or will."""
    return [member for member in members if member.state not in ("leaving", "error")]
