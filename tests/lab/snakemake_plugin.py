"""Snakemake's own tests for executor plugins, and `snakemake --executor fsdispatch` as typed.

They need the `snakemake` extra, so pytest collects this file only when it is named.
"""

import signal

import pytest
from harness import is_alive, wait_until
from snakemake.common import tests

from snakemake_executor_plugin_fsdispatch import ExecutorSettings

pytestmark = [pytest.mark.lab, pytest.mark.timeout(300)]
SNAKEMAKE = ["snakemake", "--executor", "fsdispatch", "--jobs", "10"]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


class TestWorkflows(tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "fsdispatch"

    def get_executor_settings(self):
        return ExecutorSettings(flags="flags", slots=2)


def test_a_rule_gets_its_resources_and_variables_and_a_failure_is_explained(site):
    site.write(
        "Snakefile",
        """
envvars: "COLOUR"
rule last:
    input: "a.txt"
    output: "never"
    shell: "printf 'out of %s' luck >&2; false"
rule first:
    output: "{name}.txt"
    threads: 3
    resources: mem="50MB"
    shell: "echo {threads} $FSDISPATCH_CPUS $COLOUR $SHAPE > {output}"
""",
    )
    words = [*SNAKEMAKE, "--fsdispatch-setup", "export SHAPE=round"]
    snakemake = site.start_program(*words, env={"COLOUR": "red"})
    wait_until(lambda: "no slave is running" in snakemake.err, "the warning", 200)
    site.start("slave", "-j3")
    snakemake.wait(100)
    assert "out of luck" in snakemake.finish(1).err
    assert (site.path / "a.txt").read_text().split()[1:] == ["3", "red", "round"]
    assert "3 cpus, 50 MB of memory" in site.run("show", "first name=a").out


def test_ctrl_c_kills_the_rules_that_run(site):
    site.write("Snakefile", 'rule slow:\n  output: "never"\n  shell: "echo $$ > pid; sleep 600"\n')
    # A test that runs in the background inherits SIGINT as ignored, and Snakemake would keep that.
    words = "env", "--default-signal=INT", *SNAKEMAKE, "--fsdispatch-slots", "1"
    snakemake, pid = site.start_program(*words), site.path / "pid"
    wait_until(lambda: pid.exists() and pid.read_text(), "the rule", 200)
    snakemake.send_signal(signal.SIGINT)
    snakemake.wait()
    wait_until(lambda: not is_alive(int(pid.read_text())), "the rule's end")
    assert [row["state"] for row in site.results()] == ["cancelled"]
