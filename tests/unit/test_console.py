"""The live console, on a real pseudo-terminal."""

import os
import re
import signal
import termios
import threading
from contextlib import suppress

import pytest
from harness import AT_GATE, SCRIPTS, wait_until

HOSTILE = "[bold]\x1b]0;title\x07\u202e" + "長い名前" * 12 + "-7.sh"
SHOW_CURSOR = "\x1b[?25h"


class Terminal:
    """A screen of 24 lines, and all that a command has written to it."""

    def __init__(self, site, *arguments, env, columns=80):
        self.written = b""
        screen, device = os.openpty()
        termios.tcsetwinsize(device, (24, columns))
        self.process = site.start_program(
            *("sh", "-c", 'exec "$@" >&0 2>&0', "sh", f"{SCRIPTS}/fsdispatch", *arguments),
            stdin=device,
            env={"TERM": "xterm", "COLUMNS": None, "LINES": None, "NO_COLOR": None, **env},
        )
        self.screen = os.dup(screen)
        os.close(device)
        self._reader = threading.Thread(target=self._read, args=(screen,), daemon=True)
        self._reader.start()

    def _read(self, screen):
        with suppress(OSError):  # Linux reports the other end's closing as an error.
            while data := os.read(screen, 1 << 16):
                self.written += data
        os.close(screen)

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.written.decode(errors="replace"))

    def await_line(self, pattern):
        return wait_until(lambda: re.search(pattern, self.text), f"{pattern} on the screen")

    def finish(self, status):
        self.process.finish(status)
        self._reader.join()
        has_echo = termios.tcgetattr(self.screen)[3] & termios.ECHO
        os.close(self.screen)
        assert has_echo
        assert SHOW_CURSOR in self.written.decode().rpartition("\x1b[?25l")[2]


@pytest.fixture
def tasks(site):
    site.write("tasks/1-good.sh", "true")
    site.write("tasks/2-bad.sh", r"printf 'no \033]0;title\007[/luck]\n' >&2; exit 3")
    site.write(f"tasks/{HOSTILE}", f'echo 40% >> "$FSDISPATCH_POSTS"; {AT_GATE}')


def test_run_shows_slaves_progress_and_failures_as_inert_text(site, tasks):
    terminal = Terminal(site, "run", "tasks", "-j", "1", env={"PYTHONIOENCODING": "utf-8"})
    terminal.await_line(r"01 +\S+ +busy +1/1 +1 +[\d.]+s +\[bold\].*-7\.sh \[40%\]")
    terminal.await_line(r"1\.1 +1-good\.sh +slave 01")
    terminal.await_line(r"1\.2 +2-bad\.sh +exit 3: no \\x1b\]0;title\\x07\[/luck\]")
    terminal.await_line("━.* 66%")
    site.open_gate()
    terminal.finish(1)
    assert "fsdispatch show 1.2" in terminal.text
    assert not re.search("[\x1b\x07\u202e]", terminal.text)


def test_top_fits_a_plain_terminal_and_restores_it(site, tasks):
    site.start("run", "tasks", "-j", "1")
    site.await_events("completed")
    terminal = Terminal(site, "top", env={"NO_COLOR": "1", "PYTHONIOENCODING": "ascii"})
    terminal.await_line(r"1 of 3 done, 1 failed, 1 running")
    site.open_gate()
    terminal.await_line(r"1\.3 +\[bold\].*-7\.sh +slave 01")
    terminal.process.send_signal(signal.SIGINT)
    terminal.finish(130)
    assert terminal.written.isascii()
    assert not re.search(rb"\x1b\[[0-9;]*\b[39][0-8]\b[0-9;]*m", terminal.written)
    assert max(map(len, re.split("[\r\n]", terminal.text))) <= 80


def test_top_uses_a_wide_screen_and_leaves_on_q(site):
    name = "sample-" * 12
    site.start("run", "-j", "1", "--command", f": {{}}; {AT_GATE}", ":::", name)
    site.await_events("allocated")
    terminal = Terminal(site, "top", env={}, columns=200)
    terminal.await_line(f"busy .* {name}")
    os.write(terminal.screen, b"q")
    terminal.finish(0)
    site.open_gate()
