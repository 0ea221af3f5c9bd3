"""SIGTERM and a grace before a kill, the folder for a checkpoint, and a private TMPDIR."""

import os
import signal
import sys

import pytest
from harness import AT_GATE, is_alive, mark

from fsdispatch import Executor

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM.")

# It saves slowly, prints more than a pipe holds meanwhile, and then exits as if it were done.
SAVER = f"""
if [ -e "$FSDISPATCH_CHECKPOINT/state" ]; then cat "$FSDISPATCH_CHECKPOINT/state"; exit; fi
save() {{
    sleep 0.2; seq 30000; mkdir -p "$FSDISPATCH_CHECKPOINT"
    echo "saved by $FSDISPATCH_ATTEMPT" > "$FSDISPATCH_CHECKPOINT/state"; exit 0
}}
trap save TERM
{mark("$$")}
{AT_GATE}
"""


def checkpoints(site):
    return list(site.flags.glob("jobs/*/*.checkpoint"))


@pytest.mark.slow
def test_a_task_that_timed_out_goes_on_from_its_checkpoint_unless_it_has_changed(site):
    site.write("tasks/a.sh", SAVER)
    site.write("tasks/b.sh", SAVER)
    site.run("run", "tasks", "-j", "2", "--timeout", "2", "--grace", "1h", status=1)
    assert [result["exit_code"] for result in site.results()] == [124, 124]
    site.write("tasks/b.sh", 'test ! -e "$FSDISPATCH_CHECKPOINT" && echo afresh')
    site.run("run", "tasks")
    assert [result["stdout"] for result in site.results()] == ["saved by 1\n", "afresh\n"]
    assert len(checkpoints(site)) == 1
    site.run("clean", "--all")
    assert not os.listdir(site.flags / "jobs")


@pytest.mark.lab
def test_only_a_task_that_outlives_sigterm_is_waited_for(site):
    site.run("run", "-", "--timeout", "0.2", "--grace", "1h", input="sleep 999 | cat", status=1)
    deaf = f"trap '' TERM; {mark('$$')}; sleep 999"
    site.run("run", "-", "--timeout", "1", "--grace", "0.2", input=deaf, status=1)
    assert not any(is_alive(int(pid)) for pid in site.marks())


@pytest.mark.share
@pytest.mark.parametrize("command", [("slave",), ("run", "tasks")])
def test_a_preempted_task_is_handed_back_with_its_checkpoint(site, command):
    site.write("tasks/a.sh", SAVER)
    if command == ("slave",):
        site.start("master", "tasks")
    preempted = site.start(*command, "-j", "1", machine=2)
    site.await_marks(1)
    preempted.send_signal(signal.SIGTERM)
    preempted.finish(130)
    site.run("run", "tasks", machine=3)
    (result,) = site.results()
    assert (result["stdout"], result["attempts"]) == ("saved by 1\n", 2)


def test_each_call_finds_only_its_own_checkpoint(site):
    def resume(name):
        import fsdispatch

        folder = fsdispatch.checkpoint_folder()
        (folder / f"{name}{fsdispatch.current_task().attempt}").touch()
        assert name == "a" or (folder / "b2").exists()
        return sorted(os.listdir(folder))

    with Executor(site.flags, slots=1, retries=1) as executor:
        assert list(executor.map(resume, "ab")) == [["a1"], ["b1", "b2"]]
    assert not checkpoints(site)


@pytest.mark.lab
def test_each_attempt_has_an_empty_tmpdir_that_is_removed(site):
    line = f'test -z "$(ls -A $TMPDIR)" && mkdir -m 0 $TMPDIR/d && {mark("$TMPDIR")}'
    site.write("list.txt", f"{line} && echo > $TMPDIR/f\n" * 20)
    site.start("slave", "-j", "1")
    site.run("master", "list.txt", "--keep-slaves")
    folders = set(site.marks())
    assert len(folders) == 20 and not any(map(os.path.exists, folders))
    assert "20 already done" in site.run("run", "list.txt").err
    assert not checkpoints(site)
    own = site.run("run", "-", "--env", f"TMPDIR={site.scratch}", input="echo $TMPDIR")
    assert own.out == f"{site.scratch}\n"
