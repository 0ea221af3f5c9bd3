"""Windows CPython under Wine, which sees the working folder as drive S:, with a Linux master."""

import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import SCRIPTS, is_alive, wait_until

pytestmark = [pytest.mark.lab, pytest.mark.timeout(600)]

HOSTILE = ["a b", 'say "hi"', "x & echo no > hacked", "%PATH% !PATH! ^", "end\\", "é ☃", "(|<)"]
ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"
# The grandchild's parent has gone, and it has a console of its own.
FAMILY = """
import os, subprocess, sys, time
role = sys.argv[1]
if role == "leaf":
    open(f"began-{sys.argv[2]}", "w").close()
else:
    words = [sys.executable, __file__, "leaf" if role == "middle" else "middle", sys.argv[2]]
    subprocess.Popen(words, creationflags=subprocess.DETACHED_PROCESS)
if role != "middle":
    time.sleep(999)
"""
SHOUT = """
import os, sys
for line in sys.stdin:
    if line == "die\\n":
        sys.exit("no luck")
    if line == "extra\\n":
        print("surplus")
    print(os.getpid(), line.strip().upper())
"""


class Desktop:
    def __init__(self):
        self._wrapper = subprocess.Popen(
            [Path(__file__).with_name("with-wine-python"), "sh", "-c", "echo up; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PATH": SCRIPTS + os.pathsep + os.environ["PATH"]},
        )
        assert self._wrapper.stdout.readline() == b"up\n"
        self._inside = next(each for each in self._family() if each.name() == "sh")
        wanted = ("WINE", "PATH", "LC_ALL")
        self._env = {k: v for k, v in self._inside.environ().items() if k.startswith(wanted)}
        self.drive_c = Path(self._env["WINEPREFIX"], "drive_c")

    def attach(self, folder):
        link = self.drive_c.parent / "dosdevices/s:"
        link.unlink(missing_ok=True)
        link.symlink_to(folder)

    def python(self, site, *argv):
        spaces = ["--mount", "--net", "--uts", "--ipc", "--pid"]
        enter = ["nsenter", "--target", self._inside.pid, *spaces, "env", "-C", site.path]
        env = {**self._env, "FSDISPATCH_FLAGS": "S:\\flags"}
        return site.start_program(*enter, "wine-python", *argv, env=env)

    def start(self, site, *words):
        return self.python(site, "-m", "fsdispatch", *words)

    def running(self, word):
        """The Linux processes behind the Windows ones that have this in their command line."""
        found = []
        for each in self._family():
            with suppress(psutil.Error):
                if each.name().endswith(".exe") and word in " ".join(each.cmdline()):
                    found.append(each)
        return found

    def end_pythons(self):
        for each in self.running("python"):
            with suppress(psutil.Error):
                each.kill()

    def close(self):
        self._wrapper.communicate(b"\n")

    def _family(self):
        return psutil.Process(self._wrapper.pid).children(recursive=True)


@pytest.fixture(scope="module")
def wine():
    desktop = Desktop()
    yield desktop
    desktop.close()


@pytest.fixture
def desktop(wine, site):
    wine.attach(site.path)
    yield wine
    wine.end_pythons()


@pytest.fixture
def master(site):
    started = site.start("master", "--watch")
    wait_until((site.flags / "farm.json").exists)
    return started


@pytest.fixture
def slave(desktop, site, master):
    started = desktop.start(site, "slave", "--id", "win", "-j2")
    wait_until(lambda: "is ready" in started.err or started.poll() is not None)
    assert "on S:\\flags" in started.err
    return started


def submit(site, *words, status=0):
    site.run("submit", "--wait", *words, status=status)
    return site.results()


def start_family(site, desktop, name, *options):
    site.write("family.py", FAMILY)
    client = site.start(
        "submit", "--wait", *options, "--command", "python family.py top {}", ":::", name
    )
    wait_until((site.path / f"began-{name}").exists, "the grandchild")
    assert desktop.running(f"leaf {name}")
    return client


