"""Finding the farm's slaves, and keeping a link to each."""

from fsdispatch.core.scheduler import ReadySlave
from fsdispatch.master.shared import MasterContext
from fsdispatch.master.slave_link import Phase, SlaveLink, phase_of
from fsdispatch.share import slaves
from fsdispatch.share.slaves import Incarnation

LISTING_SECONDS = 0.4
DEAD_SLAVES_SECONDS = 2.0
LOOKS_PER_SECOND = 1000  # This limits looks at all busy slaves, apart from their heartbeats.


class SlaveLinks:
    def __init__(self, context: MasterContext) -> None:
        self._context = context
        self._links = {
            key: SlaveLink(context, Incarnation.of(key), is_new=False) for key in context.state.live
        }
        self._by_id: dict[str, SlaveLink] = {}
        self._seen = set(self._links)
        self._has_listed = False
        self._next_listing = 0.0
        self._dismissing = False
        live, is_dead = context.state.live, context.host.is_proven_dead
        self._dead = {key for key, slave in live.items() if is_dead(slave.profile.process)}
        self._dead_deadline = context.host.now() + DEAD_SLAVES_SECONDS

    def has_dead_slaves(self, now: float) -> bool:
        """Say whether a slave that died here before this term still seems to run its tasks."""
        return now < self._dead_deadline and not self._dead.isdisjoint(self._context.state.live)

    @property
    def next_look(self) -> float:
        looks = (each.next_look for each in self._links.values() if not each.is_busy)
        return min([self._next_listing, *looks])

    @property
    def is_at_rest(self) -> bool:
        return not any(
            each.has_unclaimed_offer or (each.slave and each.slave.to_stop)
            for each in self._links.values()
            if not each.is_overdue
        )

    @property
    def all_have_left(self) -> bool:
        """Whether each dismissed slave has left, or has been told to and is silent."""
        dismissed = (each for each in self._links.values() if each.serves_everyone)
        return all(each.is_overdue and each.was_told for each in dismissed)

    def hear(self, name: str) -> bool:
        if name.startswith("flag"):
            link = self._by_id.get(name.removeprefix("flag").removesuffix(".txt"))
        elif name.endswith("/report.jsonl"):
            link = self._links.get(name.split("/")[1])
        else:
            return False
        if link is None or link.is_closed:
            self._next_listing = 0.0
        else:
            link.next_look = 0.0
        return True

    def look(self, now: float) -> None:
        if now >= self._next_listing:
            self._next_listing = now + self._context.host.jitter(LISTING_SECONDS)
            self._discover()
        for key, link in list(self._links.items()):
            if not link.is_busy and not link.is_closed and now >= link.next_look:
                link.look(now)
            if link.is_closed:
                del self._links[key]

    def ready_slaves(self) -> list[ReadySlave]:
        return [ready_slave for each in self._links.values() if (ready_slave := each.ready_slave)]

    def act(self, now: float) -> None:
        for link in self._links.values():
            if not link.is_busy and not link.is_closed and now >= link.next_act:
                link.act()

    def dismiss_all(self) -> None:
        self._dismissing, self._next_listing = True, 0.0
        for link in self._links.values():
            link.dismiss()

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _discover(self) -> None:
        context = self._context
        newest = slaves.newest_incarnations(context.farm)
        for who in newest.values():
            if who.key not in self._seen and phase_of(context.state, who.key) is not Phase.LEFT:
                self._links[who.key] = SlaveLink(context, who, is_new=self._has_listed)
                if self._dismissing:
                    self._links[who.key].dismiss()
            self._seen.add(who.key)
        for link in self._links.values():
            who = link.who
            if newest.get(who.id.lower(), who).number <= who.number:
                self._by_id[who.id] = link
            elif not link.superseded:
                link.superseded, link.next_look = True, 0.0
        self._has_listed = True
        context.shortest_pause = len(self._links) / LOOKS_PER_SECOND
