"""The input of a graph's task, which carries its own command.

It is stored as the task's name, a zero byte, and then MessagePack.
"""

import os

from msgspec import Struct, msgpack, structs

from fsdispatch.core.messages import FIELD_SEPARATOR
from fsdispatch.core.spec import PortablePath, SetupLine


class TaskCommand(Struct, kw_only=True, omit_defaults=True):
    """One task's command. A field that is None takes its value from the job."""

    command: bytes | list[bytes]  # This is a shell line, or a program and its arguments.
    folder: PortablePath | None = None
    timeout_seconds: float | None = None
    setup: SetupLine | None = None  # `commands.programs.setup_line` makes one.
    # A workflow's task has its declared inputs and outputs here, as a `steps.tasks.StepTask`.
    step: bytes = b""

    def encode(self, name: str) -> bytes:
        # The folder goes apart as bytes, because MessagePack's text must be UTF-8.
        paths = structs.astuple(self.folder) if self.folder else ()
        folder = [os.fsencode(path) for path in paths if path is not None]
        stored = structs.replace(self, folder=None), folder
        return os.fsencode(name) + FIELD_SEPARATOR + msgpack.encode(stored)

    @staticmethod
    def decode(raw: bytes) -> "TaskCommand":
        stored = raw.partition(FIELD_SEPARATOR)[2]
        task, folder = msgpack.decode(stored, type=tuple[TaskCommand, list[bytes]])
        task.folder = PortablePath(*map(os.fsdecode, folder)) if folder else None
        return task
