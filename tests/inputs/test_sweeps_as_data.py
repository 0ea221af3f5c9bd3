"""Named values and printed fields are columns of the results, and a finished sweep can grow."""

import csv
import io

import pytest
from harness import mark

from fsdispatch import Farm, FarmError
from fsdispatch.inputs.sweeps import parse_sweep

FIT = r"""
echo 'starting {"not": 1}'; echo '{"broken'; echo '{"loss": 9, "seconds": 2}'
[ $1 = 0.4 ] && printf '{\n "loss": -0.5, "=evil": "=1+1",\n "test": {"top": [1, "a"]}\n}\n'
true
"""


def test_names_and_printed_fields_are_columns_and_text_stays_text(site):
    site.write("fit.sh", FIT)
    sweep = (":::beta", "0.2", "0.4", ":::+state", "@a", "007", ":::", "x=1,2")
    site.run("run", "--command", "sh fit.sh {beta} {state}", *sweep)
    rows = list(csv.DictReader(io.StringIO(site.run("results", "--parse", "json").out)))
    names = ["beta", "input.state", "input.3", "loss", "output.seconds", "'=evil", "test.top"]
    assert list(rows[0])[-7:] == names
    assert [[row[name] for name in names] for row in rows] == [
        ["0.2", "'@a", "x=1,2", "9", "2", "", ""],
        ["0.4", "007", "x=1,2", "-0.5", "2", "'=1+1", '[1, "a"]'],
    ]
    table = Farm(site.flags).job().table(parse="json")
    assert table == site.results("--parse", "json")
    assert (table[1]["input.state"], table[1]["test.top"]) == ("007", [1, "a"])


@pytest.mark.parametrize("words", [":::a 1 :::a 2", "::::a x y", ":::a=1,2", ":::a"])
def test_a_mistaken_name_is_refused(words):
    with pytest.raises(FarmError, match=r"called a|:::a"):
        parse_sweep(words.split(), lambda path: [path])


def test_keep_extends_a_sweep_wherever_values_are_added(site, monkeypatch):
    monkeypatch.chdir(site.path)
    options = {"command": mark("{a}-{b}"), "env": {"SCRATCH": str(site.scratch)}, "slots": 1}
    with Farm(site.flags) as farm:
        farm.run(sweep={"a": [30, 50], "b": [1, 3]}, **options)
        wider = {"a": [*range(6), 30, 40, 50], "b": [1, 2, 3]}  # None of the first 16 is old.
        job = farm.run(sweep=wider, keep=True, **options)
        expected = [f"{a}-{b}" for a in wider["a"] for b in wider["b"]]
        assert [f"{row['a']}-{row['b']}" for row in job.table()] == expected
    assert sorted(site.marks()) == sorted(expected)
