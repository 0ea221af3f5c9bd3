"""What clients, slaves and the master write for each other, apart from the ledger."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from fsdispatch.core.origin import Origin
from fsdispatch.core.ranges import Numbers, Ranges
from fsdispatch.core.spec import Code, JobSpec, Location, Resources
from fsdispatch.system.process_id import ProcessId

FIELD_SEPARATOR = b"\0"


class Message(Struct, omit_defaults=True):
    pass


class Link(Message, gc=False):
    """What the master must know of one task of a graph or one Python call.

    A field that is None takes its value from the job's options.
    """

    position: int  # This is the task's place in its batch.
    promise: str = ""  # It names the task's result. A client's tasks are also named by place.
    needs: list[str] = []  # These are the promises of its prerequisites.
    senders: list[str] = []  # It may deliver these promises.
    demand: Resources | None = None
    tags: tuple[str, ...] | None = None
    retries: int | None = None
    timeout_seconds: float | None = None  # With 0 there is no limit.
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
    outdated: dict[int, Ranges] = {}  # By job, these tasks run again if that job is resumed.
    job: int = 0  # It lists this job's inputs anew, unless that job has started meanwhile.


class Batch(Request, tag="batch"):
    """Inputs. The other lists are empty or have one entry per input."""

    inputs: list[bytes]
    first: int = 0  # This many inputs came before.
    # A task's stamp is `version` and its entry in `stamps`. In a farm with a key, it starts with a
    # line for each file that the slave must check. The rest is what the command takes from the
    # input's place: its number, and its table's columns.
    version: str = ""
    stamps: list[str] = []
    files: list[str] = []  # These are the digests of scripts, as they are now.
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
    "start",
    "decline",
]


class Control(Request, tag="control"):
    verb: Verb
    job: int | None = None  # None is the feed's own job.
    tasks: Ranges | None = None  # None is every task that the verb applies to.
    calls: Ranges | None = None  # It names tasks by their place in this feed.
    code: Code | None = None
    reason: str = ""  # It says why a job's start was declined.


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
    owner: str | AttemptId | None = None  # The take belongs to this owner's transaction.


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
    tasks: Numbers


class Value(Struct, frozen=True, array_like=True, gc=False):
    """Where a promise's value is: what a task returned, or what it delivered."""

    at: Location
    task: int
    delivered: str = ""


class Work(Message, kw_only=True):
    job: int
    token: str
    edition: str  # It changes when the job is submitted again or retried, often after an edit.
    spec: JobSpec  # Its options are those of the tasks' group.
    group: int = 0
    tasks: Ranges
    inputs: list[Inputs]
    at_once: int = field(name="lanes")  # This many of the group's tasks may run at once.
    refill_at: int  # The slave says `ready` when no more than this many are unfinished.
    earlier: dict[int, int] = {}  # It counts each task's earlier attempts, if there were any.
    restarts: dict[int, int] = {}  # These counts, where not 0, name the tasks' checkpoints.
    values: dict[int, dict[str, Value]] = {}  # It has the promises that each task needs.
    fails_left: int = 0
    unattended: bool = False  # No client is left whose last write may still be on its way.
    load: Load = Load()


class Ticket(Message, kw_only=True):
    number: int
    nonce: str  # Only the incarnation with this nonce may run it.
    work: Work | None = None
    stop: list[tuple[int, Ranges]] = []  # These tasks of earlier tickets must be killed.
    recall: list[int] = []  # The unstarted tasks of these jobs are wanted back.


class Role(StrEnum):
    """What a master does in its term. The values are stored in farms, so they never change."""

    DEDICATED = "master"  # It serves every job, as `fsdispatch master` does.
    EMBEDDED = "guest"  # It lives in a command such as `run`, and revives no interrupted command.
    LEDGER_ONLY = "clerk"  # It enters requests in the ledger, and hands out no work.


class MasterBeat(Message):
    beat: int
    process: ProcessId
    role: Role
    lease_seconds: float
    load: Load = Load()
    format: int = 1  # This is the format in which it writes the ledger.


# ---- From a slave


class Profile(Message, kw_only=True):
    """What one incarnation of a slave is and has."""

    process: ProcessId
    nonce: str
    capacity: Resources
    tags: tuple[str, ...] = ()
    origin: str = ""  # This batch job or SSH launch started it.
    only_for: str = ""  # If this names a feed, it serves that client's job alone.
    format: int = 1  # Its fsdispatch knows farms up to this format.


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
    seconds_left: float | None = None  # Its wall time ends after this long.
    resting: str = ""  # It takes no work for now, for this reason.
    leaving: bool = False
    gone: bool = False


class Failure(Message, gc=False):
    task: int
    exit_code: int | None
    reason: str
    # If it was stopped for lack of memory, a report has what it used, and the ledger what it books
    # for its next attempt.
    memory_mb: int = 0


class Effect(Message, gc=False):
    """What a Python call or a graph's task created. It counts only if that attempt is accepted."""

    task: int
    children: list[Link] = []
    promises: list[str] = []
    delivers: list[str] = []
    forward: str = ""  # Its own promise now stands for this one.
    puts: list[tuple[str, Fields]] = []


class Finished(Message, kw_only=True):
    ticket: int
    tasks: Ranges
    at: Location
    seconds: float
    cpu_seconds: float = 0.0  # This is the sum over its tasks.
    max_rss_mb: int = 0  # This is the peak of the largest task.
    failures: list[Failure] = []
    effects: list[Effect] = []
    children: Location | None = None


class Returned(Message):
    ticket: int
    tasks: Ranges
    started: bool = False
    unable: str = ""  # The slave cannot start them, for this reason.
    outlasted_seconds: float = 0.0  # The task had run this long when the wall time ended.


class Posted(Message):
    ticket: int
    task: int
    first: int  # This attempt had emitted this many before.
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
    hungry: list[int] = []  # These jobs' filters have answered all their lines, and want more.


# ---- In a pack


class Detail(Message, gc=False):
    """What only some results have."""

    exit_code: int | None = 0
    reason: str = ""  # It is empty unless the task failed.
    stderr: bytes = b""
    seen: str = ""  # In format 1, this stamped the task's script or input files.
    # It has the checksum of "out" or "err", if that stream went to a file of its own.
    output_files: dict[str, str] = field(default_factory=dict, name="spilled")
    delivered: dict[str, bytes] = {}
    outgrown_mb: int = 0  # It used this much when it was stopped for lack of memory.
    kept: str = ""  # It names the processes that a Python call started and its worker keeps.


class Usage(Struct, array_like=True, gc=False):
    """What all the processes of an attempt used. None is an amount that could not be measured."""

    cpu_seconds: float | None = None
    max_rss_mb: float | None = None


class Results(Message):
    """Ended attempts, a column per fact, so that a short task costs no object."""

    tasks: list[int] = []
    seconds: list[float] = []
    stdout: list[bytes] = []
    values: list[bytes] = []  # In a job with promises, each task returned or raised these.
    details: dict[int, Detail] = {}
    usage: dict[int, Usage] = {}
    origins: list[Origin] = []
    scripts: dict[str, bytes] = {}  # It has the text of small scripts, by digest.

    def extend(self, more: "Results") -> None:
        self.tasks += more.tasks
        self.seconds += more.seconds
        self.stdout += more.stdout
        self.values += more.values
        self.details.update(more.details)
        self.usage.update(more.usage)
        self.origins += more.origins
        self.scripts.update(more.scripts)


class Emission(Message):
    """An intermediate result."""

    text: str
    pickled: bytes = b""
