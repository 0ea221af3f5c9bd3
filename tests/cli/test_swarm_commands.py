"""`swarm` where no scheduler is needed, and shell completion. tests/lab has the real ones."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from harness import wait_until

from fsdispatch import Farm, FarmError
from fsdispatch.swarm.slave_spec import SlaveSpec
from fsdispatch.swarm.slurm import Slurm
from fsdispatch.swarm.ssh import read_hosts

AWKWARD = "-a b'c\"$(touch x)`touch x`;\n#$ -h\\"


def test_every_word_reaches_the_slave_as_it_was_typed(tmp_path):
    python = tmp_path / "it's python"
    python.write_text(
        f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([os.getenv('A'), *sys.argv]))"
    )
    python.chmod(0o755)
    slave_spec = SlaveSpec(
        root=AWKWARD, python=str(python), tags=(AWKWARD,), setup=("cat", "export A=1 # note")
    )
    said = subprocess.check_output(
        ["bash", "-s"], input=slave_spec.script(), text=True, cwd=tmp_path
    )
    variable, *argv = json.loads(said)
    assert (variable, argv[-2:]) == ("1", [f"--flags={AWKWARD}", f"--tag={AWKWARD}"])
    assert not (tmp_path / "x").exists()


def test_a_failed_setup_starts_no_slave():
    script = SlaveSpec(python="echo", setup=("(exit 99)",)).script()
    ended = subprocess.run(["bash", "-s"], input=script, text=True, capture_output=True)
    assert (ended.returncode, ended.stdout) == (1, "")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["slurm", "start", "3", "--time", "90s"], "--time=2 -x 'a b' --parsable"),
        (["gridengine", "add", "3", "-j4"], "-pe smp 4 -x 'a b' -terse"),
        (["ssh", "start", "ann@lab01"], "ssh -x 'a b' -T"),
    ],
)
def test_a_dry_run_shows_the_submission_and_touches_nothing(site, words, expected):
    key = site.write("key", "a secret of more than sixteen bytes")
    shown = site.run("swarm", *words, "--key-file", "key", "--dry-run", "--", "-x", "a b").out
    assert expected in shown
    assert f"exec {os.path.dirname(sys.executable)}/python" in shown
    assert f"--key-file={key}" in shown
    assert "secret" not in shown
    assert not site.flags.exists()


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("swarm slurm start", "Say how many"),
        ("swarm slurm start --auto", "--max 20"),
        ("swarm slurm start 2 --leave-free 4", "goes with --auto"),
        ("swarm slurm start 2 --time 4", "Give it a unit"),
        ("swarm ssh start 4", "Name the machines"),
        ("swarm ssh start a;b", "is not a host"),
        ("slave --allocation slurm", "$SLURM_JOB_ID is not set"),
    ],
)
def test_bad_usage_names_the_remedy(site, words, remedy):
    assert remedy in site.run(*words.split(), status=2, env={"SLURM_JOB_ID": None}).err
    assert not site.flags.exists()


def test_no_array_is_larger_than_slurm_allows_by_default(site):
    shown = site.run("swarm", "slurm", "start", "2001", "--dry-run").out
    assert re.findall(r"--array=1-(\d+)", shown) == ["1000", "1000", "1"]


def test_idle_cpus_are_counted_where_sbatch_would_submit(tmp_path, monkeypatch):
    sinfo = tmp_path / "sinfo"
    sinfo.write_text(
        '#!/bin/sh\ncase "$*" in *--partition=big) ;; *) echo "a main* 1/3/0/4" ;; esac\n'
        'echo "b big 0/64/0/64"\n'
    )
    sinfo.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)
    assert Slurm(SlaveSpec()).idle_cpus() == 3
    monkeypatch.setenv("SBATCH_PARTITION", "big")
    assert Slurm(SlaveSpec()).idle_cpus() == 64


def test_without_the_scheduler_heartbeats_still_list_and_stop_its_slaves(site):
    bare = {"PATH": "/nowhere"}
    assert "Cannot run sbatch" in site.run("swarm", "slurm", "add", "1", env=bare, status=2).err
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "3", "SLURM_MEM_PER_CPU": "100"}
    slave = site.start("slave", "--allocation", "slurm", env=bare | job)
    wait_until(lambda: "is ready" in slave.err)
    assert site.status()["slaves"][0]["memory_mb"] == 300
    [row] = json.loads(site.run("swarm", "slurm", "list", "--json", env=bare, status=1).out)
    assert (row["name"], row["slave"], row["slots"], row["state"]) == ("7", "s7", 3, "serving")
    site.run("swarm", "slurm", "stop", "s7", env=bare, status=1)
    slave.finish()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion(site, shell):
    env = {
        "_FSDISPATCH_COMPLETE": f"{shell}_complete",
        "COMP_WORDS": "fsdispatch swarm slurm start --lea",
        "COMP_CWORD": "--lea" if shell == "fish" else "4",
    }
    assert "--leave-free" in site.run(env=env).out


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a\r\n\n# off\nann@b # hers\n", {"a": None, "ann@b": None}),
        ("a slots=4 max_slots=8\nb max-slots=2\nc slots=0", {"a": 4, "b": None}),
        ("a:4\n10.0.0.2:2:ifhn=ib0\na:1", {"a": 5, "10.0.0.2": 2}),
        ("a\na\nb\nb\na", {"a": 3, "b": 2}),
        ("a 4 all.q@a UNDEFINED", {"a": 4}),
        ("fe80::1\nfe80::2 slots=2", {"fe80::1": None, "fe80::2": 2}),
    ],
)
def test_host_files(text, hosts):
    assert read_hosts(text, "hosts") == hosts


def test_a_host_file_sets_each_hosts_slots(site):
    site.write("hosts", "a slots=3\nb\n")
    shown = site.run("swarm", "ssh", "start", "--hosts", "hosts", "--dry-run").out
    assert re.findall(r"-- (\w+) bash|--slots=(\d+)", shown) == [("a", ""), ("", "3"), ("b", "")]
    with pytest.raises(FarmError, match="hosts, line 2: 'b c' is not a host"):
        read_hosts("a\nb c", "hosts")


@pytest.fixture
def queue(site, monkeypatch):
    """A stand-in for Slurm, whose queue is a file in which nothing ever starts."""
    file = site.write("queue", "")
    programs = {
        "sbatch": f"for last; do :; done; n=$(wc -l < {file}); seq ${{last#*-*-*-}} | "
        f'sed "s/.*/$((n + 1))_&|PENDING|None/" >> {file}; echo $((n + 1))',
        "squeue": f"cat {file}",
        "scancel": f'shift; for job; do sed -i "/^$job|/d" {file}; done',
    }
    for name, text in programs.items():
        site.write(f"bin/{name}", f"#!/bin/sh\n{text}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{site.path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return file


def test_a_program_starts_lists_and_stops_a_swarm(site, queue):
    with Farm(site.flags) as farm:
        swarm = farm.swarm("slurm", slots=2, wall_time=3600)
        assert "--cpus-per-task=2 --time=60" in swarm.start(2, dry_run=True).commands[0]
        assert swarm.start(2).names == ["1_1", "1_2"]
        assert swarm.start(3).names == ["3_1"]
        assert swarm.stop("1").names == ["1_1", "1_2"]
        assert [(each.name, each.state) for each in swarm.members()] == [("3_1", "queued")]
        with pytest.raises(TypeError, match="no option 'time'"):
            farm.swarm("slurm", time=60)
        with pytest.raises(TypeError, match="setup"):
            farm.swarm("slurm", setup="module load gcc")
        with pytest.raises(ValueError, match="slurm, gridengine or ssh"):
            farm.swarm("pbs")


def test_the_autoscaler_follows_new_work_and_withdraws_its_slaves_at_the_end(site, queue):
    words = "swarm", "slurm", "start", "--auto", "--max", "2", "--interval", "0.1"
    auto = site.start(*words, env={"PATH": os.environ["PATH"]})
    wait_until(lambda: "No master is running" in auto.err)
    site.start("master", "--array", "1-5", "--command", "true {}")
    wait_until(lambda: queue.read_text().count("PENDING") == 2)
    auto.send_signal(signal.SIGINT)
    auto.finish(130)
    assert queue.read_text() == ""
