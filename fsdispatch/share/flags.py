"""A slave's flag, and the heartbeats: small files rewritten in place by one padded write.

They are never truncated, replaced or deleted while in use. Over SMB a replaced file stays stale
for more than a minute, and a truncated one reads empty one time in eight.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple
from zlib import crc32

from fsdispatch.share.farm import FarmFolder

READY = "ready"
QUIT = "quit"
FLAG_BYTES = 200
_SECOND_LINE = re.compile(r"incarnation (\d{1,9}) turn (\d{1,12})( rejoin)? check ([0-9a-f]{8})")


class Flag(NamedTuple):
    says: str  # `ready`, `quit` or a ticket's path.
    incarnation: int | None = None  # None for a bare `quit` that a person wrote.
    turn: int = 0  # The last ticket claimed, or the one offered.
    rejoin: bool = False  # With `quit`: this incarnation is written off, but a new one may join.

    def tells_to_quit(self, incarnation: int) -> bool:
        return self.says == QUIT and self.incarnation in (None, incarnation)

    def encode(self) -> bytes:
        rejoin = " rejoin" if self.rejoin else ""
        text = f"{self.says}\nincarnation {self.incarnation} turn {self.turn}{rejoin}".encode()
        return (b"%b check %08x" % (text, crc32(text))).ljust(FLAG_BYTES - 1) + b"\n"


@lru_cache(1 << 12)  # Most looks find what the last one did.
def parse_flag(content: bytes) -> Flag | None:
    """Return the flag, or None if it is garbled or half written and must be read again."""
    first, _, rest = content.decode("utf-8-sig", "replace").partition("\n")
    if match := _SECOND_LINE.match(rest):
        flag = Flag(first, int(match[1]), int(match[2]), bool(match[3]))
        if flag.encode().rstrip() == content.rstrip():
            return flag
    # Windows PowerShell's `>` writes UTF-16, whose zero bytes are dropped here.
    return Flag(QUIT) if re.sub("[\0\ufffd]", "", first).strip().lower() == QUIT else None


def flag_name(slave_id: str) -> str:
    return f"flag{slave_id}.txt"


class FlagFile:
    def __init__(self, farm: FarmFolder, slave_id: str) -> None:
        self._farm = farm
        self.listener: Callable[[str], None] | None = None  # Our own writes do not wake this.
        self._name = flag_name(slave_id)
        self._writer = farm.open(self._name, "keep")

    def read(self) -> Flag | None:
        flag = self._read()
        # Any `quit` that is caught half written looks like a person's, which is final.
        return self._read() if flag == Flag(QUIT) else flag

    def _read(self) -> Flag | None:
        try:
            return parse_flag(self._farm.disk.read(self._writer.path, 0, FLAG_BYTES))
        except FileNotFoundError:  # Someone deleted it.
            old, self._writer = self._writer, self._farm.open(self._name, "keep")
            old.close()  # Closing it sooner would let NFSv4 delegate the flag to a reader.
            return None

    def write(self, flag: Flag) -> None:
        self._writer.write(0, flag.encode(), sync=not self._farm.disk.local)
        self._farm.changed(self._name, self.listener)

    def reopen(self) -> None:
        """Open the flag anew, because an editor replaces the file that it saves."""
        self._writer.close()

    def close(self) -> None:
        self._writer.close()


class HeartbeatFile:
    def __init__(self, farm: FarmFolder, name: str) -> None:
        self._farm = farm
        self._name = name
        self._writer = farm.open(name, "keep")
        self._size = 1024  # Taken at the start, so that it can still beat on a full share.

    def write(self, beat: object) -> None:
        line = self._farm.checksum.line(self._name, 0, beat)
        self._size = max(self._size, len(line))
        self._writer.write(0, line.ljust(self._size), sync=not self._farm.disk.local)

    def close(self) -> None:
        self._writer.close()


def read_heartbeat(farm: FarmFolder, name: str, kind: Any) -> Any:
    """Return a heartbeat, or None if it is garbled or missing from a mounted farm."""
    try:
        content = farm.disk.read(farm.path(name), 0, 1 << 20)
    except FileNotFoundError:
        farm.require_mounted()
        farm.list(name.rpartition("/")[0].partition("/")[0])
        return None
    return farm.checksum.open_line(name, 0, content.partition(b"\n")[0], kind)
