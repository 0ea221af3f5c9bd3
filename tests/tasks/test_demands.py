"""Limits on a job, parts of a GPU, and resources from a table's columns, on real slaves."""

import random

import pytest

from fsdispatch import Farm, FarmError

SHOW = "echo {name} >> ran; echo {name} $FSDISPATCH_CPUS"
ALONE = "mkdir busy && sleep 0.01 && rmdir busy && echo"


def test_a_table_with_resources_resumes_as_any_table_does(site):
    rows = [f"r{n},{n % 2 + 1},{n % 3 or ''}" for n in range(40)]

    def run(*options):
        site.write("runs.csv", "\n".join(["name,threads,mem", *rows, ""]))
        site.write("ran", "")
        out = site.run("run", "-j2", "--table", "runs.csv", "--command", SHOW, *options).out
        return dict(map(str.split, out.splitlines())), (site.path / "ran").read_text().split()

    columns = ["--cpus", "{threads}", "--memory", "{mem}M"]
    cpus, _ = run(*columns)
    assert cpus == {f"r{n}": str(n % 2 + 1) for n in range(40)}
    rows[0] = "r0,2,1"
    random.Random(1).shuffle(rows)
    assert run(*columns, "--retries", "1") == (cpus | {"r0": "2"}, ["r0"])
    assert run("--again")[0] == dict.fromkeys(cpus, "1")
    assert run("--again", *columns)[0] == cpus | {"r0": "2"}


def test_columns_are_read_when_a_job_starts_after_another(site, monkeypatch):
    monkeypatch.chdir(site.path)
    with Farm(site.flags) as farm:
        first = farm.submit(["name,n\\na,2\\nb,1"], command="echo -e {} > late.csv")
        second = farm.submit(table="late.csv", command=SHOW, cpus="{n}", after=first)
        first.wait(slots=1)
        assert [each.text for each in second.wait(slots=2).results()] == ["a 2\n", "b 1\n"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": "{thread}"}, "no such column"),
        ({"cpus": "{mem}"}, "gives '4G' for the row 'b 1.5 4G'"),
        ({"gpus": "{n}"}, "gives '1.5'"),
        ({"memory_mb": "{n}{mem}"}, "must name one column"),
        ({"memory_mb": "{#}"}, "must name one column"),
    ],
)
def test_a_bad_column_or_cell_is_refused_before_anything_runs(site, options, message):
    table = site.write("runs.csv", "name,n,mem\na,1,2\nb,1.5,4G\n")
    with Farm(site.flags) as farm:
        with pytest.raises(FarmError, match=message):
            farm.submit(table=table, command="echo {name}", **options)
        assert not farm.jobs()


def test_two_tasks_share_each_gpu(site):
    meet = "touch {}; until [ -e 1 -a -e 2 -a -e 3 -a -e 4 ]; do sleep 0.05; done"
    command = f"{meet}; echo $CUDA_VISIBLE_DEVICES"
    words = ["run", "-j5", "--gpus", "0.5", "--array", "1-4", "--command", command]
    out = site.run(*words, env={"CUDA_VISIBLE_DEVICES": "3,7"}).out
    assert sorted(out.split()) == ["3", "3", "7", "7"]


@pytest.mark.parametrize(
    "job",
    [
        ["--command", f"{ALONE} {{}}"],
        ["--filter", f"while read n; do {ALONE} $n; done", "--delay", "1ms"],
    ],
)
def test_with_a_limit_of_one_no_two_tasks_overlap(site, job):
    out = site.run("run", "-j3", "--array", "1-8", "--max-running", "1", *job).out
    assert out.split() == list("12345678")
