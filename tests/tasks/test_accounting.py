"""The CPU time and the memory of a task's whole tree."""

import re
import sys

import pytest

from fsdispatch import Executor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The figures are those of Linux.")

# It holds 60 MB, and waits until the slot has had several ticks in which to look.
HOLD = """
import os, sys, time
data = b"x" * (60 << 20)
if sys.argv[1:] == ["fork"]:
    os.fork(), os.fork()
open(f"{os.environ['FSDISPATCH_TASK']}-{os.getpid()}.held", "w").close()
while sum(n.startswith(os.environ["FSDISPATCH_TASK"] + "-") for n in os.listdir()) < 2:
    time.sleep(0.02)
time.sleep(1.2)
"""
SPIN = "import time\nwhile time.process_time() < 0.2: pass\n"


@pytest.mark.slow
def test_a_result_has_what_all_of_its_processes_used(site):
    site.write("hold.py", HOLD)
    site.write("spin.py", SPIN)
    lines = [
        "python hold.py | python hold.py",
        "python hold.py fork",
        "(python spin.py &); true",
        """python -c "b'x' * (60 << 20)" """,
        "true",
    ]
    site.write("list.txt", "\n".join(lines))
    site.run("run", "list.txt", "-j", "3", "--name", "sizes")
    pipeline, forked, orphan, brief, trivial = site.results()
    assert 120 < pipeline["max_rss_mb"] < 170
    assert 60 < forked["max_rss_mb"] < 110
    assert 60 < brief["max_rss_mb"] < 90
    assert (trivial["max_rss_mb"] or 0) < 10  # It must not get the size of its slot.
    assert trivial["cpu_seconds"] < 0.1 and orphan["cpu_seconds"] >= 0.2
    assert re.search(r"Used .* of CPU, and 1\d\d MB of memory", site.run("show", "1.1").out)
    advice = re.search(r"--memory (\d+)M would do", site.run("show", "sizes").out)
    assert pipeline["max_rss_mb"] < int(advice[1]) < 200
    site.run("report")
    assert advice[0] in (site.path / "report.html").read_text()


@pytest.mark.lab
def test_a_preloaded_script_is_not_charged_for_the_one_before(site):
    site.write("tasks/a.py", f"{SPIN}b'x' * (60 << 20)")
    site.write("tasks/b.py", "pass")
    site.run("run", "tasks", "-j", "1", "--preload", "json")
    large, small = site.results()
    assert large["cpu_seconds"] >= 0.2 > small["cpu_seconds"]
    assert large["max_rss_mb"] > 60 > small["max_rss_mb"]


def test_a_call_is_charged_for_its_own_time_in_the_worker(site):
    code = "import time\nend = time.process_time() + 0.2\nwhile time.process_time() < end: pass"
    with Executor(site.flags, slots=1) as executor:
        list(executor.map(exec, [code, "import time; time.sleep(0.01)"], [{}, {}]))
    busy, idle = site.results()
    assert busy["cpu_seconds"] > 0.19 and idle["cpu_seconds"] < 0.1
