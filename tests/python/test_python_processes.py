"""What a Python call leaves running is part of it, unless its worker keeps that for later calls."""

import pytest
from harness import is_alive, wait_until

import fsdispatch

LATE = "until [ -e gate ]; do sleep 0.01; done; echo late; touch done"


@pytest.fixture
def run(site):
    folder = str(site.path)

    def run(statements):
        head = f"import multiprocessing, os, string, subprocess, sys\nos.chdir({folder!r})\n"
        exec(head + statements, namespace := {"result": None})
        return namespace["result"]

    return run


@pytest.mark.parametrize(
    "start",
    [
        f"subprocess.Popen({LATE!r}, shell=True)",
        f"os.system('({LATE}) &')",
        f"multiprocessing.get_context('fork').Process(target=os.system, args=[{LATE!r}]).start()",
    ],
)
def test_a_call_waits_for_what_it_left_running(site, run, start, capsys):
    with fsdispatch.Executor(site.flags, slots=1) as pool:
        future = pool.submit(run, start)
        try:
            wait_until(future.running)
            wait_until(lambda: "what it left running" in site.run("show", "1.1").out)
        finally:
            (site.path / "gate").touch()
        future.result()
        assert (site.path / "done").exists() and capsys.readouterr().out == "late\n"


@pytest.mark.slow
def test_show_names_what_was_killed_at_the_timeout(site, run):
    with fsdispatch.Executor(site.flags, slots=1, timeout=3) as pool:
        wait_until(lambda: not pool.submit(run, "").exception())  # The worker has started.
        task = f"1.{len(pool.futures()) + 1}"
        error = pool.submit(run, "subprocess.Popen(['sleep', '600'])").exception()
    assert "timed out" in str(error)
    assert "before it had finished: 'sleep 600'" in site.run("show", task).out


def test_a_process_that_the_worker_keeps_serves_later_calls_and_is_named(site, run, capsys):
    site.write("serving.py", "import os; os.system('sleep 601 & echo $! > pid')")
    starts = [
        "string.held = subprocess.Popen(['sleep', '600']); result = string.held.pid",
        "sys.path.append(os.getcwd()); import serving; result = int(open('pid').read())",
    ]
    with fsdispatch.Executor(site.flags, slots=1) as pool:
        pids = [pool.submit(run, start).result() for start in starts]
        pool.submit(run, "subprocess.run('true')").result()
        assert all(map(is_alive, pids)) and capsys.readouterr().err == ""
    shown = [site.run("show", f"1.{number}").out for number in (1, 2, 3)]
    assert "'sleep 600', to be killed" in shown[0] and "sleep 600" not in shown[1]
    assert "Started   '" in shown[1] and "Started" not in shown[2]
    wait_until(lambda: not any(map(is_alive, pids)))
