"""A term whose only work is to replace the ledger with a shorter one."""

from contextlib import suppress

from fsdispatch.core.compaction import compact
from fsdispatch.core.messages import Role
from fsdispatch.core.records import Noted, Record, TermBegan
from fsdispatch.master.election import MasterLease, take_free_lease
from fsdispatch.share import feeds, masters, slaves
from fsdispatch.share.farm import FORMAT, FarmFolder
from fsdispatch.share.ledger import DeposedError
from fsdispatch.share.replica import Replica
from fsdispatch.system.host import Host


def compact_ledger(farm: FarmFolder, host: Host) -> None:
    """Shorten the ledger, unless a master is up or starts meanwhile."""
    master_lease = take_free_lease(farm, host)
    if master_lease is None:
        return
    try:
        with suppress(DeposedError):
            _rewrite(farm, host, master_lease)
    finally:
        master_lease.heartbeat.close()
        masters.remove_heartbeat(farm, master_lease.ledger.term)
        master_lease.close()


def _rewrite(farm: FarmFolder, host: Host, master_lease: MasterLease) -> None:
    ledger, history = master_lease.ledger, list[Record]()
    replica = Replica(farm)
    state = replica.catch_up(history.append, before_term=ledger.term)
    stored_slaves = {who.key for who in slaves.incarnations(farm)}
    carried = compact(history, state, set(feeds.stored_feeds(farm)), stored_slaves)
    if carried is None:
        return
    now = round(host.wall_time(), 3)
    first = TermBegan(
        time=now,
        term=ledger.term,
        host=host.process.host,
        role=Role.LEDGER_ONLY,
        follows=None,
        last_job=state.last_job,
        format=FORMAT,
    )
    last = Noted(time=now, kind="compacted", text="the ledger was compacted")
    ledger.replace_older_segments(first, [*replica.stop_records(), *carried], last)
