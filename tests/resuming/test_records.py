"""What the record of a task holds, and which changes then make its result out of date."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
from msgspec import structs
from recording import Slot, judged, let_files_age, write

from fsdispatch.commands.changes import Doubt
from fsdispatch.commands.stamps import stamp_at
from fsdispatch.commands.words import Words
from fsdispatch.core.origin import UNSTEADY, Origin, Stamp
from fsdispatch.inputs.folder import FolderScan
from fsdispatch.slot import file_uses, watched_folders
from fsdispatch.system.file_watch import LOST, FileWatch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports reads")


@pytest.fixture
def watch(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    watch = FileWatch(str(tmp_path))
    watch.join()
    yield watch
    watch.close()


@pytest.fixture
def slot(watch):
    return Slot(watch)


def unseen(slot, accepted=0.0):
    return sorted(map(os.path.relpath, slot.changes().unseen(accepted, lambda _: False)))


def write_later(name):
    """Date a file well after the run, since a write just after it may be a task's own."""
    write(name, "later")
    os.utime(name, (time.time() + 60,) * 2)


def test_files_count_whether_named_opened_or_outside_the_folder(slot):
    for name in ("../outside.txt", "in/1.dat", "in/2.dat", "notes.md"):
        write(name, "old")
    write("sim", "#!/bin/sh\ncat in/$1.dat")
    let_files_age()
    for line in ("cat ../outside.txt", "timeout 10m sh sim 1", "sh sim 2"):
        slot.run(line)
    write("notes.md", "newer")
    write("other.py", "")
    os.utime("sim")
    assert slot.reasons() == {}
    write("../outside.txt", "newer")
    os.remove("in/2.dat")
    assert slot.reasons() == {0: "../outside.txt changed", 2: "in/2.dat is gone"}
    write("sim", "#!/bin/sh\ncat in/$1.dat #")
    assert slot.reasons()[1] == "sim changed"


def test_a_link_that_leads_elsewhere_is_a_change(slot):
    write("../one/x", "1")
    write("../two/x", "22")
    os.symlink("../one", "data")
    write("sim.sh", "cat data/$1")
    let_files_age()
    slot.run("sh sim.sh x")
    assert slot.reasons() == {}
    os.remove("data")
    os.symlink("../two", "data")
    assert slot.reasons() == {0: "data/x changed"}


@pytest.mark.parametrize("library", ["conf", "lib.sh"])
def test_variables_count_in_a_file_that_is_sourced(watch, monkeypatch, library):
    monkeypatch.setenv("MODE", "secret")
    write(library, "echo $MODE")
    write("sim.sh", f". ./{library}")
    slot = Slot(watch)
    let_files_age()
    assert "secret" not in repr(slot.run("sh sim.sh"))
    assert slot.reasons() == {}
    monkeypatch.setenv("MODE", "other")
    assert slot.reasons() == {0: "$MODE changed"}


def test_a_named_file_that_was_missing_counts_once_it_is_there(slot):
    slot.run("cat local.cfg 2>/dev/null || echo default")
    assert slot.reasons() == {}
    write("local.cfg", "")
    assert slot.reasons() == {0: "local.cfg is new"}


@pytest.mark.parametrize("line", ["ls in/*.csv", "sh count.sh", "ls in", "sh read.sh in"])
def test_a_new_file_counts_where_a_task_chose_its_files_from_a_listing(slot, line):
    write("in/a.csv", "1")
    write("count.sh", "ls in/*.csv | wc -l; case x in *) ;; esac; echo *")
    write("read.sh", 'for each in $(ls "$1"); do cat "$1/$each"; done')
    let_files_age()
    slot.run(line)
    write("notes.md", "")
    assert slot.reasons() == {}
    write("in/b.csv", "2")
    assert slot.reasons() == {0: "in/b.csv is new"}


def test_editing_a_match_that_a_task_did_not_read_is_no_change(slot):
    write("in/a.csv", "1")
    write("in/b.csv", "1")
    write("first.sh", "set -- in/*.csv; cat $1")
    let_files_age()
    slot.run("sh first.sh")
    write("in/b.csv", "22")
    assert slot.reasons() == {}


