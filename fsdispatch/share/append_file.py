"""Append-only files with one writer: feeds, reports, packs and ledger segments."""

import errno
from collections.abc import Iterator
from typing import Any, NamedTuple

from fsdispatch.core.spec import Location
from fsdispatch.share.disk import Writer
from fsdispatch.share.farm import FarmFolder

READ_BYTES = 1 << 20


class AppendFile:
    """Appends wait in memory until a flush succeeds, so a full or absent share loses nothing."""

    def __init__(self, farm: FarmFolder, name: str, writer: Writer) -> None:
        self.name = name
        self.size = 0  # With what is not flushed yet.
        self.flushed = 0
        self._farm = farm
        self._writer = writer
        self._pending: list[bytes] = []
        farm.signalled.add(name)

    def add_line(self, message: object) -> None:
        self.add_bytes(self._farm.checksum.line(self.name, self.size, message))

    def add_frame(self, payload: bytes) -> Location:
        offset = self.size
        self.add_bytes(self._farm.checksum.frame(self.name, offset, payload))
        return Location(self.name, offset, self.size - offset)

    def add_bytes(self, data: bytes) -> None:
        self._pending.append(data)
        self.size += len(data)

    def flush(self, *, durable: bool = True) -> None:
        """Write what is pending. Without `durable`, sync only as other machines need to see it."""
        if self._pending:
            sync = durable or not self._farm.disk.local
            self._writer.write(self.flushed, b"".join(self._pending), sync=sync)
            self._pending.clear()
            self.flushed = self.size
            self._farm.changed(self.name)

    def close(self) -> None:
        self._farm.signalled.discard(self.name)
        self._writer.close()


class Entry(NamedTuple):
    offset: int
    end: int
    content: Any  # None for a line that is not sound.


def read_pieces(farm: FarmFolder, path: str, offset: int = 0) -> Iterator[bytes]:
    while data := farm.disk.read(path, offset, READ_BYTES):
        offset += len(data)
        yield data


def read_lines(
    farm: FarmFolder, name: str, offset: int, kind: Any, end: int | None = None
) -> Iterator[Entry]:
    """Yield each line from `offset` on. A last line with no newline is still being written."""
    path, open_line = farm.path(name), farm.checksum.open_line
    tail = b""
    while True:
        start = offset + len(tail)
        size = READ_BYTES if end is None else min(READ_BYTES, end - start)
        data = farm.disk.read(path, start, size) if size > 0 else b""
        *lines, tail = (tail + data).split(b"\n")
        for line in lines:
            yield Entry(offset, offset + len(line) + 1, open_line(name, offset, line, kind))
            offset += len(line) + 1
        if len(data) < READ_BYTES:
            return


def read_frames(farm: FarmFolder, name: str, offset: int, about: int) -> list[Entry]:
    """Return about this many bytes of the sound frames from `offset` on."""
    path, checksum = farm.path(name), farm.checksum
    data, start = farm.disk.read(path, offset, about), 0
    entries: list[Entry] = []
    while size := checksum.frame_size(data[start : start + checksum.header_size]):
        frame = data[start : start + size]
        if len(frame) < size and not entries and len(data) == about:
            frame = farm.disk.read(path, offset, size)
        payload = checksum.open_frame(name, offset + start, frame)
        if payload is None:
            break
        entries.append(Entry(offset + start, offset + start + size, payload))
        start += size
    return entries


def read_frame(farm: FarmFolder, at: Location, path: str | None = None) -> bytes:
    """Read a frame that a record names. One that is missing or unsound is damage."""
    path = path or farm.path(at.file)
    payload = farm.checksum.open_frame(at.file, at.offset, farm.disk.read(path, at.offset, at.size))
    if payload is None:
        raise OSError(errno.EBADMSG, f"Damaged or altered at byte {at.offset}", path)
    return payload
