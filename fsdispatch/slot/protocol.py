"""What a slave and its slots say to each other over their private pipes."""

import os
import pickle
from typing import Any

from msgspec import Struct, field

from fsdispatch.core.messages import Effect, Emission, Load, Results, Value
from fsdispatch.core.spec import JobSpec
from fsdispatch.system import processes

_LENGTH_BYTES = 8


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
    items: list[Item]
    earlier: dict[int, int] = {}
    values: dict[int, dict[str, Value]] = {}
    gpus: tuple[str, ...] = ()
    load: Load = Load()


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
    output: list[tuple[int, str, bytes]] = []  # Task, "out" or "err", and bytes to spill.
    emitted: list[tuple[int, Emission]] = []
    running: int | None = None
    running_seconds: float = 0.0
    progress: str = ""
    idle: bool = False  # The chunk is over. A task that no update accounted for was killed.


class Channel:
    """Whole messages over a pair of pipes between two of our own processes."""

    def __init__(self, reader: int, writer: int) -> None:
        self.reader = reader
        self.writer = writer
        self.unsent = bytearray()
        self._received = bytearray()

    def send(self, message: object) -> None:
        """Raises BrokenPipeError if the other side has gone."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.unsent += len(payload).to_bytes(_LENGTH_BYTES, "little")
        self.unsent += payload
        self.send_more()

    def send_more(self) -> None:
        while self.unsent and (sent := processes.write_now(self.writer, self.unsent)):
            del self.unsent[:sent]

    def receive(self) -> list[Any]:
        """The messages that have arrived. Raises EOFError if the other side has gone."""
        messages: list[Any] = []
        buffer = self._received
        while not messages and (data := processes.read_now(self.reader)) is not None:
            if not data:
                raise EOFError
            buffer += data
            while len(buffer) >= (
                end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES], "little")
            ):
                messages.append(pickle.loads(buffer[_LENGTH_BYTES:end]))
                del buffer[:end]
        return messages

    def await_messages(self, seconds: float | None = None) -> list[Any]:
        """Empty only if nothing at all arrived in that time."""
        while True:
            writer = self.writer if self.unsent else None
            if not processes.wait_for([self.reader], seconds, writer):
                if self.unsent or self._received:
                    continue
                return []
            self.send_more()
            if messages := self.receive():
                return messages

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)
