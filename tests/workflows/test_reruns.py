"""Which steps of a workflow run again, and when a workflow with `--after` is planned."""

import os
import re
import signal
import sys

import pytest
from harness import AT_GATE, mark, wait_until
from test_flows import OUT, RUN, SLAVE, answer, pipeline, set_up, step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports reads")

SCORE = """
import logging, sys, _helper
logging.basicConfig(filename="run.log")
logging.warning("scored")
print(int(open(sys.argv[1]).read()) * _helper.FACTOR + int(open(sys.argv[2] + ".idx").read()))
"""
STUDY = (
    '[inputs]\nreads = "reads.txt"\nref = "ref.fa"\n'
    + step(
        "split",
        f"{mark('split')}; echo split | tee -a run.log; split -l 1 {{reads}} {{parts}}/",
        outputs='{ parts = "parts/" }',
    )
    + step("index", f"{mark('index')}; sh index.sh {{ref}} > {{out}}", outputs=OUT)
    + step(
        "score",
        f"{mark('{part/}')}; python score.py {{part}} {{ref}} > {{out}}",
        inputs='{ part = "split.parts", index = "index.out" }',
        each='"part"',
        outputs=OUT,
    )
    + step(
        "add",
        f"{mark('add')}; awk -f sum.awk {{scores}} > {{out}}; echo add >> run.log",
        inputs='{ scores = "score.out" }',
        outputs=OUT,
    )
)
INDEX = 'wc -l < "$1" > tmp.$$; mv tmp.$$ "$1.idx"; echo index >> run.log\n'


def ran(site, *options, **settings):
    """Type the command, and return the marks of the steps that ran."""
    before = len(site.marks())
    site.run(*RUN, *options, **settings)
    return sorted(site.marks()[before:])


def dry_run(site, *options):
    lines = site.run(*RUN, "--dry-run", *options).out.splitlines()
    return {line.partition(":")[0]: line.rpartition("  # ")[2] for line in lines}


@pytest.fixture
def study(site):
    site.write("flow.toml", STUDY)
    site.write("reads.txt", "1\n2\n")
    site.write("ref.fa", "a\n")
    site.write("score.py", SCORE)
    site.write("_helper.py", "FACTOR = 10\n")
    site.write("sum.awk", "{ sum += $1 } END { print sum }\n")
    site.write("index.sh", INDEX)
    return site


@pytest.mark.parametrize("slots", ["1", "4"])
@pytest.mark.slow
def test_each_edit_reruns_what_depends_on_it_and_no_edit_reruns_nothing(study, slots):
    def after(name, text):
        study.write(name, text)
        return ran(study, "-j", slots), int(answer(study))

    assert after("notes.txt", "") == (["aa", "ab", "add", "index", "split"], 32)
    assert after("notes.txt", "more") == ([], 32)
    assert after("_helper.py", "FACTOR = 100\n") == (["aa", "ab", "add"], 302)
    assert after("reads.txt", "1\n30\n")[1] == 3102 and study.marks().count("aa") in (2, 3)
    marks, total = after("index.sh", INDEX.replace("wc -l", "wc -c"))
    assert (set(marks) - {"split"}, total) == ({"aa", "ab", "add", "index"}, 3104)
    # The first attempt fits this script again, but the second one has overwritten its index.
    assert after("index.sh", INDEX)[1] == 3102
    assert after("run.log", "emptied by hand\n") == ([], 3102)


@pytest.mark.slow
def test_a_dry_run_and_a_run_say_what_runs_and_why(study):
    ran(study, "-j", "1")
    assert dry_run(study) == {}
    study.write("_helper.py", "FACTOR = 100\n")
    study.flags.rename(study.scratch / "elsewhere")
    before = {path: path.stat().st_mtime_ns for path in study.path.rglob("*")}
    changed = dict.fromkeys(["score aa", "score ab"], "_helper.py changed")
    assert dry_run(study) == changed | {"add": "if score makes something new"}
    assert dry_run(study, "--keep") == {}
    assert list(dry_run(study, "--again").values()) == ["--again"] * 5
    assert before == {path: path.stat().st_mtime_ns for path in study.path.rglob("*")}
    err = study.run(*RUN, "-j", "1").err
    assert "2 tasks to run: _helper.py changed (2). Up to 1 more" in err
    (study.path / "ref.fa.idx").unlink()
    assert dry_run(study)["index"] == "ref.fa.idx is gone"


def test_a_product_that_another_job_has_overwritten_is_made_again(study):
    ran(study, "-j", "1")
    study.run("run", "--nice", "0", ":::", "echo 77 > ref.fa.idx")
    assert dry_run(study)["index"] == "ref.fa.idx was overwritten by job 2"
    assert "index" in ran(study, "-j", "1") and answer(study) == "32\n"


