"""Killing, freezing and interrupting masters and slaves."""

import json
import signal
from collections import Counter
from pathlib import Path

import psutil
import pytest
from harness import AT_GATE, is_alive, mark, wait_until

from fsdispatch.share import slaves
from fsdispatch.share.locate import open_farm
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.slave.thread import SlaveThread

# One child stays in the task's group, and one leaves for a session of its own.
TREE = f"setsid sleep 600 & {mark('$!')}; sleep 600 & {mark('$!')}; {mark('$$')}; wait"
FIRST_TIME = '[ "$FSDISPATCH_ATTEMPT" = 1 ]'


def await_death(pids):
    wait_until(lambda: not any(is_alive(int(pid)) for pid in pids), "the task's tree to end")


@pytest.mark.share
def test_a_hundred_scripts_survive_a_killed_slave_and_a_killed_master(site):
    for n in range(100):
        wait = f"{mark('$FSDISPATCH_SLAVE')}; {AT_GATE}; " if n >= 30 else ""
        site.write(f"tasks/t{n}.sh", f"{wait}echo $(({n} * {n}))")
    doomed = site.start("slave", "--id", "02", "-j", "1", machine=2)
    survivor = site.start("slave", "--id", "03", "-j", "2", machine=3)
    master = site.start("master", "tasks", "--lease", "3")
    wait_until(lambda: {"02", "03"} <= set(site.marks()), "both slaves to be at work")
    doomed.kill()
    master.kill()
    master.wait()
    site.open_gate()
    site.run("master", "tasks", "--lease", "3")
    survivor.finish()

    rows = site.results(machine=3)
    assert [(row["state"], row["stdout"]) for row in rows] == [
        ("done", f"{n * n}\n") for n in range(100)
    ]
    for n, row in enumerate(rows):
        assert (site.path / f"tasks/t{n}.sh.out").read_text() == f"{n * n}\n"
        record = json.loads((site.path / f"tasks/t{n}.sh.result.json").read_text())
        assert (record["state"], record["slave"]) == ("done", row["slave"])
    accepted = [task for e in site.events("completed") for r in e["done"] for task in range(*r)]
    assert sorted(accepted) == list(range(100))
    assert Counter(site.marks()) == {"02": 1, "03": 70}


@pytest.mark.share
def test_a_standby_adopts_what_runs_and_a_second_master_or_slave_is_refused(site):
    site.write("list.txt", f"{mark('ran')}; {AT_GATE}; echo fine\n")
    slave = site.start("slave", "--id", "02", "-j", "1", machine=2)
    first = site.start("master", "list.txt", "--lease", "3")
    site.await_marks(1)
    standby = site.start("master", "--standby", machine=3)
    assert "already has a master" in site.run("master", machine=3, status=2).err
    assert "already running" in site.run("slave", "--id", "02", machine=3, status=2).err
    first.kill()
    site.await_events("term_began", 2)
    site.open_gate()
    assert "1 of 1 done" in standby.finish().err
    slave.finish()
    assert site.marks() == ["ran"]
    assert site.run("results").out == "fine\n"


@pytest.mark.slow
def test_a_frozen_slave_loses_its_task_and_its_late_result_is_ignored(site):
    site.write("tasks/a.sh", f"{mark('$$')}; {AT_GATE}; echo $FSDISPATCH_SLAVE")
    frozen = site.start("slave", "--id", "cold", "-j", "1")
    site.start("master", "tasks", "--lease", "1", "--watch")
    stale = site.await_marks(1)
    frozen.send_signal(signal.SIGSTOP)
    site.start("slave", "--id", "warm", "-j", "1")
    site.await_marks(2)
    site.open_gate()
    site.await_events("published")
    await_death(stale)
    frozen.send_signal(signal.SIGCONT)
    assert site.await_events("slave_joined", 3)[-1]["slave"] == "cold.2"
    assert (site.path / "tasks/a.sh.out").read_text() == "warm\n"
    assert len(site.events("completed")) == 1
    assert "its slave was lost: it was silent for 1 s" in site.run("show", "tasks/a.sh").out


def test_a_frozen_master_is_deposed_and_stops_when_it_wakes(site):
    site.write("list.txt", f"{mark('ran')}; {AT_GATE}\n")
    site.start("slave", "-j", "1")
    old = site.start("master", "list.txt", "--lease", "1")
    site.await_marks(1)
    old.send_signal(signal.SIGSTOP)
    new = site.start("master", "list.txt")
    wait_until(lambda: "1 still running" in new.err, "the new master to adopt the task")
    old.send_signal(signal.SIGCONT)
    assert "Another master has taken over" in old.finish(2).err
    site.open_gate()
    new.finish()
    assert site.marks() == ["ran"]


# `fsdispatch`, which stops itself just as it is about to write the first output beside a task.
FROZEN_AS_IT_PUBLISHES = """
import signal
from fsdispatch.cli import main
from fsdispatch.share import result_files
publish = result_files.publish
def freeze_first(*arguments):
    result_files.publish = publish
    signal.raise_signal(signal.SIGSTOP)
    return publish(*arguments)
result_files.publish = freeze_first
main()
"""


