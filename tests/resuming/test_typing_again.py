"""Typing a command again: an old answer never passes for a new one, and good work is kept."""

import os
import shutil
import sys
import time

import pytest
from harness import AT_GATE, PROJECT, mark, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports reads")


def read(site, name):
    return (site.path / name).read_text()


def to_run(process):
    """Return what the first line says about the tasks that run."""
    return process.err.partition("\n")[0].partition("still running, ")[2]


def test_scripts_run_again_for_their_modules_data_and_interpreter(site):
    site.write("t/_h.py", "K = 1")
    site.write("t/in/d.txt", "old")
    site.write("t/a.py", "import _h; print(_h.K)")
    site.write("t/b.py", "print(open('in/d' + '.txt').read())")
    site.write("t/c.py", "print()")
    compiling = {"PYTHONDONTWRITEBYTECODE": None}
    site.start_program(sys.executable, "t/a.py", env=compiling).finish()
    command = "run", "t", "-j1"
    site.run(*command)

    site.write("t/_h.py", "K = 22")
    site.write("t/in/d.txt", "newer")
    site.write("t/notes.md", "")
    shown = site.run("show", "1.1").out
    assert "_h.py (changed since)" in shown
    assert "--- _h.py, as it was then ---\nK = 1\n" in shown
    assert to_run(site.run(*command)) == "2 to run: _h.py changed (1), in/d.txt changed (1)."
    assert (read(site, "t/a.py.out"), read(site, "t/b.py.out")) == ("22\n", "newer\n")

    (site.scratch / "venv/bin").mkdir(parents=True)
    (site.scratch / "venv/bin/python").symlink_to(sys.executable)
    venv = {"VIRTUAL_ENV": str(site.scratch / "venv"), "CONDA_PREFIX": None}
    venv["PATH"] = f"{site.scratch}/venv/bin:{os.environ['PATH']}"
    assert site.run(*command, "--dry-run", env=venv).out.count("# another Python") == 3


def test_lines_run_again_for_programs_behind_wrappers_variables_and_lost_products(site):
    def write_programs(word):
        site.write("sim", f"#!/bin/sh\necho {word}\n").chmod(0o755)
        site.write("p.awk", f'BEGIN {{ print "{word}" }}')
        site.write("mod.py", f"print('{word}')")

    lines = "timeout 10m ./sim", "nice sh sim", "awk -f p.awk", "python -m mod", "echo $MODE"
    site.write("list", "\n".join([*lines, "echo hi > o.txt", "echo kept; echo noise >&2"]))
    write_programs("old")
    site.run("run", "list", "-j1", env={"MODE": "old"})
    write_programs("newer")
    (site.path / "o.txt").unlink()
    assert site.run("run", "list", "-j1", "--keep").out == "old\n" * 5 + "kept\n"
    again = site.run("run", "list", "-j1", env={"MODE": "newer"})
    assert again.out == "newer\n" * 5 + "kept\n"
    assert to_run(again).startswith("6 to run: sim changed (2)")
    assert read(site, "o.txt") == "hi\n"


def test_a_product_that_another_job_overwrote_is_made_again(site):
    site.write("list", "a")
    for size in ("50", "10", "50", "10"):
        site.run("run", "list", "-j1", "--command", f"sh -c 'echo {size} | tee $0' {{}}.small")
        assert read(site, "a.small") == f"{size}\n"


def test_several_slots_are_not_misled_by_their_own_writes(site):
    for name in "abcdefgh":
        site.write(f"d/{name}.txt", "x\n")
    script = """sed -i s/x/xx/ $1; gzip -k $1; echo $1 | tee -a all.log
        mkdir work$$; cp $1 work$$/copy; cat work$$/copy > out$$.part; rm -r work$$
        mv out$$.part out$$.dat"""
    site.write("sim.sh", script)
    command = "fsdispatch run d -j4 --command 'sh sim.sh {}' > run.log 2>&1"
    site.start_program("sh", "-c", command).finish()
    site.write("notes.md", "")
    site.start_program("sh", "-c", command).finish()
    assert "8 tasks: 8 already done" in read(site, "run.log")

    site.write("d/c.txt", "xx\nby hand\n")
    refusal = site.run("run", "d", "--command", "sh sim.sh {}", status=2).err
    assert "d/c.txt changed, but job 1 seems to have edited that in place" in refusal
    assert "(1.3)" in refusal
    assert read(site, "all.log").count("\n") == 8


