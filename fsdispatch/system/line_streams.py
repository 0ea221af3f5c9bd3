"""The pipes and pseudo-terminals through which a long-lived program gets lines and answers them."""

import errno
import os
import re
import select
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from fsdispatch.system.processes import make_pipe, wait_for, write_now

if sys.platform != "win32":
    import termios
    import tty

HAS_TERMINALS = sys.platform != "win32"
# A terminal acts on control characters, and on macOS takes at most 1024 bytes to a line.
_TERMINAL_LINE = re.compile(rb"[^\x00-\x08\x0a-\x1f\x7f\xff]{0,1000}\n")
_END_OF_FILE = b"\x04"
_LOCAL_MODES = 3


def fits_terminal(line: bytes) -> bool:
    return bool(_TERMINAL_LINE.fullmatch(line))


class LineInput:
    """A program's standard input. We keep its end open too, to see what it has not read."""

    def __init__(self, *, terminal: bool) -> None:
        self._terminal = terminal
        self.has_ended = False
        if sys.platform != "win32" and terminal:
            self.writer, self.reader = os.openpty()
            os.set_blocking(self.writer, False)
            modes = termios.tcgetattr(self.reader)
            modes[_LOCAL_MODES] = termios.ICANON  # No echo. A raw terminal has no end of file.
            termios.tcsetattr(self.reader, termios.TCSANOW, modes)
        else:
            self.reader, self.writer = make_pipe(reader_waits=True, writer_waits=False)

    def unended(self, text: bytes) -> bytes:
        """Return what to write so that the program can read a line before the line's end."""
        return text + _END_OF_FILE if self._terminal and text else text

    @property
    def has_unread(self) -> bool:
        """Say whether input is left. Call it before `end`. It also flushes a terminal's input."""
        if sys.platform == "win32":  # A look would block for as long as the program waits to read.
            return False
        return bool(wait_for([self.reader], 0))

    @property
    def is_polled(self) -> bool:
        """The program may read from an event loop."""
        return sys.platform == "win32" or not os.get_blocking(self.reader)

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


class ReadCheck:
    """Tells whether a process waits to read its standard input. Only Linux shows that."""

    def __init__(self, pid: int) -> None:
        self._fd, self._reading = -1, b""
        with suppress(OSError), open("/proc/self/syscall", "rb") as own:
            self._reading = own.read().split()[0] + b" 0x0 "  # Our own call is a read too.
            self._fd = os.open(f"/proc/{pid}/syscall", os.O_RDONLY)

    def is_reading(self) -> bool:
        if sys.platform == "linux":
            try:
                for _ in range(50):
                    if (call := os.pread(self._fd, 16, 0)) != b"running\n":
                        return call.startswith(self._reading)
                    os.sched_yield()
            except OSError:
                pass
        return False

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


def make_terminal() -> tuple[int, int]:
    """Like `make_pipe`, but a program that writes to it sends each line at once."""
    if sys.platform != "win32":
        reader, writer = os.openpty()
        tty.setraw(writer)
        os.set_blocking(reader, False)
        return reader, writer
    raise OSError(errno.ENOSYS, "Windows has no such terminals")


def make_waiter(fds: Sequence[int]) -> Callable[[int], object]:
    """Return a quick call that waits some milliseconds, and is true if a pipe is readable."""
    if sys.platform != "linux":
        return lambda milliseconds: wait_for(fds, milliseconds / 1000)
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return poll.poll


def line_buffered(argv: list[str], find_program: Callable[[str], str]) -> list[str]:
    """Wrap a command in `stdbuf` where that works, so that a C program sends each line at once."""
    if sys.platform == "win32":
        return [find_program(argv[0]), *argv[1:]]
    # macOS keeps stdbuf's library out of its own programs, or kills them over it.
    stdbuf = shutil.which("stdbuf") if sys.platform == "linux" else None
    return [stdbuf, "-oL", *argv] if stdbuf else [find_program("env"), *argv]
