"""A folder of scripts, from the command line to the results beside them."""

import json
import os

import pytest
from harness import AT_GATE, mark


@pytest.mark.share
def test_scripts_run_as_saved_and_results_go_beside_them(site):
    site.write("tasks/plain.sh", 'echo "$FSDISPATCH_TASK $FSDISPATCH_ATTEMPT $FSDISPATCH_SLAVE"')
    site.write("tasks/windows.sh", b"\xef\xbb\xbfif true; then\r\n  echo crlf\r\nfi\r\n")
    site.write("tasks/bare", "#!/bin/sh\ncat; cat data.csv; ls $FSDISPATCH_FLAGS/farm.json")
    site.write("tasks/uses.py", "import _helpers; print(_helpers.X)")
    site.write("tasks/big.sh", "printf '\\377\\0'; seq 300000")
    site.write("tasks/bad.sh", "echo half; echo first >&2; echo no luck >&2; exit 3")
    for name in ("_helpers.py", ".hidden.sh", "plain.sh~", "data.csv"):
        site.write(f"tasks/{name}", "X = 42\n")

    slave = site.start("slave", "--id", "02", "-j", "2", machine=2)
    master = site.run("master", "tasks", status=1)
    slave.finish()

    def beside(name):
        return (site.path / "tasks" / name).read_bytes()

    assert beside("plain.sh.out") == b"1.4 1 02\n"
    assert beside("windows.sh.out") == b"crlf\n"
    assert beside("bare.out").decode() == f"X = 42\n{site.path_on(2)}/flags/farm.json\n"
    assert beside("uses.py.out") == b"42\n"
    assert beside("big.sh.out") == b"\xff\0" + b"".join(b"%d\n" % n for n in range(1, 300001))
    assert (beside("bad.sh.out"), beside("bad.sh.err")) == (b"half\n", b"first\nno luck\n")
    record = json.loads(beside("bad.sh.result.json"))
    assert (record["state"], record["exit_code"], record["slave"]) == ("failed", 3, "02")
    assert master.out == ""
    assert "bad.sh failed: exit 3: no luck\n    fsdispatch show 1.1" in master.err
    assert all(name in master.err for name in ("_helpers.py", ".hidden.sh", "sh~", "data.csv"))
    assert (site.flags / "flag02.txt").read_text().startswith("quit\n")
    assert "slave 02 failed 1.1 (bad.sh): exit 3: no luck" in site.run("log", machine=3).out


def test_typing_it_again_runs_what_failed_changed_or_lost_its_result(site):
    for name in ("kept", "edited", "erased", "removed"):
        site.write(f"tasks/{name}.sh", mark(name))
    site.write("tasks/failed.sh", f'{mark("failed")}; [ -e "$SCRATCH/gate" ]')
    site.run("run", "tasks", status=1)
    site.open_gate()
    site.write("tasks/edited.sh", mark("edited-anew"))
    (site.path / "tasks/erased.sh.result.json").unlink()
    (site.path / "tasks/removed.sh").unlink()
    os.utime(site.path / "tasks/kept.sh")

    again = site.run("run", "tasks/")
    assert again.err.startswith("Job 1 (tasks): 4 tasks: 1 already done, 0 still running, 3 to")
    assert sorted(site.marks()[5:]) == ["edited-anew", "erased", "failed"]
    site.run("run", "tasks", "--again")
    assert len(site.marks()) == 12


@pytest.mark.slow
def test_a_file_dropped_in_runs_once_it_is_whole(site):
    site.write("tasks/first.sh", f"{mark('first')}; {AT_GATE}")
    run = site.start("run", "tasks", "-j", "3")
    site.await_marks(1)
    with open(site.path / "tasks/slow.sh", "w") as copying:
        copying.write(mark("half") + "\n")
        copying.flush()
        site.write("tasks/whole.sh", mark("whole"))
        assert site.await_marks(2) == ["first", "whole"]
        copying.write(mark("rest") + "\n")
    site.open_gate()
    run.finish()
    assert site.marks() == ["first", "whole", "half", "rest"]


def test_tasks_yield_to_others_and_keep_to_their_cores(site):
    line = "echo $(nice) $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS $MKL_NUM_THREADS\n"
    env = {"OMP_NUM_THREADS": None, "OPENBLAS_NUM_THREADS": None, "MKL_NUM_THREADS": "7"}
    run = site.run("run", "-", "-j", "2", "--cpus", "2", input=line, env=env)
    assert run.out.split() == [str(min(19, os.nice(0) + 10)), "2", "2", "7"]


def test_an_interpreter_runs_other_files_and_odd_names_survive(site):
    names = ["it's $(odd).awk", "-dash.awk", "new\nline.awk", os.fsdecode(b"caf\xe9.awk")]
    for name in names:
        site.write(f"tasks/{name}", 'BEGIN { print "ran" }')
    site.run("run", "tasks", "--interpreter", "awk -f")
    assert {row["input"]: row["stdout"] for row in site.results()} == dict.fromkeys(names, "ran\n")
    assert all((site.path / f"tasks/{name}.out").read_text() == "ran\n" for name in names)
    assert "caf\\xe9.awk" in site.run("log").out


def test_idle_slaves_pick_free_ids_and_leave_by_themselves(site):
    master = site.start("master", "--watch")
    staying = site.start("slave", "-j", "1")
    site.await_events("slave_joined")
    leaving = site.run("slave", "-j", "1", "--idle-timeout", "0.2")
    assert "Slave 02 has left" in leaving.err and "--idle-timeout" in leaving.err
    (site.flags / "flag01.txt").write_text("quit\n")
    assert "Slave 01 has left after 0 tasks: it was told to quit" in staying.finish().err
    site.run("quit")
    master.finish()
