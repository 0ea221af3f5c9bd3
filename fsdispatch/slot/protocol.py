"""What a slave and its slots say to each other over their private pipes."""

from msgspec import Struct, field

from fsdispatch.core.messages import Effect, Emission, Load, Results, Value
from fsdispatch.core.spec import JobSpec


class Setup(Struct, kw_only=True):
    """A job as this machine sees it."""

    job: int
    token: str
    spec: JobSpec
    edition: str  # This changes when the job's programs may have, so that none is kept warm.
    slave: str
    cwd: str
    source: str  # The inputs came from this folder or file.
    farm: str
    key_file: str | None


# An item holds a task, its input, its number among the job's inputs (from 1), and what `Batch` has
# for it in `files` and as its stamp. Plain tuples are the quickest to pickle.
Item = tuple[int, bytes, int, str, str]


class Chunk(Struct, kw_only=True):
    """Tasks for one slot to run in order."""

    setup: Setup
    ticket: int
    slot: int  # This is the slot's number within the slave, from 1.
    items: list[Item]
    earlier: dict[int, int] = {}
    restarts: dict[int, int] = {}
    values: dict[int, dict[str, Value]] = {}
    gpus: tuple[str, ...] = ()
    offered_mb: int = 0  # The slave offers this much memory to all its tasks together.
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
    children: list[bytes] = []  # These are inputs, at the positions that `effects` name.
    refused: list[tuple[int, str]] = []  # These tasks cannot start here, for these reasons.
    unstarted: list[int] = []
    held: dict[int, float] = {}  # These tasks took so many seconds, and await their proof.
    output: list[tuple[int, str, bytes]] = []  # Each is a task, "out" or "err", and some bytes.
    emitted: list[tuple[int, Emission]] = []
    running: int | None = None
    running_seconds: float = 0.0
    progress: str = ""
    idle: bool = False  # The chunk is over. A task that no update accounted for was killed.
    stopped: bool = False  # The chunk is over because the slave has asked for its tasks to stop.
    has_checkpoint: bool = False  # The task that was stopped has saved some state.
    # If true, the slot would take more lines before its held results are collected. If no chunk
    # then comes soon, it says otherwise in an update of its own.
    waits: bool | None = None
