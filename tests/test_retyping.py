"""Typing a command again, or twice at once, passes off no old answer and destroys nothing."""

import json
import signal
import sys

import pytest
from harness import AT_GATE, mark, wait_until


@pytest.mark.share
def test_out_files_of_the_user_and_of_the_task_are_kept(site):
    site.write("tasks/own.sh", "echo precious > own.sh.out; seq 50000")
    site.write("tasks/old.sh", "echo new; echo new >&2")
    site.write("tasks/old.sh.err", "notes")
    for options in ([], ["--again"]):
        assert "had not written" in site.run("run", "tasks", "-j", "1", *options).err
        tasks = site.path / "tasks"
        assert (tasks / "own.sh.out").read_text() == "precious\n"
        assert (tasks / "own.sh.stdout").read_text().endswith("\n50000\n")
        assert (tasks / "old.sh.err").read_text() == "notes"
        files = json.loads((tasks / "old.sh.result.json").read_text())["files"]
        assert files == {"out": "old.sh.out", "err": "old.sh.stderr"}
    assert site.run("results").out.endswith("\n50000\n")
    site.run("clean", "--all")
    assert sorted(p.name for p in tasks.iterdir()) == [
        "old.sh",
        "old.sh.err",
        "own.sh",
        "own.sh.out",
    ]


def test_a_deleted_output_is_made_again_unless_it_was_empty(site):
    site.write("tasks/a.sh", f"{mark('a')}; seq 50000")
    site.write("tasks/b.sh", mark("b"))
    site.run("run", "tasks", "-j", "1")
    for name in ("a.sh.out", "b.sh.out"):
        (site.path / "tasks" / name).unlink()
    assert "has been removed" in site.run("results", status=2).err
    site.run("run", "tasks", "-j", "1")
    assert site.marks() == ["a", "b", "a"]


def test_a_program_that_an_input_names_or_that_is_on_the_path_is_tracked(site):
    site.write("names.txt", "A\nB\n")
    site.write("B.py", "print('b')")
    env = {"HOME": str(site.path), "PATH": f"{site.path}/bin:/usr/bin:/bin"}
    for version in ("one", "two"):
        site.write("A.py", f"print('{version}')")
        run = site.run("run", "names.txt", "--command", sys.executable + " {}.py")
        assert run.out == f"{version}\nb\n"
        site.write("bin/sim", f"#!/bin/sh\necho {version}").chmod(0o755)
        assert site.run("run", "names.txt", "--command", "sim", env=env).out == f"{version}\n" * 2
    assert "1 already done" in run.err


def test_a_script_is_not_taken_for_a_list(site):
    site.write("a.sh", f"#!/bin/sh\n{mark('ran')}\n")
    assert "--glob a.sh" in site.run("run", "a.sh", status=2).err


def test_a_second_run_of_a_rewritten_list_leaves_the_first_its_tasks(site):
    site.write("list.txt", f"{mark('first')}; {AT_GATE}; echo first\n")
    first = site.start("run", "list.txt", "-j", "1")
    site.await_marks(1)
    site.write("list.txt", "echo second\n")
    assert site.run("run", "list.txt", "-j", "1").out == "second\n"
    site.open_gate()
    assert first.finish().out == "first\n"


def test_two_pipes_that_start_alike_are_two_jobs(site):
    for count in (5000, 4500):
        site.run("submit", "-", "--filter", "cat", input="".join(f"{n}\n" for n in range(count)))
    assert [job["tasks"]["total"] for job in site.status()["jobs"]] == [5000, 4500]


def test_ctrl_c_in_one_terminal_spares_the_same_command_in_another(site):
    site.write("list.txt", f"{mark('ran')}; {AT_GATE}; echo done\n" * 3)
    first = site.start("run", "list.txt", "-j", "1")
    site.await_marks(1)
    second = site.start("run", "list.txt", "-j", "1")
    site.await_marks(2)
    first.send_signal(signal.SIGINT)
    wait_until(lambda: site.events("answered"))
    site.open_gate()
    first.finish(130)
    assert (second.finish().out, len(site.marks())) == ("done\n" * 3, 3)


def test_run_also_runs_the_jobs_that_it_comes_after(site):
    site.run("submit", ":::", mark("first"), "--name", "first")
    site.run("run", ":::", mark("second"), "--after", "first")
    assert site.marks() == ["first", "second"]
