"""Whether a program has dealt with all its input, from the system call each thread is blocked in.

Only Linux shows that, in the files that proc_pid_syscall(5) and proc_pid_fdinfo(5) describe.
"""

# ruff: noqa: E402
import sys

assert sys.platform == "linux"

import os
import platform
import re
from collections.abc import Collection
from contextlib import suppress
from enum import Flag, auto

from fsdispatch.system.process_tree import children, trees
from fsdispatch.system.stdin_probe import Look, StdinProbe

_NAMES = "read readv splice wait4 waitid pause sigsuspend futex epoll_wait epoll_pwait"
_POLLING = "poll ppoll select pselect6 epoll_pwait2 io_uring_enter"
_GENERIC = (63, 65, 76, 260, 95, None, 133, 98, None, 22, None, 73, None, 72, 441, 426)
_X86_64 = (0, 19, 275, 61, 247, 34, 130, 202, 232, 281, 7, 271, 23, 270, 441, 426)
_NUMBERS = {"x86_64": _X86_64, "aarch64": _GENERIC, "riscv64": _GENERIC}.get(platform.machine(), ())
_CALLS = {
    b"%d" % number: name
    for number, name in zip(_NUMBERS, f"{_NAMES} {_POLLING}".split(), strict=False)
    if number is not None
}
_READING_STDIN = b"%d 0x0 " % _NUMBERS[0] if _NUMBERS else b""
_LAST_PID = "/proc/sys/kernel/ns_last_pid"
_FOREVER = 0xFFFFFFFF  # As a C int.


class Doing(Flag):
    """What a thread does. With none of these, only another of the program's threads can wake it."""

    LISTENING = auto()  # Input would wake it.
    PIPED = auto()  # It reads from an earlier stage.
    PENDING = auto()  # It runs, or a timer or the outside world may wake it.


class LinuxStdinProbe(StdinProbe):
    def __init__(self, pid: int, input_fd: int, others: Collection[int]) -> None:
        self._pid = pid
        self._others = others
        self._threads: list[str] = []
        self._listed_at = b""
        self._input = ""
        self._call = self._last_pid = -1
        with suppress(OSError):
            self._input = os.readlink(f"/proc/self/fd/{input_fd}")
            self._last_pid = os.open(_LAST_PID, os.O_RDONLY)
            self._call = os.open(f"/proc/{pid}/syscall", os.O_RDONLY)

    def look(self) -> Look | None:
        self.is_simple = False
        if not _CALLS or self._call < 0:
            return None
        try:
            threads = self._list_threads()
            before = [_read(f"{thread}/schedstat") for thread in threads]
            doings = {thread: self._doing(thread) for thread in threads}
            # They are seen one by one, so the picture is true only if none ran meanwhile.
            for thread, times in zip(threads, before, strict=True):
                if _read(f"{thread}/schedstat") != times:
                    doings[thread] |= Doing.PENDING
            doings |= dict.fromkeys(set(self._list_threads()) - set(threads), Doing.PENDING)
        except PermissionError:
            return None
        except (FileNotFoundError, ProcessLookupError):
            self._listed_at = b""
            return Look(False, True, frozenset())

        def those(flags: Doing) -> frozenset[str]:
            return frozenset(thread for thread, doing in doings.items() if doing & flags)

        if list(doings.values()) == [Doing.LISTENING]:
            self.is_simple = _read(f"{threads[0]}/syscall").startswith(_READING_STDIN)
        return Look(bool(those(Doing.LISTENING)), bool(those(Doing.PENDING)), those(Doing.PIPED))

    def is_simply_starved(self) -> bool:
        try:
            for _ in range(50):
                call = os.pread(self._call, 16, 0)
                if call != b"running\n":
                    return call.startswith(_READING_STDIN) and (
                        os.pread(self._last_pid, 16, 0) == self._listed_at
                        or len(self._list_threads()) == 1
                    )
                os.sched_yield()
        except OSError:
            pass
        return False

    def close(self) -> None:
        for fd in (self._call, self._last_pid):
            if fd >= 0:
                os.close(fd)

    def _list_threads(self) -> list[str]:
        last_pid = os.pread(self._last_pid, 16, 0)  # Every new thread or process changes it.
        if last_pid != self._listed_at:
            roots = {*children(os.getpid())}.difference(self._others) | {self._pid}
            pids = set(trees(roots))
            folders = [f"/proc/{pid}/task" for pid in sorted(pids)]
            self._threads = [f"{each}/{tid}" for each in folders for tid in os.listdir(each)]
            self._listed_at = last_pid
        return self._threads

    def _doing(self, thread: str) -> Doing:
        number, *arguments = _read(f"{thread}/syscall").split()
        if number == b"running":
            return Doing.PENDING
        call = _CALLS.get(number, "")
        if call in ("read", "readv", "splice"):
            source = os.readlink(f"{thread}/fd/{int(arguments[0], 16)}")
            if source == self._input:
                return Doing.LISTENING
            return Doing.PIPED if source.startswith("pipe:") else Doing.PENDING
        if call in ("epoll_wait", "epoll_pwait"):
            timed = int(arguments[3], 16) & _FOREVER != _FOREVER
            doing = self._watching(thread, int(arguments[0], 16))
            return doing | Doing.PENDING if timed else doing
        if call in _POLLING.split():
            return Doing.LISTENING | Doing.PENDING
        if call == "futex":
            return Doing.PENDING if int(arguments[3], 16) else Doing(0)
        if call or _read(f"{thread}/stat").rpartition(b") ")[2].startswith(b"Z"):
            return Doing(0)
        return Doing.PENDING

    def _watching(self, thread: str, epoll: int) -> Doing:
        doing = Doing(0)
        for fd in re.findall(rb"tfd: +(\d+)", _read(f"{thread}/fdinfo/{epoll}")):
            source = os.readlink(f"{thread}/fd/{int(fd)}")
            if source == self._input:
                doing |= Doing.LISTENING
            elif not source.startswith(("pipe:", "anon_inode:[eventfd]", "anon_inode:[io_uring]")):
                doing |= Doing.PENDING
        return doing


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 1 << 14)
    finally:
        os.close(fd)
