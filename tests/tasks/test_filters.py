import os
import shutil

import psutil
import pytest
from harness import IN_LAB, PROJECT, is_alive, wait_until

WORDS = ["a", "b", "c", "d", "e", "f"]
# Notes its starts and the lines that it gets, and acts on those that name an action.
MOODY = """
import os, sys, threading, time
def note(name, text):
    with open(name, "a") as file:
        file.write(text)
note("starts", f"{os.getpid()}\\n")
if "threaded" in sys.argv:
    threading.Thread(target=time.sleep, args=[999], daemon=True).start()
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
# Reads ahead while it works on a line, and can never be seen at rest.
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
        print(word.upper())
asyncio.run(main())
"""
IMPATIENT = """
import os
if "_TASK_SUPERVISOR" in os.environ:
    from fsdispatch.slot import filter_answers, filter_program
    filter_program.LISTENING_SECONDS = 0.05
    filter_answers.IDLE_ANSWER_SECONDS = filter_answers.EXIT_SECONDS = 0.7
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
    # The lab's kernel does not show a filter at rest, so there the held lines run again.
    assert IN_LAB or (noted(site, "got"), len(noted(site, "starts"))) == (lines, 2)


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
    ("program", "starts"),
    [
        ("sed s/x/y/ | cut -f 1 | grep . | tr a-z A-Z", 1),
        ("perl -ne 'print uc'", 3),
        ("mawk '{print toupper($0)}'", 4),
        ("perl -ne 'print uc' | cat", 7),
        ("head -1 | tr a-z A-Z", 6),
        ("tr a-z A-Z | head -1", 6),
    ],
)
def test_programs_that_buffer_or_exit(site, program, starts):
    assert run_filter(site, f"echo . >> starts; {program}", WORDS) == shouted(WORDS)
    assert len(noted(site, "starts")) == starts


@pytest.mark.parametrize("program", ["cat", "mawk '{print}'"])
def test_long_lines_and_control_characters(site, program):
    lines = [*WORDS, "x" * (2**20 - 1), "é\x04\x15\x7f\x13z", "y" * 5000, "z"]
    assert run_filter(site, program, lines) == [f"{line}\n" for line in lines]


def test_columns_are_joined_by_tabs_and_answers_may_be_huge(site):
    program = """python -c 'for x in open(0): print(x.split("\\t")[0] * int(x.split("\\t")[1]))'"""
    out = site.run("run", "--filter", program, ":::", "a", ":::", "2", "5000000", "1").out
    assert [len(line) for line in out.splitlines()] == [2, 5_000_000, 1]


@pytest.mark.parametrize("program", ["python moody.py", "cat | python moody.py"])
def test_extra_and_missing_lines_do_not_cancel_out(site, program):
    lines = [*WORDS * 9, "extra", "silent", "a", "late", "silent", *WORDS]
    got = run_filter(site, program, lines, status=1)
    assert_only_the_guilty_fail(lines, got, CAUSES)
    assert noted(site, "got") == lines


@pytest.fixture
def impatient(site, monkeypatch):
    """Shortens the waits, none of which decides whether an answer is right."""
    folder = site.write("impatient/sitecustomize.py", IMPATIENT).parent
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def assert_only_the_guilty_fail(lines, got, causes):
    for line, outcome in zip(lines, got, strict=True):
        assert causes[line] in outcome if line in causes else outcome == f"{line.upper()}\n"


def test_a_filter_with_a_timer_cannot_hide_an_extra_line_behind_a_missing_one(site, impatient):
    lines = [*WORDS, "warn", "post", "extra", "silent", "a", "late", "silent", "die", *WORDS]
    got = run_filter(site, "python moody.py threaded", lines, status=1)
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
def test_only_the_guilty_line_of_an_asynchronous_filter_fails(site, impatient, guilty, cause):
    site.write("eager.py", EAGER)
    lines = [*WORDS, guilty, *WORDS]
    timeout = ["--timeout", "1.5"] * (guilty == "hang")
    got = run_filter(site, "python eager.py", lines, *timeout, status=1)
    assert_only_the_guilty_fail(lines, got, {guilty: cause})


@pytest.mark.parametrize(
    "ending", ["raise EOFError", "time.sleep(999)", 'time.sleep(999 * ("line" in dir()))']
)
def test_a_filter_may_always_crash_or_hang_at_the_end_of_its_input(site, impatient, ending):
    site.write("ending.py", MOODY + ending)
    assert run_filter(site, "python ending.py threaded", WORDS) == shouted(WORDS)


def test_a_footer_that_spoils_every_count_does_not_cost_a_start_for_each_line(site, impatient):
    lines = WORDS * 10
    got = run_filter(site, "python moody.py threaded; echo bye", lines, status=1)
    assert all("It must print one line" in outcome for outcome in got)
    assert len(noted(site, "starts")) < len(lines) / 2


def test_held_answers_run_again_if_their_slot_dies(site, impatient):
    site.write("moody.py", MOODY)
    lines = [*WORDS, "gate", *WORDS]
    running = site.start("run", "-j1", "--filter", "exec python moody.py threaded", ":::", *lines)
    wait_until(lambda: (site.path / "got").exists() and "gate" in noted(site, "got"))
    psutil.Process(int(noted(site, "starts")[-1])).parent().kill()
    site.open_gate()
    wait_until(lambda: running.poll() is not None)
    got = [each["reason"] or each["stdout"] for each in site.results()]
    assert got[:6] == got[7:] == shouted(WORDS)


def test_an_answer_to_part_of_a_line_is_never_accepted(site, impatient):
    code = """
