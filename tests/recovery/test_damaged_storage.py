"""Damaged files, full disks, missing shares and moved farms."""

import errno
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import count

import pytest
from harness import AT_GATE, PROJECT, mark, wait_until

import fsdispatch
from fsdispatch.client.clean import Cleaning
from fsdispatch.core.tasks import DONE
from fsdispatch.errors import FarmError
from fsdispatch.master.compact import compact_ledger
from fsdispatch.share import feeds, masters, slaves
from fsdispatch.share.disk import Disk, Writer
from fsdispatch.share.locate import open_farm
from fsdispatch.share.packs import Store
from fsdispatch.share.replica import Replica
from fsdispatch.system.host import Host

OLD_FARM = PROJECT / "tests/farms/format1"


def state_of(root):
    return Replica(open_farm(str(root))).catch_up()


def accepted(site):
    return sorted(task for e in site.events("completed") for r in e["done"] for task in range(*r))


@pytest.mark.slow
def test_8_kb_of_zeros_in_the_ledger_are_reported_and_cost_only_their_tasks(site):
    job = ["--array", "1-60", "--command", f"{mark('{}')}; echo {{}}", "--at-most-once", "-j", "1"]
    site.run("run", *job)
    segment = site.flags / "ledger/000001.jsonl"
    whole = segment.read_bytes()
    start = whole.index(b'"completed"', len(whole) // 4)
    assert b'"completed"' in whole[start + 8192 :]
    segment.write_bytes(whole[:start] + bytes(8192) + whole[start + 8192 :])
    assert "damaged" in site.status()["warnings"][0]
    assert site.run("run", *job).out.split() == [str(n) for n in range(1, 61)]
    assert site.marks().count("1") == 1 and 60 < len(site.marks()) < 120


def facts_in(root, name):
    """All that the farm's readers make of this file. They may refuse it, but not crash."""
    facts = set()
    with suppress(FarmError):
        farm = open_farm(str(root))
        if name.parent.name == "feeds":
            facts.update(map(repr, feeds.read_requests(farm, name.stem, 0)))
        elif name.name == "report.jsonl":
            facts.update(map(repr, slaves.read_reports(farm, name.parent.name, 0)[0]))
        elif name.name == "heartbeat":
            facts.add(repr(slaves.read_beat(farm, name.parent.name)))
        elif name.parent.name == "masters":
            facts.add(repr(masters.look_for_master(farm)[2]))
        else:
            store = Store(farm)
            for job in Replica(farm).catch_up().jobs.values():
                for task in (task for task, state in enumerate(job.tasks) if state == DONE):
                    with suppress(OSError):
                        outcome = store.outcome(job, job.completion_of(task), task)
                        facts.add(repr((job.number, task, outcome)))
    return facts - {"None"}


@pytest.mark.parametrize(
    "pattern",
    [
        "flags/ledger/000003.jsonl",
        "flags/feeds/*",
        "flags/slaves/01.3/*",
        "flags/masters/*",
        "list.txt.results/*.pack",
    ],
)
@pytest.mark.slow
def test_a_file_cut_off_at_any_byte_says_less_but_nothing_false(tmp_path, pattern):
    copy = shutil.copytree(OLD_FARM, tmp_path / "copy")
    paths = list(copy.glob(pattern))
    assert paths
    for path in paths:
        truth = facts_in(copy / "flags", path)
        assert truth
        for size in reversed(range(path.stat().st_size)):
            os.truncate(path, size)
            assert facts_in(copy / "flags", path) <= truth, size


@pytest.mark.parametrize(
    "pattern",
    [
        ["flags/ledger/*"],
        ["flags/feeds/*"],
        ["list.txt.results/*"],
        ["flags/flag*", "flags/slaves/*/*", "flags/tickets/*/*", "flags/masters/*"],
    ],
    ids=["ledger", "feeds", "packs", "signals"],
)
@pytest.mark.slow
def test_a_job_ends_rightly_after_files_were_cut_in_half(site, pattern):
    shutil.copytree(OLD_FARM, site.path, dirs_exist_ok=True)
    site.flags.chmod(0o700)
    site.write("go", "")
    for path in (path for each in pattern for path in site.path.glob(each)):
        os.truncate(path, path.stat().st_size // (2 if path.suffix != ".pack" else 8))
    ended = site.run("run", "list.txt", "-j", "1", "--lease", "1", status=1)
    assert (ended.out, "Traceback" in ended.err) == ("first\nthird\nfourth\n", False), ended.err


def test_a_folder_job_whose_inputs_were_cut_off_is_run_again_and_can_be_cleaned(site):
    site.write("tasks/a.sh", mark("ran"))
    site.run("run", "tasks", "-j", "1")
    for feed in site.flags.glob("feeds/*"):
        os.truncate(feed, 100)
    site.run("run", "tasks", "-j", "1")
    assert (site.marks(), len(site.results())) == (["ran", "ran"], 1)
    site.run("clean", "--all")
    assert os.listdir(site.path / "tasks") == ["a.sh"]


def test_tasks_whose_inputs_were_cut_off_fail_and_keep_no_master_waiting(site):
    site.write("list.txt", "echo a\necho b\n")
    site.run("submit", "list.txt")
    (feed,) = site.flags.glob("feeds/*")
    os.truncate(feed, feed.read_bytes().index(b"echo a"))
    site.start("slave", "-j", "1")
    assert "input is damaged or altered. Submit the job again" in site.run("master", status=1).err
    assert site.run("run", "list.txt", "-j", "1").out == "a\nb\n"


class Killed(BaseException):
    pass


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.EDQUOT, "Disk quota exceeded")])
def test_compaction_that_stops_at_any_step_loses_nothing(site, monkeypatch, failure):
    site.write("list.txt", "echo a\nfalse\n")
    site.run("run", "list.txt", "-j", "1", status=1)
    before = list(state_of(site.flags).jobs[1].tasks)
    for allowed in count():
        copy = shutil.copytree(site.path, site.scratch / f"copy{allowed}") / "flags"
        steps = count()

        def failing(call, allowed=allowed, steps=steps):
            def step(self, *arguments, **options):
                spare = allowed - next(steps)
                if spare == 0 and isinstance(self, Writer):
                    offset, data = arguments
                    call(self, offset, data[: len(data) // 2], **options)
                if spare <= 0:
                    raise failure
                return call(self, *arguments, **options)

            return step

        with monkeypatch.context() as patch, suppress(type(failure)):
            for owner, name in ((Writer, "write"), (Disk, "open"), (Disk, "remove")):
                patch.setattr(owner, name, failing(getattr(owner, name)))
            compact_ledger(open_farm(str(copy)), Host())
        replica = Replica(open_farm(str(copy)))
        assert (list(replica.catch_up().jobs[1].tasks), replica.damage) == (before, [])
        if next(steps) <= allowed:
            break
    assert allowed > 4 and len(os.listdir(copy / "ledger")) == 1


def test_clean_goes_on_past_nfs_leftovers_in_every_folder(site, monkeypatch):
    """Deleting a file that is open leaves one, and deleting that fails with EBUSY."""
    site.write("tasks/a.sh", "seq 100000")
    site.run("run", "tasks", "-j", "1")
    inodes, remove = count(), Disk.remove

    def rename_instead(disk, path):
        if os.path.basename(path).startswith(".nfs"):
            raise OSError(errno.EBUSY, "Device or resource busy", path)
        if os.path.exists(path):
            os.link(path, os.path.join(os.path.dirname(path), f".nfs{next(inodes):024x}"))
        remove(disk, path)

    monkeypatch.setattr(Disk, "remove", rename_instead)
    cleaning = Cleaning(open_farm(str(site.flags)))
    cleaning.run(list(reversed(cleaning.garbage_scan.state.jobs.values())))
    assert (cleaning.deleter.errors, state_of(site.flags).jobs) == ({}, {})
    assert list(site.path.glob("tasks/.nfs*")) and list(site.flags.glob("ledger/.nfs*"))
    assert "1 of 1 done" in site.run("run", "tasks", "-j", "1").err


def test_a_farm_copied_while_it_runs_resumes_at_another_path(site):
    for name in "abc":
        wait = f"{mark(name)}; {AT_GATE}" if name == "b" else mark(name)
        site.write(f"tasks/{name}.sh", f"{wait}; pwd")
    original = site.start("run", "tasks", "-j", "1")
    site.await_marks(2)
    site.await_events("published")
    original.send_signal(signal.SIGSTOP)  # As a snapshot would see it.
    shutil.copytree(site.path, site.scratch / "restored")
    original.send_signal(signal.SIGCONT)
    site.open_gate()
    original.finish()

    first = site.path
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    command = 'cd "$SCRATCH/restored" && fsdispatch run tasks -j 1 --flags flags'
    assert "1 already done" in site.start_program("sh", "-c", command).finish().err
    restored = site.scratch / "restored/tasks"
    assert [(restored / f"{name}.sh.out").read_text() for name in "abc"] == [
        f"{folder}\n" for folder in (first / "tasks", restored, restored)
    ]
    assert {path: path.read_bytes() for path in first.rglob("*") if path.is_file()} == before


@pytest.fixture
def mount(site):
    def mount(*arguments):
        subprocess.run(["mount", *arguments, site.path], check=True)

    yield mount
    site.close()
    subprocess.run(["umount", "--lazy", site.path])


@pytest.mark.lab
def test_a_share_that_is_unmounted_and_comes_back_loses_nothing(site, mount):
    volume = site.scratch / "volume"
    volume.mkdir()
    mount("--bind", volume)
    for n in range(6):
        site.write(f"tasks/t{n}.sh", f"{mark(n)}; {AT_GATE}; echo {n}")
    master = site.start("master", "tasks", "--lease", "2")
    slave = site.start("slave", "-j", "2")
    site.await_marks(2)
    subprocess.run(["umount", "--lazy", site.path], check=True)
    site.open_gate()
    wait_until(lambda: "It keeps trying" in slave.err, "the slave to miss the share")
    assert "share is mounted" in site.run("status", status=2).err
    assert os.listdir(site.path) == []
    mount("--bind", volume)
    master.finish()
    slave.finish()
    assert [row["stdout"] for row in site.results()] == [f"{n}\n" for n in range(6)]
    assert accepted(site) == list(range(6))


@pytest.mark.lab
def test_a_ledger_that_outgrows_its_room_waits_for_more(site, mount):
    mount("-t", "tmpfs", "-o", "size=96k,mode=700", "tmpfs")
    job = ["--array", "1-300", "--command", "echo {}", "--at-most-once", "-j", "1"]
    run = site.start("run", *job)
    # A write may fail first, or the master may first see that the last page is being used.
    wait_until(lambda: "No space left" in run.err or "is paused" in run.err, "the disk to fill")
    assert 0 < site.status()["tasks"]["done"] < 300
    mount("-o", "remount,size=8m")
    assert run.finish().out.split() == [str(n) for n in range(1, 301)]
    assert accepted(site) == list(range(300))


@pytest.mark.lab
@pytest.mark.parametrize("printers", [1, 3])
def test_tasks_that_fill_the_disk_fail_alone_and_give_the_room_back(site, mount, printers):
    mount("-t", "tmpfs", "-o", "size=40m,mode=700", "tmpfs")
    for n in range(printers):
        site.write(f"tasks/a{n}.sh", "yes")
    site.write("tasks/b.sh", "seq 300000")
    site.run("run", "tasks", "-j", "3", status=1)
    *failed, innocent = site.results()
    assert all("its output filled the disk" in row["reason"] for row in failed)
    assert (len(failed), innocent["stdout"][-7:]) == (printers, "300000\n")
    assert shutil.disk_usage(site.path).used < 4 << 20


def run_with_mounts(site, mounts, command):
    """The mounts exist only for this command."""
    return site.start_program("unshare", "--mount", "sh", "-ec", f"{mounts}; exec {command}")


READ_ONLY_DATA = "mount --bind data data; mount -o remount,ro,bind data"


@pytest.mark.lab
@pytest.mark.parametrize("inputs", ["data --glob a.txt", "data/list.txt"])
def test_a_slave_that_may_only_read_the_inputs_keeps_its_results_in_the_farm(site, inputs):
    site.write("data/a.txt", "".join(f"{n}\n" for n in range(100_000)))
    site.write("data/list.txt", "data/a.txt\n")
    run_with_mounts(site, READ_ONLY_DATA, "fsdispatch slave -j 1")
    site.run("master", *inputs.split(), "--command", "cat {}")
    content = (site.path / "data/a.txt").read_text()
    assert site.run("results").out == content
    if "--glob" in inputs:
        assert (site.path / "data/a.txt.out").read_text() == content


@pytest.mark.lab
def test_a_path_that_leaves_the_share_is_not_looked_for_beside_a_slaves_mount(site):
    site.write("server/data/in.txt", "right\n")
    site.write("mnt/data/in.txt", "unrelated\n")
    for name in ("server/share", "mnt/shared"):
        (site.path / name).mkdir()
    run_with_mounts(
        site, "mount --bind server/share mnt/shared", "fsdispatch slave --flags mnt/shared/flags"
    )
    master = "cd server/data; fsdispatch master --flags ../share/flags --command cat ::: in.txt"
    site.start_program("sh", "-c", master).finish()
    assert site.run("results", "--flags", "server/share/flags").out == "right\n"


@pytest.mark.slow
def test_every_command_ends_with_one_message_when_the_farm_is_deleted(site):
    site.write("list.txt", f"{mark('ran')}; {AT_GATE}\n" * 4)
    commands = [site.start("run", "list.txt", "-j", "1"), site.start("slave", "-j", "1")]
    site.await_marks(2)
    site.flags.rename(site.scratch / "deleted")
    for command in commands:
        assert "was deleted or moved while in use" in command.finish(2).err.splitlines()[-1]
        assert "trying" not in command.err.lower()


@pytest.mark.lab
@pytest.mark.parametrize("inputs", ["data --glob a.txt", "data/list.txt"])
def test_inputs_in_a_folder_that_has_become_read_only_get_results_in_the_farm(site, inputs):
    site.write("data/a.txt", "old")
    site.write("data/list.txt", "data/a.txt\n")
    site.run("run", *inputs.split(), "--command", "cat")
    site.write("data/a.txt", "newer")
    run = run_with_mounts(site, READ_ONLY_DATA, f"fsdispatch run {inputs} --command cat").finish()
    assert (run.out, site.run("results").out) == ("newer", "newer")
    assert "read-only folder" in run.err


@pytest.mark.lab
def test_a_value_or_word_that_leaves_the_share_is_refused_where_the_mount_differs(site):
    site.write("server/share/inside.txt", "right\n")
    site.write("mnt/data/in.txt", "unrelated\n")
    (site.path / "mnt/shared").mkdir()
    (site.path / "server/share/link").symlink_to("../data")
    site.write("list.txt", "cat ../data/in.txt\n")
    slave = "fsdispatch slave --flags mnt/shared/flags"
    run_with_mounts(site, "mount --bind server/share mnt/shared", slave)
    jobs = (
        "cd server/share; export FSDISPATCH_FLAGS=flags; fsdispatch submit - < ../../list.txt; "
        "fsdispatch master --command cat ::: inside.txt ../data/in.txt link/in.txt"
    )
    site.start_program("sh", "-c", jobs).finish(1)
    rows = [row for job in "12" for row in site.results(job, "--flags", "server/share/flags")]
    assert [row["stdout"] for row in rows if row["state"] == "done"] == ["right\n"]
    assert sum("outside the share" in (row["reason"] or "") for row in rows) == 3


@pytest.mark.lab
def test_a_value_that_would_fill_the_disk_fails_its_call_alone(site, mount):
    mount("-t", "tmpfs", "-o", "size=20m,mode=700", "tmpfs")
    with fsdispatch.Executor(site.flags, slots=1) as pool:
        huge, large = pool.submit(bytes, 30_000_000), pool.submit(bytes, 3_000_000)
        assert "does not fit on the farm's disk" in str(huge.exception())
        assert len(large.result()) == 3_000_000
    assert shutil.disk_usage(site.path).used < 4 << 20


def test_a_low_limit_on_file_size_ends_the_run_with_its_name(site):
    run = "ulimit -f 500; exec fsdispatch run -j 1 --array 1-9 --command 'seq 20000; : {}'"
    ended = site.start_program("bash", "-c", f"({run}) | wc -l; exit ${{PIPESTATUS[0]}}").finish(2)
    assert "ulimit -f" in ended.err.splitlines()[-1]
