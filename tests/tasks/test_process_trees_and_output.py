"""Signals, crowds, retries and awkward names."""

import errno
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import AT_GATE, is_alive, mark, wait_until

from fsdispatch.share.disk import Disk
from fsdispatch.share.locate import open_farm, open_or_create
from fsdispatch.slave.join import join_farm
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.slave.thread import SlaveThread
from fsdispatch.system.host import Host
from fsdispatch.system.threads import BackgroundThread

SMALL, BIG = "echo", "seq 100000; echo"  # Output in the pack, and in a file of its own.


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


@pytest.mark.slow
def test_a_slave_that_wakes_with_finished_output_changes_no_file_and_no_count(site):
    site.write("tasks/a.sh", f"{mark('$$')}; {AT_GATE}; {BIG} $FSDISPATCH_SLAVE")
    frozen = site.start("slave", "--id", "cold", "-j", "1")
    site.start("master", "tasks", "--lease", "1", "--watch")
    site.await_marks(1)
    frozen.send_signal(signal.SIGSTOP)
    site.open_gate()
    site.start("slave", "--id", "warm", "-j", "1")
    site.await_events("published")
    before = visible(site.path / "tasks")
    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: "cold.2" in [event["slave"] for event in site.events("slave_joined")])
    assert visible(site.path / "tasks") == before and before["a.sh.out"].endswith(b"\nwarm\n")
    assert len(site.events("completed")) == 1
    assert not list(site.path.glob("tasks/.fsdispatch-*"))


@pytest.mark.share
def test_whoever_sees_an_exit_status_sees_all_of_the_output(site):
    expected = {}
    for n in range(8):
        lines = 40000 if n % 2 else 3
        site.write(f"tasks/t{n}.sh", f"seq {lines}; echo {n} >&2; exit {n % 3}")
        expected[f"t{n}.sh"] = ("".join(f"{i + 1}\n" for i in range(lines)), f"{n}\n", n % 3)
    site.start("slave", "-j", "2", machine=2)
    master = site.start("master", "tasks")
    folder, seen = site.path_on(3) / "tasks", {}

    def look():
        for path in folder.glob("*.result.json"):
            name = path.name.removesuffix(".result.json")
            if name not in seen:
                status = json.loads(path.read_text())["exit_code"]
                streams = ((folder / f"{name}.{end}").read_text() for end in ("out", "err"))
                seen[name] = (*streams, status)
        return len(seen) == len(expected)

    wait_until(look, "every result to appear")
    assert seen == expected
    master.finish(1)


# `fsdispatch run`, which is sent two signals in the middle of one of its writes.
SIGNALLED = """
import itertools, os, sys
from fsdispatch.cli import main
from fsdispatch.share.disk import Writer
ending, signals = sys.argv.pop(), [int(sys.argv.pop()), int(sys.argv.pop())]
write, turns = Writer.write, itertools.count()
def interrupted(self, offset, data, sync):
    if self.path.endswith(ending) and next(turns) == 0:
        write(self, offset, data[: len(data) // 2], sync=sync)
        for number in signals:
            os.kill(os.getpid(), number)
    write(self, offset, data, sync=sync)
Writer.write = interrupted
main()
"""


@pytest.mark.parametrize(
    ("file", "second"), [(".pack", signal.SIGTERM), (".out", signal.SIGHUP), (".json", 9)]
)
def test_a_second_signal_while_results_are_saved_spoils_none(site, file, second):
    open_or_create(str(site.flags))
    for name in "abc":
        site.write(f"tasks/{name}.sh", f"echo {name}")
    words = ["run", "tasks", "-j", "1", int(second), int(signal.SIGINT), file]
    site.start_program("python", "-c", SIGNALLED, *words).finish(-9 if second == 9 else 130)
    for path in site.path.glob("tasks/*.result.json"):
        name = json.loads(path.read_text())["input"]
        assert (site.path / f"tasks/{name}.out").read_text() == f"{name[0]}\n"
    site.run("run", "tasks", "-j", "1")
    assert [(site.path / f"tasks/{name}.sh.out").read_text() for name in "abc"] == [
        f"{name}\n" for name in "abc"
    ]
    assert sum(b - a for event in site.events("completed") for a, b in event["done"]) == 3