def test_edits_during_a_run_are_named_and_redone(site):
    site.write("a.txt", "1\n")
    site.write("sim.sh", "echo A")
    wait = 'touch "$SCRATCH/marks"; ' + AT_GATE
    site.write("list", f"sh sim.sh\nwc -l < a.txt; {wait}\nsh sim.sh 2\n")
    running = site.start("run", "list", "-j1")
    wait_until((site.scratch / "marks").exists)
    site.write("a.txt", "1\n" * 1000)
    site.write("sim.sh", "echo B")
    site.open_gate()
    assert "2 results went out of date during the run" in running.finish().err
    site.write("sim.sh", "echo A")
    assert site.run("run", "list", "-j1").out == "A\n1000\nA\n"


def test_a_filter_runs_again_for_what_it_read_at_its_start_and_for_a_lines_file(site):
    site.write("list", "1.txt\n2.txt\n")
    site.write("f.sh", 'k=$(cat k.txt); while read line; do echo "$k$(cat $line)"; done')
    site.write("1.txt", "1")
    site.write("2.txt", "2")
    command = "run", "list", "-j1", "--filter", "sh f.sh"
    for text in ("a", "bb"):
        site.write("k.txt", text)
        process = site.run(*command)
        assert process.out == f"{text}1\n{text}2\n"
        assert "out of date" not in process.err
    site.write("2.txt", "22")
    assert site.run(*command).out == "bb1\nbb22\n"


def test_a_later_job_lists_and_judges_its_inputs_when_it_starts(site):
    for names, version in (("a", "v1"), ("a\nb", "version2")):
        site.write("names", names)
        site.write("make.sh", f"mkdir -p mid; echo {version} > mid/$1.txt")
        first = site.run("submit", "names", "--command", "sh make.sh {}").out.strip()
        site.run("run", "mid", "-j1", "--glob", "*.txt", "--command", "cat {}", "--after", first)
    assert read(site, "mid/a.txt.out") == read(site, "mid/b.txt.out") == "version2\n"


def test_with_a_key_a_script_behind_a_wrapper_does_not_run_altered(site):
    key = site.scratch / "key"
    key.write_text("k" * 64)
    key.chmod(0o600)
    keyed = {"FSDISPATCH_KEY_FILE": str(key)}
    site.write("sim", "true")
    site.write("list", "timeout 10m sh sim")
    site.run("submit", "list", env=keyed)
    site.write("sim", mark("altered"))
    site.start("slave", "-j1", env=keyed)
    assert "sim is not what was submitted" in site.run("master", env=keyed, status=1).err
    assert site.marks() == []


def test_with_no_inotify_instance_a_change_stops_the_command_until_it_is_accepted(site):
    no_watch = "from fsdispatch.system.file_watch import FileWatch\n"
    no_watch += "def refuse(*_): raise OSError(24, 'Too many open files')\n"
    no_watch += "FileWatch.__init__ = refuse\n"
    (site.scratch / "sitecustomize.py").write_text(no_watch)
    site.write("list", "echo one")
    site.run("run", "list", "-j1", env={"PYTHONPATH": str(site.scratch)})
    site.write("data.txt", "")
    os.utime(site.path / "data.txt", (time.time() + 60,) * 2)
    refusal = site.run("run", "list", "-j1", status=2).err
    assert "data.txt changed" in refusal
    assert "--keep" in refusal
    assert to_run(site.run("run", "list", "-j1", "--keep")) == "0 to run."


def test_results_of_format_1_are_kept_unless_their_script_has_changed(site):
    shutil.copytree(PROJECT / "tests/farms/format1", site.path, dirs_exist_ok=True)
    site.flags.chmod(0o700)
    (site.flags / "masters/000003").unlink()  # This spares the wait for the killed master.
    site.write("tasks/a.sh", "echo newer")
    assert to_run(site.run("run", "tasks", "-j1")) == "1 to run: a.sh changed (1)."
    assert read(site, "tasks/a.sh.out") == "newer\n"
