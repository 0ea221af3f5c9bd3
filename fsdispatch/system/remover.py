"""A small process removes a folder once its owner has died, even by `kill -9`."""

import subprocess
import sys

# The owner's workers may still write for a moment, so it tries more than once.
_PROGRAM = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.read(0, 1)
import shutil
for _ in range(100):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


class Remover:
    """It waits for the end of a pipe, which the system closes when this process dies."""

    def __init__(self, folder: str) -> None:
        flags = 0
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=flags,
        )

    def dismiss(self) -> None:
        with self._child:
            self._child.kill()
