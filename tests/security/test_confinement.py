"""Neither a name nor a link on the share leads a write or a delete out of the job's folders."""

import os

import pytest
from harness import AT_GATE, mark

from fsdispatch.core.spec import JobSpec, PortablePath
from fsdispatch.errors import FarmError
from fsdispatch.share import result_files, slaves
from fsdispatch.share.locate import open_or_create
from fsdispatch.share.packs import JobFiles

TOKEN = "0" * 20


@pytest.fixture
def farm(site):
    return open_or_create(str(site.flags))


@pytest.fixture
def outside(site):
    (site.path / "outside").mkdir()
    return site.write("outside/precious", "mine").parent


def is_untouched(outside):
    return {path.name: path.read_text() for path in outside.iterdir()} == {"precious": "mine"}


def folder_job(site, farm, token=TOKEN):
    tasks = farm.place(str(site.write("tasks/a.sh", "").parent))
    spec = JobSpec(
        name="",
        source="folder",
        action="script",
        cwd=PortablePath(""),
        path=tasks,
        results="beside",
    )
    return JobFiles(farm, token, spec)


@pytest.mark.parametrize("name", ["../outside/a", "x/../../outside/a", "{}/a"])
def test_a_name_that_leads_outside_is_refused_wherever_it_is_used(site, farm, outside, name):
    name, files = name.format(outside), folder_job(site, farm)
    who = slaves.Incarnation("01", 1)
    for use in (
        lambda: result_files.read_summary(farm, files, name),
        lambda: files.output_file("01.1", 1, 0, "out", name),
        lambda: files.output_file(f"x/../{name}", 1, 0, "out", "a.sh"),
        lambda: folder_job(site, farm, token=name),
        lambda: slaves.discard_ticket(farm, name),
    ):
        with pytest.raises(FarmError, match="outside itself"):
            use()
    assert slaves.claim_ticket(farm, who, "tickets/01/../../../outside/precious") is None
    assert is_untouched(outside)


def test_results_and_output_files_are_not_written_through_links(site, outside):
    for name, output in {"small": "echo 1", "big": "seq 100000", "stored": "seq 100000"}.items():
        site.write(f"tasks/{name}.sh", f"{mark(name)}; {AT_GATE}; {output}")
    run = site.start("run", "tasks", "-j", "3")
    site.await_marks(3)
    (job,), (slave,) = site.events("job_opened"), site.events("slave_joined")
    names = [f"{name}.sh.{end}" for name in ("small", "big") for end in ("out", "result.json")]
    names += [f".fsdispatch-{job['token']}-{slave['slave']}-{n}-3.out" for n in (1, 2, 3)]
    for name in names:
        (site.path / "tasks" / name).symlink_to(outside / "precious")
    site.open_gate()
    run.finish(1)
    assert [row["state"] for row in site.results()] == ["done", "done", "failed"]
    site.run("clean", "--all")
    assert is_untouched(outside)


def test_clean_leaves_strangers_files_in_every_folder(site):
    site.write("tasks/a.sh", "seq 100000")
    site.write("list.txt", "seq 100000\n")
    site.run("run", "tasks", "-j", "1")
    site.run("run", "list.txt", "-j", "1")
    folders = [path for path in site.path.rglob("*") if path.is_dir()]
    names = ["notes.txt", "b.sh.out", "b.sh.result.json", "x.pack", ".fsdispatch-x.out", "1.jsonl"]
    strangers = [site.write(folder / name, "mine") for folder in folders for name in names]
    site.run("clean", "--all")
    assert not os.path.exists(site.path / "tasks/a.sh.out")
    assert [path for path in strangers if not path.exists()] == []


def test_a_flag_cannot_have_a_slave_rename_a_file_behind_a_link(site, farm, outside):
    (site.flags / "tickets/01").symlink_to(outside)
    assert slaves.claim_ticket(farm, slaves.Incarnation("01", 1), "tickets/01/precious") is None
    assert is_untouched(outside)


@pytest.mark.slow
def test_a_subfolder_that_became_a_link_gets_no_results(site, outside):
    site.write("tasks/sub/a.sh", f"{mark('ran')}; {AT_GATE}; seq 100000")
    run = site.start("run", "tasks", "--recursive", "-j", "1")
    site.await_marks(1)
    (site.path / "tasks/sub").rename(site.path / "moved")
    (site.path / "tasks/sub").symlink_to(outside)
    site.open_gate()
    assert "has become a link" in run.finish(1).err
    assert is_untouched(outside)


def test_no_pack_is_written_through_a_linked_job_folder(site, farm, outside):
    (site.flags / "jobs" / TOKEN).symlink_to(outside)
    with pytest.raises(OSError, match="has become a link"):
        folder_job(site, farm).create_log("01.1-1")
    assert is_untouched(outside)