def test_the_list_counts_only_for_a_task_that_names_it(slot):
    write("list", "1")
    let_files_age()
    slot.run("wc -l list")
    slot.run("true", meanwhile=Path("list").read_text)
    write("list", "1 2")
    assert slot.reasons() == {0: "list changed"}


def test_compiled_modules_are_no_part_of_a_declared_folder(slot):
    write("../lib/a.py", "")
    write("../lib/__pycache__/a.cpython-311.pyc", "")
    slot.recorder.begin(os.getcwd(), Words())
    slot.recorder.declare(["../lib"], [])
    origin = slot.recorder.end()
    origin.tasks = [0]
    write("../lib/__pycache__/a.cpython-311.pyc", "newer")
    write("../lib/__pycache__/b.cpython-311.pyc", "new")
    assert judged([origin]).reasons == {}
    write("../lib/b.py", "")
    assert judged([origin]).reasons == {0: "../lib/b.py is new"}


def test_logs_temporary_files_and_products_edited_by_hand_rerun_nothing(slot):
    write("sim.sh", "echo $1 > tmp; mkdir -p out; cp tmp out/$1; rm tmp; echo $1 | tee -a log")
    for number in range(3):
        slot.run(f"sh sim.sh {number}")
    write("out/0", "by hand")
    assert slot.reasons() == {}
    assert slot.reasons(unlisted=[0]) == {}
    os.remove("out/1")
    assert slot.reasons() == {1: "out/1 is gone"}


def test_a_product_that_is_removed_and_made_anew_is_recorded(slot):
    write("1.dat", "old")
    write("sim.sh", "rm $1.dat; echo new > $1.dat")
    assert list(slot.run("sh sim.sh 1").written) == [b"1.dat"]


def test_a_temporary_file_that_only_a_neighbour_saw_is_no_product(watch, slot):
    def neighbour_ends():
        watch.add(os.path.abspath("work"))
        written = {b"work/a": stamp_at("work/a")}
        slot.origins.append(Origin(tasks=[9], ended=time.time(), written=written))
        shutil.rmtree("work")

    write("sim.sh", "mkdir $1; echo 1 > $1/a")
    slot.run("sh sim.sh work", meanwhile=neighbour_ends)
    assert slot.reasons() == {}


def test_readers_of_a_product_run_again_with_the_task_that_makes_it(slot):
    write("a", "1")
    for line in ("cat a > b", "cat b > c", "cat c", "true"):
        slot.run(line)
    assert slot.reasons() == {}
    write("a", "22")
    assert slot.reasons() == {
        0: "a changed",
        1: "b is to be made again",
        2: "c is to be made again",
    }


def test_a_line_that_returns_to_the_list_makes_again_what_another_overwrote(slot):
    slot.run("echo 5 > size")
    slot.run("echo 10 > size")
    assert slot.reasons() == {}
    assert slot.reasons(unlisted=[0]) == {0: "size was overwritten by another task"}


def test_a_task_that_found_its_product_up_to_date_keeps_its_sources(slot):
    write("a.c", "1")
    write("make.sh", "[ -e $1 ] || cat ${1%.o}.c > $1")
    let_files_age()
    slot.run("sh make.sh a.o")
    write("make.sh", "[ -e $1 ] || cat ${1%.o}.c > $1 #")
    let_files_age()
    slot.run("sh make.sh a.o", task=0)
    assert slot.reasons() == {}
    os.rename("a.o", "away")
    assert slot.reasons() == {0: "a.o is gone"}
    os.rename("away", "a.o")
    let_files_age()
    write("a.c", "22")
    assert slot.reasons() == {0: "a.c changed"}


