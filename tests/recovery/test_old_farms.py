"""Every later version must open tests/farms/format1, so never write that folder anew.

It was made on a host named `ada`, in /mnt/shared: a folder job, a Python job that left a tuple, and
a list job whose `run` was killed after one success and one failure.
"""

import json
import shutil
import sys

import pytest
from harness import PROJECT

import fsdispatch


@pytest.fixture
def old(site):
    shutil.copytree(PROJECT / "tests/farms/format1", site.path, dirs_exist_ok=True)
    site.flags.chmod(0o700)
    return site


def outcomes(site, job):
    return [(row["state"], row["stdout"], row["stderr"]) for row in site.results(job)]


def test_its_results_and_tuples_are_read(old):
    assert old.status()["warnings"] == []
    assert outcomes(old, "1") == [("done", "alpha\n", ""), ("done", "slow\n", "careful\n")]
    assert outcomes(old, "3")[:2] == [("done", "first\n", ""), ("failed", "", "no such dataset\n")]
    if sys.version_info[:2] == (3, 11):  # Only the Python that made its calls can attach.
        with fsdispatch.Executor.attach(old.flags, "powers") as pool:
            assert [future.result() for future in pool.futures()] == [8, 1024, 17000]
    with fsdispatch.Executor(old.flags) as pool:
        assert pool.space().take("best", int, float) == ("best", 7, 2.5)


def test_its_jobs_resume(old):
    old.write("go", "")
    resumed = old.run("run", "list.txt", "-j", "1", "--lease", "1", status=1)
    assert resumed.err.startswith("Job 3 (list.txt): 4 tasks: 1 already done")
    assert resumed.out == "first\nthird\nfourth\n"
    assert "2 already done" in old.run("run", "tasks", "-j", "1").err
    assert json.loads((old.flags / "farm.json").read_text())["format"] == 2
