"""GNU parallel's ways to give values, and telling those values from our options."""

import pytest
from harness import wait_until

from fsdispatch.cli.run import run
from fsdispatch.errors import FarmError
from fsdispatch.inputs.sweeps import parse_sweep


def sweep(text):
    """Here a file holds the letters of its name."""
    names, inputs = parse_sweep(text.split(), list)
    joined = ["".join(values) for values in inputs]
    assert {len(each) for each in joined} == {len(names)}
    return " ".join(joined)


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("::: a b ::: 1", "a1 b1"),
        ("::: a b :::+ x y", "ax by"),
        ("::: 1 2 ::: a b :::+ x y", "1ax 1by 2ax 2by"),
        ("::: a b :::+ x y :::+ p q ::: 1 2", "axp1 axp2 byq1 byq2"),
        (":::: ab xy", "ax ay bx by"),
        ("::: 1 2 ::::+ ab xy", "1ax 2by"),
    ],
)
def test_groups_combine_as_in_gnu_parallel(text, inputs):
    assert sweep(text) == inputs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("::: a :::", "::: has no values"),
        ("::: a b c :::+ x y", "a group of 3 with a group of 2"),
        (":::: " + ("a" * 1000 + " ") * 3, "1,000,000,000 tasks"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_sweeps(text, message):
    with pytest.raises(FarmError, match=message):
        sweep(text)


@pytest.mark.parametrize(
    ("typed", "inputs", "slots"),
    [
        (
            "--command x ::: -O1 --fast -jar -5 -0 - --x=1",
            "::: -O1 --fast -jar -5 -0 - --x=1",
            None,
        ),
        ("-j2 --command x -- ::: -j1 --help --", "::: -j1 --help --", 2),
        ("::: a -1 --command x -j 2 --again", "::: a -1", 2),
        ("::: -O1 --command x -j2", "::: -O1", 2),
        ("::: true -j2", "::: true", 2),
        ("--command x :::: file -j2 :::+ -a", ":::: file :::+ -a", 2),
    ],
)
def test_values_may_begin_with_a_dash(typed, inputs, slots):
    given = run.make_context("run", typed.split()).params
    assert (list(given["inputs"]), given["slots"]) == (inputs.split(), slots)


@pytest.mark.parametrize(
    "values",
    [
        "-j1 -j2 serial",
        "serial -j2",
        "a -j 4",
        "a --timeout 5 ::: b",
        "a --command x",
        "a --filter y",
        "fast --shuffle",
        "a --timeout=5",
        "a --name b c",
        "--name b",
        "-v --name b",
        "a --name --other",
        "--help",
        "a -- b",
    ],
)
def test_a_word_that_could_be_a_value_or_our_option_is_refused(values):
    with pytest.raises(FarmError, match=r"could be a value or an option.* -- ::: "):
        run.make_context("run", ["--command", "x", ":::", *values.split()])


def test_values_come_from_files_and_pipes(site):
    site.write("more", "#x\r\n\r\ny\\\r\n")
    words = ["--command", "echo {1}{2}", "::::", "-", "::::+", "more"]
    assert site.run("run", *words, input="-a\n-b\n").out == "-a#x\n-by\\\n"


def test_no_slots_says_why_nothing_runs(site):
    waiting = site.start("run", "-j0", ":::", "true")
    wait_until(lambda: "With -j 0 no task runs on this machine" in waiting.err)


def test_a_final_space_is_never_kept_or_dropped_unseen(site):
    site.write("list", "a\r\nb \r\n")
    words = ["run", "--dry-run", "--command", "echo {}"]
    assert "list, line 2: 'b ' ends in a space" in site.run(*words, "list", status=2).err
    assert site.run(*words, "-0", "-", input="b \0").out == "echo 'b '\n"
    site.write("b ", "")
    assert site.run(*words, "::::", "list").out == "echo a\necho 'b '\n"
