"""`slave --background`, `--when-idle` and `--wall-time`, and `doctor`."""

import os
import re
import signal
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from harness import is_alive, wait_until

from fsdispatch.client.doctor import judge_mount
from fsdispatch.client.slave_flags import ping
from fsdispatch.share.flags import QUIT, READY, Flag, FlagFile
from fsdispatch.share.locate import open_or_create
from fsdispatch.share.slaves import Incarnation
from fsdispatch.system.host import Host
from fsdispatch.system.idle_detector import IdleDetector, own_cpu_seconds


@pytest.fixture
def farm(site):
    return open_or_create(str(site.flags))


@pytest.fixture
def in_background(site):
    pids = []

    def start(*words):
        said = site.run("slave", "--background", "-j1", *words).err
        pids.append(int(re.search(r"process (\d+)", said)[1]))
        return pids[-1], said

    yield start
    for pid in filter(is_alive, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_a_background_slave_serves_and_a_refused_one_says_why(site, farm, in_background):
    pid, said = in_background("--id", "desk")
    assert "Slave desk runs in the background" in said
    assert os.getsid(pid) == pid
    assert "already running" in site.run("slave", "--background", "--id", "desk", status=2).err
    site.run("master", "--command", "echo {}", ":::", "1")
    wait_until(lambda: not is_alive(pid), "the slave to leave")
    assert any("after 1 task" in log.read_text() for log in site.flags.glob("logs/*"))


def test_a_background_slave_may_come_before_the_farm(site, in_background, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(site.scratch))
    assert "waits in the background" in in_background()[1]
    site.run("master", "--command", "echo {}", ":::", "1")


def test_a_slave_leaves_before_its_wall_time(site, farm):
    assert "wall time is up" in site.run("slave", "-j1", "--wall-time", "5.1").err


def test_a_slave_rests_while_another_program_computes(site, farm):
    site.start_program(
        sys.executable, "-c", "import time\nwhile 1: sum(range(10**5)); time.sleep(.01)"
    )
    slave = site.start("slave", "-j1", "--when-idle", "--idle-load", "0.001")
    site.start("master", "--command", "echo {}", ":::", "1")
    heartbeat = site.flags / "slaves/01.1/heartbeat"
    wait_until(lambda: "is ready" in slave.err and "other programs" in heartbeat.read_text())
    assert not site.events("allocated")


def test_resting_begins_with_lasting_load_and_ends_after_a_calm():
    loads = [0.1] * 10 + [9, -9] + [0.1] * 8 + [1.0] * 10 + [0.0] * 40  # With one miscount.
    now = used = 0
    idle_detector, resting = IdleDetector(0.5, lambda: used, lambda: now), []
    for load in loads:
        now, used = now + 1, used + load
        resting.append(bool(idle_detector.why_resting()))
    assert all(resting[:2])
    assert not any(resting[2:20])
    assert all(resting[25:55])
    assert not any(resting[65:])


def test_tasks_count_as_the_slaves_own_load_while_they_run_and_after():
    work = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); input()"
    before = own_cpu_seconds()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", work], **pipes) as task:
        task.stdout.readline()
        assert own_cpu_seconds() - before > 0.25
        task.communicate(b"\n")
    assert own_cpu_seconds() - before > 0.25


def test_doctor_pings_a_slave_which_then_still_works(site, farm):
    slave = site.start("slave", "-j1")
    wait_until(lambda: "is ready" in slave.err and (site.flags / "flag01.txt").exists())
    before = set(os.listdir(site.flags))
    assert re.search(r"ok +slave 01 .*answered its flag", site.run("doctor").out)
    assert set(os.listdir(site.flags)) == before
    site.run("master", "--command", "echo {}", ":::", "1")


def test_a_ping_leaves_other_flags_alone_and_restores_an_unanswered_one(farm):
    flags = {"a": Flag(READY, 1, 7), "b": Flag(QUIT, 1), "c": Flag("tickets/c/1", 1, 1)}
    for name, flag in flags.items():
        with closing(FlagFile(farm, name)) as file:
            file.write(flag)
    answers = ping(farm, Host(), [Incarnation(name, 1) for name in flags], patience=0)
    assert answers == {Incarnation("a", 1): None}
    for name, flag in flags.items():
        with closing(FlagFile(farm, name)) as file:
            assert file.read() == flag


def test_doctor_tries_a_share_that_has_no_farm_yet(site):
    assert re.search(r"warning +farm .*ok +rename .*ok +locks", site.run("doctor").out, re.DOTALL)
    assert not os.listdir(site.path)
    assert "Mount the share" in site.run("doctor", "--flags", "/no/such/flags", status=1).out


def test_doctor_gives_the_remedy_for_an_open_farm(site, farm):
    site.flags.chmod(0o777)
    assert "chmod -R o-w" in site.run("doctor", status=1).out


@pytest.mark.parametrize(
    ("kind", "options", "remedies"),
    [
        ("nfs4", "rw,vers=4.2,hard,local_lock=none", []),
        ("nfs", "rw,soft,nolock,local_lock=all", ["`hard`", "`lock`"]),
        ("cifs", "rw,cache=strict,soft", []),
        ("cifs", "ro,cache=loose", ["`rw`", "`cache=strict`"]),
        ("fuse.sshfs", "rw", ["another machine"]),
    ],
)
def test_mount_options(kind, options, remedies):
    found = [each.remedy for each in judge_mount(kind, options, local=False) if each.remedy]
    assert len(found) == len(remedies)
    assert all(remedy in " ".join(found) for remedy in remedies)
