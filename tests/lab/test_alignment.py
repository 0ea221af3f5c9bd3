"""examples/alignment, with real bwa and samtools."""

import os
import shutil

import pytest
from harness import AT_GATE, PROJECT, SCRIPTS, mark

EXAMPLE = PROJECT / "examples" / "alignment"


@pytest.mark.lab
@pytest.mark.share
@pytest.mark.ci_share(only="nfs3")
def test_the_table_is_right_though_a_client_dies_and_a_new_row_runs_alone(site):
    ignored = shutil.ignore_patterns("flags", "data", "*.results")
    shutil.copytree(EXAMPLE, site.path, dirs_exist_ok=True, ignore=ignored)
    # Each alignment waits at the gate, so that a client is sure to die with one under way.
    bwa = site.scratch / "bin" / "bwa"
    bwa.parent.mkdir()
    wait = f"if [ $1 = mem ]; then {mark('mem')}; {AT_GATE}; fi"
    bwa.write_text(f'#!/bin/sh\n{wait}\nexec {shutil.which("bwa")} "$@"\n')
    bwa.chmod(0o755)
    env = {"PATH": os.pathsep.join([str(bwa.parent), SCRIPTS, os.environ["PATH"]])}

    def start_run():
        site.start_program("python", "simulate.py").finish()
        return site.start("run", "flow.toml", "-j", "1", "--nice", "0", "--lease", "5", env=env)

    def checked_table():
        table = (site.path / "flow.toml.results/counts.tsv").read_text()
        assert table == site.start_program("bash", "serial.sh").finish().out
        return table

    run = start_run()
    site.await_marks(1)
    victim = site.start("slave", "-j", "1", "--nice", "0", machine=2, env=env)
    site.await_marks(2)
    victim.kill()
    victim.wait()
    site.open_gate()
    run.finish()
    assert len(site.marks()) > 4
    assert checked_table() in (EXAMPLE / "README.md").read_text()

    with open(site.path / "samples.csv", "a") as sheet:
        sheet.write("heart1,heart,data/heart1_R1.fq.gz,data/heart1_R2.fq.gz\n")
    start_run().finish()
    assert "\theart1\t" in checked_table()
    ran = {row["input"] for row in site.results("2") if not row["stdout"].startswith("Kept")}
    assert ran == {"align heart1", "index_bam heart1", "count heart1", "table"}
