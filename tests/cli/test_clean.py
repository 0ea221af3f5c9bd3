"""`clean` frees what nothing needs, and nothing else."""

import errno
import os
import shutil

import pytest
from harness import AT_GATE, mark, wait_until

from fsdispatch import Executor, spawn
from fsdispatch.client.clean import Cleaning
from fsdispatch.client.control import deliver
from fsdispatch.core.messages import Put
from fsdispatch.share import slaves
from fsdispatch.share.disk import Disk, Writer
from fsdispatch.share.locate import open_farm
from fsdispatch.share.replica import Replica
from fsdispatch.share.session import Session

BIG = "seq 100000"  # Enough for a file of its own.


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def output_files(site):
    return [name for name in os.listdir(site.path / "tasks") if name.startswith(".fsdispatch-")]


def clean_all(root):
    cleaning = Cleaning(open_farm(str(root)))
    cleaning.run(list(reversed(cleaning.garbage_scan.state.jobs.values())))


@pytest.mark.share
@pytest.mark.ci_share(only="nfs4")
@pytest.mark.slow
def test_leftovers_go_while_the_farm_runs_and_every_result_stays(site):
    site.write("tasks/a.sh", f"{BIG}; {mark('ran')}; {AT_GATE}")
    master = site.start("master", "tasks", "--lease", "3")
    lost = site.start("slave", "--id", "02", "-j", "1", machine=2)
    (stale,) = wait_until(lambda: output_files(site), "output to be stored")
    lost.kill()
    slave = site.start("slave", "--id", "02", "-j", "1", machine=2)
    (live,) = wait_until(lambda: set(output_files(site)) - {stale}, "the second attempt's output")

    assert "has not ended" in site.run("clean", "tasks", status=2).err
    assert stale in site.run("clean", "--dry-run").out and stale in output_files(site)
    assert "Freed" in site.run("clean").err
    assert output_files(site) == [live]
    assert os.listdir(site.flags / "slaves") == ["02.2"]
    site.open_gate()
    master.finish()
    slave.finish()

    site.run("clean", machine=3)
    assert len(site.run("results", machine=2).out.split()) == 100000
    assert "slave 02 was lost" in site.run("log", machine=2).out
    site.run("clean", "--all", machine=3)
    assert os.listdir(site.path_on(3) / "tasks") == ["a.sh"]


@pytest.mark.slow
def test_a_job_goes_with_the_results_that_are_still_its_own(site):
    for name in ("plain", "big", "edited", "linked/a"):
        site.write(f"tasks/{name}.sh", BIG if name == "big" else "echo out")
    site.write("list.txt", "echo kept\nfalse\n")
    site.run("run", "tasks", "--recursive")
    site.run("run", "list.txt", status=1)
    site.run("submit", ":::", "true", "--after", "2")
    site.write("tasks/edited.sh.out", "my notes")
    site.write("list.txt.results/notes.txt", "mine")
    (site.path / "tasks/linked").rename(site.path / "elsewhere")
    (site.path / "tasks/linked").symlink_to(site.path / "elsewhere")
    (folder,) = (site.flags / "jobs").iterdir()
    (folder / ".nfs0000000000000001").touch()

    assert "job 3 waits for it" in site.run("clean", "2", status=2).err
    assert "Removed job 1 (tasks)" in site.run("clean", "tasks/").err
    assert files_in(site.path / "tasks") == ["big.sh", "edited.sh", "edited.sh.out", "plain.sh"]
    assert len(files_in(site.path / "elsewhere")) == 4
    assert site.run("results", "2", status=1).out == "kept\n"
    assert len(files_in(site.flags / "ledger")) == 1

    site.run("clean", "--all")
    assert files_in(site.path / "list.txt.results") == ["notes.txt"]
    assert files_in(site.flags / "feeds") == []
    assert site.run("run", "list.txt", status=1).err.startswith("Job 4 (list.txt): 2 tasks: 0 al")
    assert site.events("slave_joined")[-1]["slave"] == "01.3"
    with pytest.raises(FileExistsError):  # As for a slave that chose its number long ago.
        slaves.begin_incarnation(open_farm(str(site.flags)), slaves.Incarnation("01", 1))


