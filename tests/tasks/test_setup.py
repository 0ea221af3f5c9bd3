"""`--setup` runs once on each slave, and the tasks get its variables."""

import os
import venv

import pytest

from fsdispatch import Executor, Farm


@pytest.fixture(autouse=True)
def home(site, monkeypatch):
    site.write("home/.bash_profile", "load() { export PATH=$PWD/$1:$PATH LOADED=$1; }; cd /\n")
    monkeypatch.setenv("HOME", str(site.path / "home"))
    return {"HOME": str(site.path / "home")}


def test_it_runs_once_for_all_slots_and_outdates_no_result(site, home):
    tool = site.write("v1/tool", '#!/bin/sh\necho "$1 $2"; echo >> ran\n')
    tool.chmod(0o755)
    site.write("env.sh", "load v1\n")
    site.write("list.txt", "a\nb\nc\n")
    words = ["run", "list.txt", "-j3", "--command", "tool {} $LOADED", "--setup"]
    setup = "echo noise; echo once >> setups; source env.sh"
    assert site.run(*words, setup, env=home).out == "a v1\nb v1\nc v1\n"
    assert (site.path / "setups").read_text() == "once\n"

    def outdated(setup=setup):
        return site.run(*words, setup, "--dry-run", env={**home, "LOADED": "other"}).out

    assert outdated() == ""
    assert len(outdated("load v1").splitlines()) == 3
    site.write("env.sh", "load v2\n")
    assert "env.sh changed" in outdated()
    site.write("env.sh", "load v1\n")
    tool.write_text("#!/bin/sh\n")
    assert "tool changed" in outdated()


def test_a_failure_is_the_slaves_and_another_slave_does_the_work(site, home):
    setup = 'echo >> "tried-$SOUND"; test "$SOUND" || { echo no such module >&2; false; }'
    site.run("submit", "--array", "1-8", "--command", "echo {}", "--setup", setup)
    site.start("master", "--watch")
    site.start("slave", "-j2", env=home)
    site.await_events("handed_back", 2)
    site.start("slave", "-j1", env={**home, "SOUND": "yes"})
    with Farm(site.flags) as farm:
        assert farm.job().wait().succeeded
    assert "its setup failed (exit 1: no such module)" in site.events("handed_back")[0]["unable"]


def test_scripts_run_under_the_environment_that_it_activates(site, home):
    venv.create(site.path / "env", symlinks=True)
    site.write("tasks/a.py", "import sys; print(sys.prefix)")
    words = ["run", "tasks", "--setup", ". env/bin/activate"]
    site.run(*words, env=home)
    assert (site.path / "tasks/a.py.out").read_text() == f"{site.path}/env\n"
    assert site.run(*words, "--dry-run", env=home).out == ""


def test_a_graphs_task_may_have_its_own(site):
    with Farm(site.flags) as farm, farm.graph(slots=1, setup="load job") as graph:
        show = "echo ${LOADED-none}"
        tasks = [graph.add(show, setup=each) for each in (None, "load own", "", None)]
        assert [task.wait().text for task in tasks] == ["job\n", "own\n", "none\n", "job\n"]
        assert os.environ["PATH"] in graph.add("echo $PATH").wait().text
        assert "it ended the shell" in graph.add("true", setup="exit").wait().reason


def test_python_calls_get_its_variables():
    with Executor(slots=1, setup="load calls") as pool:
        assert pool.submit(os.getenv, "LOADED").result() == "calls"
