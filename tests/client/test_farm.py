"""`Farm`, called as a user's program would call it."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import AT_GATE, mark, wait_until

from fsdispatch import Farm, FarmError
from fsdispatch.client import connection


@pytest.fixture
def farm(site, monkeypatch):
    monkeypatch.chdir(site.path)
    monkeypatch.setenv("SCRATCH", str(site.scratch))
    with Farm(site.flags) as farm:
        yield farm


def texts(results):
    return [result.text for result in results]


@pytest.mark.parametrize(
    ("inputs", "options", "expected"),
    [
        (["a b", "$(x)", 3], {"command": "echo {}"}, ["a b\n", "$(x)\n", "3\n"]),
        ([{"n": 1, "m": "x"}, {"m": "y", "n": 2}], {"command": "echo {m}{n}"}, ["x1\n", "y2\n"]),
        (None, {"sweep": [[1, 2], ["a"]], "command": "echo {1}{2}"}, ["1a\n", "2a\n"]),
        (None, {"array": "1-2", "command": "echo $A{}", "env": {"A": "="}}, ["=1\n", "=2\n"]),
        (None, {"table": "rows.csv", "command": "echo {size}"}, ["5\n"]),
        ("tasks", {}, ["script\n"]),
    ],
)
def test_each_kind_of_input_runs_and_gives_its_results_in_order(
    farm, site, inputs, options, expected
):
    site.write("rows.csv", "name,size\na,5\n")
    site.write("tasks/a.sh", "echo script")
    job = farm.run(inputs, slots=2, **options)
    assert (job.succeeded, job.state, texts(job.results())) == (True, "done", expected)


def test_a_failure_is_a_result_and_can_be_retried(farm, site):
    job = farm.run(["echo fine", "cat missing || exit 7"], slots=1, name="pair")
    (failure,) = job.results(failed=True)
    assert (failure.task, failure.exit_code, failure.ok, job.succeeded) == ("1.2", 7, False, False)
    assert b"missing" in failure.stderr
    site.write("missing", "found")
    assert job.retry() == 1
    assert texts(job.wait().results()) == ["fine\n", "found"]
    assert farm.job("pair").counts.done == 2
    assert farm.task("1.2").result().attempts == 2
    assert [(each.id, each.why_kept) for each in farm.clean(job).jobs] == [(1, "")]
    with pytest.raises(FarmError, match="is gone"):
        job.wait()


def test_results_can_be_followed_while_later_tasks_still_run(farm, site):
    job = farm.submit(["echo first", f"{AT_GATE}; echo second"], slots=2)
    results = job.follow()
    assert next(results).text == "first\n"
    with pytest.raises(TimeoutError):
        job.wait(0)
    site.open_gate()
    assert texts(results) == ["second\n"]
    assert farm.status().master is None


def test_waiting_with_no_slave_says_so_and_a_slave_then_does_the_work(farm, caplog, monkeypatch):
    monkeypatch.setattr(connection, "STUCK_SECONDS", 0)
    first = farm.submit(["echo 1"])
    second = farm.submit(["echo 2"], after=first)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(first.wait)
        wait_until(lambda: "Job 1 waits: no slave is running" in caplog.text)
        slave = threads.submit(farm.work, slots=1, id="here")
        assert waiting.result() is first
        assert farm.serve()
        assert slave.result() == 2
    assert [(each.slave, each.text) for each in second.results()] == [("here", "2\n")]


def test_jobs_can_be_paused_resumed_and_cancelled_with_no_master(farm):
    job = farm.submit(range(3), command="echo {}")
    assert (farm.pause(), job.state) == ([1], "paused")
    assert (farm.resume(job), job.state) == ([1], "waiting")
    farm.task("1.2").cancel()
    assert job.cancel() == 2
    assert [each.state for each in job.wait().results()] == ["cancelled"] * 3


def test_a_graph_grows_from_the_output_of_its_own_tasks(farm, site):
    (site.path / "sub").mkdir()
    with farm.graph("grown", slots=2) as graph:
        names = graph.add("echo a b", name="list")
        made = [
            graph.add(["sh", "-c", 'echo "$0$FSDISPATCH_CPUS" > $0', name], cwd="sub", cpus=2)
            for name in names.wait().text.split()
        ]
        joined = graph.add("cat a b", cwd="sub", after=[names, *made])
    assert (joined.result().text, graph.succeeded) == ("a2\nb2\n", True)
    assert farm.task("list").id == names.id
    shown = site.run("show", joined.id).out
    assert f"Command   cat a b\nFolder    {site.path / 'sub'}\nNeeds     1 cpu\n" in shown
    assert "After     1.1, 1.2, 1.3\n" in shown
    with pytest.raises(RuntimeError, match="closed"):
        graph.add("true")


def test_a_task_has_its_own_limits_and_its_failure_stops_those_after_it(farm, site):
    with farm.graph(slots=2) as graph:
        slow = graph.add("sleep 600", timeout=0.01)
        flaky = graph.add("cat mended", retries=1)
        after = graph.add("echo ran", after=flaky)
        assert "task 1.2, which failed" in after.wait().reason
        assert (flaky.result().attempts, slow.wait().state) == (2, "failed")
        site.write("mended", "")
        graph.retry()
        assert after.wait().text == "ran\n"
    assert not graph.succeeded


def test_an_exception_in_the_with_block_cancels_the_graph(farm):
    with pytest.raises(KeyError), farm.graph() as graph:
        task = graph.add("true")
        raise KeyError
    assert (task.state, graph.state) == ("cancelled", "cancelled")


def test_a_graph_that_is_left_open_is_stored_whole_when_the_farm_closes(farm):
    graph = farm.graph()
    graph.add("echo b", after=graph.add("echo a"))
    farm.close()
    assert texts(Farm(farm.path).job().wait(slots=1).results()) == ["a\n", "b\n"]


def test_with_a_key_a_graph_refuses_a_program_that_was_altered(site):
    key = site.write("key", "0123456789abcdef")
    key.chmod(0o600)
    site.write("job.sh", "echo mine")
    with Farm(site.path / "keyed", key_file=key) as farm:
        graph = farm.graph()
        task = graph.add("sh job.sh", cwd=site.path)
        site.write("job.sh", "echo theirs")
        graph.wait(slots=1)
        assert "not what was submitted" in task.result().reason


def test_a_temporary_farm_refuses_what_it_can_never_run_and_is_removed(monkeypatch):
    monkeypatch.setattr(connection, "STUCK_SECONDS", 0)
    with Farm.temporary() as farm, pytest.raises(FarmError, match=r"cannot run .* the tag gpu"):
        farm.submit(["true"], needs="gpu", slots=1).wait()
    assert not os.path.exists(farm.path)


def test_keyboard_interrupt_stops_a_run_and_the_same_call_resumes_it(farm, site):
    tasks = [mark("quick"), f"{mark('slow')}; {AT_GATE}"]
    code = f"""