@pytest.mark.parametrize("name", ["a.txt", "a.py"])
def test_an_edit_in_place_is_repeated_only_on_the_restored_input(slot, monkeypatch, name):
    monkeypatch.setattr(file_uses, "_LAST_ACT_SECONDS", 1000)
    write(name, "x")
    slot.run(f"sed -i s/x/xx/ {name}")
    assert (slot.reasons(), slot.changes().doubts(0)) == ({}, [])
    write(name, "xx by hand")
    assert (slot.reasons(), slot.changes().doubts(0)) == ({}, [Doubt(0, *[name.encode()] * 2)])
    assert slot.changes().doubts(accepted=time.time() + 1) == []
    write(name, "x")
    assert slot.reasons() == {0: f"{name} changed"}


def test_a_used_up_input_counts_when_it_is_back_with_its_old_time(slot):
    write("a.txt", "x")
    shutil.copy2("a.txt", "../copy")
    slot.run("gzip a.txt")
    assert slot.reasons() == {}
    shutil.copy2("../copy", "a.txt")
    assert slot.reasons() == {0: "a.txt changed"}


def test_a_line_may_read_what_another_has_edited_in_place(slot):
    write("a.txt", "x")
    slot.run("sed -i s/x/xx/ a.txt")
    slot.run("cat a.txt")
    assert (slot.reasons(), slot.changes().doubts(0)) == ({}, [])


def test_a_file_that_may_be_a_neighbours_does_not_repeat_an_edit_in_place(watch):
    write("a.txt", "edited")
    write("b.cfg", "newer")
    read, written = {b"a.txt": UNSTEADY, b"b.cfg": Stamp(1)}, {b"a.txt": stamp_at("a.txt")}
    editor = Origin(tasks=[0], started=1, ended=3, read=read, written=written)
    neighbour = Origin(tasks=[1], started=2, ended=4, read={b"b.cfg": Stamp(1)})
    assert judged([editor]).reasons == {0: "b.cfg changed"}
    changes = judged([editor, neighbour])
    assert changes.reasons == {1: "b.cfg changed"}
    assert changes.doubts(0) == [Doubt(0, b"b.cfg", b"a.txt")]


@pytest.mark.parametrize("name", ["sim.sh", "data.txt"])
def test_an_edit_during_a_task_that_writes_nothing_is_a_users(slot, monkeypatch, name):
    monkeypatch.setattr(slot.recorder.writes, "could_have_written", lambda *_: False)
    write(name, "true")
    slot.run(f"sh {name}", meanwhile=lambda: write(name, "true; true"))
    assert slot.reasons() == {0: f"{name} changed"}


def test_a_script_that_changes_while_its_task_writes_data_was_edited_by_a_user(slot):
    write("sim.sh", "seq 1000 | tee out.txt")
    slot.run("sh sim.sh", meanwhile=lambda: write("sim.sh", "true"))
    assert slot.reasons() == {0: "sim.sh changed"}


def test_a_users_edit_that_seems_to_be_a_tasks_own_does_not_pass(watch):
    write("k.txt", "newer")
    now = stamp_at("k.txt")

    def record(task, start, end, program=b"sim", **files):
        times = {"started": now.changed / 1e6 + start, "ended": now.changed / 1e6 + end}
        return Origin(tasks=[task], programs={program: b""}, **times, **files)

    edit = {"read": {b"k.txt": UNSTEADY}, "written": {b"k.txt": now}}
    later = {"read": {b"k.txt": now}}
    assert judged([record(0, -1, 1, **edit), record(1, 2, 3, **later)]).reasons == {
        0: "k.txt changed",
        1: "k.txt is to be made again",
    }
    other_program = judged([record(0, -1, 1, **edit), record(1, 2, 3, b"cat", **later)])
    assert (other_program.reasons, other_program.doubts(0)) == ({}, [])
    assert judged([record(0, -60, 60, **edit)]).doubts(0) == [Doubt(0, b"k.txt", b"k.txt")]
    assert judged([record(0, -60, 1, **edit)]).doubts(0) == []


