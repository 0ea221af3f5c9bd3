"""`--notify`."""

import json
import signal

import pytest
from harness import AT_GATE, is_alive, mark, wait_until

from fsdispatch.views.notifier import send

RECORD = ("--notify", 'cat >> "$SCRATCH/marks"')


def told(site, count=0):
    lines = site.await_marks(count) if count else site.marks()
    return [json.loads(line) for line in lines]


def outline(events):
    return [(each["event"], each["job"]["id"]) for each in events]


@pytest.mark.share
@pytest.mark.ci_share(only="nfs4")
def test_events_come_in_order_as_data_and_before_the_command_exits(site):
    emit = "fsdispatch emit '$(touch owned)'; fsdispatch emit two"
    site.write("list.txt", f"{emit}\necho the cause >&2; exit 3\nexit 4\n")
    slow = 'sleep 0.2; echo chatter; cat >> "$SCRATCH/marks"'
    run = site.run("run", "list.txt", "-j", "1", "--notify", slow, status=1)
    first, second, failure, end = told(site)
    assert (first["event"], first["task"], first["text"]) == ("emitted", "1.1", "$(touch owned)")
    assert second["text"] == "two"
    assert (failure["event"], failure["task"]) == ("first_failure", "1.2")
    assert (failure["exit_code"], failure["stderr"]) == (3, "the cause\n")
    assert (end["event"], end["job"]["state"]) == ("job_ended", "failed")
    assert end["summary"].endswith("1 of 3 done, 2 failed")
    assert not (site.path / "owned").exists()
    assert "chatter" not in run.out
    assert not any(b"chatter" in p.read_bytes() for p in site.flags.rglob("*") if p.is_file())


@pytest.mark.slow
def test_a_watching_master_tells_of_every_new_end_and_of_no_old_one(site):
    site.run("run", "--array", "1-1", "--command", "false {}", status=1)
    site.run("submit", "--name", "bad", "--array", "1-1", "--command", "exit {}")
    site.run("submit", "--after", "bad", "--array", "1-1", "--command", "true {}")
    master = site.start("master", "--watch", *RECORD)
    site.start("slave", "-j", "1")
    events = told(site, 3)
    assert outline(events) == [("first_failure", 2), ("job_ended", 2), ("job_ended", 3)]
    assert events[2]["job"]["state"] == "held"

    own = site.scratch / "own"
    job = ("--array", "1-2", "--command", "echo {}")
    site.run("submit", *job, "--wait", "--notify", f"cat >> {own}")
    assert outline([json.loads(own.read_text())]) == [("job_ended", 4)]
    site.run("retry", "1")
    assert outline(told(site, 6)[3:]) == [("job_ended", 4), ("first_failure", 1), ("job_ended", 1)]
    site.run("quit")
    master.finish()
    assert len(told(site)) == 6


def test_an_interrupted_job_is_told_and_a_failing_command_is_only_a_warning(site):
    site.write("list.txt", f"{mark('{}')}; {AT_GATE}\ntrue\n")
    notify = 'cat >> "$SCRATCH/marks"; echo no mail server >&2; exit 9'
    run = site.start("run", "list.txt", "-j", "1", "--notify", notify)
    site.await_marks(1)
    run.send_signal(signal.SIGINT)
    site.await_events("controlled")
    site.open_gate()
    assert "--notify failed on job_ended: exit code 9: no mail server" in run.finish(130).err
    assert told(site)[1]["job"]["state"] == "interrupted"


def test_submit_must_wait_to_notify(site):
    refused = site.run("submit", "--array", "1-1", "--command", "true {}", *RECORD, status=2)
    assert "Add --wait" in refused.err
    assert not site.flags.exists()


def test_a_command_that_hangs_is_killed_with_its_children(tmp_path):
    pid, timeout = tmp_path / "pid", 0.1
    while not (pid.exists() and pid.read_text()):  # A loaded machine needs longer to get that far.
        timeout *= 2
        assert "killed after" in send(f"sleep 600 & echo $! > {pid}; wait", {}, timeout)
    wait_until(lambda: not is_alive(int(pid.read_text())), "its child to die")
