"""Typing a command again, or twice at once, passes off no old answer and destroys nothing."""

import json
import re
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


@pytest.mark.slow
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


def test_kept_tasks_print_their_output_again_but_not_their_stderr(site):
    command = ["run", "list.txt", "--command", "echo out{}; echo err{} >&2"]
    site.write("list.txt", "1\n2\n")
    assert "err1\nerr2\n" in site.run(*command).err
    site.write("list.txt", "1\n2\n3\n")
    again = site.run(*command)
    assert (again.out, re.findall(r"err\d", again.err)) == ("out1\nout2\nout3\n", ["err3"])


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


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.share
def test_a_result_json_or_an_empty_out_of_the_user_or_the_task_is_kept(site):
    site.write("d/task.sh", "echo 0.97 > task.sh.result.json; : > task.sh.out; echo said")
    site.write("d/user.sh", f"{mark('user')}; echo said")
    site.write("d/user.sh.result.json", '{"attempt": 1, "files": {}}')
    theirs = contents(site.path / "d") | {"task.sh.result.json": "0.97\n", "task.sh.out": ""}
    site.start("slave", "-j", "1", machine=2)
    for _ in range(2):
        site.run("master", "d", "--keep-slaves")
        found = contents(site.path / "d")
        assert theirs.items() <= found.items()
        assert (found["task.sh.stdout"], found["user.sh.out"]) == ("said\n", "said\n")
        assert json.loads(found["user.sh.fsdispatch.result.json"])["state"] == "done"
    assert site.marks() == ["user"]
    site.run("clean", "--all")
    assert contents(site.path / "d") == theirs


def test_results_that_were_edited_are_kept_when_the_task_runs_again(site):
    site.write("d/a.sh", "seq 3")
    site.run("run", "d")
    summary = (site.path / "d/a.sh.result.json").read_text().replace("{", '{"note": "odd", ', 1)
    edits = {"a.sh.result.json": summary, "a.sh.out": "1\n"}
    for name, text in edits.items():
        site.write(f"d/{name}", text)
    site.run("run", "d", "--again")
    assert (edits | {"a.sh.stdout": "1\n2\n3\n"}).items() <= contents(site.path / "d").items()


def test_jobs_on_the_same_files_take_turns_and_others_in_the_folder_do_not_wait(site):
    for name in ("sub/a.txt", "sub/b.txt", "c.dat"):
        site.write(f"d/{name}", "")
    site.start("master", "--watch")
    site.start("slave", "-j", "4")
    site.run("submit", "d/sub", "--command", f": {{}}; {mark('first')}; {AT_GATE}; echo A")
    site.await_marks(2)
    site.run("submit", "d", "--recursive", "--glob", "*.txt", "--command", ": {}; echo B")
    site.run("submit", "d", "--glob", "*.dat", "--command", ": {}; echo C", "--wait")
    assert "job 1 is at work on the same files" in site.run("show", "2.1").out
    site.open_gate()
    outputs = lambda: [path.read_text() for path in site.path.glob("d/sub/*.out")]  # noqa: E731
    wait_until(lambda: outputs() == ["B\n", "B\n"], "the second job's outputs")


@pytest.mark.slow
def test_the_job_that_was_typed_last_owns_the_files_beside_an_input(site):
    for name in "ab":
        site.write(f"d/{name}.txt", "")
    first = ["run", "d", "--command", "test {/} = a.txt -o -e fixed && echo A"]

    def outputs():
        return {path.name: path.read_text() for path in site.path.glob("d/*out")}

    site.run(*first, status=1)
    site.run("run", "d", "--command", ": {}; echo B")
    site.write("fixed", "")
    assert "has left the files of a later job" in site.run("retry", "1").err
    assert outputs() == {"a.txt.out": "B\n", "b.txt.out": "B\n"}
    assert site.run("results", "1").out == "A\nA\n"
    site.run(*first)
    assert outputs() == {"a.txt.out": "A\n", "b.txt.out": "A\n"}


def test_files_of_the_user_that_are_named_like_results_are_inputs(site):
    site.write("d/gone.txt", "")
    site.run("run", "d", "--command", "cat")
    (site.path / "d/gone.txt").unlink()
    for name in ("trial.result.json", "trial.out"):
        site.write(f"d/{name}", "{}")
    listed = site.run("run", "d", "--command", "cat", "--dry-run").out
    assert listed == "cat d/trial.out  # new\ncat d/trial.result.json  # new\n"