@pytest.mark.parametrize(("writes", "outdated"), [(1, [0, 1]), (2, [])])
def test_two_tasks_side_by_side_cannot_both_have_made_a_single_edit(
    slot, monkeypatch, writes, outdated
):
    def edit():
        for _ in range(writes):
            write("k.txt", "newer")

    monkeypatch.setattr(slot.recorder.writes, "could_have_written", lambda *_: True)
    write("k.txt", "old")
    origin = slot.run("cat k.txt", meanwhile=edit)
    assert sorted(judged([origin, structs.replace(origin, tasks=[1])]).reasons) == outdated


def test_looking_at_files_during_a_run_reruns_nothing_and_repeats_no_edit(slot):
    write("sim.sh", "sed -i s/x/xx/ $1.txt")
    for number in range(4):
        write(f"{number}.txt", "x")
    let_files_age()
    slot.run("sh sim.sh 0")
    slot.run("sh sim.sh 1", meanwhile=Path("0.txt").read_text)
    slot.run("sh sim.sh 2", meanwhile=Path("3.txt").read_text)
    assert (slot.reasons(), slot.changes().doubts(0)) == ({}, [])
    slot.run("sh sim.sh 3")
    assert slot.reasons() == {}


def test_a_neighbour_that_saw_a_product_half_written_is_kept(watch):
    write("out", "whole")
    maker = Origin(tasks=[0], started=1, ended=3, written={b"out": stamp_at("out")})
    neighbour = Origin(tasks=[1], started=1, ended=2, read={b"out": UNSTEADY})
    later = Origin(tasks=[2], started=4, ended=5, read={b"out": stamp_at("out")})
    assert judged([neighbour, maker, later]).reasons == {}


def test_a_scratch_file_that_all_tasks_overwrite_is_not_made_again(slot):
    for number in range(3):
        slot.run(f"seq {3 - number} > last")
    assert slot.reasons(unlisted=[0]) == {}


def test_looking_for_new_scripts_does_not_read_the_products_of_running_tasks(slot):
    write("a.sh", "true")
    scan = FolderScan(
        os.getcwd(),
        scripts_only=True,
        interpreter_given=False,
        globs=(),
        recursive=False,
        list_folder=lambda folder: list(os.scandir(folder)),
    )
    scan.first()
    write("earlier.counts", "picture")
    assert slot.run("true", meanwhile=lambda: scan.later(0)).read == {}


def test_without_a_watch_named_files_count_and_other_changes_are_doubts(watch):
    write("named.txt", "1")
    write("in/a.txt", "1")
    slot = Slot(None)
    assert slot.run("cat named.txt > copy.txt").unwatched == [b"."]
    assert (slot.reasons(), unseen(slot)) == ({}, [])
    for name in ("in/a.txt", ".hidden/a", "__pycache__/a.pyc"):
        write_later(name)
    assert unseen(slot) == ["in/a.txt"]
    assert unseen(slot, accepted=time.time() + 120) == []
    write("named.txt", "22")
    assert (slot.reasons(), unseen(slot)) == ({0: "named.txt changed"}, [])


def test_only_folders_beyond_the_limit_are_doubted(slot, monkeypatch):
    monkeypatch.setattr(watched_folders, "_LOCAL_LIMITS", (2, 1000))
    write("near/far/a.txt", "1")
    assert slot.run("true").unwatched == [b"near/far"]
    write_later("near/notes.md")
    write_later("near/far/a.txt")
    assert unseen(slot) == ["near/far/a.txt"]


def test_lost_events_make_the_whole_folder_doubtful(slot):
    origin = slot.run("true", meanwhile=lambda: slot.recorder.uses.note(LOST, "", None))
    assert origin.unwatched == [b"."]
    write_later("a.txt")
    assert unseen(slot) == ["a.txt"]


def test_a_task_that_opens_too_many_files_has_lost_events(slot, monkeypatch):
    monkeypatch.setattr(file_uses, "MAX_FILES", 2)
    write("sim.sh", "for n in 1 2 3; do echo > $n; done")
    origin = slot.run("sh sim.sh")
    assert origin.unwatched == [b"."]