import os, threading, time
threading.Thread(target=time.sleep, args=[999], daemon=True).start()
while piece := os.read(0, 99):
    print(piece.strip().decode().upper())
"""
    site.write("pieces.py", code)
    got = run_filter(site, "python pieces.py", WORDS[:3], status=1)
    for word, outcome in zip(WORDS, got, strict=False):
        assert outcome == f"{word.upper()}\n" or "It must print one line" in outcome


def test_a_filter_cannot_reorder_its_answers(site):
    assert run_filter(site, "sort -r | tr a-z A-Z", WORDS) == shouted(WORDS)


def test_a_banner_is_no_answer(site):
    got = run_filter(site, "sleep 0.2; echo hello; tr a-z A-Z", WORDS, status=1)
    assert "printed 'hello' before" in got[0]
    assert got[1:] == shouted(WORDS[1:])


def test_a_total_is_no_answer(site):
    got = run_filter(site, "mawk 'END {print NR}'", WORDS, status=1)
    assert all("even with no input" in outcome for outcome in got)


def test_endless_output_is_stopped(site):
    assert "more than one line" in run_filter(site, "read x; yes", ["a"], status=1)[0]


def test_a_slow_filter_is_left_alone_and_keeps_stderr_and_posts_with_their_lines(site):
    lines = [*WORDS * 9, "warn", "a", "post", "b", "slow", "c"]
    assert run_filter(site, "sleep 0.5; exec python moody.py", lines) == shouted(lines)
    assert len(noted(site, "starts")) == 1
    assert [each["input"] for each in site.results() if each["stderr"]] == ["warn"]
    assert "halfway" in site.run("show", f"1.{lines.index('post') + 1}").out


def test_a_missing_program_is_named(site):
    assert "no-such-filter was not found" in run_filter(site, "no-such-filter", ["a"], status=1)[0]


def test_a_slow_start_is_paid_once_by_each_slot_though_rest_cannot_be_seen(site, impatient):
    lines = WORDS * 30
    got = run_filter(site, "sleep 2; exec python moody.py threaded", lines, "-j2")
    assert got == shouted(lines)
    assert len(noted(site, "starts")) == 2