def test_scripts_and_lines(site, slave):
    content = bytes(range(256)) * 3000 + b"\r\n\n\x1a"
    site.write("tasks/data", content)
    site.write("tasks/a.py", "import sys; sys.stdout.buffer.write(open('data', 'rb').read())")
    site.write("tasks/b&c (1).bat", "@echo off\r\ncd\r\necho half>>%FSDISPATCH_POSTS%\r\n")
    site.write("tasks/c.py", "#!/usr/bin/env python3\nimport sys\nsys.exit('no luck ☃')")
    site.write("tasks/d.bat", "@exit /b 7\r\n")
    # Windows passes the supervisor's class down to its tasks, but Wine does not.
    site.write("tasks/e.py", "import psutil as p; print([e.nice() for e in p.Process().parents()])")
    _, batch, failed, seven, priority = submit(site, "tasks", "--glob", "*.*", status=1)
    assert (site.path / "tasks/a.py.out").read_bytes() == content
    assert (batch["stdout"], batch["stderr"]) == ("S:\\tasks\r\n", "")
    assert (failed["reason"], failed["stderr"]) == ("exit 1: no luck ☃", "no luck ☃\r\n")
    assert seven["exit_code"] == 7
    assert "BELOW_NORMAL" in priority["stdout"]

    lines = {
        "echo %FSDISPATCH_SLAVE%&& echo two": "win\r\ntwo\r\n",
        'python -c "print(\\"a + b\\")"': "a + b\r\n",
        'python -c "print(6 * 7)" > answer && type answer': "42\r\n",
    }
    site.write("lines.txt", "\n".join(lines))
    assert {each["input"]: each["stdout"] for each in submit(site, "lines.txt")} == lines

    site.run("quit", "win")
    assert "after 8 tasks: it was told to quit" in slave.finish().err


def test_values_stay_literal(site, slave):
    site.write("show.py", ARGUMENTS)
    results = submit(site, "--command", "python show.py {}", ":::", *HOSTILE)
    assert [json.loads(each["stdout"]) for each in results] == [[value] for value in HOSTILE]

    site.write("show.bat", "@python show.py %1\r\n")
    values = ["plain", "a b", "x & echo no > hacked", "(|<)", '" & echo no > hacked']
    *results, quoted = submit(site, "--command", "show.bat {}", ":::", *values, status=1)
    assert [json.loads(each["stdout"])[0] for each in results] == values[:-1]
    assert "cannot safely be given a quote" in quoted["reason"]

    site.run("submit", "--command", "cmd /c echo {}", ":::", "x & echo no > hacked")
    wait_until(lambda: "keep a value literal" in site.run("show", "3.1").out)
    assert not (site.path / "hacked").exists()


def test_filters(site, slave):
    site.write("shout.py", SHOUT)
    words = ["a", "é", "x" * 600_000, "b", "die", "c"]
    site.write("words.txt", "\n".join(words))
    results = submit(site, "words.txt", "--filter", "python shout.py", status=1)
    assert "exit 1: no luck" in results.pop(4)["reason"]
    pids, answers = zip(*(each["stdout"].split(" ") for each in results), strict=True)
    assert list(answers) == [f"{word.upper()}\r\n" for word in words if word != "die"]
    assert len(set(pids)) <= 4

    results = submit(site, "--filter", "python shout.py", ":::", "a", "extra", "b", "c", status=1)
    assert "more than one line" in results.pop(1)["reason"]
    assert [each["stdout"].split()[1] for each in results] == ["A", "B", "C"]

    once = 'python -c "print(input() * 2)"'
    assert [each["stdout"] for each in submit(site, "--filter", once, ":::", *"abcd")] == [
        f"{letter * 2}\r\n" for letter in "abcd"
    ]


def test_what_a_task_leaves_running_is_waited_for_or_named(site, slave):
    leave = """
import subprocess, sys
subprocess.Popen([sys.executable, "-c", f"import time; time.sleep({sys.argv[1]}); print('late')"])
"""
    site.write("leave.py", leave)
    # Wine gives the caller's own CPU time for every process, so there none ever looks idle.
    words = ["--timeout", "15", "--command", "python leave.py {}", ":::", "3", "999"]
    brief, idle = submit(site, *words, status=1)
    assert (brief["stdout"], brief["stderr"]) == ("late\r\n", "")
    assert "killed what the task left running" in idle["stderr"] and "999" in idle["stderr"]


