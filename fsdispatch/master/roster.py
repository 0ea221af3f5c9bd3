"""Finding slaves, and taking turns among them."""

from fsdispatch.core.scheduler import Opening
from fsdispatch.master.context import Context
from fsdispatch.master.liaison import Liaison
from fsdispatch.share import slaves
from fsdispatch.share.slaves import Incarnation

LISTING_SECONDS = 0.4
LOOKS_PER_SECOND = 1000  # At busy slaves, all together. Heartbeats come on top.


class Roster:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._liaisons = {
            key: Liaison(context, Incarnation.of(key), is_new=False) for key in context.state.live
        }
        self._by_id: dict[str, Liaison] = {}
        self._seen = set(self._liaisons)
        self._has_listed = False
        self._next_listing = 0.0
        self._dismissing = False

    @property
    def next_look(self) -> float:
        looks = (each.next_look for each in self._liaisons.values() if not each.is_busy)
        return min([self._next_listing, *looks])

    @property
    def is_at_rest(self) -> bool:
        return not any(
            each.has_unclaimed_offer or (each.slave and each.slave.to_stop)
            for each in self._liaisons.values()
            if not each.is_overdue
        )

    @property
    def all_have_left(self) -> bool:
        """Those that can hear, that is."""
        dismissed = (each for each in self._liaisons.values() if each.serves_everyone)
        return all(each.is_overdue and each.was_told for each in dismissed)

    def hear(self, name: str) -> bool:
        if name.startswith("flag"):
            liaison = self._by_id.get(name.removeprefix("flag").removesuffix(".txt"))
        elif name.endswith("/report.jsonl"):
            liaison = self._liaisons.get(name.split("/")[1])
        else:
            return False
        if liaison is None or liaison.is_over:
            self._next_listing = 0.0
        else:
            liaison.next_look = 0.0
        return True

    def look(self, now: float) -> None:
        if now >= self._next_listing:
            self._next_listing = now + self._context.host.jitter(LISTING_SECONDS)
            self._discover()
        for key, liaison in list(self._liaisons.items()):
            if not liaison.is_busy and not liaison.is_over and now >= liaison.next_look:
                liaison.look(now)
            if liaison.is_over:
                del self._liaisons[key]

    def openings(self) -> list[Opening]:
        return [opening for each in self._liaisons.values() if (opening := each.opening)]

    def act(self, now: float) -> None:
        for liaison in self._liaisons.values():
            if not liaison.is_busy and not liaison.is_over and now >= liaison.next_act:
                liaison.act()

    def dismiss_all(self) -> None:
        self._dismissing, self._next_listing = True, 0.0
        for liaison in self._liaisons.values():
            liaison.dismiss()

    def close(self) -> None:
        for liaison in self._liaisons.values():
            liaison.close()

    def _discover(self) -> None:
        context = self._context
        newest = slaves.newest_incarnations(context.farm)
        for who in newest.values():
            known = context.state.slaves.get(who.key)
            has_left = known is not None and known.gone is not None and not known.gone.lost
            if who.key not in self._seen and not has_left:
                self._liaisons[who.key] = Liaison(context, who, is_new=self._has_listed)
                if self._dismissing:
                    self._liaisons[who.key].dismiss()
            self._seen.add(who.key)
        for liaison in self._liaisons.values():
            who = liaison.who
            if newest.get(who.id.lower(), who).number <= who.number:
                self._by_id[who.id] = liaison
            elif not liaison.superseded:
                liaison.superseded, liaison.next_look = True, 0.0
        self._has_listed = True
        context.shortest_pause = len(self._liaisons) / LOOKS_PER_SECOND
