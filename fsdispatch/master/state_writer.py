"""The master's state and its ledger, kept in step."""

from fsdispatch.core.messages import Role
from fsdispatch.core.records import Noted, Record, SlaveGone, TermBegan
from fsdispatch.share.farm import FORMAT, FarmFolder
from fsdispatch.share.ledger import LedgerWriter
from fsdispatch.share.replica import Replica
from fsdispatch.system.host import Host


class StateWriter:
    """A record changes the state at once. Nothing may be done about it before `commit`."""

    def __init__(self, farm: FarmFolder, host: Host, ledger: LedgerWriter, role: Role) -> None:
        replica = Replica(farm, host.now())
        self.state = replica.catch_up(before_term=ledger.term)
        self.is_committed = True
        self._host = host
        self._ledger = ledger
        name, follows = host.process.host, replica.position
        self.add(TermBegan(term=ledger.term, host=name, role=role, follows=follows, format=FORMAT))
        for record in replica.stop_records():
            ledger.add(record)
        if damage := [text for text in replica.damage if text not in self.state.damage_noted]:
            for text in damage:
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
        """Make the added records last. It raises DeposedError, or an OSError worth retrying."""
        if not self.is_committed:
            self._ledger.commit()
            self.is_committed = True
