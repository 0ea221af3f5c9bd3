import os

import pytest

from fsdispatch.commands.stamps import content_stamp, stat_stamp
from fsdispatch.errors import FarmError
from fsdispatch.inputs import folder
from fsdispatch.inputs.folder import FolderScan
from fsdispatch.system.open_files import is_open_for_writing


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(folder, "SECOND_LOOK_SECONDS", 0)


def scan_of(path, **options):
    defaults = {"scripts_only": True, "interpreter_given": False, "globs": (), "recursive": False}
    return FolderScan(str(path), list_folder=lambda p: list(os.scandir(p)), **defaults | options)


def write(path, names, content="print('hello')\n"):
    for name in names.split():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(content)


def names(found):
    return " ".join(file.name for file in found)


def test_scripts_come_in_natural_order_and_the_rest_is_explained(tmp_path):
    write(tmp_path, "t10.py t2.py .h.py _lib.py t2.py~ #t2.py# a.py.part data.csv sub/a.py")
    write(tmp_path, "job t2.py.out t2.py.err gone.out gone.result.json", "#!/bin/sh\n")
    os.mkfifo(tmp_path / "pipe.sh")
    scan = scan_of(tmp_path)
    found = scan.first()
    assert names(found) == "job t2.py t10.py"
    assert found[0].stamp == content_stamp(b"#!/bin/sh\n")
    assert scan.skipped == {
        "hidden": [".h.py"],
        "a helper": ["_lib.py"],
        "an editor's or download's leftover": ["#t2.py#", "a.py.part", "t2.py~"],
        "not a script": ["data.csv"],
        "not a regular file": ["pipe.sh"],
        "a folder, without --recursive": ["sub/"],
    }
    assert not scan.pending


def test_recursion_avoids_farms_results_and_loops(tmp_path):
    write(tmp_path, "a.py s/b.py flags/farm.json flags/c.py x.results/d.py __pycache__/e.py")
    (tmp_path / "s/loop").symlink_to(tmp_path)
    scan = scan_of(tmp_path, recursive=True)
    assert names(scan.first()) == "a.py s/b.py"
    write(tmp_path, "s/new/c.py")
    assert names(scan.later(0) + scan.later(2)) == "s/new/c.py"
    assert names(scan_of(tmp_path, recursive=True, globs=["s/**/b*"]).first()) == "s/b.py"


def test_data_files_and_interpreters(tmp_path):
    write(tmp_path, "_DSC1.jpg a.m a.m.out notes.txt run.out")
    found = scan_of(tmp_path, scripts_only=False).first()
    assert names(found) == "_DSC1.jpg a.m notes.txt run.out"
    assert found[1].stamp == stat_stamp(os.stat(tmp_path / "a.m"))
    assert names(scan_of(tmp_path, interpreter_given=True).first()) == "a.m"
    assert names(scan_of(tmp_path, interpreter_given=True, globs=["*.txt"]).first()) == "notes.txt"


def test_a_late_script_is_returned_each_time_new_content_settles(tmp_path):
    scan = scan_of(tmp_path)
    assert scan.first(allow_empty=True) == []
    write(tmp_path, "a.py", "half")
    assert scan.later(10) == []
    write(tmp_path, "a.py", "half and half")
    assert scan.later(12) == scan.later(13.9) == []
    assert scan.pending
    assert scan.later(14) == [("a.py", content_stamp(b"half and half"))]
    assert not scan.pending
    os.utime(tmp_path / "a.py", (0, 0))
    assert scan.later(15) == scan.later(20) == []
    write(tmp_path, "a.py", "new")
    assert scan.later(21) + scan.later(23) == [("a.py", content_stamp(b"new"))]


def test_a_file_with_a_writer_waits_but_not_for_ever(tmp_path):
    scan = scan_of(tmp_path)
    with open(tmp_path / "a.py", "wb", buffering=0) as file:
        file.write(b"half")
        if is_open_for_writing(file.name, tmp_path.stat().st_dev) is None:
            pytest.skip("this file system has no leases")
        assert scan.first() == scan.later(0) == scan.later(9) == []
        assert scan.pending
        assert scan.later(100) == []
        assert not scan.pending
    assert names(scan.later(101)) == "a.py"
    assert scan.skipped == {}


def test_empty_and_changing_scripts_are_left_for_later(tmp_path, monkeypatch):
    write(tmp_path, "empty.py nameless", "")
    write(tmp_path, "growing.py")
    monkeypatch.setattr(folder.time, "sleep", lambda _: write(tmp_path, "growing.py", "more" * 9))
    scan = scan_of(tmp_path)
    assert scan.first() == scan.later(0) == []
    assert names(scan.later(2)) == "growing.py"
    assert not scan.pending
    assert scan.skipped["empty"] == ["empty.py"]
    write(tmp_path, "empty.py nameless", "#!/bin/sh\n")
    assert names(scan.later(3) + scan.later(5)) == "empty.py nameless"


def test_late_data_and_vanished_files_keep_nobody_waiting(tmp_path):
    scan = scan_of(tmp_path)
    scan.first(allow_empty=True)
    write(tmp_path, "counts.dat brief.py")
    scan.later(0)
    (tmp_path / "brief.py").unlink()
    assert scan.later(1) == []
    assert not scan.pending


def test_known_files_are_not_looked_at_again(tmp_path, monkeypatch):
    write(tmp_path, "a.py data.csv")
    scan = scan_of(tmp_path)
    scan.first()
    write(tmp_path, "a.py.out a.py.err a.py.result.json")
    with monkeypatch.context() as patch:
        patch.setattr(scan, "_look", None)
        assert scan.later(0) == scan.later(5) == []


def test_folders_without_tasks_say_why(tmp_path):
    with pytest.raises(FarmError, match="Cannot list"):
        scan_of(tmp_path / "absent").first()
    write(tmp_path, "data.csv")
    with pytest.raises(FarmError, match=r"data.csv \(not a script\).*--command"):
        scan_of(tmp_path).first()
    write(tmp_path, "farm.json")
    with pytest.raises(FarmError, match="is a farm"):
        scan_of(tmp_path).first()


def test_an_unreadable_script_is_refused(tmp_path, monkeypatch):
    def denied(*args, **options):
        raise PermissionError(13, "Permission denied")

    write(tmp_path, "a.py")
    monkeypatch.setattr(folder, "open", denied, raising=False)
    with pytest.raises(FarmError, match=r"a\.py: Permission denied"):
        scan_of(tmp_path).first()
