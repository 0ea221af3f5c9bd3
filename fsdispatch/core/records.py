"""The ledger's records. Replaying them through `State.apply` rebuilds all that a master knew."""

from typing import Literal

from msgspec import Struct, field

from fsdispatch.core.messages import (
    Control,
    Effect,
    Failure,
    Hold,
    Link,
    Profile,
    Role,
    Running,
    SpaceRequest,
)
from fsdispatch.core.ranges import Numbers, Ranges
from fsdispatch.core.spec import JobSpec, Location


class Record(Struct, kw_only=True, omit_defaults=True, tag_field="event"):
    """Each kind states the tag that it is stored under, so its class can be renamed freely."""

    seq: int = -1
    time: float = 0.0  # This is the master's wall clock, which is never compared with another's.
    grouped: bool = False  # It is committed together with the record before it.


class TermBegan(Record, kw_only=True, tag="term_began"):
    term: int
    host: str
    role: Role
    follows: tuple[int, int] | None  # It gives the segment before this one, and where that ends.
    carries: int = 0  # This many records were copied from the segments that this one replaces.
    last_job: int = 0
    format: int = 1  # The records of this term have this format.


class TermEnded(Record, kw_only=True, tag="term_ended"):
    finished: bool  # Its work was done, so a standby has nothing to take over.


class Noted(Record, kw_only=True, tag="noted"):
    kind: Literal["warning", "damage", "low_space", "space_freed", "compacted"]
    text: str


class FromFeed(Record, kw_only=True):
    """The answer to a feed's request number `serial`, which ends at offset `end`."""

    feed: str = ""
    serial: int = 0
    end: int = 0


class JobOpened(FromFeed, kw_only=True, tag="job_opened"):
    job: int
    token: str  # It names the job's files. Unlike its number, it is never used twice.
    spec: JobSpec
    after: list[int] = []
    outdated: Ranges = []  # These tasks run again once they are listed.


class TasksListed(FromFeed, kw_only=True, tag="tasks_listed"):
    job: int
    at: Location
    tasks: Numbers  # It has a task for each input, in order. Unknown numbers are new tasks.
    rerun: Numbers = []  # The results of these known tasks are out of date.
    links: list[Link] = []
    behind: list[int] = []  # These earlier jobs are at work beside some of the same files.


class ListingClosed(FromFeed, kw_only=True, tag="listing_closed"):
    job: int


class Controlled(FromFeed, kw_only=True, tag="controlled"):
    job: int
    control: Control


class PromiseHeld(FromFeed, kw_only=True, tag="promise_held"):
    job: int
    hold: Hold


class SpaceUsed(FromFeed, kw_only=True, tag="space_used"):
    request: SpaceRequest


class Answered(FromFeed, kw_only=True, tag="answered"):
    """A request that changed nothing."""

    refusal: str = ""


class FeedClosed(Record, kw_only=True, tag="feed_closed"):
    feed: str
    serial: int  # Its last request had this serial.
    abandoned: bool = False


class SlaveJoined(Record, kw_only=True, tag="slave_joined"):
    slave: str
    profile: Profile


class SlaveLeaving(Record, kw_only=True, tag="slave_leaving"):
    slave: str


class SlaveGone(Record, kw_only=True, tag="slave_gone"):
    slave: str
    lost: str = ""  # It gives the reason, if the slave did not say goodbye.
    claimed: int = 0  # Tasks of tickets up to this number may have taken it down.
    running: list[Running] = []  # Its last heartbeat named these.
    lived_seconds: float = 0.0  # It is judged by the count of the slave's heartbeats.


class Allocated(Record, kw_only=True, tag="allocated"):
    slave: str
    ticket: int
    job: int = 0  # It is zero if the ticket holds only orders.
    tasks: Ranges = []
    at_once: int = field(default=0, name="lanes")  # This many of the group's tasks may run at once.
    refill_at: int = 0
    stop: list[tuple[int, Ranges]] = []
    recall: list[int] = []


class FromReport(Record, kw_only=True):
    job: int
    slave: str
    ticket: int
    line: int  # A new master reads on from this offset in the report.


class Completed(FromReport, kw_only=True, tag="completed"):
    at: Location
    seconds: float
    cpu_seconds: float = 0.0
    max_rss_mb: int = 0
    done: Ranges = []
    failed: list[Failure] = []
    retried: list[Failure] = []
    effects: list[Effect] = []
    children: Location | None = None
    first_child: int = 0


class HandedBack(FromReport, kw_only=True, tag="handed_back"):
    tasks: Ranges
    started: bool = False
    unable: str = ""
    outlasted_seconds: float = 0.0  # They had run this long when the wall time ended.


class Emitted(FromReport, kw_only=True, tag="emitted"):
    task: int
    at: Location
    skip: int  # An earlier attempt has already emitted this many of the frame's entries.
    count: int


class GivenUp(Record, kw_only=True, tag="given_up"):
    """These tasks fail, because no slave can start them or because they kill their slaves."""

    job: int
    tasks: Ranges
    kill_slaves: bool = False


class Published(Record, kw_only=True, tag="published"):
    job: int
    tasks: Ranges


AnyRecord = (
    TermBegan
    | TermEnded
    | Noted
    | JobOpened
    | TasksListed
    | ListingClosed
    | Controlled
    | PromiseHeld
    | SpaceUsed
    | Answered
    | FeedClosed
    | SlaveJoined
    | SlaveLeaving
    | SlaveGone
    | Allocated
    | Completed
    | HandedBack
    | Emitted
    | GivenUp
    | Published
)
