"""Carries whole messages over a pair of pipes between two of our own processes."""

import os
import pickle
from typing import Any

from fsdispatch.system import processes

_LENGTH_BYTES = 8


class Channel:
    def __init__(self, reader: int, writer: int) -> None:
        self.reader = reader
        self.writer = writer
        self.unsent = bytearray()
        self._received = bytearray()

    def send(self, message: object) -> None:
        """Send what the pipe takes now. Raises BrokenPipeError if the other side has gone."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.unsent += len(payload).to_bytes(_LENGTH_BYTES, "little")
        self.unsent += payload
        self.send_more()

    def send_more(self) -> None:
        while self.unsent and (sent := processes.write_now(self.writer, self.unsent)):
            del self.unsent[:sent]

    def receive(self) -> list[Any]:
        """Return the messages that have arrived. Raises EOFError if the other side has gone."""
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
        """Wait for messages. The list is empty only if nothing at all arrived in time."""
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
