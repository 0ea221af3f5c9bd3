"""Types the commands that a page of the manual shows, and compares what they print with it."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from typing import NamedTuple

from harness import wait_until

SHARE = "/mnt/shared"
END = "\x1e"  # The shell prints this on both streams after each command.
VARYING = {
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d": "DATE",
    r"\b\d+m ?\d+s\b|\b[\d.]+s\b": "TIME",
    r"process \d+": "process PID",
    r"(?m)^Program .*\n": "",  # It depends on where fsdispatch is installed.
    r", and [\d.,]+ [MG]B of memory at its peak": "",  # A brief task may go unmeasured.
    r"logs/\S+\.log": "logs/NAME.log",
    rf"\b(ada|birch|cedar|{re.escape(os.uname().nodename)})\b": "HOST",
    r" +": " ",  # Columns are as wide as the host names and times in them.
}


class Step(NamedTuple):
    host: str
    command: str
    shown: str


class Printed(NamedTuple):
    out: str
    err: str
    status: int


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def steps(page):
    """Each command in the page's `console` blocks. A final backslash continues its line."""
    _, *parts = re.split(
        r"^(\w*)\$ ((?:.*\\\n)*.*)\n", "".join(blocks(page, "console")), flags=re.MULTILINE
    )
    return [Step(*parts[n : n + 3]) for n in range(0, len(parts), 3)]


def steady_lines(text, varying=VARYING):
    """The lines without times, host names and whatever else differs from run to run."""
    for pattern, name in varying.items():
        text = re.sub(pattern, name, text)
    return [line.strip() for line in text.splitlines()]


class Shell:
    """One bash that lasts from command to command. The site's folder stands for the share."""

    def __init__(self, site):
        env = {"HOME": str(site.path), "LC_ALL": "C"}
        self._bash = site.start_program("bash", stdin=subprocess.PIPE, env=env)
        self._share = str(site.path)
        self._typed = 0

    def type(self, command):
        # `disown` stops bash from announcing a killed job. The last line restores `$?`.
        self._bash.stdin.write(
            f"{{ {command.replace(SHARE, self._share)}\n}} < /dev/null; status=$?; disown -a\n"
            f"printf {END}; printf {END}$status{END} >&2; (exit $status)\n".encode()
        )
        self._bash.stdin.flush()
        self._typed += 1

    def messages_so_far(self):
        return self._bash.err.split(END)[2 * self._typed - 2]

    def finish(self):
        wait_until(lambda: self._bash.err.count(END) == 2 * self._typed, "the command's end")
        out = self._bash.out.split(END)[-2]
        err, status, _ = self._bash.err.split(END)[-3:]
        return Printed(*(text.replace(self._share, SHARE) for text in (out, err)), int(status))

    def run(self, command):
        self.type(command)
        return self.finish()

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)
