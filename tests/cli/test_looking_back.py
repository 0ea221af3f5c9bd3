"""What the commands tell about jobs that have run."""

import re

import pytest

from fsdispatch import Farm, FarmError


def test_jobs_and_rows_are_found_and_equal_failures_are_told_once(site):
    site.write("t.csv", "sample,dose\n" + "".join(f"s{n},{n // 2}\n" for n in range(1, 9)))
    command = "test {sample} = s1 || { echo no {} >&2; exit 3; }; echo fine"
    run = site.run("run", "--table", "t.csv", "--command", command, "-j", "1", status=1)
    assert run.err.count("FAILED") == 3
    assert "7 tasks failed: exit 3: no {}\n    s2 1, s3 1, s4 2, s5 2 and 3 more\n" in run.err
    assert site.run("results", status=1).out == "fine\n"
    assert len(site.run("results", "--failed").out.splitlines()) == 7
    listed = site.run("jobs").out.splitlines()[1]
    assert re.match(r"1 +t\.csv +failed +1 of 8 done, 7 failed +\d{4}-.* [\d.m]+s ", listed)
    assert listed.endswith(f"{site.path}  {command}")

    farm = Farm(site.flags)
    assert farm.show("1").startswith("Job 1 (t.csv) is failed")
    assert "7 tasks failed" in farm.show("t.csv")
    assert [farm.task(name).id for name in ("s3", "sample=s4", "dose=0")] == ["1.3", "1.4", "1.1"]
    with pytest.raises(FarmError, match=r"2 tasks of job 1 have 2, among them 1\.4 \(s4 2\), 1\.5"):
        farm.show("2")
    assert farm.show("7").startswith("Task      1.7 ")


def test_a_quiet_run_speaks_only_of_failure(site):
    run = site.run("run", "--quiet", ":::", "echo a")
    assert (run.out, run.err) == ("a\n", "")
    run = site.run("run", "-q", ":::", "echo a", "exit 4", status=1)
    assert run.err.startswith("Job 2 (sweep): 1 of 2 done, 1 failed")
