"""Getting requests into the ledger, whether or not a master is up."""

from fsdispatch.master.election import MasterSettings
from fsdispatch.service.master import MasterService
from fsdispatch.service.session import Session
from fsdispatch.share.opening import explained

PATIENCE_SECONDS = 10.0


def deliver(session: Session, serial: int) -> bool:
    """Wait for the answer to a request, standing in as a clerk if no master gives it.

    A clerk is a master that hands out no work. False means that the request is stored, and
    waits for the next master.
    """
    if not session.wait_until(lambda: session.feed.is_flushed, 0.5) and session.trouble:
        raise explained(session.trouble, session.farm.root)
    clerk = MasterService(session.farm, MasterSettings("clerk", standby=True))
    clerk.start()
    try:
        answered = None
        while answered != (answered := session.state.last_answered(session.feed.name)):
            if session.await_answer(serial, PATIENCE_SECONDS):
                if session.feed.is_closed:
                    session.wait_until(lambda: session.state.feeds[session.feed.name].closed, 1)
                return True
            clerk.check()
        return False
    finally:
        clerk.stop()
        clerk.join()
