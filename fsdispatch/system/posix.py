"""Processes and pipes on Linux and macOS.

Linux hands a slot every orphan among its descendants. Elsewhere orphans go to process 1, so each
slot starts a session, and knows them by that.
"""

import os
import resource
import select
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from fsdispatch.system import background
from fsdispatch.system.process_tree import children, kill_trees, trees

assert sys.platform != "win32"

CAN_FORK = True
# macOS's own libraries, which numpy and others load, may crash in a process that was forked.
CAN_PRELOAD = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
_KILL_SECONDS = 2.0  # A process stuck in a hung share's system call dies when that returns.
_MAXRSS_PER_MB = 1 << 20 if sys.platform == "darwin" else 1 << 10
_MAXRSS_DOUBT_MB = 2  # The kernel's counts of pages are not exact.
_has_pidfd = hasattr(os, "pidfd_open")
_reaped_usage = 0.0, 0.0


def make_pipe(*, reader_waits: bool = False, writer_waits: bool = True) -> tuple[int, int]:
    reader, writer = os.pipe()
    os.set_blocking(reader, reader_waits)
    os.set_blocking(writer, writer_waits)
    return reader, writer


def read_now(fd: int) -> bytes | None:
    """Read from a pipe without waiting. None means nothing yet, and empty means closed."""
    try:
        return os.read(fd, 1 << 16)
    except BlockingIOError:
        return None


def write_now(fd: int, data: bytes | bytearray) -> int:
    try:
        return os.write(fd, data)
    except BlockingIOError:
        return 0


def wait_for(
    readable: Sequence[int], seconds: float | None, writable: int | None = None
) -> list[int]:
    """Return the descriptors that become ready in time. Each is a pipe or a `Child.exit_fd`."""
    if sys.platform != "linux":
        return _select(readable, seconds, writable)
    poll = select.poll()
    for fd in readable:
        poll.register(fd, select.POLLIN)
    if writable is not None:
        poll.register(writable, select.POLLOUT)
    return [fd for fd, _ in poll.poll(None if seconds is None else max(seconds, 0) * 1000)]


def _select(readable: Sequence[int], seconds: float | None, writable: int | None) -> list[int]:
    """Wait with kqueue, because on macOS poll() fails on terminals and select() stops at 1024."""
    with selectors.DefaultSelector() as selector:
        for fd in readable:
            selector.register(fd, selectors.EVENT_READ)
        if writable is not None:
            selector.register(writable, selectors.EVENT_WRITE)
        return [key.fd for key, _ in selector.select(seconds)]


def fork() -> int:
    return os.fork()


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files, which starts at 256 on macOS and 1024 on Linux."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(OSError, ValueError):
            allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def task_environment(additions: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **additions}


class Child:
    """A process in a group of its own, so that its `kill 0` reaches no neighbour."""

    def __init__(
        self,
        program: str,
        argv: Sequence[str],
        env: Mapping[str, str],
        streams: tuple[int | None, int, int],
        extra_fds: Sequence[int] = (),
    ) -> None:
        """Start the program. Each of `extra_fds` adds an argument, which it gives `adopt_fd`."""
        global _has_pidfd
        actions = [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate(streams) if fd is not None]
        if extra_fds:
            targets = range(max(extra_fds) + 1, max(extra_fds) + 1 + len(extra_fds))
            actions += [
                (os.POSIX_SPAWN_DUP2, *pair) for pair in zip(extra_fds, targets, strict=True)
            ]
            argv = [*argv, *map(str, targets)]
        # The previous task may have made the pipes that it shared with this one non-blocking.
        os.set_blocking(streams[1], True)
        os.set_blocking(streams[2], True)
        self.pid = os.posix_spawn(
            program, list(argv), env, file_actions=actions, setpgroup=0, setsigdef=_RESET_SIGNALS
        )
        self.exit_code: int | None = None
        self.exit_fd: int | None = None  # Readable once it has ended, where the system has that.
        if _has_pidfd and sys.platform == "linux":
            try:
                self.exit_fd = os.pidfd_open(self.pid)
            except OSError:
                _has_pidfd = False

    def poll(self) -> int | None:
        """Return the exit code, which is negative for a signal, or None while the process runs."""
        if self.exit_code is None:
            pid, status = _reap(self.pid)
            if pid:
                self._ended(os.waitstatus_to_exitcode(status))
        return self.exit_code

    def kill(self, spared: Collection[int] = ()) -> None:
        """End it, with every descendant of this process outside the trees of `spared`."""
        if sys.platform != "linux" and self.exit_code is None:
            kill_trees([self.pid])
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        kill_leftovers(spared)
        if self.exit_code is None:
            with suppress(ChildProcessError):  # macOS may not have listed it once it was dead.
                _reap(self.pid)
            self._ended(-signal.SIGKILL)

    def _ended(self, exit_code: int) -> None:
        self.exit_code = exit_code
        if self.exit_fd is not None:
            os.close(self.exit_fd)
            self.exit_fd = None


