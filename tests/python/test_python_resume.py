"""An Executor with `resume` keeps what it can, and never takes an old answer for a new one."""

import os
import sys

import pytest

from fsdispatch import Executor
from fsdispatch.executor.call_keys import key_of

SCRIPT = """
import dataclasses, os, time, fsdispatch, helper
WORDS = {"a", "b", "c", "d"}

@dataclasses.dataclass
class Point:
    x: int

def work(n):
    with open(os.environ["SCRATCH"] + "/marks", "a") as file:
        file.write(f"{n}\\n")
    while n == 2 and not os.path.exists(os.environ["SCRATCH"] + "/gate"):
        time.sleep(0.02)
    return Point(n * helper.RATE + len(WORDS) - 4)

with fsdispatch.Executor("flags", name="night", resume=True) as pool:
    first = pool.submit(work, 1)
    first.result()
    second = pool.submit(lambda point: work(point.x + 1), first)
    print("sent", flush=True)
    print(first.result() == Point(helper.RATE), second.result().x)
"""


def test_a_killed_script_keeps_its_calls_until_its_code_changes(site):
    def start(text):
        return site.start_program(sys.executable, "-B", site.write("main.py", text))

    site.write("helper.py", "RATE = 1")
    site.start("slave", "--slots", "1")
    killed = start(SCRIPT)
    site.await_marks(2)
    killed.kill()
    killed.wait()
    resumed = start("# This moves every line.\n" + SCRIPT)
    (site.scratch / "gate").touch()
    assert resumed.finish().out == "sent\nTrue 2\n" and site.marks() == ["1", "2"]
    assert start(SCRIPT.replace("x + 1", "x + 2")).finish().out == "sent\nTrue 3\n"
    assert site.marks() == ["1", "2", "3"]
    site.write("helper.py", "RATE = 5")
    edited = start(SCRIPT).finish()
    assert edited.out == "sent\nTrue 30\n" and "modules have changed" in edited.err


def test_equal_calls_are_counted_and_failed_ones_run_again(site, caplog):
    def run(count):
        pool = Executor(site.flags, name="draws", resume=True, slots=1)
        failed = pool.submit(os.listdir, site.path / "late").exception()
        drawn = list(pool.map(os.urandom, [pool.put(8)] * count))
        pool.terminate()
        return failed, drawn

    failed, two = run(2)
    (site.path / "late").mkdir()
    failed_again, three = run(3)
    assert failed and not failed_again and three[:2] == two and len(set(three)) == 3
    Executor(site.flags, name="draws").shutdown()
    assert "Job 1 is also called draws" in caplog.text
    with pytest.raises(ValueError, match="resume needs"):
        Executor(resume=True)


def test_calls_that_differ_have_different_keys(tmp_path):
    numpy = pytest.importorskip("numpy")
    square = numpy.arange(4).reshape(2, 2)
    mapped = numpy.memmap(tmp_path / "map", mode="w+", shape=2)
    values = [1, 1.0, True, "1", {1}, frozenset({1}), [1], square, square.T, mapped, mapped]
    values += [lambda: 1, lambda: 2, lambda n=1: n, lambda n=2: n, lambda: square, lambda: abs]
    assert len(set(map(key_of, values))) == len(values)
    assert key_of(square.T) == key_of(square.copy().T)
