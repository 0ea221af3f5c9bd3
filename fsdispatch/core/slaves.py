"""What the ledger says of each slave."""

from collections.abc import Iterator

from fsdispatch.core import records
from fsdispatch.core.groups import Group
from fsdispatch.core.job import Booking, JobState, OpenTicket
from fsdispatch.core.losses import Loss
from fsdispatch.core.messages import Profile
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spec import Resources


def slave_id(key: str) -> str:
    """The id in a key. The key `02.3` names the third incarnation of slave `02`."""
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
        self.loss: Loss | None = None  # It is set if the slave's loss counted against its tasks.
        self.predecessor: Slave | None = None
        self.since = now
        self.report_line = 0
        self.done = 0

    @property
    def last_ticket(self) -> int:
        return self.last_offer.ticket if self.last_offer else 0

    @property
    def bookings(self) -> list[Booking]:
        return list(dict.fromkeys(ticket.booking for ticket in self.tickets.values()))

    @property
    def held(self) -> int:
        return sum(booking.open for booking in self.bookings)

    @property
    def free(self) -> Resources:
        free = self.profile.capacity
        for booking in self.bookings:
            free = free.less(booking.group.options.demand, booking.running)
        return free

    def serves(self, job: JobState) -> bool:
        """Say whether it takes the job. The slave inside a `run` serves that command alone."""
        return not self.leaving and self.profile.only_for in ("", *job.feeds, *job.followers)

    def could_run(self, job: JobState, group: Group) -> bool:
        options, profile = group.options, self.profile
        return (
            profile.capacity.fits(options.demand) > 0
            and all(tag in profile.tags for tag in options.needs)
            and self.serves(job)
        )

    def due_groups(self, job: JobState, room: Resources | None = None) -> Iterator[Group]:
        """The job's groups with tasks that this slave could run, in `room` or when it is empty."""
        capacity, tags = self.profile.capacity, self.profile.tags
        return (
            job.groups.due_within(room or capacity, capacity, tags)
            if self.serves(job)
            else iter(())
        )
