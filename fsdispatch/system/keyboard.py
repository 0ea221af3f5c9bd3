"""Reading single keys from the terminal, without waiting for Enter."""

import os
import sys
from contextlib import ExitStack, suppress

if sys.platform == "win32":
    import msvcrt
else:
    import select
    import termios
    import tty


class Keyboard(ExitStack):
    """`close` gives the terminal its old settings back."""

    def __init__(self) -> None:
        super().__init__()
        if sys.platform != "win32" and _is_ours():
            self.callback(_restore, termios.tcgetattr(0))
            tty.setcbreak(0, termios.TCSANOW)

    def pressed(self) -> bytes:
        """Return the keys that were pressed since the last call."""
        keys = b""
        with suppress(OSError):
            if sys.platform == "win32":
                keys = msvcrt.getch() if msvcrt.kbhit() else b""
            elif _is_ours() and select.select([0], [], [], 0)[0]:
                keys = os.read(0, 1024)
        return keys


if sys.platform != "win32":

    def _is_ours() -> bool:
        """A process in the background would be stopped for touching the terminal."""
        try:
            return os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return os.isatty(0)

    def _restore(settings: list[int | list[bytes | int]]) -> None:
        with suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(0, termios.TCSANOW, settings)
