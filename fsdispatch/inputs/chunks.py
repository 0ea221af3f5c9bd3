"""Cuts a file or a stream into the chunks of `--pipe`. Each chunk holds whole records."""

import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import BinaryIO

from fsdispatch.commands.stamps import stat_stamp
from fsdispatch.errors import FarmError
from fsdispatch.inputs.lines import BATCH_LINES, is_stream, name_of, opened
from fsdispatch.share.append_file import AppendFile
from fsdispatch.share.chunks import chunk_input, stream_file
from fsdispatch.share.disk import reserved_bytes
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system import processes
from fsdispatch.system.files import widen_pipe
from fsdispatch.system.limits import reuse_large_buffers

DEFAULT_BLOCK_BYTES = 1 << 20
MAX_STREAM_CHUNK_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20
_WINDOW_BYTES = 1 << 12
_BATCH_BYTES = 1 << 25  # The chunks that are listed together hold about this much.
_BATCH_SECONDS = 0.05  # A slow stream's chunks wait this long to be listed together.


class Cutter:
    """Ends a chunk after `records` records, or else with the one that makes it `block` long."""

    def __init__(self, block: int, lines: int, records: int, *, null: bool) -> None:
        self.block = 1 if records else block
        self.lines = lines * (records or 1)  # The lines of a chunk are a multiple of this.
        self.end = b"\0" if null else b"\n"
        self._size = self._ends = 0  # The current chunk has this many bytes and line ends so far.

    def cuts(self, piece: bytes) -> Iterator[int]:
        """Take the input's next piece, and yield each position in it at which a chunk stops."""
        at = 0
        while at < len(piece):
            earliest = min(len(piece), at + max(0, self.block - 1 - self._size))
            if self.lines > 1:
                self._ends += piece.count(self.end, at, earliest)
            stop = self._end_of_record(piece, earliest)
            if stop is None:
                self._size += len(piece) - at
                return
            at, self._size, self._ends = stop, 0, 0
            yield stop

    def _end_of_record(self, piece: bytes, at: int) -> int | None:
        wanted = self.lines - self._ends % self.lines
        while wanted > 64 and at < len(piece):  # Counting is much quicker than finding each.
            if (found := piece.count(self.end, at, at + _WINDOW_BYTES)) >= wanted:
                break
            at, wanted, self._ends = at + _WINDOW_BYTES, wanted - found, self._ends + found
        for _ in range(wanted):
            if not (at := piece.find(self.end, at) + 1):
                return None
            self._ends += 1
        return at


class Chunks:
    def __init__(self, path: str, cutter: Cutter) -> None:
        if os.path.isdir(path):
            raise FarmError(
                f"--pipe cuts up a file or a stream, and {path} is a folder. Name one file."
            )
        self._path = path
        self._cutter = cutter
        self._store: tuple[FarmFolder, str] | None = None
        self.version = ""  # It tells a file from any later state of it. A stream has none.
        if not (is_stream(path) and (path == "-" or os.path.exists(path))):
            with opened(path) as file:
                status = os.fstat(file.fileno())
            self.version = f" {status.st_ctime_ns} {stat_stamp(status)}"

    def store_in(self, farm: FarmFolder, token: str) -> None:
        """Say where a stream's chunks go. Without this, as in a dry run, they are only counted."""
        self._store = None if self.version else (farm, token)

    def discard(self) -> None:
        if self._store:
            farm, token = self._store
            with suppress(OSError):  # `clean` removes it in any case.
                os.remove(farm.path(stream_file(token)))

    def batches(self) -> Iterator[list[bytes]]:
        batch: list[bytes] = []
        start = listed = 0
        with opened(self._path) as stream:
            for stop in self._file_stops(stream) if self.version else self._stream_stops(stream):
                if stop is not None and stop > start:
                    batch.append(chunk_input(start, stop))
                    start = stop
                is_full = len(batch) == BATCH_LINES or start - listed >= _BATCH_BYTES
                if batch and (is_full or stop is None):
                    yield batch
                    batch, listed = [], start
        if batch:
            yield batch

    def _file_stops(self, file: BinaryIO) -> Iterator[int]:
        cutter, size, at = self._cutter, os.fstat(file.fileno()).st_size, 0
        while cutter.lines == 1 and cutter.block > _WINDOW_BYTES and at < size:
            at = file.seek(at + cutter.block - 1)  # Only the bytes around each cut are read.
            while (piece := file.read(_WINDOW_BYTES)) and cutter.end not in piece:
                at += len(piece)
            at = min(size, at + piece.find(cutter.end) + 1) if piece else size
            yield at
        while at < size and (piece := file.read(min(_PIECE_BYTES, size - at))):
            yield from (at + stop for stop in cutter.cuts(piece))
            at += len(piece)
        yield at

    def _stream_stops(self, stream: BinaryIO) -> Iterator[int | None]:
        """Yield where each chunk stops once it is stored, and None when tasks should not wait."""
        with closing(_StoredStream(self._store)) as stored:
            at = 0
            for piece in _pieces(stream):
                if piece is None:
                    yield None
                    continue
                start, view = 0, memoryview(piece)
                for stop in self._cutter.cuts(piece):
                    stored.end_chunk(view[start:stop])
                    start = stop
                    yield at + stop
                stored.extend_chunk(view[start:], name_of(self._path))
                at += len(piece)
            stored.end_chunk(memoryview(b""))
            yield at


class _StoredStream:
    def __init__(self, place: tuple[FarmFolder, str] | None) -> None:
        self._place = place
        self._file: AppendFile | None = None
        self._parts: list[memoryview] = []
        self._size = 0

    def extend_chunk(self, part: memoryview, name: str) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > MAX_STREAM_CHUNK_BYTES:
            raise FarmError(
                f"A chunk of {name} is longer than {MAX_STREAM_CHUNK_BYTES >> 30} GiB, the limit "
                "for a stream. Ask for smaller chunks, or save it as a file."
            )

    def end_chunk(self, part: memoryview) -> None:
        chunk, self._parts, self._size = b"".join([*self._parts, part]), [], 0
        if not (chunk and self._place):
            return
        farm, token = self._place
        try:
            if self._file is None:
                farm.ensure_folder(f"jobs/{token}")
                name = stream_file(token)
                self._file = AppendFile(farm, name, farm.open(name, "keep"))
            free, total = farm.disk.space(farm.root)
            if free - len(chunk) < 2 * reserved_bytes(total):  # Other jobs must be able to go on.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._file.add_frame(chunk)
            self._file.flush(durable=False)
        except OSError as error:
            raise FarmError(
                f"Cannot store the stream in {farm.root}: {error.strerror}. Make room with "
                "`fsdispatch clean`, or name a file, which is read where it lies."
            ) from None

    def close(self) -> None:
        if self._file:
            self._file.close()


def _pieces(stream: BinaryIO) -> Iterator[bytes | None]:
    """Yield what arrives, and None now and then, also before waiting long for more."""
    fd, read = stream.fileno(), getattr(stream, "read1", stream.read)
    can_poll = sys.platform != "win32" or stat.S_ISFIFO(os.fstat(fd).st_mode)
    widen_pipe(fd)
    reuse_large_buffers()
    due = time.monotonic() + _BATCH_SECONDS
    while piece := read(_PIECE_BYTES):
        yield piece
        left = due - time.monotonic()
        if left <= 0 or (can_poll and not processes.wait_for([fd], left)):
            yield None
            due = time.monotonic() + _BATCH_SECONDS
