"""What clients, slaves and the master write for each other, apart from the ledger."""

from typing import Literal

from msgspec import Struct, field

from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spec import Code, JobSpec, Location, Resources
from fsdispatch.system.process_id import ProcessId

FIELD_SEPARATOR = b"\0"


class Message(Struct, omit_defaults=True):
    pass


class Link(Message, gc=False):
    """What the master must know of one task of a graph or one Python call.

    A field that is None takes its value from the job's options.
    """

    position: int  # In its batch.
    promise: str = ""  # Its own. A client's tasks are also named by their place in its feed.
    needs: list[str] = []  # The promises of its prerequisites.
    senders: list[str] = []  # Promises that it may deliver.
    demand: Resources | None = None
    tags: tuple[str, ...] | None = None
    retries: int | None = None
    is_internal: bool = False  # It serves other tasks, so users see it only if it fails by itself.


# A tuple's field is its type's name and its value as text. A template leaves either out.
Fields = list[tuple[str, str]]
Pattern = list[tuple[str | None, str | None]]


class AttemptId(Struct, frozen=True, array_like=True):
    job: int
    task: int
    slave: str
    ticket: int


# ---- From a client, in its feed


class Request(Message, tag_field="request"):
    """Each kind states the tag that it is stored under, so its class can be renamed freely."""


class Alive(Request, tag="alive"):
    """A feed's first frame, and its heartbeat."""

    process: ProcessId | None = None


class Submit(Request, tag="submit"):
    spec: JobSpec


class Batch(Request, tag="batch"):
    """Inputs. The other lists are empty or have one entry per input."""

    inputs: list[bytes]
    first: int = 0  # How many inputs came before.
    version: str = ""  # Stamp of the programs that every task runs.
    stamps: list[str] = []  # Of the programs that each task alone runs.
    files: list[str] = []  # Of the files that each task reads, as they are now.
    links: list[Link] = []

    def stamp(self, position: int) -> str:
        return self.version + (self.stamps[position] if self.stamps else "")


class Listed(Request, tag="listed"):
    """Every input has been sent, so the tasks of earlier runs that were not are dropped."""


Verb = Literal[
    "retry",
    "cancel",
    "pause",
    "resume",
    "interrupt",
    "abort",
    "attach",
    "forget",
    "upgrade",
    "republish",
]


class Control(Request, tag="control"):
    verb: Verb
    job: int | None = None  # None is the feed's own job.
    tasks: Ranges | None = None  # None is every task that the verb applies to.
    calls: Ranges | None = None  # Tasks by their place in this feed.
    code: Code | None = None


class Hold(Request, tag="hold"):
    """A client starts or stops keeping a promise open for more racers."""

    promise: str
    held: bool


class StopMaster(Request, tag="stopmaster"):
    term: int


class Put(Request, tag="put"):
    space: str
    tuples: list[Fields]
    transaction: str | None = None


class Seek(Request, tag="seek"):
    name: str
    space: str
    pattern: Pattern
    take: bool
    owner: str | AttemptId | None = None  # Whose transaction the take belongs to.


class Withdraw(Request, tag="withdraw"):
    name: str


class Settle(Request, tag="settle"):
    transaction: str
    commit: bool


class Goodbye(Request, tag="goodbye"):
    pass


SpaceRequest = Put | Seek | Withdraw | Settle
AnyRequest = Alive | Submit | Batch | Listed | Control | Hold | StopMaster | SpaceRequest | Goodbye


# ---- From the master


class Load(Struct, omit_defaults=True, frozen=True):
    """How busy a farm is."""

    waiting: int = 0
    running: int = 0
    slots: int = 0

    @property
    def idle(self) -> int:
        """Slots that no running or waiting task has a use for."""
        return max(0, self.slots - self.running - self.waiting)


class Inputs(Message, array_like=True, gc=False):
    """A stored batch, and the task that each of its inputs became (negative: none)."""

    at: Location
    tasks: Ranges


class Value(Struct, frozen=True, array_like=True, gc=False):
    """Where a promise's value is: what a task returned, or what it delivered."""

    at: Location
    task: int
    delivered: str = ""