def take_usage() -> tuple[float, float]:
    """Return the CPU seconds of the children that have ended since the last call, with those of
    their descendants, and the peak megabytes of the largest, or 0 if that is not known.
    """
    global _reaped_usage
    (cpu_seconds, peak_mb), _reaped_usage = _reaped_usage, (0.0, 0.0)
    if peak_mb and sys.platform == "linux":  # There a child's peak starts at its parent's.
        own_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _MAXRSS_PER_MB
        return cpu_seconds, peak_mb if peak_mb > own_mb + _MAXRSS_DOUBT_MB else 0.0
    return cpu_seconds, peak_mb


def descendants(spared: Collection[int]) -> list[int]:
    """Return the descendants of this process, outside the trees of `spared`."""
    return trees(pid for pid in children(os.getpid()) if pid not in spared)


def ask_to_end(pids: Collection[int]) -> bool:
    """Send SIGTERM, and say whether this system has such a request."""
    groups = set()  # A signal to a group also reaches a process that is just being forked.
    for pid in pids:
        with suppress(OSError):
            groups.add(os.getpgid(pid))
    for group in groups - {os.getpgrp()}:
        with suppress(OSError):
            os.killpg(group, signal.SIGTERM)
            os.killpg(group, signal.SIGCONT)
    return True


def adopt_fd(argument: str) -> int:
    os.set_inheritable(int(argument), False)
    return int(argument)


def start_detached(
    argv: list[str], env: Mapping[str, str], fds: Sequence[int]
) -> subprocess.Popen[bytes]:
    """Start a process out of reach of the terminal's signals. Each fd adds an argument."""
    return background.start_helper(
        [*argv, *map(str, fds)], env=env, cwd="/", pass_fds=fds, start_new_session=True
    )


def become_supervisor(niceness: int, lifeline: int) -> None:
    """Lower this session's priority, and outlive the signals that a scheduler sends to all.

    A supervisor that forks watches its `lifeline` itself.
    """
    with suppress(OSError):
        os.nice(niceness)
    # Linux shares the CPU between sessions first, and looks at `nice` only within each.
    with suppress(OSError), open("/proc/self/autogroup", "w") as group:
        group.write(str(os.nice(0)))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)


def become_parent_of_orphans() -> None:
    """Adopt orphans, so that no descendant can escape by forking twice or starting a session."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    else:
        with suppress(PermissionError):  # A group's leader may not, and needs no session.
            os.setsid()


def has_leftovers(ended: Child, spared: Collection[int]) -> bool:
    """Whether a child that has ended left processes behind."""
    if sys.platform != "linux":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(ended.pid, 0)
            return True
        return False
    if spared:
        return bool(_living_leftovers(spared))
    try:
        while _reap(-1)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def leftovers(ended: Child, spared: Collection[int]) -> list[int]:
    """The processes that `has_leftovers` finds, with their descendants."""
    if sys.platform == "linux":
        roots = _living_leftovers(spared)
    else:
        import psutil

        roots = []
        for pid in psutil.pids():
            with suppress(OSError):
                if pid and os.getpgid(pid) == ended.pid:
                    roots.append(pid)
    return trees(roots)


def kill_leftovers(spared: Collection[int] = ()) -> None:
    """End every descendant of this process, except the trees of `spared`."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (roots := _living_leftovers(spared)) and time.monotonic() < deadline:
        kill_trees(roots)
        for leftover in roots:
            kill_session(leftover)
        time.sleep(0.001)
    kill_session(os.getpid(), spared)


def kill_session(leader: int, spared: Collection[int] = ()) -> None:
    """End the orphans that a slot has left, on a system that hands them to no one of ours."""
    if sys.platform == "linux":
        return
    import psutil

    settled = {os.getpid(), *trees(spared)}
    while True:
        members = []
        for pid in set(psutil.pids()) - settled - {0}:
            with suppress(OSError):
                if os.getsid(pid) == leader and os.getpgid(pid) not in spared:
                    members.append(pid)
        if not members:
            return
        kill_trees(members)
        settled.update(members)


def _reap(pid: int) -> tuple[int, int]:
    global _reaped_usage
    pid, status, usage = os.wait4(pid, os.WNOHANG)
    if pid:
        cpu_seconds = _reaped_usage[0] + usage.ru_utime + usage.ru_stime
        _reaped_usage = cpu_seconds, max(_reaped_usage[1], usage.ru_maxrss / _MAXRSS_PER_MB)
    return pid, status


def _living_leftovers(spared: Collection[int]) -> list[int]:
    while True:
        listed = [pid for pid in children(os.getpid()) if pid not in spared]
        living = [pid for pid in listed if not _reap(pid)[0]]
        # One that has just died may have handed us its own children after they were listed.
        if living or not listed:
            return living
