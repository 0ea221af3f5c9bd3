"""A slot and its Python worker exchange these messages.

The worker goes through a chunk by itself and appends each result to a buffer, which is a file that
both have mapped. That costs no system call, and survives a crash: the first call without a result
is the one that crashed. The buffer also holds a stop flag, which the worker checks between calls.
"""

import mmap
import struct

from msgspec import Struct

from fsdispatch.core.messages import Effect
from fsdispatch.slot.protocol import Chunk

RESULT_BUFFER_BYTES = 1 << 20
STOP_FLAG, USED = 0, 1  # These index the buffer's first two 64-bit words.
FIRST_RESULT = 16
# It holds a call's seconds, its CPU seconds or else 0, whether a `CallResult` follows or only a
# value, and that pickle's size.
RESULT_HEADER = struct.Struct("<dd?I")


class CallResult(Struct):
    """This is the result of a call that did more than return a value."""

    value: bytes
    reason: str = ""  # It is empty unless the call raised.
    effect: Effect | None = None
    children: list[bytes] = []
    delivered: dict[str, bytes] = {}
    has_checkpoint: bool = False  # It succeeded, and had asked for its checkpoint's folder.


class RunRequest(Struct):
    """Run a chunk from `start` on, until it ends, the stop flag is set, or a call has output."""

    start: int
    chunk: Chunk | None  # It is None if the worker has it already.


class RunReply(Struct):
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    last: CallResult | None = None  # This call printed, posted, or did not fit in the buffer.
    refusal: str = ""
    # If that call started processes, these are the worker's own id and the ones that it keeps.
    kept: tuple[int, set[int]] | None = None
    is_spent: bool = False  # The worker has run as many calls as it may.


def open_result_buffer(path: str) -> mmap.mmap:
    with open(path, "a+b") as file:
        if not file.tell():
            # Real blocks are written, because a full disk would otherwise raise SIGBUS later.
            file.write(bytes(RESULT_BUFFER_BYTES))
            file.flush()
        return mmap.mmap(file.fileno(), RESULT_BUFFER_BYTES)