def test_calls_from_a_linux_executor(site, slave):
    site.write("helper.py", "import sys\ndef where(n):\n    return sys.platform, n * n\n")
    program = """
import fsdispatch, helper, os
with fsdispatch.Executor("flags") as pool:
    assert list(pool.map(helper.where, range(2000))) == [("win32", n * n) for n in range(2000)]
    data = os.urandom(3_000_000)
    assert pool.submit(lambda given: given[::-1], data).result() == data[::-1]
    assert isinstance(pool.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
    assert "died (exit 9)" in str(pool.submit(lambda: os._exit(9)).exception())
"""
    site.start_program("python", site.write("client.py", program)).finish()


def test_no_orphans(site, desktop, slave):
    scratch_before = set(desktop.drive_c.rglob("fsdispatch-slots-*"))
    client = start_family(site, desktop, "cancelled")
    site.run("cancel", "1")
    wait_until(lambda: not desktop.running("family.py"), "the cancelled family to end")
    client.finish(1)

    start_family(site, desktop, "late", "--timeout", "10").finish(1)
    assert site.results()[0]["reason"] == "timed out after 10 s"
    wait_until(lambda: not desktop.running("family.py"), "the late family to end")

    start_family(site, desktop, "bereaved")
    for each in desktop.running("fsdispatch slave"):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    wait_until(lambda: not desktop.running("python"), "the dead slave's processes to end")
    assert set(desktop.drive_c.rglob("fsdispatch-slots-*")) == scratch_before


def test_a_dead_supervisor_takes_its_task_along(site, desktop, slave):
    start_family(site, desktop, "kept")
    family = desktop.running("family.py")
    for each in desktop.running("_TASK_SUPERVISOR"):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    wait_until(lambda: not any(is_alive(each.pid) for each in family), "the family to end")


def test_a_background_slave(site, desktop, master):
    said = desktop.start(site, "slave", "--background", "--id", "back", "-j1")
    wait_until(lambda: "Stop it with" in said.err, "the slave to join")
    assert re.search(r"Slave back runs in the background.* S:\\flags\\logs", said.err)
    assert submit(site, "--command", 'python -c "print({})"', ":::", "5")[0]["slave"] == "back"
    desktop.start(site, "quit", "back").finish()
    wait_until(lambda: not desktop.running("python"), "the slave to leave")
    assert any("after 1 task" in log.read_text() for log in site.flags.glob("logs/*"))


def test_run_and_status_on_windows(site, desktop):
    site.write("tasks/a.py", "print('a' * 200_000)")
    site.write("tasks/b.bat", "@echo b\r\n")
    desktop.start(site, "run", "tasks", "-j2").finish()
    assert (site.path / "tasks/a.py.out").read_bytes() == b"a" * 200_000 + b"\r\n"
    site.write("tasks/c.py", "print('c')")
    desktop.start(site, "run", "tasks", "-j2").finish()
    assert [each["attempts"] for each in site.results()] == [1, 1, 1]
    assert json.loads(desktop.start(site, "status", "--json").finish().out)["tasks"]["done"] == 3
    assert "tasks" in desktop.start(site, "status").finish().out
    assert desktop.start(site, "results").finish().out == "a" * 200_000 + "\nb\nc\n"


def test_files_behave_as_on_posix(site, desktop):
    program = r"""
import errno
from fsdispatch.share.disk import Disk
from fsdispatch.system import files
disk = Disk(local=False)
held = disk.open("S:\\held", "new")
disk.rename("S:\\held", "S:\\moved")
held.write(0, b"a\nb\x1a", sync=True)
assert disk.read("S:\\moved") == b"a\nb\x1a"
with open("S:\\moved") as viewer:
    try:
        disk.remove("S:\\moved")
    except OSError as error:
        print(error.errno == errno.EBUSY, end=" ")
print(files.path_from("S:\\", "Z:\\"), files.path_from("S:\\", "S:\\moved"))
"""
    site.write("check.py", program)
    assert desktop.python(site, "check.py").finish().out == "True None moved\n"
