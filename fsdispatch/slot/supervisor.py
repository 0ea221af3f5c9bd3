"""The process behind a slave's slots. It kills every task when its pipe from the slave closes.

It forks a slot when a message waits in that slot's pipe, and the slot ends when it has been idle
for a while, so an idle slave costs two processes however many slots it has. Each slot kills its
own tasks too if its pipe closes, so any one of the three processes can be killed outright.
Where there is no fork, each supervisor is itself one slot.
"""

import os
import shutil
import sys
import tempfile
import traceback
from contextlib import suppress

from fsdispatch.slot.board import Board
from fsdispatch.slot.channel import Channel
from fsdispatch.slot.main import serve_slot
from fsdispatch.slot.protocol import Chunk, Update
from fsdispatch.system import processes
from fsdispatch.system.file_watch import FileWatch
from fsdispatch.system.limits import limit_behind
from fsdispatch.system.process_id import is_being_killed
from fsdispatch.system.user_locale import restore_locale

WATCH_SECONDS = 0.5


class Supervisor:
    def __init__(
        self, slave_pipe: int, channels: list[Channel], board: Board, scratch: str
    ) -> None:
        self._board = board
        self._slave_pipe = slave_pipe
        self._scratch = scratch
        self._vacant = {channel.reader: channel for channel in channels}
        self._working: dict[int, tuple[int, Channel]] = {}  # The key closes as its slot ends.
        self._watch: FileWatch | None = None

    def serve(self) -> None:
        while self._vacant or self._working:
            fds = [self._slave_pipe, *self._vacant, *self._working]
            ready = processes.wait_for(fds, WATCH_SECONDS if self._working else None)
            if self._slave_pipe in ready or is_being_killed(os.getppid()):
                return
            for fd in ready:
                if fd in self._vacant:
                    self._fork(self._vacant.pop(fd))
                else:
                    self._reap(fd)
            if self._watch and not self._working:  # An idle slave holds no watches.
                self._watch.close()
                self._watch = None

    def _fork(self, channel: Channel) -> None:
        with suppress(OSError):  # Without a watch, each record says that reads went unseen.
            self._watch = self._watch or FileWatch(self._scratch)
        exit_pipe, held = os.pipe()
        try:
            pid = processes.fork()
        except OSError as error:
            os.close(exit_pipe)
            os.close(held)
            self._refuse(channel, limit_behind(error, starting_process=True) or str(error))
            return
        if pid:
            os.close(held)
            self._working[exit_pipe] = pid, channel
            return
        reusable = False
        try:
            for other in (*self._vacant.values(), *(each for _, each in self._working.values())):
                other.close()
            scratch = os.path.join(self._scratch, str(channel.reader))
            reusable = serve_slot(channel, self._board, scratch, self._watch)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0 if reusable else 1)

    def _refuse(self, channel: Channel, why: str) -> None:
        """Answer for a slot that could not be forked, so that its tasks can go elsewhere."""
        with suppress(EOFError, BrokenPipeError):
            for message in channel.await_messages(0):
                if isinstance(message, Chunk):
                    first, *others = (item[0] for item in message.items)
                    refused = [(first, f"cannot start a slot: {why}")]
                    channel.send(Update(refused=refused, unstarted=others, idle=True))
            self._vacant[channel.reader] = channel

    def _reap(self, exit_pipe: int) -> None:
        pid, channel = self._working.pop(exit_pipe)
        os.close(exit_pipe)
        if os.waitpid(pid, 0)[1] == 0:
            self._vacant[channel.reader] = channel
            return
        processes.kill_session(pid)
        processes.kill_leftovers({pid for pid, _ in self._working.values()})
        channel.close()  # It may hold half a message. The slave starts afresh.


def main() -> None:
    restore_locale()
    niceness, *arguments = sys.argv[1:]
    slave_pipe, board_fd, *fds = map(processes.adopt_fd, arguments)
    board = Board(board_fd)
    os.close(board_fd)
    channels = [Channel(*pair) for pair in zip(fds[::2], fds[1::2], strict=True)]
    processes.become_supervisor(int(niceness), slave_pipe)
    processes.become_parent_of_orphans()
    scratch = tempfile.mkdtemp(prefix="fsdispatch-slots-")
    try:
        if processes.CAN_FORK:
            Supervisor(slave_pipe, channels, board, scratch).serve()
        else:
            while serve_slot(channels[0], board, scratch, None):
                pass
    finally:
        processes.kill_leftovers()
        os.chdir(os.path.dirname(scratch))  # Windows keeps a folder that a process stands in.
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # The slave waits for this process, and an orderly exit would take 10 ms more.
