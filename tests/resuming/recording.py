"""Records and judges real shell lines in this process, which is much quicker than the command."""

import os
import subprocess
import time
from pathlib import Path

from harness import wait_until

from fsdispatch.commands.changes import Changes, Evidence, Present
from fsdispatch.commands.environment import Environment
from fsdispatch.commands.words import words_of_line
from fsdispatch.core.spec import JobSpec, PortablePath
from fsdispatch.slot.protocol import Setup
from fsdispatch.slot.recorder import Recorder


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def let_files_age():
    """Wait until the files are older than the margin that allows for coarse clocks."""
    moment = time.time() + 0.07
    wait_until(lambda: time.time() > moment)


class Slot:
    """A job in the current folder, with one slot. `watch` is None where reads cannot be seen."""

    def __init__(self, watch):
        cwd = os.getcwd()
        spec = JobSpec(name="list", source="list", action="shell", cwd=PortablePath(cwd))
        place = {"cwd": cwd, "source": f"{cwd}/list", "farm": "", "key_file": None}
        setup = Setup(job=1, token="job", spec=spec, edition="1", slave="01.1", **place)
        self.recorder = Recorder(watch, setup)
        self.origins = []

    def run(self, line, task=None, meanwhile=None):
        """Run a new task, or an old one again. `meanwhile` acts as a user, before the task ends."""
        self.recorder.begin(os.getcwd(), words_of_line(line, os.environ))
        subprocess.run(["sh", "-c", line], stdout=subprocess.DEVNULL, check=True)
        if meanwhile:
            meanwhile()
        origin = self.recorder.end()
        origin.tasks = [len(self.origins) if task is None else task]
        self.origins.append(origin)
        return origin

    def changes(self, unlisted=()):
        return judged(self.origins, unlisted)

    def reasons(self, unlisted=()):
        return self.changes(unlisted).reasons


def judged(origins, unlisted=()):
    latest = {task: origin for origin in origins for task in origin.tasks}
    evidence = [Evidence(each, [t for t in each.tasks if latest[t] is each]) for each in origins]
    present = Present(os.getcwd(), Environment({}))
    changes = Changes(present, lambda: evidence, lambda task: task not in unlisted)
    changes.blame_returning_tasks()
    changes.blame_readers_of_products()
    return changes
