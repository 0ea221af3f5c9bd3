"""Every later version must open the farms in tests/farms, so never write those anew.

Release 0.1.0 made both on a host named `ada`, in /mnt/shared. format1 has a folder job, a Python
job that left a tuple, and a list job whose `run` was killed after one success and one failure.
make_format1_busy.py shows what the other holds.
"""

import json
import pickle
import pickletools
import shutil
import sys
from functools import partial

import pytest
from harness import PROJECT, wait_until

import fsdispatch
from fsdispatch import stored_names
from fsdispatch.calls.encoding import pickle_result
from fsdispatch.calls.pickle_refs import unpickle
from fsdispatch.core.messages import Load
from fsdispatch.master.compact import compact_ledger
from fsdispatch.share import format1
from fsdispatch.share.locate import open_farm
from fsdispatch.system.host import Host

only_where_made = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="only the Python that made the calls can load them"
)


def restore(site, name):
    shutil.copytree(PROJECT / "tests/farms" / name, site.path, dirs_exist_ok=True)
    site.flags.chmod(0o700)
    return site


@pytest.fixture
def old(site):
    return restore(site, "format1")


@pytest.fixture
def busy(site):
    restore(site, "format1_busy")
    (site.flags / "masters/000001").unlink()  # This spares the wait for the killed master.
    site.key = site.path / "key"
    site.key.chmod(0o600)
    site.keyed = {"env": {"FSDISPATCH_KEY_FILE": str(site.key)}}
    return site


