"""The pipes and pseudo-terminals through which a long-lived program gets lines and answers them."""

import os
import re
import select
import termios
import tty
from collections.abc import Callable, Iterable

from fsdispatch.system.posix import make_pipe, wait_for, write_now

# A terminal acts on control characters, and on macOS takes at most 1024 bytes to a line.
_TERMINAL_LINE = re.compile(rb"[^\x00-\x08\x0a-\x1f\x7f\xff]{0,1000}\n")
_END_OF_FILE = b"\x04"
_LOCAL_MODES = 3


def fits_terminal(line: bytes) -> bool:
    return bool(_TERMINAL_LINE.fullmatch(line))


class Feed:
    """A program's standard input. We keep its end open too, to see what it has not read."""

    def __init__(self, *, terminal: bool) -> None:
        self._terminal = terminal
        self.has_ended = False
        if terminal:
            self.writer, self.reader = os.openpty()
            os.set_blocking(self.writer, False)
            modes = termios.tcgetattr(self.reader)
            modes[_LOCAL_MODES] = termios.ICANON  # No echo. A raw terminal has no end of file.
            termios.tcsetattr(self.reader, termios.TCSANOW, modes)
        else:
            self.reader, self.writer = make_pipe(reader_waits=True, writer_waits=False)

    @property
    def has_unread(self) -> bool:
        """Only until `end`. Asking also makes a terminal pass on what is still in transit."""
        return bool(wait_for([self.reader], 0))

    def end(self) -> None:
        if self._terminal:
            write_now(self.writer, _END_OF_FILE * 16)  # Each ends one read only.
        else:
            os.close(self.writer)
        self.has_ended = True

    def close(self) -> None:
        os.close(self.reader)
        if self._terminal or not self.has_ended:
            os.close(self.writer)


def make_terminal() -> tuple[int, int]:
    """Like `make_pipe`, but a program that writes to it sends each line at once."""
    reader, writer = os.openpty()
    tty.setraw(writer)
    os.set_blocking(reader, False)
    return reader, writer


def make_waiter(fds: Iterable[int]) -> Callable[[int], object]:
    """A quick `wait_for`: given milliseconds, it returns something true if any is readable."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return poll.poll