@pytest.mark.slow
def test_a_scratch_file_that_a_neighbour_was_charged_with_is_no_product(site):
    wait_for = "until [ -e {} ]; do sleep 0.05; done".format
    site.write("slow.sh", f"{wait_for('$SCRATCH/marks')}; echo > tmp.$$; {AT_GATE}; rm tmp.$$")
    quick = f"{mark('quick')}; until ls | grep -q ^tmp; do sleep 0.05; done; echo > {{out}}"
    flow = step("quick", quick, outputs=OUT)
    site.write("flow.toml", flow + step("slow", "sh slow.sh"))
    first = site.start(*RUN, "-j", "2")
    site.await_events("completed")
    site.open_gate()
    first.finish()
    assert dry_run(site) == {}
    site.write("flow.toml", flow + step("slow", "true"))
    assert [ran(site), ran(site)] == [[], []]


def test_a_file_beside_an_input_elsewhere_counts_if_the_command_names_it(site):
    ref = site.scratch / "genomes" / "ref.fa"
    ref.parent.mkdir()
    ref.write_text("")
    site.write(
        "flow.toml", f'[inputs]\nr = "{ref}"\n' + step("a", "cat {r}.idx > {out}", outputs=OUT)
    )
    for text in ("old", "newer"):
        ref.with_suffix(".fa.idx").write_text(text)
        ran(site)
        assert answer(site) == text


def test_keep_accepts_changed_scripts_and_inputs_for_one_run(site):
    set_up(site, pipeline(), p2="a")
    ran(site)
    site.write("upper.sh", "cat\n")
    site.write("data/p2", "zz")
    assert (ran(site, "--keep"), answer(site)) == ([], "AA")
    assert (len(ran(site)), answer(site)) == (3, "zzzz")


@pytest.mark.slow
def test_depends_covers_what_cannot_be_seen(site):
    site.write("flow.toml", step("a", f"{mark('a')}; cat .$(echo lib)/x > {{out}}", outputs=OUT))
    site.write(".lib/x", "1")
    ran(site)
    assert ran(site, "--depends", ".lib") == []
    for text in ("22", "333"):
        site.write(".lib/x", text)
        assert (ran(site, "--depends", ".lib"), answer(site)) == (["a"], text)
    assert "no placeholder" in site.run(*RUN, "--depends", "{}.x", status=2).err


@pytest.mark.slow
def test_a_change_that_may_have_gone_unseen_stops_the_command(site):
    no_watch = "import ctypes\nctypes.CDLL.inotify_init1 = lambda *_: -1\n"
    (site.scratch / "sitecustomize.py").write_text(no_watch)
    set_up(site, pipeline(), p2="a")
    ran(site, env={"PYTHONPATH": str(site.scratch)})
    site.write("flow.toml", pipeline() + "# A note.\n")
    assert ran(site) == []
    # What changes within two seconds of a task is taken for that task's own work.
    notes = site.write("notes.txt", "")
    wait_until(lambda: notes.touch() or site.start(*RUN, "--dry-run").wait() == 2)
    assert re.search("notes.txt changed .* Add --keep", site.run(*RUN, status=2).err)
    assert len(site.events("job_opened")) == 2
    assert [ran(site, "--keep"), ran(site)] == [[], []]


def test_a_file_that_a_step_edited_in_place_and_the_user_afterwards_stops_the_command(site):
    site.write("table", "a\n")
    site.write("flow.toml", step("a", f"{mark('a')}; sed -i s/a/aa/ table"))
    assert [ran(site), ran(site)] == [["a"], []]
    site.write("table", "aa\nby hand\n")
    assert "edited that in place" in site.run(*RUN, status=2).err
    assert [ran(site, "--keep"), ran(site)] == [[], []]


def two_steps(site, second):
    site.write("first.sh", ". ./lib.sh\n")
    site.write("lib.sh", "echo old\n")
    flow = step("first", f"{mark('first')}; sh first.sh > {{out}}", outputs=OUT)
    second = f"{mark('second')}; {second}; cat {{x}} > {{out}}"
    site.write(
        "flow.toml", flow + step("second", second, inputs='{ x = "first.out" }', outputs=OUT)
    )


def test_an_interrupted_job_is_not_adopted_if_a_finished_step_is_out_of_date(site):
    two_steps(site, AT_GATE)
    first = site.start(*RUN, "-j", "1")
    site.await_marks(2)
    first.send_signal(signal.SIGTERM)
    first.finish(130)
    site.open_gate()
    site.write("lib.sh", "echo newer\n")
    assert (ran(site), answer(site)) == (["first", "second"], "newer\n")


def test_a_job_is_not_adopted_if_the_script_of_a_running_step_was_edited(site):
    site.write("slow.sh", f"{mark('slow')}; {AT_GATE}; echo old\n")
    site.write("flow.toml", step("slow", "sh slow.sh > {out}", outputs=OUT))
    site.start(*RUN, "-j", "1")
    site.await_marks(1)
    site.write("draft", "echo newer # This is more than the step writes.\n").rename(
        site.path / "slow.sh"
    )
    second = site.start(*RUN, "-j", "1")
    wait_until(lambda: "another version" in second.err)
    site.open_gate()
    second.finish()
    assert answer(site) == "newer\n"


