"""Starting a process that outlives its terminal, or its SSH connection."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any


def start_in_background(argv: list[str], log: IO[bytes]) -> subprocess.Popen[bytes]:
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
        creationflags=flags,
    )


def started_by(child: subprocess.Popen[bytes], pid: int) -> bool:
    """Say whether `child` is this process or its parent, as a venv's python.exe on Windows is."""
    import psutil

    with suppress(psutil.Error):
        return child.pid in (pid, psutil.Process(pid).ppid())
    return False


def start_helper(argv: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a program whose errors pass through a pipe, since our stderr may be on the share."""
    reader, writer = os.pipe()
    threading.Thread(target=_relay, args=[reader], name="helper-errors", daemon=True).start()
    try:
        return subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=writer, **options
        )
    finally:
        os.close(writer)


def _relay(reader: int) -> None:
    with open(reader, "rb", buffering=0) as errors:
        while data := errors.read(1 << 16):
            with suppress(OSError):
                os.write(2, data)
