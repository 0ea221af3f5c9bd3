"""A term whose only work is to replace the ledger with a shorter one."""

from contextlib import suppress

from fsdispatch.core.compaction import compact
from fsdispatch.core.records import Noted, TermBegan
from fsdispatch.core.state import State
from fsdispatch.master.election import Seat, take_vacant_seat
from fsdispatch.share import feeds, masters, slaves
from fsdispatch.share.farm import FORMAT, Farm
from fsdispatch.share.ledger import DeposedError, LedgerReader
from fsdispatch.system.host import Host


def compact_ledger(farm: Farm, host: Host) -> None:
    """Does nothing if a master is up, or starts meanwhile."""
    seat = take_vacant_seat(farm, host)
    if seat is None:
        return
    try:
        with suppress(DeposedError):
            _rewrite(farm, host, seat)
    finally:
        seat.heartbeat.close()
        masters.remove_heartbeat(farm, seat.ledger.term)
        seat.close()


def _rewrite(farm: Farm, host: Host, seat: Seat) -> None:
    ledger, state = seat.ledger, State()
    history = list(LedgerReader(farm).read(before_term=ledger.term))
    for record in history:
        state.apply(record)
    stored_slaves = {who.key for who in slaves.incarnations(farm)}
    carried = compact(history, state, set(feeds.stored_feeds(farm)), stored_slaves)
    if carried is None:
        return
    now = round(host.wall_time(), 3)
    opening = TermBegan(
        time=now,
        term=ledger.term,
        host=host.process.host,
        role="clerk",
        follows=None,
        last_job=state.last_job,
        format=FORMAT,
    )
    closing = Noted(time=now, kind="compacted", text="the ledger was compacted")
    ledger.replace_older_segments(opening, carried, closing)
