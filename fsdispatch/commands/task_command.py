"""The input of a graph's task, which carries its own command.

It is stored as the task's name, a zero byte, and then MessagePack.
"""

import os

from msgspec import Struct, msgpack

from fsdispatch.core.messages import FIELD_SEPARATOR
from fsdispatch.core.spec import PortablePath


class TaskCommand(Struct, kw_only=True, omit_defaults=True):
    """One task's command. A field that is None takes its value from the job."""

    command: bytes | list[bytes]  # This is a shell line, or a program and its arguments.
    folder: PortablePath | None = None
    timeout_seconds: float | None = None
    # A workflow's task has its declared inputs and outputs here, as a `steps.tasks.StepTask`.
    step: bytes = b""

    def encode(self, name: str) -> bytes:
        return os.fsencode(name) + FIELD_SEPARATOR + msgpack.encode(self)

    @classmethod
    def decode(cls, raw: bytes) -> "TaskCommand":
        return msgpack.decode(raw.partition(FIELD_SEPARATOR)[2], type=cls)