def outcomes(site, job):
    return [(row["state"], row["stdout"], row["stderr"]) for row in site.results(job)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_its_results_and_tuples_are_read(old):
    (old.flags / "masters/000003").unlink()  # This spares the wait for the killed master.
    assert old.status()["warnings"] == []
    assert outcomes(old, "1") == [("done", "alpha\n", ""), ("done", "slow\n", "careful\n")]
    assert outcomes(old, "3")[:2] == [("done", "first\n", ""), ("failed", "", "no such dataset\n")]
    if sys.version_info[:2] == (3, 11):  # Only the Python that made its calls can attach.
        with fsdispatch.Executor.attach(old.flags, "powers") as pool:
            assert [future.result() for future in pool.futures()] == [8, 1024, 17000]
    with fsdispatch.Executor(old.flags) as pool:
        assert pool.space().take("best", int, float) == ("best", 7, 2.5)


@pytest.mark.slow
def test_its_jobs_resume(old):
    old.write("go", "")
    resumed = old.run("run", "list.txt", "-j", "1", "--lease", "1", status=1)
    assert resumed.err.startswith("Job 3 (list.txt): 4 tasks: 1 already done")
    assert resumed.out == "first\nthird\nfourth\n"
    assert "2 already done" in old.run("run", "tasks", "-j", "1").err
    assert json.loads((old.flags / "farm.json").read_text())["format"] == 2


def test_reading_writes_nothing_and_compacting_keeps_what_the_old_ledger_implied(busy):
    def jobs():
        return [(job["name"], job["state"]) for job in busy.status(**busy.keyed)["jobs"]]

    before, expected = contents(busy.path), [("deadly", "failed"), ("survey", "waiting")]
    assert jobs()[:2] == expected
    assert "took down 3 slaves" in busy.results("deadly", **busy.keyed)[0]["reason"]
    assert contents(busy.path) == before

    compact_ledger(open_farm(str(busy.flags), str(busy.key)), Host())
    assert not (busy.flags / "ledger/000001.jsonl").exists()
    assert any("upgrade fsdispatch" in each["slave"] for each in busy.events("slave_joined"))
    assert jobs()[:2] == expected


@only_where_made
def test_a_killed_python_job_goes_on(busy):
    busy.write("go", "")
    farm = open_farm(str(busy.flags), str(busy.key))
    format1.upgrade(farm)  # A master that is killed at this point has done no more.
    program = """
import fsdispatch, sys, types
sys.modules["helpers"] = helpers = types.ModuleType("helpers")
helpers.Point = type("Point", (tuple,), {"__new__": lambda _, *both: both})
helpers.Refused = type("Refused", (Exception,), {})

with fsdispatch.Executor.attach("flags", "survey", slots=1, key_file="key") as pool:
    for future in pool.futures():
        value = future.exception() or future.result()
        print(repr([value[0].result(), value[1].slots] if isinstance(value, list) else value))
    print(list(pool.emitted()), pool.space().browse(), pool.space("notes").browse())
"""
    assert busy.start_program(sys.executable, "-c", program).finish().out.splitlines() == [
        "(2, 1)",
        "Refused('code 7')",
        "TaskError('gave up')",
        "TaskInfo(id='3.4', attempt=1, slave='01')",
        "2",
        "[9, 1]",
        "17000",
        "42",
        "17044",
        "(6, 5)",
        "Refused('code 8')",
        "17001",
        "15",
        "TaskInfo(id='3.24', attempt=1, slave='02')",
        "'Load'",
        "(3, 4)",
        "None",
        "None",
        "100",
        "[(5, 0), (4, 0)] [('said', 'early'), ('said', 'late')] []",
    ]


def test_a_task_of_an_old_workflow_says_what_to_do():
    with pytest.raises(pickle.UnpicklingError, match="Type the workflow's command again"):
        unpickle(b"cfsdispatch.api.flows.tasks\nlay_out\n.")


def test_a_slave_that_started_before_the_upgrade_is_sent_away(site):
    site.run("submit", "--command", "echo {}", ":::", "new work")
    as_old = "import fsdispatch.slave.loop as it; it.FORMAT = 1; from fsdispatch.cli import main"
    slave = site.start_program(sys.executable, "-c", f"{as_old}; main()", "slave")
    master = site.start("master")
    slave.finish()
    wait_until(lambda: "slave 01 runs an older fsdispatch" in master.err)
    assert site.events("allocated") == []


def test_no_work_is_given_to_an_older_master(site):
    as_old = "import fsdispatch.master.loop as it; it.FORMAT = 1; from fsdispatch.cli import main"
    site.start_program(sys.executable, "-c", f"{as_old}; main()", "master", "--watch")
    site.await_events("term_began")
    wait_until(lambda: b'"format"' not in (site.flags / "masters/000001").read_bytes())
    with pytest.raises(fsdispatch.FarmError, match="master runs an older fsdispatch"):
        fsdispatch.Executor(site.flags)


def test_a_standby_of_the_old_release_stops_instead_of_taking_over(old, old_release):
    (old.flags / "masters/000003").unlink()  # This spares the wait for the killed master.
    unupgraded = (old.flags / "farm.json").read_bytes()
    master = old.start("master", "--watch", "--standby")
    old.await_events("term_began", 4)
    # This lets the old standby in, as if it had started before the upgrade.
    (old.flags / "farm.json").write_bytes(unupgraded)
    words = sys.executable, "-m", "fsdispatch", "master", "--watch", "--standby"
    standby = old.start_program(*words, env=old_release)
    wait_until(lambda: "Standing by" in standby.err)
    master.kill()
    assert "upgrade fsdispatch on this machine" in standby.finish(1).err.splitlines()[-1]
    assert len(old.events("term_began")) == 4
    assert "2 already done" in old.run("run", "tasks", "-j", "1").err
    assert old.status()["warnings"] == []
    assert "upgrade" not in old.run("log").out


def test_stored_names_never_change():
    names = """
        BundledModule CodeBundle Load MappedFile PortablePath ProcessId TaskInfo WorkerRules itself
        load_cache load_files load_stored memmap_copy open_memmap promise_named random_generator
        rebuild_exception run_batch unpickle value_of with_cache
    """
    assert fsdispatch.Executor  # It imports every declaration.
    assert sorted(stored_names._DECLARED) == names.split()


@pytest.mark.parametrize(
    "value",
    [
        *map(partial(getattr, fsdispatch), fsdispatch.__all__),
        fsdispatch.Space.take,
        fsdispatch.Promise[int],
        Load(1, 2, 3),
    ],
)
def test_no_pickle_depends_on_the_layout(value):
    pickled = pickle_result(value)
    texts = {text for _, text, _ in pickletools.genops(pickled) if "fsdispatch" in str(text)}
    assert texts == {"fsdispatch.stored_names"}
    assert unpickle(pickled) == value
