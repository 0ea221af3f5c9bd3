"""Drives the installed command as users do, on local disk or, inside the lab, on a real share."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from invariants import apply_and_check

from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.share.ledger import LedgerReader, Rewritten
from fsdispatch.share.locate import open_farm

PROJECT = Path(__file__).parent.parent
IN_LAB = "NETFS_FS" in os.environ
PATIENCE_SECONDS = 180 if IN_LAB else 60
FULL_CHECK_TASKS = 30  # With more, all the invariants are checked only now and then.
SCRIPTS = os.path.dirname(sys.executable)


# Shell text for tasks. `site.marks()` lists what they have marked, and `site.open_gate()` ends the
# wait. Both go through the local disk, so they work while a share hangs.
AT_GATE = 'until [ -e "$SCRATCH/gate" ]; do sleep 0.1; done'


def mark(word):
    return f'echo {word} >> "$SCRATCH/marks"'


def wait_until(condition, what="the condition", seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2 if IN_LAB else 0.02)
    return result


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Started(subprocess.Popen):
    """A command in the background, with its output in files."""

    def __init__(self, argv, log, **options):
        self._log = log
        with open(f"{log}.out", "wb") as out, open(f"{log}.err", "wb") as err:
            super().__init__(argv, stdout=out, stderr=err, start_new_session=True, **options)

    @property
    def out(self):
        return Path(f"{self._log}.out").read_text(errors="replace")

    @property
    def err(self):
        return Path(f"{self._log}.err").read_text(errors="replace")

    def finish(self, status=0):
        assert self.wait(PATIENCE_SECONDS) == status, self.err
        assert "Traceback" not in self.err or status == 1, self.err
        return self


class Site:
    """A working folder, whose farm is `flags`. In the lab each machine has its own mount of it."""

    def __init__(self, scratch):
        self.scratch = scratch  # On the local disk, which all machines see alike.
        self._name = f"{scratch.name}-{os.getpid()}"
        self.path = self.path_on(1)
        self.path.mkdir()
        self.flags = self.path / "flags"
        self._flags_on_server = Path("/mnt/server", self._name, "flags") if IN_LAB else self.flags
        self._started = []

    def path_on(self, machine):
        return Path(f"/mnt/c{machine}", self._name) if IN_LAB else self.scratch / "site"

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def start_program(self, *argv, machine=1, env=None, stdin=subprocess.DEVNULL):
        folder = self.path_on(machine)
        prefix = [shutil.which("lab"), "on", f"c{machine}"] if IN_LAB else []
        variables = {
            **{name: value for name, value in os.environ.items() if "FSDISPATCH" not in name},
            "PATH": SCRIPTS + os.pathsep + os.environ["PATH"],
            "FSDISPATCH_FLAGS": str(folder / "flags"),
            "SCRATCH": str(self.scratch),
            **(env or {}),
        }
        process = Started(
            [*prefix, *map(str, argv)],
            self.scratch / f"process{len(self._started)}",
            cwd=folder,
            env={name: value for name, value in variables.items() if value is not None},
            stdin=stdin,
        )
        self._started.append(process)
        return process

    def start(self, *arguments, **options):
        return self.start_program(os.path.join(SCRIPTS, "fsdispatch"), *arguments, **options)

    def run(self, *arguments, status=0, input=None, **options):
        if input is None:
            return self.start(*arguments, **options).finish(status)
        process = self.start(*arguments, stdin=subprocess.PIPE, **options)
        process.communicate(input if isinstance(input, bytes) else input.encode())
        return process.finish(status)

    def status(self, **options):
        return json.loads(self.run("status", "--json", **options).out)

    def results(self, *job, **options):
        shown = self.start("results", *job, "--format", "jsonl", **options)
        shown.wait(PATIENCE_SECONDS)
        shown.finish(1 if re.search(r"(?m)^Job \d+: [\d,]+ of", shown.err) else 0)
        assert "Traceback" not in shown.err, shown.err
        return [json.loads(line) for line in shown.out.split("\n") if line]

    def ledger(self):
        """Read from the files, which is quicker than `log` for a test that polls."""
        texts = (path.read_text() for path in sorted(self._flags_on_server.glob("ledger/*.jsonl")))
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def events(self, name):
        return [record for record in self.ledger() if record["event"] == name]

    def await_events(self, name, count=1):
        wait_until(lambda: len(self.events(name)) >= count, f"{count} of {name} in the ledger")
        return self.events(name)

    def marks(self):
        path = self.scratch / "marks"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def await_marks(self, count):
        wait_until(lambda: len(self.marks()) >= count, f"{count} marks")
        return self.marks()

    def open_gate(self):
        (self.scratch / "gate").touch()

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()

    def check_ledger(self):
        """Replay the farm's ledger, unless the test has left none that can be read whole."""
        try:
            reader = LedgerReader(open_farm(str(self._flags_on_server)))
            ledger = list(reader.read())
        except (FarmError, OSError, Rewritten):
            return
        if reader.damage:
            return
        state = State()
        for record in ledger:
            is_small = sum(len(job.tasks) for job in state.jobs.values()) <= FULL_CHECK_TASKS
            assert not apply_and_check(state, record, in_full=is_small or record is ledger[-1])
