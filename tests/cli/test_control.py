"""Many jobs on one running farm, and the commands that steer them."""

import pytest
from harness import AT_GATE, is_alive, mark, wait_until


@pytest.mark.share
@pytest.mark.ci_share(only="nfs3")
def test_jobs_from_any_machine_go_by_priority_and_wait_for_each_other(site):
    def submit(name, *options, **where):
        job = ("--array", "1-2", "--command", f"{mark(name + '$NOTE')}; : {{}}")
        return site.run("submit", "--name", name, *job, *options, **where).out

    assert submit("low", env={"NOTE": "secret-of-the-submitter"}) == "1\n"
    submit("high", "--priority", "5", "--env", "NOTE", env={"NOTE": "+"}, machine=2)
    submit("last", "--priority", "9", "--after", "low", machine=3)
    slave = site.start("slave", "-j", "1", machine=2)
    site.run("master")
    slave.finish()
    assert site.marks() == ["high+", "high+", "low", "low", "last", "last"]
    assert not any(b"secret-of" in feed.read_bytes() for feed in site.flags.glob("feeds/*"))


@pytest.mark.share
@pytest.mark.ci_share(only="nfs4")
@pytest.mark.slow
def test_a_running_task_is_followed_paused_and_cancelled_from_another_machine(site):
    posts = 'echo 40% >> "$FSDISPATCH_POSTS"; fsdispatch emit best 7; echo so far'
    site.write("list.txt", f"{posts}; {mark('$$')}; exec sleep 600\n{mark('second')}\n")
    slave = site.start("slave", "--id", "02", "-j", "1", machine=2)
    master = site.start("master", "list.txt")
    (pid,) = site.await_marks(1)
    follow = site.start("show", "1.1", "--follow", machine=3)
    wait_until(lambda: follow.out == "so far\n" and "progress: 40%" in follow.err)
    wait_until(lambda: "emitted: best 7" in follow.err)
    (row,) = site.status(machine=3)["slaves"]
    assert (row["id"], row["state"], row["tasks"][0]["progress"]) == ("02", "busy", "40%")

    site.run("pause", machine=3)
    site.run("cancel", "1.1", machine=3)
    wait_until(lambda: not is_alive(int(pid)), "the cancelled task to die")
    assert "1.1 cancelled" in follow.finish(1).err
    assert "waiting: its job is paused" in site.run("show", "1.2", machine=3).out
    assert site.marks() == [pid]
    site.run("resume", machine=3)
    assert "1 of 2 done, 1 cancelled" in master.finish(1).err
    slave.finish()


@pytest.mark.slow
def test_max_fails_stops_a_job_and_holds_its_follower_until_a_retry(site):
    check = f'{mark("{}")}; [ -e "$SCRATCH/gate" ]'
    site.run("submit", "--array", "1-9", "--command", check, "--max-fails", "2")
    site.run("submit", ":::", "echo after", "--after", "1")
    site.start("slave", "-j", "1")
    master = site.run("master", "--keep-slaves", status=1)
    assert "stopped at --max-fails" in master.err and "job 1 did not succeed" in master.err
    assert site.marks() == ["1", "2"]
    site.open_gate()
    site.start("master", "--watch")
    site.run("retry", "1", "--wait")
    assert site.run("show", "2.1", "--follow").out == "after\n"
    site.run("retry", "1.5", "--wait")
    assert site.marks()[11:] == ["5"]