import signal, fsdispatch
# A test suite that runs in the background of a shell inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
fsdispatch.Farm().run({tasks!r}, slots=1)
"""
    program = site.start_program(sys.executable, "-c", code)
    site.await_marks(2)
    site.await_events("completed")
    program.send_signal(signal.SIGINT)
    program.wait()
    assert farm.job().state == "interrupted"
    site.open_gate()
    assert farm.run(tasks, slots=1).succeeded
    assert site.marks() == ["quick", "slow", "slow"]


@pytest.mark.parametrize(
    ("inputs", "options", "error", "words"),
    [
        (None, {}, TypeError, "exactly one of"),
        ([], {}, ValueError, "no values"),
        ([1], {"command": abs}, TypeError, "use Executor"),
        ([None], {"command": "echo"}, TypeError, "strings, paths and numbers"),
        ([(1, 2), (3,)], {"command": "echo"}, ValueError, "Input 2"),
        (["a\0"], {"command": "echo"}, ValueError, "NUL"),
        (range(10**12), {"command": "echo"}, FarmError, "at most"),
        (None, {"sweep": {"a": "xy"}, "command": "echo"}, TypeError, "lists of values"),
        (["true"], {"memory": 4}, TypeError, "no option 'memory'.* memory_mb"),
        (["true"], {"notify": print}, TypeError, "shell command"),
        (["true"], {"cpus": 0}, ValueError, "at least 1"),
        (["true"], {"slots": -1}, ValueError, "slots"),
        ("missing.txt", {}, FarmError, "Cannot read missing.txt"),
    ],
)
def test_a_bad_argument_is_refused_before_the_farm_is_touched(farm, inputs, options, error, words):
    with pytest.raises(error, match=words):
        farm.submit(inputs, **options)
    assert os.listdir(os.path.join(farm.path, "feeds")) == []


def test_a_bad_task_is_refused_and_the_graph_stays_usable(farm):
    graph, other = farm.graph(at_most_once=True), farm.graph()
    for command, options, error in [
        ("", {}, ValueError),
        (print, {}, TypeError),
        ("true", {"after": ["1.1"]}, TypeError),
        ("true", {"after": other.add("true")}, ValueError),
        ("true", {"retries": 1}, ValueError),
        ("true", {"priority": 1}, TypeError),
    ]:
        with pytest.raises(error):
            graph.add(command, **options)
    assert (graph.add("true").id, graph.counts.total) == ("1.1", 1)


FLOW = """
[steps.greet]
command = "echo hello > {text}"
outputs = { text = "text.txt" }

[outputs]
greeting = "greet.text"
"""


def test_a_workflow_file_is_previewed_run_and_submitted(farm, site):
    site.write("flow.toml", FLOW)
    assert farm.preview("flow.toml")[0] == "greet: echo hello > {text}"
    job = farm.run("flow.toml", slots=1)
    assert job.succeeded and job.outputs == [os.path.join("flow.toml.results", "greeting.txt")]
    assert (site.path / job.outputs[0]).read_text() == "hello\n"
    assert [result.state for result in job.results()] == ["done"]
    assert farm.submit("flow.toml", again=True, slots=1).wait().succeeded
    assert farm.submit("flow.toml", again=True).wait(slots=1).succeeded
    with pytest.raises(FarmError, match="shuffle does not go with a workflow"):
        farm.run("flow.toml", shuffle=True)


def test_a_run_notifies_and_reports_and_the_farm_then_tells_what_happened(farm, site, capfd):
    job = farm.run(["test -e mended"], notify="cat >> events", report="live.html", slots=1)
    assert '"event"' in (site.path / "events").read_text()
    farm.report(site.path / "later.html")
    assert all("test -e" in (site.path / name).read_text() for name in ("live.html", "later.html"))
    assert "State     failed" in farm.show("1.1") and "is failed" in farm.show(job.name)
    assert any("failed 1.1" in line for line in farm.log())
    assert farm.tuples() == []
    site.write("mended", "")
    assert farm.retry_here(job, slots=1) == 1 and job.succeeded
    assert capfd.readouterr() == ("", "")


def test_a_master_takes_a_job_of_its_own(farm, site):
    slave = site.start("slave", "-j", "1")
    assert farm.serve([1, 2], command="echo {}")
    assert [result.text for result in farm.job().results()] == ["1\n", "2\n"]
    slave.finish()
