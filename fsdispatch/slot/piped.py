"""Runs the tasks of `--pipe`, each with its chunk on its standard input."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from fsdispatch.commands.shell import Invocation
from fsdispatch.commands.stamps import stat_stamp
from fsdispatch.errors import FarmError
from fsdispatch.share.chunks import chunk_span, stream_frame
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.locate import open_farm
from fsdispatch.share.packs import JobFiles
from fsdispatch.slot.chunk_run import ChunkRun
from fsdispatch.slot.commands import CommandRunner
from fsdispatch.slot.runner import EXIT_POLL_SECONDS
from fsdispatch.slot.spawn import CannotStart
from fsdispatch.system import processes
from fsdispatch.system.files import widen_pipe
from fsdispatch.system.limits import reuse_large_buffers

_PIECE_BYTES = 1 << 18


class PipeRunner(CommandRunner):
    def execute(self, run: ChunkRun, invocation: Invocation) -> int:
        _, raw, number, _, stamp = run.chunk.items[run.position]
        if self.setup.spec.path:
            self._check_file(stamp)
            pieces: Iterable[bytes] = self._file_pieces(*chunk_span(raw))
        else:
            pieces = [self._stream_chunk(raw, number)]
        self.stdin, writer = processes.make_pipe(reader_waits=True)
        feeder = _Feeder(writer, pieces)
        try:
            feeder.start()
            exit_code = super().execute(run, invocation)
        finally:
            os.close(self.stdin)  # This stops the feeder, if the task has not read everything.
        feeder.join(EXIT_POLL_SECONDS)
        while feeder.is_alive():  # The share may hang, and the task can still be stopped.
            run.wait((), EXIT_POLL_SECONDS)
        if self.setup.spec.path:
            self._check_file(stamp)
        if feeder.error:
            raise FarmError(f"its chunk could not be read: {feeder.error}")
        return exit_code

    @cached_property
    def _farm(self) -> FarmFolder:
        try:
            return open_farm(self.setup.farm, self.setup.key_file)
        except FarmError as error:
            raise CannotStart(str(error)) from None

    def _check_file(self, stamp: str) -> None:
        """A chunk's offsets hold only for the version of the file that was cut."""
        path = self.setup.source
        try:
            with open(path, "rb", buffering=0) as file:  # On a share, `stat` may be cached.
                now = stat_stamp(os.fstat(file.fileno()))
        except OSError as error:
            raise CannotStart(
                f"cannot read {path}: {error.strerror}. Keep it on the share, or pipe it in"
            ) from None
        if not stamp.endswith(f" {now}"):
            raise FarmError(f"{path} has changed since it was cut. Type the command again")

    def _file_pieces(self, offset: int, size: int) -> Iterator[bytes]:
        with open(self.setup.source, "rb", buffering=0) as file:
            file.seek(offset)
            while size:
                if not (piece := file.read(min(size, _PIECE_BYTES))):
                    raise OSError("the file ends too early")
                size -= len(piece)
                yield piece

    def _stream_chunk(self, raw: bytes, number: int) -> bytes:
        reuse_large_buffers()
        farm, token = self._farm, self.setup.token
        try:
            files = JobFiles(farm, token, self.setup.spec)
            return files.read_frame(stream_frame(farm, token, raw, number))
        except OSError as error:
            if farm.will_pass(error):
                raise
            raise FarmError(
                f"its chunk is no longer in the farm ({error.strerror}). Pipe the input in again"
            ) from None


class _Feeder(threading.Thread):
    """Writes to the task's pipe and closes it, while the slot takes the task's output."""

    def __init__(self, writer: int, pieces: Iterable[bytes]) -> None:
        super().__init__(daemon=True)
        self.error: Exception | None = None
        self._writer = writer
        self._pieces = pieces

    def run(self) -> None:
        widen_pipe(self._writer)
        try:
            for piece in self._pieces:
                if not self._write(memoryview(piece)):
                    break
        except Exception as error:  # The task has seen only a part, so it must not succeed.
            self.error = error
        finally:
            os.close(self._writer)

    def _write(self, data: memoryview) -> bool:
        """Return False if the task has stopped reading, which Windows reports as EINVAL."""
        with suppress(OSError):
            while data:
                data = data[os.write(self._writer, data) :]
        return not data
