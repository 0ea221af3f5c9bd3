"""What the protocol needs of `Disk`: on the simulated shares, local disk and each real share."""

import errno
import os

import pytest
from harness import IN_LAB
from simulation.disk import FakeDisk
from simulation.share import KINDS, Mount, Share
from simulation.world import Machine, World

from fsdispatch.share.disk import Disk


class Client:
    """One machine's disk, and its path to the folder that both use."""

    def __init__(self, disk, root):
        self.disk, self.root = disk, str(root)

    def path(self, name):
        return os.path.join(self.root, name)

    def put(self, name, data, opening="new", *, sync=True):
        self.disk.put(self.path(name), data, opening, None, sync=sync)

    def read(self, name, *where):
        return self.disk.read(self.path(name), *where)

    def list(self):
        return sorted(self.disk.list(self.root))


def simulated_pair(kind):
    world = World(seed=1)
    share = Share(world, kind)
    mounts = [Mount(share, Machine(world, name)) for name in ("one", "two")]
    return [Client(FakeDisk(mount), mount.point) for mount in mounts]


@pytest.fixture(params=[pytest.param("real", marks=pytest.mark.share), *KINDS])
def pair(request, site):
    if request.param != "real":
        return simulated_pair(request.param)
    return [Client(Disk(local=not IN_LAB), site.path_on(machine)) for machine in (1, 2)]


def test_a_synced_append_is_seen_at_once(pair):
    a, b = pair
    writer = a.disk.open(a.path("log"), "new")
    for number in range(20):
        writer.write(number * 4, b"%03d\n" % number, sync=True)
        assert b.read("log", number * 4) == b"%03d\n" % number
        assert b.disk.size(b.path("log")) == number * 4 + 4
    writer.close()
    assert b.read("log", 4, 3) == b"001"
    assert b.read("log", 1000) == b""


def test_a_file_that_both_hold_open_can_be_rewritten_by_turns(pair):
    writers = [each.disk.open(each.path("flag"), "keep") for each in pair]
    for turn in range(20):
        writers[turn % 2].write(0, b"turn %02d" % turn, sync=True)
        assert pair[1 - turn % 2].read("flag") == b"turn %02d" % turn
    for writer in writers:
        writer.close()


def test_repeating_a_write_changes_nothing_even_after_a_close(pair):
    a, b = pair
    writer = a.disk.open(a.path("log"), "new")
    for _ in range(2):
        writer.write(2, b"ab", sync=True)
        writer.close()
    assert b.read("log") == b"\0\0ab"


def test_an_unsynced_write_is_seen_once_the_file_is_closed(pair):
    a, b = pair
    a.put("file", b"content", sync=False)
    assert b.read("file") == b"content"


def test_a_listing_shows_a_new_name_and_ends_its_cached_absence(pair):
    a, b = pair
    assert b.list() == []
    with pytest.raises(FileNotFoundError):
        b.read("late")
    a.put("late", b"here")
    assert b.list() == ["late"]
    assert b.read("late") == b"here"
    assert b.disk.exists(b.path("late"))


def test_creating_a_file_or_folder_has_one_winner_whatever_is_cached(pair):
    a, b = pair
    assert not b.disk.exists(b.path("file"))
    assert not b.disk.exists(b.path("folder"))
    a.put("file", b"first")
    a.disk.make_folder(a.path("folder"))
    with pytest.raises(FileExistsError):
        b.put("file", b"second")
    with pytest.raises(FileExistsError):
        b.disk.make_folder(b.path("folder"))
    assert a.read("file") == b"first"


def test_keep_keeps_and_replace_empties(pair):
    a, b = pair
    a.put("file", b"12345")
    b.put("file", b"ab", "keep")
    assert a.read("file") == b"ab345"
    b.put("file", b"c", "replace")
    assert a.read("file") == b"c"


def test_a_rename_has_one_winner_and_replaces_its_target(pair):
    a, b = pair
    a.put("ticket", b"work")
    a.put("claimed", b"older")
    b.disk.rename(b.path("ticket"), b.path("claimed"))
    with pytest.raises(FileNotFoundError):
        a.disk.rename(a.path("ticket"), a.path("mine"))
    assert a.list() == ["claimed"]
    assert b.read("claimed") == b"work"


def test_removing_twice_is_harmless_and_only_empty_folders_go(pair):
    a, b = pair
    a.disk.make_folder(a.path("folder"))
    a.put("folder/file", b"x")
    with pytest.raises(OSError) as refusal:
        b.disk.remove_folder(b.path("folder"))
    assert refusal.value.errno == errno.ENOTEMPTY
    for each in pair:
        each.disk.remove(each.path("folder/file"))
    b.disk.remove_folder(b.path("folder"))
    assert a.list() == []


def test_nothing_creates_a_missing_parent(pair):
    a, _ = pair
    with pytest.raises(FileNotFoundError):
        a.disk.make_folder(a.path("no/folder"))
    with pytest.raises(FileNotFoundError):
        a.put("no/file", b"x")
    with pytest.raises(FileNotFoundError):
        a.disk.list(a.path("no"))
    assert a.list() == []


def test_space_is_free_and_total_bytes(pair):
    free, total = pair[0].disk.space(pair[0].root)
    assert 0 < free <= total


def test_the_simulated_share_hides_what_a_real_one_may():
    a, b = simulated_pair("nfs3")
    assert not b.disk.exists(b.path("file"))
    writer = a.disk.open(a.path("file"), "new")
    writer.write(0, b"unsynced", sync=False)
    assert not b.disk.exists(b.path("file"))
    assert (b.list(), b.read("file")) == (["file"], b"")
    a.disk.remove(a.path("file"))
    assert b.list()[0].startswith(".nfs")

    a, b = simulated_pair("smb")
    a.put("Flag", b"old")
    a.put("draft", b"new")
    assert b.read("flag") == b"old"
    a.disk.rename(a.path("draft"), a.path("flag"))
    assert b.read("flag") == b"old"


def test_a_read_that_smb_puts_off_is_repeated_and_never_cut_short(tmp_path, monkeypatch):
    content = os.urandom(200_000)
    (tmp_path / "file").write_bytes(content)
    read, calls = os.read, []

    def read_unwillingly(fd, size):
        calls.append(size)
        if len(calls) in (1, 3):
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        return read(fd, size)

    monkeypatch.setattr(os, "read", read_unwillingly)
    assert Disk(local=False).read(str(tmp_path / "file"), 0, 1 << 20) == content
    assert len(calls) > 3
