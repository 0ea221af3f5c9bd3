"""Getting requests into the ledger, whether or not a master is up."""

from collections.abc import Iterator
from contextlib import contextmanager

from fsdispatch.master.election import MasterSettings
from fsdispatch.master.thread import MasterThread
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.locate import explained
from fsdispatch.share.session import Session

PATIENCE_SECONDS = 10.0


@contextmanager
def clerk_standing_by(farm: FarmFolder) -> Iterator[MasterThread]:
    """A clerk is a master that hands out no work. It steps in only while there is no other."""
    clerk = MasterThread(farm, MasterSettings("clerk", standby=True))
    clerk.start()
    try:
        yield clerk
    finally:
        clerk.stop()
        clerk.join()


def deliver(session: Session, serial: int) -> bool:
    """Wait for the answer to a request. False means that it is stored, for the next master."""
    if not session.wait_until(lambda: session.feed.is_flushed, 0.5) and session.trouble:
        raise explained(session.trouble, session.farm.root)
    feed = session.feed
    with clerk_standing_by(session.farm) as clerk:
        answered = None
        while answered != (answered := session.state.last_answered(feed.name)):
            if session.await_answer(serial, PATIENCE_SECONDS):
                if feed.is_closed:
                    session.wait_until(lambda: session.state.feeds[feed.name].closed, 1)
                return True
            clerk.check()
    return False
