"""Tuple spaces. Matching follows the ledger's order, so every reader sees the same answers."""

from typing import NamedTuple

from fsdispatch.core.messages import (
    AttemptId,
    Fields,
    Pattern,
    Put,
    Seek,
    Settle,
    SpaceRequest,
    Withdraw,
)

Owner = str | AttemptId

# The first character of a field's text says what the rest is.
LITERAL, PICKLED = "=", "p"


class Answer(NamedTuple):
    feed: str
    name: str  # This is the request's name.
    fields: Fields | None  # None answers a request that was withdrawn or refused.


class Transaction(NamedTuple):
    feed: str
    taken: list[tuple[str, Fields]]
    written: list[tuple[str, Fields]]


def matches(pattern: Pattern, fields: Fields) -> bool:
    return len(pattern) == len(fields) and all(
        wanted_type in (None, kind) and wanted_text in (None, text)
        for (wanted_type, wanted_text), (kind, text) in zip(pattern, fields, strict=True)
    )


class Space:
    """Tuples, oldest first, indexed by the value of each field."""

    def __init__(self) -> None:
        self.tuples: dict[int, Fields] = {}
        self.seekers: dict[str, tuple[str, Seek]] = {}  # Each comes with the feed that asked.
        self._index: dict[tuple[int, str | None, str | None], dict[int, None]] = {}
        self._serial = 0

    def add(self, fields: Fields) -> None:
        self._serial += 1
        self.tuples[self._serial] = fields
        for position, field in enumerate(fields):
            self._index.setdefault((position, *field), {})[self._serial] = None

    def find(self, pattern: Pattern, *, take: bool) -> Fields | None:
        exact = [
            self._index.get((position, *field), {})
            for position, field in enumerate(pattern)
            if field[1] is not None
        ]
        candidates = min(exact, key=len) if exact else self.tuples
        serial = next((s for s in candidates if matches(pattern, self.tuples[s])), None)
        if serial is None or not take:
            return None if serial is None else self.tuples[serial]
        fields = self.tuples.pop(serial)
        for position, field in enumerate(fields):
            holders = self._index[(position, *field)]
            del holders[serial]
            if not holders:
                del self._index[(position, *field)]
        return fields


class Spaces:
    def __init__(self) -> None:
        self.named: dict[str, Space] = {}
        self.transactions: dict[Owner, Transaction] = {}
        self._rolled_back: set[str] = set()  # Their clients do not know it yet.
        self.answers: list[Answer] = []  # `State.apply` takes them away after each record.

    def apply(self, feed: str, request: SpaceRequest) -> None:
        match request:
            case Put(space, tuples, None):
                for fields in tuples:
                    self.put(space, fields)
            case Put(space, tuples, str(name)) if name not in self._rolled_back:
                self._transaction(name, feed).written.extend((space, each) for each in tuples)
            case Seek(name, owner=owner) if owner in self._rolled_back:
                self.answer(feed, name, None)
            case Seek():
                self._seek(feed, request)
            case Withdraw(name):
                for each in self.named.values():
                    if each.seekers.pop(name, None):
                        self.answer(feed, name, None)
            case Settle(name, commit):
                if commit:
                    self.answer(feed, name, None if name in self._rolled_back else [])
                self._rolled_back.discard(name)
                self.settle(name, commit=commit)

    def put(self, name: str, fields: Fields) -> None:
        space = self._space(name)
        for feed, seek in list(space.seekers.values()):
            if matches(seek.pattern, fields):
                del space.seekers[seek.name]
                self._hand_over(feed, seek, fields)
                if seek.take:
                    return
        space.add(fields)

    def settle(self, owner: Owner, *, commit: bool) -> None:
        transaction = self.transactions.pop(owner, None)
        if transaction is None:
            return
        self._dismiss(of_owner=owner)
        for space, fields in transaction.written if commit else transaction.taken:
            self.put(space, fields)

    def close_feed(self, feed: str) -> None:
        """Undo the open takes of a client that has gone, except those of running attempts."""
        self._dismiss(of_feed=feed)
        for owner, transaction in list(self.transactions.items()):
            if transaction.feed == feed and isinstance(owner, str):
                self._rolled_back.add(owner)
                self.settle(owner, commit=False)

    def answer(self, feed: str, name: str, fields: Fields | None) -> None:
        self.answers.append(Answer(feed, name, fields))

    def _dismiss(self, *, of_owner: Owner = "", of_feed: str = "") -> None:
        for space in self.named.values():
            for feed, seek in list(space.seekers.values()):
                if feed == of_feed or seek.owner == of_owner:
                    del space.seekers[seek.name]
                    self.answer(feed, seek.name, None)

    def _seek(self, feed: str, seek: Seek) -> None:
        if seek.owner is not None:
            # A slave whose slot dies may run a task again on the same ticket, in a new process.
            # Feeds sort by age, and what the older process took must come back.
            first_feed = self._transaction(seek.owner, feed).feed
            if feed < first_feed:
                self.answer(feed, seek.name, None)
                return
            if feed > first_feed:
                self.settle(seek.owner, commit=False)
                self._transaction(seek.owner, feed)
        space = self._space(seek.space)
        fields = space.find(seek.pattern, take=seek.take)
        if fields is None:
            space.seekers[seek.name] = (feed, seek)
        else:
            self._hand_over(feed, seek, fields)

    def _hand_over(self, feed: str, seek: Seek, fields: Fields) -> None:
        if seek.take and seek.owner is not None:
            self.transactions[seek.owner].taken.append((seek.space, fields))
        self.answer(feed, seek.name, fields)

    def _space(self, name: str) -> Space:
        return self.named.get(name) or self.named.setdefault(name, Space())

    def _transaction(self, owner: Owner, feed: str) -> Transaction:
        return self.transactions.setdefault(owner, Transaction(feed, [], []))