def test_a_master_that_wakes_to_publish_an_old_result_puts_the_new_one_back(site):
    site.write("tasks/a.sh", "echo old")
    slave = site.start("slave", "-j", "1")
    words = ["master", "tasks", "--lease", "1"]
    old = site.start_program("python", "-c", FROZEN_AS_IT_PUBLISHES, *words)
    wait_until(lambda: psutil.Process(old.pid).status() == psutil.STATUS_STOPPED, "it to freeze")
    site.write("tasks/a.sh", "echo new")
    new = site.start("master", "tasks")
    site.await_events("completed", 2)
    wait_until(lambda: '"attempts": 2' in "".join(map(Path.read_text, site.path.glob("*/a*.json"))))
    new.terminate()
    new.wait()
    slave.kill()
    record = (site.path / "tasks/a.sh.result.json").read_text()
    old.send_signal(signal.SIGCONT)
    old.finish(2)
    assert (site.path / "tasks/a.sh.out").read_text() == "new\n"
    assert (site.path / "tasks/a.sh.result.json").read_text() == record


def test_a_task_that_no_slave_can_start_fails_among_tasks_that_all_fail(site):
    site.write("list.txt", "no-such-program\n" + "false\n" * 6)
    site.start("slave", "-j", "1")
    assert "7 failed" in site.run("master", "list.txt", status=1).err


@pytest.mark.slow
def test_a_task_that_kills_its_slaves_fails_alone_and_leaves_no_orphans(site):
    site.write("list.txt", f"{TREE}\necho innocent\n")
    master = site.start("master", "list.txt")
    for loss in range(1, 9):
        slave = site.start("slave", "--id", "02", "-j", "2")
        pids = site.await_marks(3 * loss)
        site.await_events("completed")
        slave.kill()
        await_death(pids)
    assert "it took down 8 slaves" in master.finish(1).err
    assert [row["state"] for row in site.results()] == ["failed", "done"]


def test_at_most_once_fails_the_task_of_a_lost_slave(site):
    site.write("list.txt", f"{mark('ran')}; {FIRST_TIME} && sleep 600; true\n")
    master = site.start("master", "list.txt", "--at-most-once")
    slave = site.start("slave", "-j", "1")
    site.await_marks(1)
    slave.kill()
    assert "--at-most-once forbids" in master.finish(1).err
    site.run("run", "list.txt", "--at-most-once", status=1)
    assert site.marks() == ["ran"]
    site.run("retry")
    assert site.marks() == ["ran", "ran"]


def test_one_ctrl_c_finishes_the_running_task_and_starts_no_other(site):
    site.start("master", "--array", "1-3", "--command", f"{mark('{}')}; {AT_GATE}")
    slave = site.start("slave", "-j", "1")
    site.await_marks(1)
    slave.send_signal(signal.SIGINT)
    site.await_events("slave_leaving")
    site.open_gate()
    slave.finish(130)
    site.await_events("slave_gone")
    assert [row["state"] for row in site.results()] == ["done", "waiting", "waiting"]


@pytest.mark.parametrize("signals", [[signal.SIGINT, signal.SIGINT], [signal.SIGTERM]])
def test_a_stopped_slave_hands_its_task_back_without_costing_a_retry(site, signals):
    site.write("list.txt", f'if {FIRST_TIME}; then {TREE}; fi; [ "$FSDISPATCH_ATTEMPT" = 3 ]\n')
    master = site.start("master", "list.txt", "--retries", "1")
    slave = site.start("slave", "-j", "1")
    pids = site.await_marks(3)
    for number in signals:
        slave.send_signal(number)
        wait_until(lambda: "Ctrl-C again" in slave.err or slave.poll(), "the slave to answer")
    slave.finish(130)
    await_death(pids)
    site.run("slave", "-j", "1")
    master.finish()
    assert site.results()[0]["attempts"] == 3


def test_a_timeout_ends_the_whole_tree_and_fails_the_task(site):
    run = site.run("run", "-", "--timeout", "2", input=f"{TREE}\necho next\n", status=1)
    assert (run.out, "timed out after 2 s" in run.err) == ("next\n", True)
    await_death(site.await_marks(3))


def test_a_killed_run_is_not_revived_by_another_and_resumes_when_typed_again(site):
    site.write("list.txt", f"echo early\nif {FIRST_TIME}; then {TREE}; fi; echo late\n")
    run = site.start("run", "list.txt", "-j", "1")
    pids = site.await_marks(3)
    site.await_events("completed")
    assert not psutil.Process(run.pid).net_connections("all")
    run.kill()
    await_death(pids)
    site.run("run", ":::", "true")
    assert site.status()["jobs"][0]["tasks"]["waiting"] == 1
    again = site.run("run", "list.txt")
    assert (again.out, "1 already done" in again.err) == ("early\nlate\n", True)


def test_a_torn_ledger_is_read_and_damage_only_runs_its_tasks_again(site):
    site.write("list.txt", f"{mark('one')}\n{mark('two')}\n")
    site.run("run", "list.txt", "-j", "1")
    segment = site.flags / "ledger/000001.jsonl"
    segment.write_bytes(segment.read_bytes() + b'{"event":"compl')
    assert site.status()["warnings"] == []
    segment.write_bytes(segment.read_bytes().replace(b'"done":[[1,2]]', b'"done":[[0,2]]'))
    assert "damaged" in site.status()["warnings"][0]
    site.run("run", "list.txt")
    assert site.marks() == ["one", "two", "two"]


def test_an_idle_slave_survives_a_ticket_that_arrives_with_a_heartbeat(site, monkeypatch):
    monkeypatch.setattr(slaves, "BEAT_SECONDS", 0)
    master = site.start("master", ":::", "true")
    site.await_events("listing_closed")
    slave = SlaveThread(open_farm(str(site.flags)), SlaveSettings())
    slave.start()
    slave.join()
    slave.check()
    master.finish()
