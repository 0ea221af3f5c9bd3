"""Runs Python calls in a warm worker process.

The worker goes through a chunk by itself and appends each result to a *slate*, a file that both
have mapped. That costs no system call, and survives a crash: the first call without a result is
the one that crashed. The slate also holds a brake, which the worker checks between calls.
"""

import mmap
import os
import pickle
import struct
import sys
import time

from msgspec import Struct

from fsdispatch.core.messages import Detail, Effect
from fsdispatch.slot.protocol import Chunk
from fsdispatch.slot.runner import Resident, Runner, allow_for_shutdown
from fsdispatch.slot.starting import CannotStart
from fsdispatch.slot.turn import Interrupted, Turn, describe_exit

WORKER_MODULE = "fsdispatch.api.worker"
SLATE_BYTES = 1 << 20
BRAKE, USED = 0, 1  # Indexes of the slate's first two 64-bit words.
FIRST_ENTRY = 16
ENTRY = struct.Struct("<d?I")  # Seconds, whether a pickled `Eventful` follows or a value, length.
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Eventful(Struct):
    """The result of a call that did more than return a value."""

    value: bytes
    reason: str = ""  # If it raised.
    effect: Effect | None = None
    children: list[bytes] = []
    delivered: dict[str, bytes] = {}


class Leg(Struct):
    """Run a chunk from `start` on, until it ends, the brake is on, or a call needs attention."""

    start: int
    chunk: Chunk | None  # None if the worker has it already.


class LegEnd(Struct):
    seconds: float = 0.0
    last: Eventful | None = None  # A call that printed, posted, or did not fit on the slate.
    refusal: str = ""


def open_slate(path: str) -> mmap.mmap:
    with open(path, "a+b") as file:
        if not file.tell():
            file.write(bytes(SLATE_BYTES))  # Real blocks: a full disk must not become SIGBUS.
            file.flush()
        return mmap.mmap(file.fileno(), SLATE_BYTES)


class CallRunner(Runner):
    _worker: Resident | None = None
    _slate: mmap.mmap | None = None
    _has_chunk: Chunk | None = None
    _read = FIRST_ENTRY

    def run(self, turn: Turn) -> None:
        self.setup = turn.setup
        if self.setup.spec.python != PYTHON:
            raise CannotStart(
                f"the call was made with Python {self.setup.spec.python}, and this slave runs "
                f"{PYTHON}. Start the slave with the same version"
            )
        path = os.path.join(self.workplace.scratch, "slate")
        slate = self._slate = self._slate or open_slate(path)
        if self._worker and self._worker.child.poll() is not None:
            self.close()
        worker = self._worker = self._worker or Resident(self, WORKER_MODULE, path)
        words = memoryview(slate).cast("q")
        words[BRAKE], words[USED] = turn.limit == turn.position + 1, FIRST_ENTRY
        self._read = FIRST_ENTRY

        def catch_up() -> None:
            words[BRAKE] = 1
            time.sleep(0.0002)  # A worker that missed the brake has by now shown where it is.
            self._harvest(turn, slate, words[USED])

        turn.catch_up = catch_up
        try:
            reply = self._run_leg(turn, worker)
            self._harvest(turn, slate, words[USED])
            self._conclude(turn, worker, reply)
        except Interrupted:
            self._kill(turn)
            raise
        finally:
            turn.catch_up = None

    def close(self) -> None:
        self._kill(None)

    def _kill(self, turn: Turn | None) -> None:
        worker, self._worker = self._worker, None
        self._has_chunk = None
        if worker:
            worker.kill(turn)

    def _run_leg(self, turn: Turn, worker: Resident) -> object:
        chunk = None if self._has_chunk is turn.chunk else turn.chunk
        self._has_chunk = turn.chunk
        try:
            worker.channel.send(Leg(turn.position, chunk))
        except BrokenPipeError:
            return None
        return worker.await_reply(turn)

    def _conclude(self, turn: Turn, worker: Resident, reply: object) -> None:
        if not isinstance(reply, LegEnd):
            exit_code = worker.child.poll() or 0
            self._kill(turn)
            if turn.has_more:
                allow_for_shutdown(turn, exit_code)
                why = describe_exit(exit_code, turn.last_error_line)
                turn.finish(exit_code or None, f"its Python process died ({why})")
        elif reply.refusal:
            raise CannotStart(reply.refusal)
        elif reply.last:
            worker.outputs.drain(turn)
            self._record(turn, reply.seconds, reply.last)

    def _harvest(self, turn: Turn, slate: mmap.mmap, used: int) -> None:
        offset, unpack, items = self._read, ENTRY.unpack_from, turn.chunk.items
        first = True
        while offset < used:
            seconds, eventful, length = unpack(slate, offset)
            offset += ENTRY.size + length
            payload = slate[offset - length : offset]
            if eventful or first:  # The first may have output from compiled code to go with it.
                self._record(
                    turn, seconds, pickle.loads(payload) if eventful else Eventful(payload)
                )
                first = False
                continue
            results = turn.update.results
            results.tasks.append(items[turn.position][0])
            results.seconds.append(seconds)
            results.stdout.append(b"")
            results.values.append(payload)
            turn.position += 1
        self._read = offset

    @staticmethod
    def _record(turn: Turn, seconds: float, result: Eventful) -> None:
        task = turn.task
        turn.finish(1 if result.reason else 0, result.reason, seconds=seconds, value=result.value)
        update = turn.update
        if result.delivered:
            update.results.details.setdefault(task, Detail()).delivered = result.delivered
        if result.effect:
            for link in result.effect.children:
                link.position += len(update.children)
            update.effects.append(result.effect)
            update.children += result.children
