"""Typing a command again, where the tasks run on another machine than the one with the editor."""

import os

import pytest
from harness import wait_until

pytestmark = pytest.mark.share


def save_by_rename(site, name, content):
    os.replace(site.write(f"{name}.new", content), site.path / name)


@pytest.fixture
def farm(site):
    site.start("master", "--watch")
    for machine in (2, 3):
        site.start("slave", "-j", "1", "--tag", f"m{machine}", machine=machine)
    wait_until(lambda: len(site.events("slave_joined")) == 2, "both slaves")
    return site


def test_each_edit_is_seen_by_the_judge_and_by_the_slave(farm):
    farm.write("code/sim.sh", '. code/lib.sh; echo "v1 $K $(cat in/$1.dat)"; echo $1 > out$1.txt')
    farm.write("code/lib.sh", "K=a")
    farm.write("list", "1\n2\n")
    for name in "12":
        farm.write(f"in/{name}.dat", name)

    def typed_again():
        ended = farm.run(
            "run", "-j", "0", "list", "--command", "sh code/sim.sh {}", "--needs", "m2"
        )
        first_line = next(line for line in ended.err.splitlines() if "to run" in line)
        assert "out of date" not in ended.err
        return ended.out.splitlines(), first_line.partition("running, ")[2]

    assert typed_again() == (["v1 a 1", "v1 a 2"], "2 to run.")
    farm.write("notes.md", "draft")
    assert typed_again() == (["v1 a 1", "v1 a 2"], "0 to run.")
    save_by_rename(farm, "code/lib.sh", "K=b")
    assert typed_again() == (["v1 b 1", "v1 b 2"], "2 to run: code/lib.sh changed (2).")
    farm.write("in/2.dat", "22")
    assert typed_again() == (["v1 b 1", "v1 b 22"], "1 to run: in/2.dat changed (1).")
    os.remove(farm.path / "out1.txt")
    assert typed_again()[1] == "1 to run: out1.txt is gone (1)."
    save_by_rename(farm, "code/sim.sh", "echo v2")
    assert typed_again() == (["v2", "v2"], "2 to run: code/sim.sh changed (2).")


def test_a_task_sees_what_its_prerequisite_left_though_its_machine_has_just_looked(farm):
    farm.write("mid/ref", "old\n")
    farm.write("look.sh", "cat mid/ref mid/$1")
    for name in ("missing", "new"):
        farm.write(name, "new\n")
    look = "--command", "sh look.sh {}", "--needs", "m2"
    # This job keeps the old names in the cache of machine 2 until the next one has ended.
    busy = "until [ -e $FSDISPATCH_FLAGS/../stop ]; do cat mid/ref mid/new; ls; sleep 0.2; done"
    farm.start_program("sh", "-c", busy, machine=2)
    assert farm.run("run", "-j", "0", "missing", *look, status=1).out == "old\n"
    change = "mv mid/ref mid/ref.bak; echo {} > mid/ref; echo made > mid/new; touch stop"
    first = farm.run("submit", "--array", "7", "--command", change, "--needs", "m3").out.strip()
    assert farm.run("run", "-j", "0", "new", *look, "--after", first).out == "7\nmade\n"
