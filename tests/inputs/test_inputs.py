"""Lists, tables, sweeps and folders of data, run through the installed command."""

import csv
import io
import os
import signal

import pytest
from harness import AT_GATE, mark, wait_until


@pytest.mark.share
@pytest.mark.ci_share(only="nfs3")
@pytest.mark.slow
def test_three_of_200_files_fail_and_are_listed_explained_and_rerun(site):
    bad = {7, 70, 170}
    for n in range(200):
        site.write(f"data/{n}.txt", "bad\n" if n in bad else f"{n}\n")
    check = f'read x < {{}}; {mark("$x")}; [ "$x" != bad ] || {{ echo corrupt >&2; exit 1; }}'
    site.write("files.txt", "".join(f"data/{n}.txt\n" for n in range(200)))
    site.run("run", "files.txt", "--command", check, "-j", "2", status=1)

    listed = site.run("results", "--failed", machine=2).out.splitlines()
    assert listed == [f"1.{n + 1}\tdata/{n}.txt\texit 1: corrupt" for n in sorted(bad)]
    assert "--- stderr ---\ncorrupt" in site.run("show", "data/70.txt", machine=2).out
    for n in bad:
        site.write(f"data/{n}.txt", f"{n}\n")
    site.run("retry", "-j", "2", machine=3)
    assert sorted(map(int, site.marks()[200:])) == sorted(bad)
    assert site.status()["tasks"]["done"] == 200


@pytest.mark.share
@pytest.mark.ci_share(only="nfs4")
def test_after_an_interruption_only_new_and_unfinished_lines_run(site):
    lines = [f"{mark(n)}; {AT_GATE if n >= 10 else ':'}; echo {n}\n" for n in range(20)]
    site.write("list.txt", "".join(lines))
    run = site.start("run", "list.txt", "-j", "1")
    site.await_marks(11)
    run.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in run.err)
    run.send_signal(signal.SIGINT)
    assert "Type the same command again" in run.finish(130).err

    site.open_gate()
    site.write("list.txt", "".join([f"{mark('new')}; echo new\n", *lines]))
    again = site.run("run", "list.txt", "-j", "1", machine=2)
    assert "21 tasks: 10 already done, 0 still running, 11 to run" in again.err.splitlines()[0]
    assert sorted(site.marks()[11:]) == [*map(str, range(10, 20)), "new"]
    assert again.out.split() == ["new", *map(str, range(20))]


def test_values_stay_literal_and_outputs_keep_input_order(site):
    values = ["it's", '"$(touch pwned)"', "two\nlines", "-n", "a  *", "same", "same"]
    template = """[ {#} != 1 ] || sleep 0.2; printf '[%s]' "{}" | awk '{print}'"""
    run = site.run("run", "-", "-0", "--command", template, "-j", "3", input="\0".join(values))
    assert run.out == "".join(f"[{value}]\n" for value in values)
    assert not (site.path / "pwned").exists()


def test_sweeps_and_arrays_run_afresh_and_shuffling_keeps_the_order(site):
    sweep = ("run", "--command", f"{mark('x')}; echo {{2}}{{1}}", ":::", "a", "b", ":::", "-1", "2")
    assert site.run(*sweep).out == site.run(*sweep).out == "-1a\n2a\n-1b\n2b\n"
    assert len(site.marks()) == 8
    template = f"{mark('{}')}; echo {{}}"
    run = site.run("run", "--array", "1-40", "--shuffle", "-j", "1", "--command", template)
    in_order = [str(n) for n in range(1, 41)]
    assert run.out.split() == in_order != site.marks()[8:]
    assert sorted(site.marks()[8:], key=int) == in_order


def test_a_spreadsheets_table_stays_text_and_never_comes_back_as_a_formula(site):
    site.write("p.csv", "\ufeffid;Café\r\n007;=1+1\r\n;\r\n\r\n-5;@é".encode())
    refused = site.run("run", "--table", "p.csv", "--command", "echo {cafe}", status=2)
    assert "no such column" in refused.err and not site.flags.exists()
    run = site.run("run", "--table", "p.csv", "--command", "echo {Café} {id}")
    assert run.out == "=1+1 007\n@é -5\n"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    plain = site.run(
        "run", "--table", "p.csv", "--command", "echo {2}", "--dry-run", env=ascii_only
    )
    assert "@é" in plain.out
    rows = list(csv.DictReader(io.StringIO(site.run("results", "--format", "csv").out)))
    assert [(row["id"], row["Café"], row["stdout"]) for row in rows] == [
        ("007", "'=1+1", "'=1+1 007"),
        ("-5", "'@é", "'@é -5"),
    ]


def test_short_tasks_share_files_but_nothing_else(site):
    rude = ["cd /; X=1; export X", "exit 7", "kill -9 $$", "kill 0", "exec >&-"]
    lines = [line for each in rude for line in (each, 'echo "$PWD$X"')]
    site.write("list.txt", "\n".join(lines + ["true"] * 100))
    run = site.run("run", "list.txt", "-j", "2", status=1)
    assert run.out == f"{site.path}\n" * 5
    rows = site.results()
    assert [row["exit_code"] for row in rows[:10:2]] == [0, 7, -9, -15, 0]
    assert set(rows[0]) >= {"task", "input", "state", "stdout", "slave", "attempts", "seconds"}
    assert len(list((site.path / "list.txt.results").iterdir())) < 5


def test_a_changed_input_or_program_runs_again_and_dry_run_touches_nothing(site):
    for name in ("a.txt", "deep/b.txt", "c.dat"):
        site.write(f"in/{name}", "1")
    site.write("tool.sh", mark("$1"))
    command = ("run", "in", "--recursive", "--glob", "*.txt", "--command", "sh tool.sh {/.}")
    assert site.run(*command, "--dry-run").out == "sh tool.sh a\nsh tool.sh b\n"
    assert not site.flags.exists()
    site.run(*command)
    site.write("in/deep/b.txt", "22")
    site.run(*command)
    assert site.marks()[2:] == ["b"]
    site.write("tool.sh", mark("new-$1"))
    site.run(*command)
    assert sorted(site.marks()[3:]) == ["new-a", "new-b"]


def test_standard_input_is_a_stream_and_a_closed_pipe_ends_the_run(site):
    producer = f"echo 'echo first'; {AT_GATE}; yes 'echo more'"
    pipeline = site.start_program("sh", "-c", f"({producer}) | fsdispatch run - | head -n 2")
    site.await_events("completed")
    site.open_gate()
    assert pipeline.finish().out == "first\nmore\n"
    assert site.status()["tasks"]["running"] == 0


def test_a_pipe_that_does_not_block_is_read_to_its_end(site):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    run = site.start("run", "-", "-j", "1", stdin=reader)
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe:
        print(f"{mark('one')}; echo one", file=pipe)
        site.await_marks(1)
        print("echo two", file=pipe)
    assert run.finish().out == "one\ntwo\n"
