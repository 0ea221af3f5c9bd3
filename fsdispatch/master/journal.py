"""The master's state and its ledger, kept in step."""

from fsdispatch.core.messages import Role
from fsdispatch.core.records import Noted, Record, SlaveGone, TermBegan
from fsdispatch.core.state import State
from fsdispatch.share.farm import FORMAT, Farm
from fsdispatch.share.ledger import LedgerReader, LedgerWriter
from fsdispatch.system.host import Host


class Journal:
    """A record changes the state at once. Nothing may be done about it before `commit`."""

    def __init__(self, farm: Farm, host: Host, ledger: LedgerWriter, role: Role) -> None:
        self.state = State(host.now())
        self.is_committed = True
        self._host = host
        self._ledger = ledger
        reader = LedgerReader(farm)
        for record in reader.read(before_term=ledger.term):
            self.state.apply(record)
        follows = (reader.term, reader.offset) if reader.term else None
        name = host.process.host
        self.add(TermBegan(term=ledger.term, host=name, role=role, follows=follows, format=FORMAT))
        if damage := [text for text in reader.damage if text not in self.state.damage_noted]:
            for text in dict.fromkeys(damage):
                self.add(Noted(kind="damage", text=text))
            # What these slaves hold can no longer be known, so they start afresh.
            for key in list(self.state.live):
                self.add(SlaveGone(slave=key, lost="the ledger was damaged"))

    def add(self, record: Record) -> None:
        record.time = round(self._host.wall_time(), 3)
        self._ledger.add(record)
        self.state.apply(record)
        self.is_committed = False

    def warn(self, text: str) -> None:
        self.add(Noted(kind="warning", text=text))

    def commit(self) -> None:
        """Raises DeposedError, or an OSError after which it can be called again."""
        if not self.is_committed:
            self._ledger.commit()
            self.is_committed = True
