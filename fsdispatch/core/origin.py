"""What a result was made from. The slave records it, in one form for every kind of task."""

from msgspec import Struct


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    """One version of a file. Its times are in microseconds, where NFS and SMB clients agree."""

    size: int
    modified: int = 0
    changed: int = 0  # This is the time of the last change of any kind, which nobody can set.
    digest: str = ""  # Only programs and small files have one.
    is_code: bool = False  # Only its content matters. For data, a new time is a change too.

    def has_same_size_and_time(self, other: "Stamp") -> bool:
        return self.size == other.size and self.modified == other.modified


GONE = Stamp(-1)  # The file is not there.
UNSTEADY = Stamp(-2)  # The file changed while the task ran, so no version of it matches.

Stamps = dict[bytes, Stamp]


class Origin(Struct, omit_defaults=True, kw_only=True):
    """What some tasks used and made. A task may have a part in several of these.

    A relative path starts at the job's folder. Paths are bytes, since they need not be UTF-8.
    """

    tasks: list[int] = []
    started: float = 0.0  # Both times are on the clock of the machine that stores the files.
    ended: float = 0.0
    read: Stamps = {}
    # The command names these, or had them open for writing, and no read or change was seen.
    maybe_read: Stamps = {}
    written: Stamps = {}
    appended: list[bytes] = []  # The command appends to these with `>>`.
    patterns: list[bytes] = []  # A new file that matches one of these would have been read too.
    variables: dict[str, str] = {}  # Each has a salted digest, which is empty if it was not set.
    salt: str = ""
    # These words were programs on PATH. The path is empty for one that belongs to the system.
    programs: dict[bytes, bytes] = {}
    unwatched: list[bytes] = []  # Reads below these folders may have gone unseen.
    # The task names this file and read it, and it was then written once. No other was so edited.
    sole_edit: bytes = b""
