import os
import shutil

import psutil
import pytest
from harness import PROJECT, is_alive, wait_until

from fsdispatch.slot.filter_pace import Pace

WORDS = ["a", "b", "c", "d", "e", "f"]
# Notes its starts and the lines that it gets, and acts on those that name an action.
MOODY = """
import os, sys, time
def note(name, text):
    with open(name, "a") as file:
        file.write(text)
note("starts", f"{os.getpid()}\\n")
for line in sys.stdin:
    note("got", line)
    word = line.strip()
    if word == "die":
        sys.exit("no luck")
    if word in ("hang", "slow"):
        time.sleep(999 if word == "hang" else 1.2)
    while word == "gate" and not os.path.exists(os.environ["SCRATCH"] + "/gate"):
        time.sleep(0.02)
    if word == "warn":
        print("careful", file=sys.stderr)
    if word == "post":
        from fsdispatch.system.progress_file import post_result
        post_result("halfway")
    if word != "silent":
        print(word.upper())
    if word == "late":
        time.sleep(0.15)
    if word in ("extra", "late"):
        print("surplus")
"""
CAUSES = {"extra": "more than one line", "late": "more than one line", "silent": "no answer"}
# Reads ahead while it works on a line.
EAGER = """
import asyncio, sys
async def main():
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    while word := (await reader.readline()).decode().strip():
        if word in ("extra", "die"):
            print("error")
        await asyncio.sleep(999 if word == "hang" else 0.02)
        if word == "die":
            sys.exit("no luck")
        if word != "silent":
            print(word.upper())
asyncio.run(main())
"""
# Each prints two lines for "extra" and none for "silent", and reads only between lines.
FAULTY = {
    "python": "python moody.py",
    "sed": "sed -e /silent/d -e '/extra/a surplus' -e y/abcdef/ABCDEF/",
    "mawk": """mawk '!/silent/ {print toupper($0)} /extra/ {print "surplus"}'""",
    "perl": """perl -lne 'print uc unless /silent/; print "surplus" if /extra/'""",
    "node": """node -e 'require("readline").createInterface(process.stdin).on("line", word => {
        if (word != "silent") console.log(word.toUpperCase())
        if (word == "extra") console.log("surplus")
    })'""",
}
IMPATIENT = """
import os
if "_TASK_SUPERVISOR" in os.environ:
    from fsdispatch.slot import filter_answers
    filter_answers.IDLE_SECONDS = filter_answers.EXIT_SECONDS = 0.7
    filter_answers.STUCK_SECONDS = 1.0
"""


def run_filter(site, program, lines, *options, status=0):
    """What each line got: its answer, or the reason why it failed."""
    site.write("moody.py", MOODY)
    site.write("lines.txt", "".join(f"{line}\n" for line in lines))
    site.run("run", "lines.txt", "--filter", program, "-j", "1", *options, status=status)
    results = site.results()
    assert [result["input"] for result in results] == lines
    return [result["reason"] or result["stdout"] for result in results]


def noted(site, name):
    return (site.path / name).read_text().split()


def shouted(lines):
    return [f"{line.upper()}\n" for line in lines]


@pytest.mark.share
@pytest.mark.ci_share(only="nfs4")
def test_twin_primes(site):
    shutil.copytree(PROJECT / "examples" / "twin_primes", site.path, dirs_exist_ok=True)
    ranges = site.start_program("python", "ranges.py", 10**7).finish().out
    out = site.run("run", "-", "--filter", "python count_twins.py", "-j", "2", input=ranges).out
    assert sum(map(int, out.split())) == 58_980


@pytest.mark.share
@pytest.mark.ci_share(only="nfs3")
def test_a_death_fails_one_line(site):
    lines = [*WORDS, "die", *WORDS]
    got = run_filter(site, "python moody.py", lines, status=1)
    assert "exit 1: no luck" in got.pop(6)
    assert got == shouted(WORDS * 2)


@pytest.mark.slow
def test_a_hang_fails_one_line(site):
    program = 'while read x; do [ $x = b ] && sleep 999; echo "$x"; done'
    got = run_filter(site, program, WORDS[:3], "--timeout", "1.5", status=1)
    assert got == ["a\n", "timed out after 1.5 s", "c\n"]


def test_cancel_kills_the_filter(site):
    site.write("moody.py", MOODY)
    running = site.start("run", ":::", "hang", "--filter", "python moody.py")
    wait_until((site.path / "got").exists)
    site.run("cancel", "1")
    wait_until(lambda: not is_alive(int(noted(site, "starts")[0])))
    wait_until(lambda: running.poll() is not None)


