"""The code for macOS, run on Linux by a Python that claims to be another Unix."""

import os
import signal

import psutil
import pytest
from harness import is_alive, mark, wait_until

DISGUISE = """
import os, select, sys, sysconfig
import psutil, selectors, subprocess, watchdog.observers  # These must know the truth.
sysconfig.get_config_vars()
sys.platform = "freebsd14"
del os.pidfd_open, os.posix_fadvise, os.fdatasync, os.sched_getaffinity, select.poll
"""
# A child, an orphan in a process group of its own, and a child in a session of its own.
FAMILY = "; ".join(
    [
        f"(set -m; sleep 999 & {mark('$!')})",
        f"setsid sleep 999 & {mark('$!')}",
        mark("$$"),
        "wait",
    ]
)


@pytest.fixture(autouse=True)
def disguise(site, monkeypatch):
    folder = site.write("disguise/sitecustomize.py", DISGUISE).parent
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def test_scripts_run_and_are_never_forked_from_preloaded_modules(site):
    site.write("tasks/a.py", "import sys; print(sys.platform, 'colorsys' in sys.modules)")
    site.write("tasks/b.sh", "echo oh >&2; exit 3")
    site.run("run", "tasks", "--preload", "colorsys", status=1)
    first, second = site.results()
    assert (first["stdout"], second["reason"]) == ("freebsd14 False\n", "exit 3: oh")


def test_a_filter_answers(site):
    site.run("run", "-j1", "--filter", "perl -pe '$| = 1; $_ = uc'", ":::", "a", "b", "c")
    assert [each["stdout"] for each in site.results()] == ["A\n", "B\n", "C\n"]


def test_terminals_can_be_waited_for(site):
    program = """
import os
from fsdispatch.system.line_streams import LineInput, make_terminal, make_waiter
stdin, (reader, writer) = LineInput(terminal=True), make_terminal()
assert not stdin.has_unread and not make_waiter([reader])(0)
os.write(stdin.writer, b"a\\n"), os.write(writer, b"b")
assert make_waiter([stdin.reader])(50_000) and stdin.has_unread and make_waiter([reader])(50_000)
"""
    site.start_program("python", "-c", program).finish()


@pytest.mark.parametrize("ending", ["cancel", "slave", "slot"])
def test_a_task_ends_with_its_family(site, ending):
    site.write("lines.txt", FAMILY if ending != "slot" else FAMILY.replace("setsid ", ""))
    running = site.start("run", "lines.txt", "-j1", "--at-most-once")
    pids = list(map(int, site.await_marks(3)))
    if ending == "cancel":
        site.run("cancel", "1")
    else:
        victim = running.pid if ending == "slave" else psutil.Process(pids[-1]).ppid()
        os.kill(victim, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)), "the family to end")


def test_many_slots_fit_a_low_limit_on_open_files(site):
    line = "ulimit -Sn 256; exec fsdispatch run -j 100 --command 'echo {}' ::: 1"
    assert site.start_program("sh", "-c", line).finish().out == "1\n"


def test_the_supervisor_does_not_hold_the_slaves_log(site):
    site.write("lines.txt", f"{mark('$PPID')}; sleep 999")
    site.start("run", "lines.txt", "-j1")
    slot = psutil.Process(int(site.await_marks(1)[0]))
    held = [file.path for each in (slot, slot.parent()) for file in each.open_files()]
    assert not [path for path in held if path.startswith(str(site.scratch))]