def test_tasks_get_the_gpus_and_tags_they_ask_for_or_are_told_why_not(site):
    site.start("master", "--watch")
    site.start("slave", "--id", "plain", "-j", "2", "--gpus", "0", "--memory", "1G")
    task = f"{mark('$FSDISPATCH_SLAVE:$CUDA_VISIBLE_DEVICES')}; {AT_GATE}; : {{}}"
    wants = ("--gpus", "1", "--needs", "CUDA", "--memory", "2G")
    job = site.start("submit", "--array", "1-3", "--command", task, *wants, "--wait")
    site.await_events("slave_joined")
    site.await_events("listing_closed")
    why = site.run("show", "1.1").out
    assert "no slave has 2048 MB of memory and 1 GPU and the tag cuda" in why
    offer = ("-j", "4", "--tag", "cuda", "--memory", "8G")
    site.start("slave", "--id", "big", *offer, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert sorted(site.await_marks(2)) == ["big:4", "big:6"]
    assert site.status()["tasks"]["running"] == 2
    site.open_gate()
    job.finish()


@pytest.mark.slow
def test_an_idle_slave_races_a_straggler_and_the_loser_is_killed(site):
    line = f'if mkdir "$SCRATCH/first"; then {mark("$$")}; exec sleep 600; fi; echo won'
    site.start("master", ":::", line, "--speculate", "1", "--watch")
    site.start("slave", "--id", "slow", "-j", "1")
    (pid,) = site.await_marks(1)
    site.start("slave", "--id", "fast", "-j", "1")
    wait_until(lambda: not is_alive(int(pid)), "the loser to be killed")
    assert [(row["slave"], row["stdout"]) for row in site.results()] == [("fast", "won\n")]


@pytest.mark.slow
def test_a_slave_without_the_interpreter_is_set_aside_and_fails_nothing(site):
    site.write("bin/rare", '#!/bin/sh\nexec sh "$@"').chmod(0o755)
    for n in range(30):
        site.write(f"tasks/{n}", "#!/usr/bin/env rare\necho ok")
    master = site.start("master", "tasks")
    site.start("slave", "--id", "sick", "-j", "2")
    wait_until(lambda: "slave sick on" in master.err, "the slave to be set aside")
    assert "rare was not found" in site.status()["slaves"][0]["note"]
    site.start("slave", "-j", "2", env={"PATH": f"{site.path}/bin:/usr/bin:/bin"})
    assert "30 of 30 done" in master.finish().err


def test_run_uses_a_live_master_and_quit_lets_tasks_finish(site):
    master = site.start("master", "--watch")
    slave = site.start("slave", "--id", "02", "-j", "1")
    site.await_events("slave_joined")
    run = site.start("run", "-j", "0", ":::", f"{mark('ran')}; {AT_GATE}; echo $FSDISPATCH_SLAVE")
    site.await_marks(1)
    site.run("quit", "02")
    site.open_gate()
    assert run.finish().out == "02\n"
    slave.finish()
    assert len(site.events("term_began")) == 1 and master.poll() is None


@pytest.mark.slow
def test_retry_goes_on_after_an_interruption_and_beside_another_run(site):
    job = ["--array", "1-3", "--command", f'test -e "$SCRATCH/fixed" && {mark("{}")} && {AT_GATE}']
    site.run("run", *job, status=1)
    (site.scratch / "fixed").touch()
    first = site.start("retry", "-j", "1")
    site.await_marks(1)
    first.terminate()
    first.finish(130)
    other = site.start("run", "-j", "1", ":::", f"{mark('other')}; sleep 600")
    site.await_marks(2)
    site.open_gate()
    assert "3 of 3 done" in site.run("retry", "1").err
    assert other.poll() is None


@pytest.mark.slow
def test_a_job_that_waits_for_a_master_says_so(site):
    site.start("slave", "-j", "1")
    waiting = site.start("submit", "--wait", ":::", "true")
    wait_until(lambda: "no master is running; start one" in waiting.err, "the reason")
    assert "no master is running" in site.status()["jobs"][0]["note"]


def test_a_closed_pipe_is_not_taken_for_failed_tasks(site):
    line = "fsdispatch run ::: 'seq 200000' | head -1; exit ${PIPESTATUS[0]}"
    assert site.start_program("bash", "-c", line).finish(141).out == "1\n"


@pytest.mark.slow
def test_tasks_that_wait_for_work_on_their_own_farm_run_it_in_their_slots(site):
    site.write("inner.sh", 'fsdispatch submit --wait --name "$1" --command echo ::: "$1-a" "$1-b"')
    site.start("slave", "-j", "2")
    site.run("master", "--command", "sh inner.sh", ":::", "x", "y")
    assert [site.run("results", name).out for name in "xy"] == ["x-a\nx-b\n", "y-a\ny-b\n"]


@pytest.mark.parametrize(
    ("options", "cause"), [("--after 1", "wait for that job"), ("--cpus 2", "holds cores")]
)
@pytest.mark.slow
def test_a_task_that_would_wait_for_itself_fails_with_the_cause(site, options, cause):
    site.write("list.txt", f"fsdispatch submit --wait {options} ::: true\n")
    site.run("run", "list.txt", "-j", "2", status=1)
    assert cause in site.results("1")[0]["stderr"]