class Work(Message, kw_only=True):
    job: int
    token: str
    edition: str  # The feed that last submitted the job.
    spec: JobSpec  # Its options are those of the tasks' group.
    group: int = 0
    tasks: Ranges
    inputs: list[Inputs]
    at_once: int = field(name="lanes")  # How many of the group's tasks may run at once.
    refill_at: int  # The slave says `ready` when no more than this many are unfinished.
    earlier: dict[int, int] = {}  # Attempts before this one, where there were any.
    values: dict[int, dict[str, Value]] = {}  # Of the promises that each task needs.
    fails_left: int = 0
    unattended: bool = False  # No client is left whose last write may still be on its way.
    load: Load = Load()


class Ticket(Message, kw_only=True):
    number: int
    nonce: str  # Of the one incarnation that may run it.
    work: Work | None = None
    stop: list[tuple[int, Ranges]] = []  # Tasks of earlier tickets to kill.
    recall: list[int] = []  # Jobs whose unstarted tasks are wanted back.


Role = Literal["master", "guest", "clerk"]


class MasterBeat(Message):
    beat: int
    process: ProcessId
    role: Role
    lease_seconds: float
    load: Load = Load()


# ---- From a slave


class Profile(Message, kw_only=True):
    """What one incarnation of a slave is and has."""

    process: ProcessId
    nonce: str
    capacity: Resources
    tags: tuple[str, ...] = ()
    origin: str = ""  # The batch job or SSH launch that started it.
    only_for: str = ""  # A feed, if it serves that client's job alone.
    format: int = 1  # The newest format of a farm that its fsdispatch knows.


class Running(Message):
    job: int
    task: int
    ticket: int
    seconds: float
    progress: str = ""


class SlaveBeat(Message):
    beat: int
    profile: Profile
    running: list[Running] = []
    trouble: str = ""
    seconds_left: float | None = None  # Until its wall time.
    resting: str = ""  # Why it takes no work for now.
    leaving: bool = False
    gone: bool = False


class Failure(Message, gc=False):
    task: int
    exit_code: int | None
    reason: str


class Effect(Message, gc=False):
    """What a Python call or a graph's task created. It counts only if that attempt is accepted."""

    task: int
    children: list[Link] = []
    promises: list[str] = []
    delivers: list[str] = []
    forward: str = ""  # The promise that it handed its own on to.
    puts: list[tuple[str, Fields]] = []


class Finished(Message, kw_only=True):
    ticket: int
    tasks: Ranges
    at: Location
    seconds: float
    failures: list[Failure] = []
    effects: list[Effect] = []
    children: Location | None = None


class Returned(Message):
    ticket: int
    tasks: Ranges
    started: bool = False
    unable: str = ""  # Why this slave cannot start them.
    outlasted_seconds: float = 0.0  # How long the task had run when the slave's wall time ended.


class Posted(Message):
    ticket: int
    task: int
    first: int  # How many this attempt emitted before.
    count: int
    at: Location


Presence = Literal["serving", "leaving", "left"]


class Report(Message):
    """One line of a slave's report. Reading a line twice changes nothing."""

    claimed: int
    presence: Presence = "serving"
    posted: list[Posted] = []
    finished: list[Finished] = []
    returned: list[Returned] = []
    hungry: list[int] = []  # Jobs whose filters have answered all their lines, and want more.


# ---- In a pack


class Detail(Message, gc=False):
    """What only some results have."""

    exit_code: int | None = 0
    reason: str = ""  # Why it failed.
    stderr: bytes = b""
    seen: str = ""  # Stamp of the files that it read.
    spilled: dict[str, str] = {}  # The check of "out" or "err", if it has a file of its own.
    delivered: dict[str, bytes] = {}


class Results(Message):
    """Ended attempts, a column per fact, so that a short task costs no object."""

    tasks: list[int] = []
    seconds: list[float] = []
    stdout: list[bytes] = []
    values: list[bytes] = []  # What each task returned or raised, if its job has promises.
    details: dict[int, Detail] = {}

    def extend(self, more: "Results") -> None:
        self.tasks += more.tasks
        self.seconds += more.seconds
        self.stdout += more.stdout
        self.values += more.values
        self.details.update(more.details)


class Emission(Message):
    """An intermediate result."""

    text: str
    pickled: bytes = b""
