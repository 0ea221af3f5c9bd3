"""Swarms on a real Slurm, Grid Engine and sshd. Each has namespaces of its own, so to the master
and to each other their slaves are on other machines."""

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import SCRIPTS, wait_until

pytestmark = [pytest.mark.lab, pytest.mark.timeout(300)]

WRAPPERS = {"slurm": "with-slurm", "gridengine": "with-gridengine", "ssh": "with-sshd"}
BATCH = ["slurm", "gridengine"]
HELD = {"slurm": ["--", "--hold"], "gridengine": ["--", "-h"]}
AUTO = ["start", "--auto", "--interval", "0.3"]
GATED = "while [ ! -e gate ]; do sleep 0.1; done; echo {}"


class Cluster:
    def __init__(self, kind):
        self.kind = kind
        self._wrapper = subprocess.Popen(
            [Path(__file__).with_name(WRAPPERS[kind]), "sh", "-c", "echo up; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._wrapper.stdout.readline() == b"up\n"
        family = psutil.Process(self._wrapper.pid).children(recursive=True)
        self._inside = next(each for each in family if each.name() in ("sh", "cat"))

    def start(self, site, *argv, variables=()):
        env = {k: v for k, v in self._inside.environ().items() if k.startswith(("SLURM", "SGE"))}
        spaces = ["--mount", "--net", "--uts", "--ipc", "--pid"]
        enter = ["nsenter", "--target", self._inside.pid, *spaces, "env", "-C", site.path]
        return site.start_program(*enter, *variables, *argv, env=env)

    def shell(self, site, line):
        self.start(site, "sh", "-ec", line).finish()

    def start_swarm(self, site, *words, **options):
        return self.start(site, f"{SCRIPTS}/fsdispatch", "swarm", self.kind, *words, **options)

    def swarm(self, site, *words, status=0, **options):
        return self.start_swarm(site, *words, **options).finish(status)

    def members(self, site, *words):
        return json.loads(self.swarm(site, "list", "--json", *words).out)

    def serving(self, site, count, *words):
        def all_there():
            found = [each for each in self.members(site, *words) if each["state"] == "serving"]
            return len(found) == count and found

        return wait_until(all_there, f"{count} slaves")

    def close(self):
        self._wrapper.communicate()


@pytest.fixture(scope="module")
def clusters():
    class OnDemand(dict):
        def __missing__(self, kind):
            return self.setdefault(kind, Cluster(kind))

    started = OnDemand()
    yield started
    for cluster in started.values():
        cluster.close()


def interrupt(entered):
    psutil.Process(entered.pid).children()[0].send_signal(signal.SIGINT)
    return entered.finish(130)


def origins(site):
    return [record["profile"]["origin"] for record in site.events("slave_joined")]


def busy(site):
    return {slave["id"] for slave in site.status()["slaves"] if slave["tasks"]}


@pytest.mark.parametrize("kind", BATCH)
def test_start_add_list_and_stop(site, clusters, kind):
    cluster = clusters[kind]
    site.write("the key", "a secret of more than sixteen bytes").chmod(0o600)
    farm = ["--flags", "it's 100%a farm", "--key-file", "the key"]
    shape = ["-j", "2", "--time", "10m", "--memory", "300M", "--tag", "a b;'c"]
    cluster.swarm(site, "start", "1", *shape, *farm, "--setup", "export GREETING='hi there'")
    [first] = cluster.serving(site, 1, *farm)
    assert first["slots"] == 2
    assert 300 < first["seconds_left"] < 600
    command = ["--command", "echo $GREETING {}", "--needs", "a b;'c", ":::", "1"]
    assert site.run("run", "-j0", "--keep-slaves", *farm, *command).out == "hi there 1\n"
    [log] = (site.path / farm[1] / "logs").iterdir()
    assert log.stem == first["slave"]
    assert "is ready with 2 slots" in log.read_text()

    cluster.swarm(site, "add", "1", *farm, *HELD[kind])
    assert "Submitted" not in cluster.swarm(site, "start", "2", *farm).err
    assert [each["state"] for each in cluster.members(site, *farm)] == ["serving", "queued"]
    cluster.swarm(site, "stop", *farm)
    wait_until(lambda: not cluster.members(site, *farm), "an empty queue")
    assert "it was told to quit" in log.read_text()


@pytest.mark.parametrize(
    ("kind", "limit"), [("slurm", ["--time=1-01:00:00"]), ("gridengine", ["-l", "h_rt=25:0:0"])]
)
def test_a_wall_time_that_only_the_scheduler_knows(site, clusters, kind, limit):
    cluster = clusters[kind]
    cluster.swarm(site, "start", "1", "--", *limit)
    [member] = cluster.serving(site, 1)
    assert 25 * 3600 - 300 < member["seconds_left"] < 25 * 3600
    cluster.swarm(site, "stop", "--now")
    wait_until(lambda: not cluster.members(site), "an empty queue")


def test_a_queues_limit_for_this_host_counts(site, clusters):
    grid = clusters["gridengine"]
    grid.shell(site, "qconf -mattr queue h_rt 0:30:00 all.q@grid1")
    grid.swarm(site, "start", "1")
    [member] = grid.serving(site, 1)
    grid.swarm(site, "stop", "--now")
    grid.shell(site, "qconf -purge queue h_rt all.q@grid1")
    assert 1500 < member["seconds_left"] < 1800


def test_a_users_defaults_hide_no_grid_engine_job(site, clusters):
    grid, defaults = clusters["gridengine"], "$SGE_ROOT/$SGE_CELL/common/sge_qstat"
    grid.swarm(site, "start", "2", *HELD["gridengine"])
    grid.shell(site, f"echo '-s r' >{defaults}")
    said = grid.swarm(site, "stop", variables=["USER=other", "LOGNAME=other"]).err
    grid.shell(site, f"rm {defaults}")
    assert "Cancelled" in said


def test_a_users_defaults_neither_hold_sbatch_up_nor_move_the_log(site, clusters):
    slurm = clusters["slurm"]
    slurm.swarm(site, "start", "1", variables=["SBATCH_WAIT=1", "SBATCH_ERROR=/dev/null"])
    slurm.serving(site, 1)
    [log] = (site.flags / "logs").iterdir()
    wait_until(lambda: "is ready" in log.read_text(), "the log")
    slurm.swarm(site, "stop")


def test_more_slaves_than_one_slurm_array_holds(site, clusters):
    slurm = clusters["slurm"]
    slurm.swarm(site, "start", "1002", *HELD["slurm"])
    assert len(slurm.members(site)) == 1002
    slurm.swarm(site, "stop")
    wait_until(lambda: not slurm.members(site), "an empty queue")


@pytest.mark.parametrize(
    ("kind", "suspend"), [("slurm", "scontrol suspend"), ("gridengine", "qmod -sj")]
)
def test_a_suspended_job_is_listed_as_such(site, clusters, kind, suspend):
    cluster = clusters[kind]
    cluster.swarm(site, "start", "1", "--setup", f"trap '' USR1; cd {site.path}; >begun; sleep 300")
    wait_until((site.path / "begun").exists, "the job to begin")
    cluster.shell(site, f"{suspend} {cluster.members(site)[0]['name']}")
    wait_until(lambda: cluster.members(site)[0]["note"] == "suspended", "the suspension")
    cluster.swarm(site, "stop")


@pytest.mark.parametrize("kind", BATCH)
def test_auto_gives_a_chain_one_slave_and_an_impossible_task_none(site, clusters, kind):
    site.run("submit", "--command", "echo {}", "--cpus", "64", ":::", "huge")
    for link in range(10):
        after = ["--after", str(link + 1)] if link else []
        site.run("submit", "--command", "sleep 0.2; echo {}", *after, ":::", link)
    site.start("master", "--watch")
    auto = clusters[kind].start_swarm(site, *AUTO, "--max", "8", "--idle-timeout", "4")
    wait_until(lambda: site.events("slave_gone"), "the slave to idle out")
    assert site.status()["tasks"]["done"] == 10
    said = interrupt(auto).err
    assert "Job 1 gets no slaves" in said
    assert said.count("Asked for") == said.count("Asked for 1 more") == 1
    assert len(origins(site)) == 1


@pytest.mark.parametrize("kind", BATCH)
def test_auto_grows_but_leaves_cpus_free(site, clusters, kind):
    master = site.start("master", "--command", GATED, "--array", "1-12")
    wait_until(lambda: site.events("listing_closed"), "the job")
    auto = clusters[kind].start_swarm(site, *AUTO, "--max", "5", "-j", "2", "--leave-free", "11")
    wait_until(lambda: len(busy(site)) == 2, "two busy slaves")
    site.write("gate", "")
    master.finish()
    interrupt(auto)
    assert len(origins(site)) == 2


@pytest.mark.parametrize(
    ("kind", "flaw", "complaint"),
    [
        ("slurm", ["--partition", "nowhere"], "invalid partition"),
        ("gridengine", ["--python", "/no/python"], "never joined the farm"),
    ],
)
def test_auto_backs_off(site, clusters, kind, flaw, complaint):
    site.start("master", "--command", "echo {}", "--array", "1-2")
    auto = clusters[kind].start_swarm(site, *AUTO, "--max", "2", *flaw)
    wait_until(lambda: "no slave for 1.2 s" in auto.err, "a doubled pause")
    assert complaint in interrupt(auto).err


def test_auto_withdraws_what_is_no_longer_needed(site, clusters):
    slurm = clusters["slurm"]
    site.start("master", "--watch", "--command", "echo {}", "--array", "1-3")
    auto = slurm.start_swarm(site, *AUTO, "--max", "9", *HELD["slurm"])
    wait_until(lambda: "Asked for 3 more" in auto.err, "a submission")
    site.run("cancel")
    wait_until(lambda: "Withdrew" in auto.err, "the withdrawal")
    assert slurm.members(site) == []
    interrupt(auto)


def test_ssh_start_add_list_and_stop(site, clusters):
    ssh = clusters["ssh"]
    site.write("room", "\ufefflab02  # by the window\r\n\r\ndown\r\n")
    farm = ["--flags", "it's a $farm"]
    said = ssh.swarm(site, "start", "lab01", "--hosts", "room", "-j1", *farm, status=1).err
    assert "down: ssh failed" in said
    assert "lab01: has a slave already" in ssh.swarm(site, "start", "lab01", *farm).err
    ssh.swarm(site, "add", "lab01", "-j1", *farm)
    assert sorted(each["name"] for each in ssh.members(site, *farm)) == ["lab01", "lab01", "lab02"]
    ssh.swarm(site, "stop", "lab01", "--now", *farm)
    assert ssh.serving(site, 1, *farm)[0]["name"] == "lab02"
    ssh.swarm(site, "stop", *farm)
    wait_until(lambda: not ssh.members(site, *farm), "all to leave")

    unmounted = ssh.swarm(site, "start", "lab01", "--remote-flags", "/no/farm", *farm, status=2)
    assert "There is no farm at /no/farm" in unmounted.err


def test_ssh_settings_that_would_start_no_slave(site, clusters):
    ssh = clusters["ssh"]
    assert "Drop -n" in ssh.swarm(site, "start", "lab01", "--", "-n", status=2).err
    site.write("config", "Include /etc/ssh/ssh_config\nRemoteCommand tmux attach\n")
    ssh.swarm(site, "start", "lab01", "-j1", "--", "-F", "config")
    ssh.serving(site, 1)
    ssh.swarm(site, "stop")


def test_ssh_auto_passes_over_a_dead_host(site, clusters):
    master = site.start("master", "--command", "echo {}", ":::", "1")
    auto = clusters["ssh"].start_swarm(site, *AUTO, "-j1", "down", "lab01", "lab02")
    master.finish()
    assert "Connection refused" in interrupt(auto).err
    assert origins(site) == ["ssh lab01"]


def test_one_job_on_all_three_with_cancellations_midway(site, clusters):
    for number in range(36):
        site.write(
            f"tasks/part{number:02}.sh",
            f"while [ ! -e ../gate ]; do sleep 0.1; done\nsleep 0.{3 + number * 5 % 7}\n"
            f"echo part {number} on $(hostname)\n",
        )
    master = site.start("master", "tasks")
    wait_until(lambda: site.events("listing_closed"), "the job")
    clusters["slurm"].swarm(site, "start", "2")
    clusters["gridengine"].swarm(site, "start", "2")
    clusters["ssh"].swarm(site, "start", "lab01", "-j2")
    wait_until(lambda: len(busy(site)) == 5, "five busy slaves")

    for kind, program in (("slurm", "scancel"), ("gridengine", "qdel")):
        job = next(name.split()[1] for name in origins(site) if name.startswith(kind))
        clusters[kind].start(site, program, job).finish()
    wait_until(lambda: len(site.events("slave_gone")) == 2, "both to leave")
    site.write("gate", "")
    master.finish()

    assert not any(record.get("lost") for record in site.events("slave_gone"))
    results = site.results()
    assert [each["state"] for each in results] == ["done"] * 36
    assert sum(each["attempts"] for each in results) == 38
    assert {each["stdout"].split()[-1] for each in results} == {"node1", "grid1", "lab01"}