def test_retry_after_an_edit_names_the_finished_steps_that_are_out_of_date(site):
    two_steps(site, 'test -e "$SCRATCH/gate"')
    ran(site, status=1)
    site.open_gate()
    site.write("lib.sh", "echo newer\n")
    assert re.search(r"lib.sh changed \(1\).*\n.* redo first", site.run("retry").err)
    assert (ran(site), answer(site)) == (["first", "second"], "newer\n")


@pytest.fixture
def key(site):
    (path := site.scratch / "key").write_bytes(os.urandom(32).hex().encode())
    path.chmod(0o600)
    return {"FSDISPATCH_KEY_FILE": str(path)}


def test_with_a_key_steps_may_write_named_files_but_an_altered_script_does_not_run(study, key):
    ran(study, "-j", "1", env=key)
    assert len(ran(study, "-j", "1", "--again", env=key)) == 5
    study.run("submit", "flow.toml", "--again", env=key)
    study.write("sum.awk", "END { print 0 }\n")
    study.start(*SLAVE, "-j", "1", env=key)
    assert "sum.awk is not what was submitted" in study.run("master", env=key, status=1).err


LATE = '[inputs]\nparts = "in/*.txt"\n' + step("join", "cat {parts} > {out}", outputs=OUT)
MAKE = "mkdir -p in; echo 2 > in/2.txt"


@pytest.mark.parametrize("earlier", ["", "1\n"])
@pytest.mark.parametrize("verb", ["run", "submit"])
@pytest.mark.slow
def test_a_workflow_lists_its_inputs_after_the_earlier_job(site, verb, earlier):
    site.write("flow.toml", LATE)
    if earlier:
        site.write("in/1.txt", earlier)
    site.run("submit", ":::", MAKE)
    assert "join: cat" in site.run(verb, "flow.toml", "--after", "1", "--dry-run").out
    if verb == "run":
        assert site.run(*RUN, "--after", "1").out == "flow.toml.results/out.txt\n"
    else:
        assert [site.run(verb, "flow.toml", "--after", "1").out for _ in "12"] == ["2\n", "3\n"]
        site.start(*SLAVE, "-j", "1")
        site.start("master", "--watch")
        wait_until(lambda: (site.path / "flow.toml.results/out.txt").exists())
    assert answer(site) == f"{earlier}2\n"


def test_a_workflow_after_a_failed_job_prints_no_old_output(site):
    site.write("flow.toml", LATE)
    site.write("in/1.txt", "")
    ran(site)
    site.run("submit", ":::", "false")
    run = site.run(*RUN, "--after", "2", status=1)
    assert run.out == "" and "job 2 did not succeed" in run.err


@pytest.mark.parametrize(
    ("command", "has_key", "why"),
    [("rm in/1.txt", False, "no file matches"), (MAKE, True, "has a key"), ("true", True, "")],
)
def test_a_master_declines_a_workflow_that_it_cannot_vouch_for(site, key, command, has_key, why):
    env = key if has_key else {}
    site.write("flow.toml", LATE)
    site.write("in/1.txt", "1\n")
    site.run("submit", ":::", command, env=env)
    site.run("submit", "flow.toml", "--after", "1", env=env)
    site.start(*SLAVE, "-j", "1", env=env)
    assert why in site.run("master", env=env, status=1 if why else 0).err
    assert (site.path / "flow.toml.results/out.txt").exists() == (not why)


@pytest.mark.slow
def test_steps_that_release_0_1_0_finished_are_kept_until_a_named_file_changes(site, old_release):
    set_up(site, pipeline(second="cat extra.txt > /dev/null; ./tool;"))
    site.write("extra.txt", "")
    site.write("tool", "#!/bin/sh\n").chmod(0o755)
    site.start_program(sys.executable, "-m", "fsdispatch", *RUN, env=old_release).finish()
    assert b'"format": 1' in next(site.path.rglob(".fsdispatch.json")).read_bytes()
    (site.path / "upper.sh").touch()
    assert (dry_run(site), ran(site), answer(site)) == ({}, [], "AABB")
    (site.path / "data/p2").rename(site.path / "data/p3")
    assert ran(site) == ["first p3", "join", "second A"]
    site.write("extra.txt", "changed")
    assert dry_run(site)["second p10"] == "extra.txt changed"
    site.write("upper.sh", "cat\n")
    ran(site)
    assert answer(site) == "aabb"


def test_a_product_that_a_failed_attempt_has_overwritten_is_made_again(study):
    ran(study, "-j", "1")
    study.write("index.sh", 'echo 999 > "$1.idx"; exit 1\n')
    ran(study, "-j", "1", status=1)
    study.write("index.sh", INDEX)
    assert "index" in ran(study, "-j", "1") and answer(study) == "32\n"


def test_another_setup_runs_a_step_again(site):
    site.write("flow.toml", step("a", f"{mark('a')}; printenv V > {{out}}", outputs=OUT))
    assert ran(site, "--setup", "export V=1 ") == ["a"]
    assert dry_run(site, "--setup", "export V=1 ") == {}
    assert ran(site, "--setup", "export V=2") == ["a"]
    assert answer(site) == "2\n"