@pytest.mark.parametrize(
    "program",
    [
        "sed s/x/y/ | cut -f 1 | grep . | tr a-z A-Z",
        "perl -ne 'print uc'",
        "mawk '{print toupper($0)}'",
    ],
)
@pytest.mark.slow
def test_programs_that_buffer_answer_many_lines_for_each_start(site, program):
    lines = WORDS * 10
    assert run_filter(site, f"echo . >> starts; {program}", lines) == shouted(lines)
    assert len(noted(site, "starts")) < len(lines) / 2


@pytest.mark.parametrize(
    "program", ["perl -ne 'print uc' | cat", "head -1 | tr a-z A-Z", "tr a-z A-Z | head -1"]
)
@pytest.mark.slow
def test_programs_that_answer_one_line_for_each_start(site, program):
    assert run_filter(site, program, WORDS) == shouted(WORDS)


@pytest.mark.parametrize("program", ["cat", "mawk '{print}'"])
@pytest.mark.slow
def test_long_lines_and_control_characters(site, program):
    lines = [*WORDS, "x" * (2**20 - 1), "é\x04\x15\x7f\x13z", "y" * 5000, "z"]
    assert run_filter(site, program, lines) == [f"{line}\n" for line in lines]


def test_columns_are_joined_by_tabs_and_answers_may_be_huge(site):
    program = """python -c 'for x in open(0): print(x.split("\\t")[0] * int(x.split("\\t")[1]))'"""
    out = site.run("run", "--filter", program, ":::", "a", ":::", "2", "5000000", "1").out
    assert [len(line) for line in out.splitlines()] == [2, 5_000_000, 1]


@pytest.fixture
def impatient(site, monkeypatch):
    """Shortens the waits, none of which decides whether an answer is right."""
    folder = site.write("impatient/sitecustomize.py", IMPATIENT).parent
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def assert_only_the_guilty_fail(lines, got, causes):
    for line, outcome in zip(lines, got, strict=True):
        assert causes[line] in outcome if line in causes else outcome == f"{line.upper()}\n"


