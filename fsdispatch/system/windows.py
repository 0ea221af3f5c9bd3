"""Processes and pipes on Windows. `posix.py` says what each name is for.

Anonymous pipes cannot be waited on, so they are polled: often at first, and seldom when idle.
Each child gets a Job object, which holds its whole tree and kills that when this process dies.
"""

# ruff: noqa: E402
import sys

assert sys.platform == "win32"

import _winapi
import errno
import msvcrt
import os
import signal
import subprocess
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import wintypes

from fsdispatch.system import background
from fsdispatch.system.windows_commands import launch_for
from fsdispatch.system.windows_jobs import KILLED, JobObject, call, job_of_this_process

CAN_FORK = False
CAN_PRELOAD = False
_PIPE_BYTES = 1 << 18
_PIECE_BYTES = 1 << 16
_PIPE_NOWAIT = 1
_CREATE_SUSPENDED = 4
_PIPE_CLOSED = (109, 232, 233)  # ERROR_BROKEN_PIPE, ERROR_NO_DATA, ERROR_PIPE_NOT_CONNECTED
_NOT_A_PROGRAM = (193, 216)  # ERROR_BAD_EXE_FORMAT, ERROR_EXE_MACHINE_TYPE_MISMATCH
_LONGEST_COMMAND = 32766
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05
_KILL_SECONDS = 2.0
_IDLE_NICENESS = 15

_unreleased: dict[int, "Child"] = {}
_lifelines: list[int] = []
_released_cpu_seconds: list[float] = []


def make_pipe(*, reader_waits: bool = False, writer_waits: bool = True) -> tuple[int, int]:
    """Make a pipe. Its reader blocks on Windows, so `read_now` looks before it reads."""
    reader, writer = _winapi.CreatePipe(None, _PIPE_BYTES)
    if not writer_waits:
        _winapi.SetNamedPipeHandleState(writer, _PIPE_NOWAIT, None, None)
    return _as_fd(reader), _as_fd(writer)


def bytes_waiting(fd: int) -> int | None:
    """None if the pipe is empty and closed. It blocks while another process waits to read `fd`."""
    try:
        return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(fd))[-2]
    except OSError as error:
        if error.winerror in _PIPE_CLOSED:
            return None
        raise


def read_now(fd: int) -> bytes | None:
    size = bytes_waiting(fd)
    if size is None:
        return b""
    return os.read(fd, min(size, _PIECE_BYTES)) if size else None


def write_now(fd: int, data: bytes | bytearray) -> int:
    # Windows may take none of a write that does not fit, so each is well below the pipe's size.
    try:
        return _winapi.WriteFile(msvcrt.get_osfhandle(fd), bytes(data[:_PIECE_BYTES]))[0]
    except OSError as error:
        if error.winerror in _PIPE_CLOSED:
            raise BrokenPipeError(errno.EPIPE, error.strerror) from None
        raise