def test_a_waiting_slave_and_a_tuple_space_outlive_compaction(site):
    slave = site.start("slave", "-j", "1")
    site.run("master", "--array", "1-5", "--command", "echo", "--keep-slaves")
    farm = open_farm(str(site.flags))
    assert deliver(Session(farm), [Put("space", [[("int", "7")]])])
    site.run("clean", "--all")
    assert site.events("completed") == []
    assert [*Replica(farm).catch_up().spaces.named["space"].tuples.values()] == [[("int", "7")]]
    site.run("master", ":::", "true")
    assert "after 6 tasks" in slave.finish().err
    assert len(site.events("slave_joined")) == 1


def test_stored_arguments_go_with_their_job_and_no_sooner(tmp_path):
    root = tmp_path / "flags"
    with Executor(root, slots=1) as pool:
        pool.submit(lambda data: spawn(len, data * 2), bytes(50_000)).result()
    stored = sorted(root.glob("jobs/*/*.data"))
    Cleaning(open_farm(str(root))).run([])
    assert len(stored) == 2 and all(path.exists() for path in stored)
    with Executor(root) as later:  # Its job is not in the ledger yet.
        blobs = later._python_job.send_queue.blobs
        early = blobs.store(b"argument").file
        blobs.flush()
        clean_all(root)
        assert files_in(root / "jobs") == [early.removeprefix("jobs/")]
    clean_all(root)
    clean_all(root)
    assert os.listdir(root / "jobs") == []


def test_tuples_that_were_taken_leave_the_ledger_while_others_stay(tmp_path):
    root = tmp_path / "flags"
    for turn in range(2):
        with Executor(root, slots=1) as pool:
            space = pool.space()
            pool.submit(space.out, turn).result()
            space.out("x" * 200_000)
            space.take(str)
            assert space.browse() == [(n,) for n in range(turn + 1)]
        clean_all(root) if turn else Cleaning(open_farm(str(root))).run([])
        assert sum(path.stat().st_size for path in root.glob("ledger/*")) < 50_000
    with Executor(root) as pool:
        assert pool.space().browse() == [(0,), (1,)]


class Killed(BaseException):
    pass


@pytest.fixture
def finished(site):
    site.write("tasks/a.sh", BIG)
    site.write("list.txt", "echo b\n")
    site.run("run", "tasks")
    site.run("run", "list.txt")
    return site.path


def test_the_next_clean_finishes_one_that_stopped_at_any_deletion(finished, monkeypatch):
    remove = Disk.remove
    for allowed in range(100):
        copy = shutil.copytree(finished, finished.with_name(f"copy{allowed}"))
        budget = iter(range(allowed))

        def remove_or_die(disk, path, budget=budget):
            by_its_master = "/masters/" in path or "/inbox/" in path
            if not by_its_master and next(budget, None) is None:
                raise Killed
            remove(disk, path)

        with monkeypatch.context() as patch:
            patch.setattr(Disk, "remove", remove_or_die)
            try:
                clean_all(copy / "flags")
                break
            except Killed:
                pass
        assert Replica(open_farm(str(copy / "flags"))).catch_up().last_job == 2
        clean_all(copy / "flags")
        kept = [name for name in files_in(copy) if not name.startswith("flags/ledger/")]
        assert kept == [
            "flags/farm.json",
            "flags/flag01.txt",
            "flags/master.lock",
            "flags/slaves/01.2/heartbeat",
            "list.txt",
            "tasks/a.sh",
        ]
        assert len(files_in(copy / "flags/ledger")) == 1
    assert 10 < allowed < 99


def test_a_job_is_removed_from_a_share_that_takes_no_write_until_then(finished, monkeypatch):
    write = Writer.write

    def write_if_there_is_room(writer, *arguments, **options):
        if (finished / "tasks/a.sh.out").exists():
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        write(writer, *arguments, **options)

    monkeypatch.setattr(Writer, "write", write_if_there_is_room)
    clean_all(finished / "flags")
    assert files_in(finished / "tasks") == ["a.sh"]
    assert Replica(open_farm(str(finished / "flags"))).catch_up().jobs == {}