@pytest.mark.parametrize("name", FAULTY)
@pytest.mark.slow
def test_extra_and_missing_lines_do_not_cancel_out(site, impatient, name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    lines = [*WORDS * 9, "extra", "silent", *WORDS]
    assert_only_the_guilty_fail(lines, run_filter(site, FAULTY[name], lines, status=1), CAUSES)


@pytest.mark.parametrize("program", ["python eager.py", "cat | python moody.py"])
@pytest.mark.slow
def test_after_a_wrong_count_a_filter_that_reads_ahead_can_hide_nothing(site, impatient, program):
    site.write("eager.py", EAGER)
    lines = ["silent", "a", "late" if "moody" in program else "extra", "silent", "b"]
    assert_only_the_guilty_fail(lines, run_filter(site, program, lines, status=1), CAUSES)


def test_an_early_answer_is_followed_by_a_pause_when_no_time_can_be_spared():
    pace, paused = Pace(), 0.0
    for _ in range(1000):
        pace.note(0.1)
        paused += pace.take_pause(has_stages=False)
    assert paused == pytest.approx(1 + 100 / 20, abs=0.3)
    for _ in range(3):
        pace.note(0.001)
        assert pace.take_pause(has_stages=False) > 0.1


@pytest.mark.slow
def test_a_skipped_line_fails_though_the_filter_never_exits(site, impatient):
    site.write("staying.py", MOODY + "time.sleep(999)")
    lines = ["a", "silent"]
    got = run_filter(site, "python staying.py", lines, status=1)
    assert_only_the_guilty_fail(lines, got, CAUSES)


@pytest.mark.slow
def test_a_slow_line_is_not_lost_by_a_filter_that_quits_at_the_end_of_its_input(site):
    code = """
import sys, threading
for line in sys.stdin:
    timer = threading.Timer(1.2, print, [line.strip().upper()])
    timer.daemon = True
    timer.start()
"""
    site.write("quitting.py", code)
    assert run_filter(site, "python quitting.py", ["a"]) == ["A\n"]


def test_a_correct_filter_gets_each_line_once(site):
    lines = WORDS * 100
    assert run_filter(site, "python moody.py", lines) == shouted(lines)
    assert noted(site, "got") == lines


@pytest.mark.slow
def test_lines_that_run_again_keep_their_first_stderr_and_posts(site, impatient):
    lines = [*WORDS, "warn", "post", "late", "silent", "a", "extra", "silent", "die", *WORDS]
    got = run_filter(site, "python moody.py", lines, status=1)
    assert_only_the_guilty_fail(lines, got, {**CAUSES, "die": "exit 1: no luck"})
    assert [each["input"] for each in site.results() if each["stderr"]] == ["warn", "die"]
    assert site.run("show", "1.8").out.count("halfway") == 1


@pytest.mark.parametrize(
    ("guilty", "cause"),
    [
        ("extra", "more than one line"),
        ("die", "died after printing 'error'"),
        ("hang", "timed out"),
    ],
)
@pytest.mark.slow
def test_only_the_guilty_line_of_an_asynchronous_filter_fails(site, impatient, guilty, cause):
    site.write("eager.py", EAGER)
    lines = [*WORDS, guilty, *WORDS]
    timeout = ["--timeout", "1.5"] * (guilty == "hang")
    got = run_filter(site, "python eager.py", lines, *timeout, status=1)
    assert_only_the_guilty_fail(lines, got, {guilty: cause})


@pytest.mark.parametrize(
    "ending", ["raise EOFError", "time.sleep(999)", 'time.sleep(999 * ("line" in dir()))']
)
@pytest.mark.slow
def test_a_filter_may_always_crash_or_hang_at_the_end_of_its_input(site, impatient, ending):
    site.write("ending.py", MOODY + ending)
    assert run_filter(site, "python ending.py", WORDS) == shouted(WORDS)


def test_a_footer_that_never_changes_is_ignored(site):
    assert run_filter(site, "python moody.py; echo bye", WORDS) == shouted(WORDS)


def test_a_footer_that_spoils_every_count_does_not_cost_a_start_for_each_line(site, impatient):
    lines = WORDS * 10
    got = run_filter(site, "python moody.py; echo bye $$", lines, status=1)
    assert all("It must print one line" in outcome for outcome in got)
    assert len(noted(site, "starts")) < len(lines) / 2


def test_held_answers_run_again_if_their_slot_dies(site, impatient):
    site.write("moody.py", MOODY)
    lines = [*WORDS, "gate", *WORDS]
    running = site.start("run", "-j1", "--filter", "exec python moody.py", ":::", *lines)
    wait_until(lambda: (site.path / "got").exists() and "gate" in noted(site, "got"))
    psutil.Process(int(noted(site, "starts")[-1])).parent().kill()
    site.open_gate()
    wait_until(lambda: running.poll() is not None)
    got = [each["reason"] or each["stdout"] for each in site.results()]
    assert got[:6] == got[7:] == shouted(WORDS)


def test_a_filter_may_take_each_read_for_a_line(site):
    code = "import os\nwhile piece := os.read(0, 99):\n    print(piece.strip().decode().upper())"
    site.write("pieces.py", code)
    assert run_filter(site, "python pieces.py", WORDS) == shouted(WORDS)


@pytest.mark.slow
def test_a_filter_cannot_reorder_its_answers(site):
    assert run_filter(site, "sort -r | tr a-z A-Z", WORDS) == shouted(WORDS)


@pytest.mark.parametrize("reader", ["", "cat |"])
def test_a_banner_is_no_answer(site, reader):
    got = run_filter(site, f"{reader} (sleep 0.2; echo hello; tr a-z A-Z)", WORDS, status=1)
    assert "printed 'hello' before" in got[0]
    assert got[1:] == shouted(WORDS[1:])


@pytest.mark.slow
def test_a_total_is_no_answer(site):
    got = run_filter(site, "mawk 'END {print NR}'", WORDS, status=1)
    assert all("even with no input" in outcome for outcome in got)


def test_endless_output_is_stopped(site):
    assert "more than one line" in run_filter(site, "read x; yes", ["a"], status=1)[0]


@pytest.mark.slow
def test_a_slow_filter_keeps_stderr_and_posts_with_their_lines(site):
    lines = [*WORDS * 9, "warn", "a", "post", "b", "slow", "c"]
    assert run_filter(site, "sleep 0.5; exec python moody.py", lines) == shouted(lines)
    assert noted(site, "got") == lines
    assert [each["input"] for each in site.results() if each["stderr"]] == ["warn"]
    assert "halfway" in site.run("show", f"1.{lines.index('post') + 1}").out


def test_a_missing_program_is_named(site):
    assert "no-such-filter was not found" in run_filter(site, "no-such-filter", ["a"], status=1)[0]


@pytest.mark.slow
def test_a_slow_start_is_paid_once_by_each_slot(site):
    lines = WORDS * 30
    got = run_filter(site, "sleep 2; exec python moody.py", lines, "-j2")
    assert got == shouted(lines)
    assert len(noted(site, "starts")) == 2
