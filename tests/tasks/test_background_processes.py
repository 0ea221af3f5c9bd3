"""What a task leaves running is part of it."""

import json
import subprocess
import sys

import pytest
from harness import AT_GATE, is_alive, mark, wait_until

# Runs a shell line as a slot does, but with a shorter wait, and prints what it was told.
DRIVER = """
import json, os, sys, time
from fsdispatch.slot import leftovers
from fsdispatch.system import processes
leftovers.IDLE_SECONDS, leftovers.SAMPLE_SECONDS = 1.0, 0.05
processes.become_parent_of_orphans()
child, told = processes.Child("/bin/sh", ["sh", "-c", sys.argv[1]], os.environ, (None, 2, 2)), []
while child.poll() is None:
    time.sleep(0.01)
left = leftovers.Leftovers(child, ())
leftovers.await_leftovers(left, [2], lambda: time.sleep(0.01), told.append)
print(json.dumps(told))
"""


def repeating(step, seconds, output="> log 2>&1"):
    """A line that leaves a process behind, which repeats the step and then writes `done`."""
    code = (
        f"import os, time\nend = time.time() + {seconds}\nwhile time.time() < end: {step}\n"
        'open("done", "w")'
    )
    return f"{sys.executable} -c '{code}' {output} &"


def test_processes_are_waited_for_while_they_work_and_named_if_killed(tmp_path):
    chatter = 'os.write(1, b"."); time.sleep(0.05)'
    working = [
        repeating("pass", 2),
        repeating(chatter, 2, output="> log"),
        "setsid " + repeating("pass", 2),
        "(for n in 1 2 3 4 5 6 7 8 9 10; do sleep 0.2; done; touch done) &",
    ]
    idle = ["sleep 600 &", "setsid sleep 600 > log 2>&1 &", repeating(chatter, 600)]
    started = {}
    for number, line in enumerate(working + idle):
        (folder := tmp_path / str(number)).mkdir()
        argv = [sys.executable, "-c", DRIVER, f"{line} echo $! > pid"]
        started[line] = (
            folder,
            subprocess.Popen(argv, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE),
        )
    for line, (folder, driver) in started.items():
        told = json.loads(driver.communicate()[0])
        assert not is_alive(int((folder / "pid").read_text()))
        assert (folder / "done").exists() == (not told) == (line in working), line
        if "sleep 600" in line:
            assert told[0].endswith(" CPU or I/O: 'sleep 600'")


@pytest.mark.parametrize("options", [(), ("--preload", "json")])
@pytest.mark.slow
def test_late_output_is_kept_and_a_timeout_names_what_it_killed(site, options):
    script = "import subprocess; subprocess.Popen({!r}, shell=True)"
    site.write("tasks/late.py", script.format(f"{AT_GATE}; echo late"))
    site.write("tasks/stuck.py", script.format(f"{mark('$$')}; exec sleep 600"))
    running = site.start("run", "tasks", "-j2", "--timeout", "2", *options)
    pid = int(site.await_marks(1)[0])
    site.open_gate()
    running.finish(1)
    assert (site.path / "tasks/late.py.out").read_text() == "late\n"
    shown = site.run("show", "stuck.py").out
    assert "timed out" in shown and "before it had finished: 'sleep 600'" in shown
    wait_until(lambda: not is_alive(pid))
