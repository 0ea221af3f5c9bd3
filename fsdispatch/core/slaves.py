"""What the ledger says of each slave and each client."""

from fsdispatch.core import records
from fsdispatch.core.job import JobState, OpenTicket, Stint
from fsdispatch.core.losses import Loss
from fsdispatch.core.messages import Profile
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spec import Resources


def slave_id(key: str) -> str:
    """`02` of `02.3`, the third incarnation of slave 02."""
    return key.rpartition(".")[0]


class Slave:
    """One incarnation of a slave."""

    def __init__(self, key: str, profile: Profile, now: float = 0.0) -> None:
        self.key = key
        self.id = slave_id(key)
        self.profile = profile
        self.leaving = False
        self.gone: records.SlaveGone | None = None
        self.last_offer: records.Allocated | None = None
        self.tickets: dict[int, OpenTicket] = {}
        self.to_stop: list[tuple[int, Ranges]] = []
        self.loss: Loss | None = None  # If it was lost, and that counted against its tasks.
        self.predecessor: Slave | None = None
        self.since = now
        self.report_line = 0
        self.done = 0

    @property
    def last_ticket(self) -> int:
        return self.last_offer.ticket if self.last_offer else 0

    @property
    def stints(self) -> list[Stint]:
        return list(dict.fromkeys(ticket.stint for ticket in self.tickets.values()))

    @property
    def held(self) -> int:
        return sum(stint.open for stint in self.stints)

    @property
    def free(self) -> Resources:
        free = self.profile.capacity
        for stint in self.stints:
            free = free.less(stint.job.spec.options.demand, stint.lanes)
        return free

    def serves(self, job: JobState) -> bool:
        """The slave inside a `run` is there for that command's job alone."""
        return not self.leaving and self.profile.only_for in ("", *job.feeds, *job.followers)

    def could_run(self, job: JobState) -> bool:
        options, profile = job.spec.options, self.profile
        return (
            profile.capacity.fits(options.demand) > 0
            and all(tag in profile.tags for tag in options.needs)
            and self.serves(job)
        )


class Feed:
    """How far the master has answered one client."""

    def __init__(self) -> None:
        self.serial = 0
        self.end = 0
        self.job: int | None = None
        self.refusal = ""
        self.closed: records.FeedClosed | None = None
        self.closings = 0
