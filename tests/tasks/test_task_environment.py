"""The Python, locale, GPUs and slot that a task gets, and the limits that it runs under."""

import os
import sys
import venv

import pytest
from harness import SCRIPTS

from fsdispatch.commands.scripts import default_python
from fsdispatch.errors import FarmError
from fsdispatch.system import limits, machine

C_LOCALE = {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}


def test_scripts_run_under_the_active_venv_and_are_preloaded_there(site):
    prefix = site.path / "env"
    venv.create(prefix, symlinks=True)
    code = "import sys; print(sys.prefix, 'colorsys' in sys.modules)"
    site.write("tasks/a.py", code)
    site.write("tasks/b", f"#!/usr/bin/env python3\n{code}")
    env = {"VIRTUAL_ENV": str(prefix), "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    site.run("run", "tasks", "--preload", "colorsys", env=env)
    for name in ("a.py", "b"):
        assert (site.path / f"tasks/{name}.out").read_text() == f"{prefix} True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux preloads.")
def test_preload_keeps_the_submodules_that_scripts_import(site):
    code = "import sys; print('wsgiref.util' in sys.modules, 'colorsys' in sys.modules)\n"
    for name in "ab":
        site.write(f"tasks/{name}.py", code + "import wsgiref.util, colorsys")
    site.run("run", "tasks", "--preload", "wsgiref", "--slots", "1")
    outputs = [(site.path / f"tasks/{name}.py.out").read_text() for name in "ab"]
    assert outputs == ["False False\n", "True False\n"]


def test_of_two_active_environments_the_first_on_the_path_wins(tmp_path):
    for name in ("venv", "conda"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin/python").touch()
    both = {"VIRTUAL_ENV": f"{tmp_path}/venv", "CONDA_PREFIX": f"{tmp_path}/conda"}
    for first, second in (("venv", "conda"), ("conda", "venv")):
        path = f"{tmp_path}/{first}/bin:{tmp_path}/{second}/bin"
        assert default_python({**both, "PATH": path}) == f"{tmp_path}/{first}/bin/python"
    assert default_python({"CONDA_PREFIX": str(tmp_path)}) == sys.executable


@pytest.mark.parametrize("ctype", [None, "POSIX", "C.UTF-8"])
def test_tasks_and_notifications_get_the_users_locale(site, ctype):
    line = 'echo "${LC_CTYPE-None}"'
    words = ["run", "-", "--notify", f"{line} > told"]
    assert site.run(*words, input=line, env={**C_LOCALE, "LC_CTYPE": ctype}).out == f"{ctype}\n"
    assert (site.path / "told").read_text() == f"{ctype}\n"


def test_what_a_python_call_starts_gets_the_users_locale(site):
    program = """
import fsdispatch, subprocess
with fsdispatch.Executor("flags", slots=1) as pool:
    print(pool.submit(subprocess.getoutput, "echo ${LC_CTYPE-unset} $FSDISPATCH_SLOT").result())
"""
    assert site.start_program("python", "-c", program, env=C_LOCALE).finish().out == "unset 1\n"


@pytest.mark.parametrize(
    ("visible", "granted"),
    [
        ("3", ("3",)),
        ("", ()),
        ("-1", ()),
        ("NoDevFiles", ()),
        ("0, 2,-1,1", ("0", "2")),
        ("1,1", ("1",)),
        ("GPU-8932f937,MIG-c6d4f1ef", ("GPU-8932f937", "MIG-c6d4f1ef")),
        (None, ()),
    ],
)
def test_a_slave_offers_only_the_gpus_that_it_was_given(monkeypatch, visible, granted):
    variables = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "7", **variables})
    assert machine.gpu_names(None) == machine.gpu_names(len(granted)) == granted
    assert machine.gpu_names(0) == ()
    with pytest.raises(FarmError, match="Lower --gpus"):
        machine.gpu_names(len(granted) + 1)


def test_running_tasks_have_different_slots(site):
    meet = "touch $FSDISPATCH_SLOT; until [ -e 1 -a -e 2 -a -e 3 ]; do sleep 0.05; done"
    run = site.run(
        "run", "-j3", "--array", "1-3", "--command", f"{meet}; echo $FSDISPATCH_SLOT {{}}"
    )
    assert sorted(run.out.split()[::2]) == ["1", "2", "3"]


def test_no_task_starts_after_the_last_allowed_failure(site):
    command = "echo {} >> ran; sleep 0.1; test {} != 3"
    site.run("run", "-j1", "--max-fails", "1", "--array", "1-9", "--command", command, status=1)
    assert (site.path / "ran").read_text().split() == ["1", "2", "3"]


def limited(site, limit, *words):
    line = f'ulimit {limit}; exec {SCRIPTS}/fsdispatch "$@"'
    return site.start_program("bash", "-c", line, "-", *words)


def test_a_script_may_be_larger_than_memory(site):
    os.truncate(site.write("tasks/big.sh", "echo ran; exit\n"), 160 << 20)
    limited(site, "-v 150000", "run", "tasks", "-j1").finish()
    assert (site.path / "tasks/big.sh.out").read_text() == "ran\n"
    os.truncate(site.path / "tasks/big.sh", 3 << 30)
    assert "big.sh is over 1 GiB" in site.run("run", "tasks", status=2).err


def test_too_few_open_files_for_the_slots_is_refused_with_a_number_that_works(site):
    refused = limited(site, "-n 64", "run", "-j50", "--command", "echo", ":::", "a").finish(2)
    assert "`ulimit -n` allows 64" in refused.err and "give -j 8." in refused.err
    assert limited(site, "-n 64", "run", "-j8", "--command", "echo", ":::", "a").finish().out


def test_errors_name_the_limit_behind_them():
    assert "ulimit -v" in limits.limit_behind(MemoryError())
    assert "ulimit -u" in limits.limit_behind(RuntimeError("can't start new thread"))
    busy = BlockingIOError(11, "Resource temporarily unavailable")
    assert "ulimit -u" in limits.limit_behind(busy, starting_process=True)
    assert not limits.limit_behind(busy)