def wait_for(
    readable: Sequence[int], seconds: float | None, writable: int | None = None
) -> list[int]:
    """Nothing tells whether a pipe has room, so `writable` counts as ready after a short pause."""
    began = time.perf_counter()
    while True:
        if any(bytes_waiting(fd) is None for fd in _lifelines):
            raise EOFError
        ready = [fd for fd in readable if bytes_waiting(fd) != 0]
        waited = time.perf_counter() - began
        if writable is not None and waited >= 4 * _SHORTEST_PAUSE:
            ready.append(writable)
        left = _LONGEST_PAUSE if seconds is None else seconds - waited
        if ready or left <= 0:
            return ready
        time.sleep(min(max(waited / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE, left))


def fork() -> int:
    raise OSError(errno.ENOSYS, "Windows cannot fork")


def allow_open_files(count: int) -> None:
    """Do nothing, because the C library already allows 8192 files."""


def task_environment(additions: Mapping[str, str]) -> dict[str, str]:
    # Names ignore case here, and Python would use the local code page on a pipe.
    added = {name.upper(): value for name, value in additions.items()}
    return {"PYTHONIOENCODING": "utf-8", **os.environ, **added}


class Child:
    def __init__(
        self,
        program: str,
        argv: Sequence[str],
        env: Mapping[str, str],
        streams: tuple[int | None, int, int],
        extra_fds: Sequence[int] = (),
    ) -> None:
        self.exit_code: int | None = None
        self.exit_fd: int | None = None
        with (
            open(os.devnull, "rb") as nothing,
            _inheritable([nothing.fileno() if fd is None else fd for fd in streams]) as standard,
            _inheritable(extra_fds) as extra,
        ):
            startup = subprocess.STARTUPINFO(
                dwFlags=subprocess.STARTF_USESTDHANDLES,
                hStdInput=standard[0],
                hStdOutput=standard[1],
                hStdError=standard[2],
                lpAttributeList={"handle_list": standard + extra},
            )
            argv = [*argv, *map(str, extra)]
            self._process, thread, self.pid = _create_suspended(program, argv, env, startup)
        try:
            self._job = JobObject(dies_with_us=True)
            self._job.add(self._process)
            call("ResumeThread", thread)
        except OSError:
            _winapi.TerminateProcess(self._process, KILLED)
            _winapi.CloseHandle(self._process)
            raise
        finally:
            _winapi.CloseHandle(thread)
        _unreleased[self.pid] = self

    def poll(self) -> int | None:
        if self.exit_code is None and not _winapi.WaitForSingleObject(self._process, 0):
            self.exit_code = _winapi.GetExitCodeProcess(self._process)
        return self.exit_code

    def kill(self, spared: Collection[int] = ()) -> None:
        """End the process's Job object, which holds all that it has started and nothing else."""
        if _unreleased.get(self.pid) is self:
            if self.poll() is None:
                self.exit_code = KILLED
            self._job.terminate()
            deadline = time.monotonic() + _KILL_SECONDS
            while not self._job.is_empty and time.monotonic() < deadline:
                time.sleep(0.001)
            self._release()

    def has_family(self) -> bool:
        if _unreleased.get(self.pid) is self and self._job.is_empty:
            self._release()
        return _unreleased.get(self.pid) is self

    @property
    def pids(self) -> list[int]:
        return self._job.pids

    def family(self) -> list[int]:
        return self._job.pids if self.has_family() else []

    def _release(self) -> None:
        del _unreleased[self.pid]
        _released_cpu_seconds.append(self._job.cpu_seconds)
        self._job.close()
        _winapi.CloseHandle(self._process)  # Until now, no other process could get its number.


def take_usage() -> tuple[float, float]:
    """A Job object knows only the peak of the memory that was reserved, so that is left out."""
    cpu_seconds = sum(_released_cpu_seconds)
    _released_cpu_seconds.clear()
    return cpu_seconds, 0.0


def descendants(spared: Collection[int]) -> list[int]:
    return [pid for root in _unreleased.keys() - set(spared) for pid in _unreleased[root].pids]


def ask_to_end(pids: Collection[int]) -> bool:
    return False


def adopt_fd(argument: str) -> int:
    os.set_handle_inheritable(int(argument), False)
    return _as_fd(int(argument))


def start_detached(
    argv: list[str], env: Mapping[str, str], fds: Sequence[int]
) -> subprocess.Popen[bytes]:
    """Start a process with a hidden console of its own, which its tasks share."""
    with _inheritable(fds) as handles:
        return background.start_helper(
            [*argv, *map(str, handles)],
            env=env,
            cwd=os.environ["SYSTEMROOT"],
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            creationflags=subprocess.CREATE_NO_WINDOW,
        )


def become_supervisor(niceness: int, lifeline: int) -> None:
    """Lower the priority, and make `wait_for` raise EOFError once the lifeline closes."""
    _lifelines.append(lifeline)
    if niceness > 0:  # Children inherit these two classes.
        is_idle = niceness >= _IDLE_NICENESS
        rank = subprocess.IDLE_PRIORITY_CLASS if is_idle else subprocess.BELOW_NORMAL_PRIORITY_CLASS
        call("SetPriorityClass", _winapi.GetCurrentProcess(), wintypes.DWORD(rank))
    job_of_this_process(dies_with_us=True)  # For a child that is not yet in a job of its own.
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)


def become_parent_of_orphans() -> None:
    """Do nothing, because no process can leave its Job object."""


def has_leftovers(ended: Child, spared: Collection[int]) -> bool:
    return ended.has_family()


def leftovers(ended: Child, spared: Collection[int]) -> list[int]:
    return ended.family()


def kill_leftovers(spared: Collection[int] = ()) -> None:
    for pid in _unreleased.keys() - set(spared):
        _unreleased[pid].kill()


def kill_session(leader: int) -> None:
    """Do nothing, because a slot's Job objects close as it dies."""


def _as_fd(handle: int) -> int:
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


@contextmanager
def _inheritable(fds: Sequence[int]) -> Iterator[list[int]]:
    """Copy the descriptors' handles, so that they have the same numbers in a child."""
    this, handles = _winapi.GetCurrentProcess(), []
    with ExitStack() as copies:
        for handle in map(msvcrt.get_osfhandle, fds):
            same = _winapi.DUPLICATE_SAME_ACCESS
            handles.append(_winapi.DuplicateHandle(this, handle, this, 0, True, same))
            copies.callback(_winapi.CloseHandle, handles[-1])
        yield handles


def _create_suspended(
    program: str, argv: Sequence[str], env: Mapping[str, str], startup: subprocess.STARTUPINFO
) -> tuple[int, int, int]:
    """Create a suspended process, and return its handle, its thread's handle and its id."""
    program, line, variables, folder = launch_for(program, argv)
    if len(line) > _LONGEST_COMMAND:
        raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))
    flags = _CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
    try:
        return _winapi.CreateProcess(
            program, line, None, None, True, flags, {**env, **variables}, folder, startup
        )[:3]
    except OSError as error:
        if error.winerror in _NOT_A_PROGRAM:
            raise OSError(errno.EINVAL, "it is no Windows program. Name its interpreter") from None
        raise
