"""The files of slaves' incarnations: heartbeats, reports and tickets."""

import re
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from fsdispatch.core.messages import Report, SlaveBeat, Ticket
from fsdispatch.share.append_file import AppendFile, Entry, read_lines
from fsdispatch.share.farm import SLAVE_ID, FarmFolder
from fsdispatch.share.flags import HeartbeatFile, read_heartbeat
from fsdispatch.system.host import Host

BEAT_SECONDS = 1.0
TICKET = re.compile(r"\d{6,}\.(?P<incarnation>\d+)\.\d+\.\d+-[\w.-]+")
_KEY = re.compile(rf"({SLAVE_ID.pattern})\.([1-9]\d{{0,8}})")


class Incarnation(NamedTuple):
    id: str
    number: int

    @property
    def key(self) -> str:
        return f"{self.id}.{self.number}"

    @property
    def successor(self) -> "Incarnation":
        return Incarnation(self.id, self.number + 1)

    @classmethod
    def of(cls, key: str) -> "Incarnation":
        slave_id, _, number = key.rpartition(".")
        return cls(slave_id, int(number))


def incarnations(farm: FarmFolder) -> list[Incarnation]:
    """List the incarnations that have a folder, with the oldest of each id first."""
    found = [Incarnation.of(name) for name in farm.list("slaves") if _KEY.fullmatch(name)]
    return sorted(found, key=lambda each: each.number)


def newest_incarnations(farm: FarmFolder) -> dict[str, Incarnation]:
    """Map each id to its newest incarnation. Ids are in lower case, since SMB ignores case."""
    return {each.id.lower(): each for each in incarnations(farm)}


def has_successor(farm: FarmFolder, who: Incarnation) -> bool:
    """Say whether a newer incarnation has begun. On NFS the answer may be a minute late."""
    return farm.disk.exists(farm.path(f"slaves/{who.successor.key}"))


def read_beat(farm: FarmFolder, key: str) -> SlaveBeat | None:
    beat: SlaveBeat | None = read_heartbeat(farm, f"slaves/{key}/heartbeat", SlaveBeat)
    return beat


def read_first_beat(farm: FarmFolder, key: str) -> SlaveBeat | None:
    """The heartbeat of an incarnation that may not have written one yet."""
    try:
        return read_beat(farm, key) if "heartbeat" in farm.list(f"slaves/{key}") else None
    except FileNotFoundError:
        farm.require_mounted()
        return None


def has_ended(host: Host, beat: SlaveBeat | None) -> bool:
    """Say whether a slave has certainly ended. One that is only silent may yet come back."""
    return beat is not None and (beat.gone or host.is_proven_dead(beat.profile.process))


def report_name(key: str) -> str:
    return f"slaves/{key}/report.jsonl"


def read_reports(farm: FarmFolder, key: str, offset: int) -> tuple[list[Entry], bool]:
    """The sound lines from `offset` on, and whether one that is not sound follows them."""
    entries = list(read_lines(farm, report_name(key), offset, Report))
    sound = list(takewhile(lambda entry: entry.content, entries))
    return sound, len(sound) < len(entries)


def begin_incarnation(farm: FarmFolder, who: Incarnation) -> None:
    """Take an incarnation's number. All slaves but one that try it get FileExistsError."""
    farm.restore_folders()
    farm.ensure_folder(f"tickets/{who.id}")
    farm.disk.make_folder(farm.path(f"slaves/{who.key}"), farm.folder_mode)
    if newest_incarnations(farm).get(who.id.lower(), who).number > who.number:
        raise FileExistsError(who.key)  # It has been used, and `clean` has removed its folder.


def open_report(farm: FarmFolder, who: Incarnation) -> AppendFile:
    name = report_name(who.key)
    return AppendFile(farm, name, farm.open(name, "keep"))


def open_heartbeat(farm: FarmFolder, who: Incarnation) -> HeartbeatFile:
    return HeartbeatFile(farm, f"slaves/{who.key}/heartbeat")


def ticket_name(who: Incarnation, number: int, edition: str, label: str) -> str:
    """Return a name never used before, because SMB refuses one that was just read elsewhere."""
    safe_label = re.sub(r"[^A-Za-z0-9._-]+", "_", label)[:48].strip("._")
    return f"tickets/{who.id}/{number:06}.{who.number}.{edition}-{safe_label or 'task'}"


def write_ticket(farm: FarmFolder, name: str, ticket: Ticket) -> None:
    content = farm.checksum.line(name, 0, ticket)
    farm.disk.put(farm.path(name), content, "new", farm.file_mode, sync=not farm.disk.local)


def claim_ticket(farm: FarmFolder, who: Incarnation, name: str) -> Ticket | None:
    """Rename a ticket and then read it. Return None if it is missing or not sound."""
    folder, _, base = name.rpartition("/")
    if folder != f"tickets/{who.id}" or not TICKET.fullmatch(base):  # No key protects a flag.
        return None
    claimed = f"{name}.claimed"
    with suppress(OSError):  # It may have been done, now or on an earlier try: look.
        farm.disk.rename(farm.path(name), farm.path(claimed))
    try:
        line = b""
        while not line.endswith(b"\n") and (
            more := farm.disk.read(farm.path(claimed), len(line), 1 << 24)
        ):
            line += more
    except FileNotFoundError:
        farm.list(f"tickets/{who.id}")
        return None
    ticket: Ticket | None = farm.checksum.open_line(name, 0, line[:-1], Ticket)
    return ticket


def discard_ticket(farm: FarmFolder, name: str) -> None:
    with suppress(OSError):
        farm.disk.remove(farm.path(f"{name}.claimed"))
