"""What no local disk can show. These run inside the lab, by way of test_shares.py."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import is_alive, mark, wait_until

from fsdispatch.share.disk import Disk

pytestmark = [pytest.mark.lab, pytest.mark.share]

IS_SMB = os.environ.get("NETFS_FS") == "smb"


def on_the_server(site):
    return Path("/mnt/server", site.path.name)


def test_names_that_differ_only_in_case_never_share_a_result(site):
    (site.path / "tasks").mkdir()
    tasks = on_the_server(site) / "tasks"
    for name in "aA":
        (tasks / f"{name}.sh").write_text(f"seq 40000; echo {name}")
    if IS_SMB:
        assert "only in letter case" in site.run("run", "tasks", status=2).err
        submit = 'cd "$0" && fsdispatch submit tasks --flags flags && chown -R --reference=. flags'
        site.start_program("sh", "-c", submit, on_the_server(site)).finish()
        site.start("slave", "-j", "1")
        assert "could not be put beside" in site.run("master").err
    else:
        site.run("run", "tasks", "-j", "1")
    assert {row["input"]: row["stdout"][-2] for row in site.results()} == {"a.sh": "a", "A.sh": "A"}
    named = list(tasks.glob("[aA]*.out"))
    assert len(named) == (1 if IS_SMB else 2)
    assert all(path.read_text()[-2] == path.name[0] for path in named)


def test_clean_goes_on_past_files_that_are_still_open(site):
    site.write("list.txt", "echo a\n")
    site.run("run", "list.txt", "-j", "1")
    (pack,) = site.path.glob("list.txt.results/*.pack")
    with open(pack, "rb"), open(site.flags / "ledger/000001.jsonl", "rb"):
        assert "Removed job 1" in site.run("clean", "--all").err
        assert IS_SMB or list(on_the_server(site).glob("list.txt.results/.nfs*"))
        assert site.run("run", "list.txt", "-j", "1").out == "a\n"


def test_tasks_are_killed_while_the_share_hangs(site):
    command = f"cd /; setsid sleep 600 & {mark('{} $!')}; {mark('{} $$')}; wait"
    site.start("master", "--watch")
    slaves, pids = {}, {}
    for fate, timeout in {"ctrl-c": 600, "kill": 600, "timeout": 15}.items():
        slaves[fate] = site.start("slave", "-j", "1", "--tag", fate, machine=4)
        site.start(
            "submit", ":::", fate, "--command", command, "--needs", fate, "--timeout", timeout
        )
        pids[fate] = [int(line.split()[1]) for line in site.await_marks(2 * len(slaves))[-2:]]
    subprocess.run(["lab", "cut", "4"], check=True)
    try:
        assert all(is_alive(pid) for each in pids.values() for pid in each)
        wait_until(lambda: not any(map(is_alive, pids["timeout"])), "the timeout")
        slaves["kill"].kill()
        for number in (signal.SIGINT, signal.SIGTERM):
            slaves["ctrl-c"].send_signal(number)
        wait_until(lambda: not any(map(is_alive, pids["kill"] + pids["ctrl-c"])), "the others")
    finally:
        subprocess.run(["lab", "restore", "4"], check=True)


def test_a_client_sees_a_file_grow_that_is_written_on_the_server_itself(site):
    path = site.write("feed", "first")
    disk = Disk.holding(str(path))
    assert disk.read(str(path)) == b"first"
    with open(on_the_server(site) / "feed", "ab") as file:
        file.write(b" second")
    assert disk.read(str(path), 5) == b" second"