def test_cancel_ends_grandchildren_that_left_the_session_or_ignore_signals(site):
    site.write("child.sh", f"trap '' TERM HUP INT; {mark('$$')}; exec sleep 600")
    orphan, grandchild = "(setsid sh child.sh &)", "(setsid sh child.sh; true) &"
    site.write("list.txt", f"{orphan}; {grandchild} (sh child.sh; true) & wait\n")
    slave = site.start("slave", "-j", "1")
    site.start("master", "list.txt", "--watch")
    pids = site.await_marks(3)
    site.run("cancel", "1")
    wait_until(lambda: not any(is_alive(int(pid)) for pid in pids), "the task's tree to end")
    assert slave.poll() is None


@pytest.mark.share
def test_a_hundred_slaves_that_start_together_get_an_id_each(site):
    open_or_create(str(site.flags))
    count = 100
    together = threading.Barrier(count)

    def start(n):
        farm = open_farm(str(site.path_on(1 + n % 3) / "flags"))
        together.wait()
        joined = BackgroundThread("slave").see_through(join_farm(farm, Host(), None))
        joined.report.close()
        joined.heartbeat.close()
        joined.flag.close()
        return joined.who

    with ThreadPoolExecutor(count) as threads:
        everyone = list(threads.map(start, range(count)))
    assert len({who.id for who in everyone}) == count
    assert {who.number for who in everyone} == {1}


def test_no_output_of_a_failed_attempt_stays_beside_a_task_that_then_succeeds(site):
    for name, say in {"small": SMALL, "big": BIG}.items():
        fail = f"{say} bad; ({say} bad) >&2; exit 1"
        site.write(f"tasks/{name}.sh", f'[ "$FSDISPATCH_ATTEMPT" = 3 ] || {{ {fail}; }}; echo good')
    site.run("run", "tasks", "--retries", "1", "-j", "2", status=1)
    assert (site.path / "tasks/big.sh.err").read_text().endswith("bad\n")
    site.run("run", "tasks", "-j", "2")
    files = visible(site.path / "tasks")
    for name in ("small", "big"):
        assert (files[f"{name}.sh.out"], files[f"{name}.sh.err"]) == (b"good\n", b"")
        assert json.loads(files[f"{name}.sh.result.json"])["state"] == "done"


def test_names_that_are_alike_undecodable_or_long_keep_their_own_results(site):
    stems = [b"name", b"NAME", b"caf\xe9", b"caf\xe8", b"x" * 246 + b"1", b"x" * 246 + b"2"]
    stems += ["é".encode() * 126, b"\xff" * 246 + b"1", b"\xff" * 246 + b"2"]
    names = [os.fsdecode(stem + b".sh") for stem in stems]
    for n, name in enumerate(names):
        site.write(f"tasks/{name}", f"{mark(n)}; {BIG if n % 2 else SMALL} {n}")
    for _ in range(2):
        site.run("run", "tasks", "-j", "2")
    assert len(site.marks()) == len(names)
    assert {row["input"]: int(row["stdout"].split()[-1]) for row in site.results()} == {
        name: n for n, name in enumerate(names)
    }
    beside = [int(path.read_text().split()[-1]) for path in site.path.glob("tasks/*.out")]
    assert sorted(beside) == list(range(len(names)))
    site.run("clean", "--all")
    assert sorted(os.listdir(site.path / "tasks")) == sorted(names)


def test_a_slave_that_must_join_afresh_outwaits_a_full_share(site, monkeypatch):
    farm = open_or_create(str(site.flags))
    slave = SlaveThread(farm, SlaveSettings(id="02"))
    slave.start()
    wait_until(lambda: slave.loop, "the slave to start")
    failures, make_folder = [OSError(errno.ENOSPC, "No space left on device")], Disk.make_folder

    def make_if_there_is_room(*arguments):
        if failures:
            raise failures.pop()
        make_folder(*arguments)

    monkeypatch.setattr(Disk, "make_folder", make_if_there_is_room)
    slave.loop.abort("rejoin")
    wait_until(lambda: slave.loop.who.key == "02.2" or slave.error, "the slave to join afresh")
    slave.stop(at_once=True)
    slave.join()
    assert (slave.error, failures) == (None, [])
