"""What a slave and its slots say to each other over their private pipes."""

from msgspec import Struct, field

from fsdispatch.core.messages import Effect, Emission, Load, Results, Value
from fsdispatch.core.spec import JobSpec


class Setup(Struct, kw_only=True):
    """A job as this machine sees it."""

    job: int
    token: str
    spec: JobSpec
    edition: str  # Changes when the job's programs may have, so that none is kept warm.
    slave: str
    cwd: str
    source: str  # The folder or file that the inputs came from.
    farm: str
    key_file: str | None


# A task, its input, its place among the job's inputs (from 1), and the stamps that its input
# files and its programs had when it was submitted. Plain tuples are the quickest to pickle.
Item = tuple[int, bytes, int, str, str]


class Chunk(Struct, kw_only=True):
    """Tasks for one slot to run in order."""

    setup: Setup
    ticket: int
    slot: int  # Its number within the slave, from 1.
    items: list[Item]
    earlier: dict[int, int] = {}
    values: dict[int, dict[str, Value]] = {}
    gpus: tuple[str, ...] = ()
    load: Load = Load()
    holds: bool = False  # The slave still wants some result that this slot holds.
    collects: bool = False  # These tasks were reported as held, and their results are now wanted.


class Stop(Struct):
    """Give back what has not started, and kill the running task if it is one of these."""

    tasks: set[int]


class Update(Struct):
    """What has happened to a chunk since the last update."""

    results: Results = field(default_factory=Results)
    effects: list[Effect] = []
    children: list[bytes] = []  # Inputs, at the positions that `effects` name.
    refused: list[tuple[int, str]] = []  # Tasks that cannot start here, and why.
    unstarted: list[int] = []
    held: dict[int, float] = {}  # Tasks whose results are not yet proven, with their seconds.
    output: list[tuple[int, str, bytes]] = []  # Task, "out" or "err", and bytes to spill.
    emitted: list[tuple[int, Emission]] = []
    running: int | None = None
    running_seconds: float = 0.0
    progress: str = ""
    idle: bool = False  # The chunk is over. A task that no update accounted for was killed.
    # Whether the slot would take more lines before its held results are collected. If it says so
    # as its chunk ends, and no chunk comes soon, it says otherwise in an update of its own.
    waits: bool | None = None
