"""The slave's end of the pipes to its slots."""

import os
import subprocess
import sys
import time
import weakref
from contextlib import suppress

from fsdispatch.errors import FarmError
from fsdispatch.slot.board import Board, board_file
from fsdispatch.slot.channel import Channel
from fsdispatch.slot.protocol import Chunk, Stop, Update
from fsdispatch.system import processes
from fsdispatch.system.limits import SLOTS_PER_SUPERVISOR, check_room_for_slots, limit_behind
from fsdispatch.system.user_locale import restore_locale

# The supervisor's command line does not name the project: `pkill -9 -f fsdispatch` must leave it
# alive for the moment that it takes to kill the tasks.
_ENTRY_VARIABLE = "_TASK_SUPERVISOR"
_ENTRY = (
    f"import os, importlib; importlib.import_module(os.environ.pop('{_ENTRY_VARIABLE}')).main()"
)
_FILES_PER_SLOT, _OTHER_FILES = 6, 128


class SlotPool:
    """The processes that run a slave's tasks. The simulation replaces this class."""

    _kept_fds: tuple[int, ...] = ()

    def __init__(self, slots: int, niceness: int) -> None:
        check_room_for_slots(slots)
        processes.allow_open_files(_FILES_PER_SLOT * slots + _OTHER_FILES)
        self._niceness = niceness
        self._board_file = board_file(slots)
        self._board = Board(self._board_file.fileno())
        self._channels: dict[int, Channel] = {}
        self._supervisors: list[subprocess.Popen[bytes]] = []
        self._lifeline, self._lifeline_held = os.pipe()
        self._dismissed = False
        _slot_pools.add(self)
        self._wake_reader, self._wake_writer = processes.make_pipe(writer_waits=False)
        self._kept_fds = self._lifeline, self._wake_reader, self._wake_writer
        if processes.CAN_FORK:  # Otherwise each slot is a whole process, started when it is needed.
            for first in range(0, slots, SLOTS_PER_SUPERVISOR):
                self._start_supervisor(range(first, min(slots, first + SLOTS_PER_SUPERVISOR)))

    def send(self, slot: int, message: Chunk | Stop) -> None:
        if slot not in self._channels and not self._dismissed:
            self._start_supervisor(range(slot, slot + 1))
        with suppress(BrokenPipeError, KeyError):  # `wait` reports the loss.
            self._channels[slot].send(message)

    def wait(self, seconds: float, *, listen: bool = True) -> list[tuple[int, Update | None]]:
        """Wait for updates, and return each with its slot. None means that the slot died."""
        slots = {channel.reader: slot for slot, channel in self._channels.items() if listen}
        sending = [channel for channel in self._channels.values() if channel.unsent]
        ready = processes.wait_for(
            [self._wake_reader, *slots], seconds, sending[0].writer if sending else None
        )
        for channel in sending:
            with suppress(BrokenPipeError):
                channel.send_more()
        if self._wake_reader in ready:
            processes.read_now(self._wake_reader)
        updates: list[tuple[int, Update | None]] = []
        for slot in (slots[fd] for fd in ready if fd in slots):
            try:
                updates += [(slot, update) for update in self._channels[slot].receive()]
            except EOFError:
                self._channels.pop(slot).close()
                updates.append((slot, None))
        return updates

    def wake(self) -> None:
        """End a `wait` early. Any thread may call it."""
        processes.write_now(self._wake_writer, b"!")

    def stop_tasks(self, by: float) -> None:
        """Give every task SIGTERM and its grace, up to this time. Any thread may call it."""
        self._board.stop_by = by

    @property
    def is_in_grace(self) -> bool:
        """Say whether some task that was told to stop has yet to. Any thread may ask."""
        return time.monotonic() < self._board.stop_by and bool(self._board.notices())

    def dismiss(self) -> None:
        """Kill every task. Any thread may call it, and it does not touch the share."""
        dismissed, self._dismissed = self._dismissed, True
        if not dismissed:
            os.close(self._lifeline_held)

    def close(self) -> None:
        self.dismiss()
        self._board_file.close()
        while self._channels:
            self._channels.popitem()[1].close()
        for supervisor in self._supervisors:
            with suppress(subprocess.TimeoutExpired):
                supervisor.wait(5)

    def __del__(self) -> None:
        # These outlive `close`, because another thread may still be about to call `wake`.
        for fd in self._kept_fds:
            os.close(fd)

    def _start_supervisor(self, slots: range) -> None:
        theirs: list[int] = []
        for slot in slots:
            requests = processes.make_pipe(writer_waits=False)
            updates = processes.make_pipe(writer_waits=False)
            self._channels[slot] = Channel(updates[0], requests[1])
            theirs += requests[0], updates[1]
        argv = [sys.executable, "-P", "-c", _ENTRY, str(self._niceness)]
        env = {**os.environ, _ENTRY_VARIABLE: "fsdispatch.slot.supervisor"}
        restore_locale(env)
        self._supervisors = [
            supervisor for supervisor in self._supervisors if supervisor.poll() is None
        ]
        try:
            fds = [self._lifeline, self._board_file.fileno(), *theirs]
            self._supervisors.append(processes.start_detached(argv, env, fds))
        except OSError as error:
            if limit := limit_behind(error, starting_process=True):
                raise FarmError(f"Cannot start the slave's slots: {limit}.") from None
            raise
        finally:
            for fd in theirs:
                os.close(fd)


_slot_pools: weakref.WeakSet[SlotPool] = weakref.WeakSet()


def _dismiss_all() -> None:
    """A fork of a user's program must not keep its parent's tasks alive."""
    for slot_pool in _slot_pools:
        slot_pool.dismiss()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_dismiss_all)
