"""Workflows: `fsdispatch run flow.toml`."""

import os
import random
import re
import resource
import shutil
import signal
from collections import Counter
from contextlib import suppress

import pytest
from harness import AT_GATE, PROJECT, is_alive, mark, wait_until

from fsdispatch.core.origin import Origin
from fsdispatch.errors import FarmError
from fsdispatch.share.locate import open_or_create
from fsdispatch.steps.cache import StepCache
from fsdispatch.steps.judge import Notes
from fsdispatch.steps.results_folder import ResultsFolder
from fsdispatch.steps.work import Work
from fsdispatch.workflows.plan import read_plan

EXAMPLE = PROJECT / "examples" / "word_count"


def step(name, command, **keys):
    lines = [f"[steps.{name}]", f"command = '''{command} '''"]
    return "\n".join([*lines, *(f"{key} = {value}" for key, value in keys.items())]) + "\n"


OUT = '{ out = "out.txt" }'
LEAF = step("a", "echo > {out}", outputs=OUT)


def pipeline(first="", second=""):
    """Each file of data/ goes through two steps, and a third joins them."""
    return (
        '[inputs]\nfile = "data"\n'
        + step(
            "first",
            f"{mark('first {file/}')}; {first} sh upper.sh < {{file}} > {{out}}",
            each='"file"',
            outputs=OUT,
        )
        + step(
            "second",
            f"{mark('second $(cat {text})')}; {second} cat {{text}} {{text}} > {{out}}",
            inputs='{ text = "first.out" }',
            each='"text"',
            outputs=OUT,
        )
        + step(
            "join",
            f"{mark('join')}; cat {{texts}} > {{out}}",
            inputs='{ texts = "second.out" }',
            outputs=OUT,
        )
    )


def set_up(site, flow, **data):
    site.write("flow.toml", flow)
    site.write("upper.sh", "tr a-z A-Z\n")
    for name, text in (data or {"p2": "a", "p10": "b"}).items():
        site.write(f"data/{name}", text)


# A task that yields to other programs crawls on a busy machine.
RUN = ("run", "flow.toml", "--nice", "0")
SLAVE = ("slave", "--nice", "0")


def answer(site, name="out.txt"):
    return (site.path / "flow.toml.results" / name).read_text()


@pytest.mark.slow
def test_only_what_changed_runs_again(site):
    odd = "p9 '$(touch owned)'; *"
    set_up(site, pipeline(), p2="a", p10="b", **{odd: "c"})

    def run(*options):
        before = len(site.marks())
        assert site.run(*RUN, *options).out == "flow.toml.results/out.txt\n"
        return sorted(site.marks()[before:])

    everything = run()
    assert (answer(site), len(everything)) == ("AACCBB", 7)
    assert f"first {odd}" in everything and not (site.path / "owned").exists()
    assert run() == []
    site.write("data/p2", "zz")
    next(site.path.glob("flow.toml.results/steps/second/p10/*/out.txt")).unlink()
    assert run() == ["first p2", "join", "second B", "second ZZ"]
    assert answer(site) == "ZZZZCCBB"
    site.write("upper.sh", "tr a-z A-Z # The same answers, so later steps are kept.\n")
    assert run() == ["first p10", "first p2", f"first {odd}"]
    assert len(run("--again")) == 7


def test_a_failure_is_named_stops_its_dependants_and_withdraws_the_old_answer(site):
    check = "if grep -q bad {file}; then echo noise >&2; echo $WHY >&2; exit 3; fi;"
    set_up(site, pipeline(first=check) + step("lazy", "echo sorry >&2; : {out}", outputs=OUT))
    site.write("data/p10", "bad")
    site.write("flow.toml.results/join-out.txt", "an old answer")
    run = site.run(*RUN, "--env", "WHY=unreadable", "--retries", "1", status=1)
    task = re.search(r"  first p10 failed: .*exit 3: unreadable\n +fsdispatch show (\S+)", run.err)
    assert re.search(r"  lazy failed: .*did not make the file \{out\}: sorry", run.err)
    assert "noise" in site.run("show", task[1]).out
    assert sorted(site.marks()) == ["first p10", "first p10", "first p2", "second A"]
    assert (run.out, list(site.path.glob("flow.toml.results/*.txt"))) == ("", [])
    assert next(site.path.glob("flow.toml.results/edited.*/*")).read_text() == "an old answer"
    assert not list(site.path.glob("flow.toml.results/steps/first/p10/*"))


@pytest.mark.share
def test_notes_stay_among_the_results_and_edited_copies_are_moved_aside(site):
    split = step("a", "split -l 1 {text} {parts}/", outputs='{ parts = "parts/" }')
    site.write("flow.toml", '[inputs]\ntext = "text"\n' + split)
    results = site.path / "flow.toml.results"

    def run(text):
        site.write("text", text)
        return site.run(*RUN).err

    def files_in(pattern):
        return {path.name: path.read_text() for path in results.glob(f"{pattern}/*")}

    run("1\n2\n3\n")
    site.write("flow.toml.results/parts/notes.txt", "mine")
    assert "edited" not in run("11\n22\n")
    assert files_in("parts") == {"aa": "11\n", "ab": "22\n", "notes.txt": "mine"}
    site.write("flow.toml.results/parts/aa", "corrected")
    site.write("flow.toml.results/parts/ac", "in the way")
    assert "have moved to flow.toml.results/edited." in run("4\n5\n6\n")
    assert files_in("parts") == {"aa": "4\n", "ab": "5\n", "ac": "6\n", "notes.txt": "mine"}
    assert files_in("edited.*/parts") == {"aa": "corrected", "ac": "in the way"}


def test_a_step_fails_with_any_part_of_a_pipe_but_not_for_a_closed_one(site):
    flow = step("closed", "yes | head -1 > {out}", outputs=OUT)
    flow += step("piped", "cat missing | wc -l > {out}", outputs=OUT)
    flow += step("substituted", "wc -l <(exit 7) > {out}", outputs=OUT)
    site.write("flow.toml", flow)
    run = site.run(*RUN, status=1)
    assert re.search(r"piped failed: .*exit 1: cat: missing", run.err)
    assert re.search(r"substituted failed: .*exit 7", run.err)
    assert run.out == "flow.toml.results/closed-out.txt\n"


def test_a_step_is_one_task_with_its_own_exit_code(site):
    flow = step("seven", "exit 7") + step("silent", "grep x /dev/null | sort > {out}", outputs=OUT)
    site.write("flow.toml", flow + LEAF)
    assert "1 of 3 done" in site.run(*RUN, status=1).err
    assert {row["input"]: (row["exit_code"], row["reason"] or "") for row in site.results()} == {
        "seven": (7, "exit 7"),
        "silent": (1, "exit 1 from `grep x /dev/null | sort > out.txt`"),
        "a": (0, ""),
    }


def test_a_path_in_an_output_stays_valid_for_later_steps_and_runs(site):
    odd = os.fsdecode(b"caf\xe9")
    command = "echo data > {parts}/$'caf\\xe9'; ls -d {parts}/* > {list}"
    first = step("first", command, outputs='{ parts = "parts/", list = "list.txt" }')
    inputs = '{ list = "first.list", part = "first.parts" }'
    for number, kept in enumerate(["", "Kept the results of 1 task "]):
        command = f'cat "$(cat {{list}})" {{part}} > {{out}} # {number}'
        second = step("second", command, inputs=inputs, each='"part"', outputs=OUT)
        site.write("flow.toml", first + second)
        err = site.run(*RUN).err
        assert "2 of 2 done" in err and kept in err
        assert answer(site, f"out/{odd}/out.txt") == "data\ndata\n"


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_STACK)[1] != resource.RLIM_INFINITY,
    reason="the limit on arguments cannot be raised",
)
@pytest.mark.slow
def test_a_long_join_works_up_to_the_system_s_limit_and_then_names_the_remedy(site):
    """The paths take over 3 MB, where Linux allows 2 MB by default and 6 MB at most."""
    folder = site.path.joinpath(*["a folder's name " * 15] * 12)
    folder.mkdir(parents=True)
    for number in range(1100):
        (folder / f"{number}.part").write_text(f"{number}\n")
    flow = '[inputs]\nparts = "a*/**/*.part"\n'
    flow += step("shell", "cat {parts} > {out}", outputs=OUT)
    flow += step("direct", "sort -n -o {out} {parts}", outputs=OUT)
    flow += step("piped", "printf '%s\\0' {parts} | xargs -0 cat > {out}", outputs=OUT)
    flow += step("over", "cat {parts} {parts} > {out}", outputs=OUT)
    site.write("flow.toml", flow)
    assert re.search("over failed: .*allows one command.* xargs", site.run(*RUN, status=1).err)
    for name in ("shell", "direct", "piped"):
        assert answer(site, f"{name}-out.txt").split() == list(map(str, range(1100)))


def test_an_attempt_that_outlives_its_job_is_removed_and_cannot_commit(site):
    results = ResultsFolder(open_or_create(str(site.flags)), str(site.path), "results")
    leaf = read_plan(str(site.write("flow.toml", LEAF))).steps[0]
    work = Work(leaf, "", {}, {}, str)
    results.begin_job("old", Notes())
    cache = StepCache(results, work)
    with cache.new_attempt("old", 1) as finished:
        site.write(f"results/{finished}/out.txt", "whole")
        cache.commit("old", finished, Origin())
    with pytest.raises(FarmError, match="taken it over"), cache.new_attempt("old", 2) as late:
        assert StepCache(results, work).latest().attempt == finished
        results.begin_job("new", Notes())
        assert not os.path.exists(results.path(late))
        site.write(f"results/{late}/out.txt", "half")
        cache.commit("old", late, Origin())
    assert results.listing("steps/a") == [os.path.basename(finished)]


def test_pieces_that_do_not_pair_are_refused_before_anything_runs(site):
    site.write("a/1", "")
    site.write("b/2", "")
    pair = step("pair", "cat {a} {b}", each='["a", "b"]')
    site.write("flow.toml", '[inputs]\na = "a"\nb = "b"\n' + pair)
    assert "step pair: only one of a and b has a piece called 1" in site.run(*RUN, status=2).err


SLOW_P10 = f"[ {{file/}} = p2 ] || {AT_GATE};"


def test_a_piece_does_not_wait_for_its_siblings_and_a_second_client_adopts_the_job(site):
    set_up(site, pipeline(first=SLOW_P10))
    slave = site.start(*SLAVE, "-j", "2")
    first = site.start(*RUN, "-j", "0")
    assert sorted(site.await_marks(3)) == ["first p10", "first p2", "second A"]
    assert "first p10" in site.run("status").out
    first.kill()
    second = site.start(*RUN, "-j", "1")
    wait_until(lambda: "taken up" in second.err)
    site.open_gate()
    second.finish()
    slave.finish()
    assert (answer(site), len(site.marks())) == ("AABB", 5)


def test_a_changed_workflow_keeps_what_the_old_one_was_still_running(site):
    set_up(site, pipeline(first=SLOW_P10))
    first = site.start(*RUN, "-j", "2")
    site.await_marks(3)
    site.write("flow.toml", pipeline(first=SLOW_P10, second="true;"))
    second = site.start(*RUN, "-j", "1")
    wait_until(lambda: any(e["control"]["verb"] == "interrupt" for e in site.events("controlled")))
    site.open_gate()
    second.finish()
    first.finish(1)
    assert (answer(site), site.marks().count("first p10")) == ("AABB", 1)


def test_ctrl_c_twice_ends_the_program_and_leaves_nothing_half_made(site):
    command = f"echo half > {{out}}; {mark('$$')}; {AT_GATE}; echo whole > {{out}}"
    site.write("flow.toml", step("slow", command, outputs=OUT))
    run = site.start(*RUN, "-j", "1")
    pid = int(site.await_marks(1)[0])
    run.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in run.err)
    run.send_signal(signal.SIGINT)
    run.finish(130)
    wait_until(lambda: not is_alive(pid), "the program to end")
    assert not list(site.path.glob("flow.toml.results/steps/slow/*"))
    site.open_gate()
    site.run(*RUN, "-j", "1")
    assert answer(site) == "whole\n"
    assert not list(site.path.glob("flow.toml.results/steps/.attempts/*/*"))


def test_the_manual_s_workflow_runs_with_no_client(site):
    manual = (PROJECT / "docs" / "workflows.md").read_text()
    site.write("flow.toml", re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    site.write("book.txt", "three short words\n" * 2500)
    assert site.run("submit", "flow.toml").out == "1\n"
    site.start(*SLAVE, "-j", "1")
    site.run("master")
    assert answer(site, "total.txt") == "7500\n"


def test_a_master_serves_a_workflow_whose_script_names_no_interpreter(site):
    site.write("greet", 'echo hello > "$1"\n').chmod(0o755)
    site.write("flow.toml", step("a", "./greet {out}", outputs=OUT))
    site.start(*SLAVE, "-j", "1")
    site.run("master", "flow.toml")
    assert answer(site) == "hello\n"


def test_patterns_are_paired_by_name_and_give_a_folder_of_results(site):
    for name in ("x/n.txt", "y/n.txt"):
        site.write(f"left/{name}", f"left {name[0]}")
        site.write(f"right/{name}", "right")
    inputs = f'[inputs]\na = "../left/*/n.txt"\nb = "{site.path}/right/**/*.txt"\n'
    pair = step("pair", "paste {a} {b} > {out}", each='["a", "b"]', outputs=OUT)
    site.write("flows/flow.toml", inputs + pair)
    site.start(*SLAVE, "-j", "1", machine=2)
    site.run("run", "flows/flow.toml", "-j", "0")
    made = site.path / "flows/flow.toml.results/out"
    assert [(made / n / "n.txt/out.txt").read_text() for n in "xy"] == [
        "left x\tright\n",
        "left y\tright\n",
    ]


def test_a_dry_run_or_a_refused_option_touches_nothing(site):
    set_up(site, "\ufeff" + pipeline().replace("\n", "\r\n"))
    assert "text = each piece of first.out" in site.run(*RUN, "--dry-run").out
    assert "--shuffle does not go" in site.run(*RUN, "--shuffle", status=2).err
    assert sorted(path.name for path in site.path.iterdir()) == ["data", "flow.toml", "upper.sh"]


@pytest.mark.share
@pytest.mark.ci_share(only="nfs4")
@pytest.mark.parametrize("seed", [4])
def test_the_example_is_right_while_slaves_and_masters_are_killed(site, seed):
    shutil.copytree(
        EXAMPLE, site.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("flags", "*.results")
    )
    chance = random.Random(seed)
    text = (EXAMPLE / "text.txt").read_text()

    def start(role):
        if role == "master":
            return site.start(*RUN, "-j", "0", "--lease", "3", "--keep-slaves")
        return site.start(*SLAVE, "-j", "1", machine=role)

    def tasks_done():
        return sum(stop - start for e in site.events("completed") for start, stop in e["done"])

    running = {role: start(role) for role in (2, 3, "master")}
    victims = chance.sample([2, 3, "master", "master"], 4)
    for victim, moment in zip(victims, sorted(chance.sample(range(1, 10), 4)), strict=True):
        wait_until(lambda moment=moment: tasks_done() >= moment, f"{moment} tasks")
        running[victim].kill()
        running[victim].wait()
        running[victim] = start(victim)
    running["master"].finish()
    found = {word: int(n) for n, word in map(str.split, answer(site, "counts.txt").splitlines())}
    assert found == Counter(re.findall("[a-z]+", text.lower()))
    assert answer(site, "counts.txt")[:18] in (EXAMPLE / "README.md").read_text(), (
        "the README shows other counts"
    )


SPLIT = step("s", "touch {o}/1", outputs='{ o = "o/" }')
REFUSALS = {
    "x = ": "not valid TOML",
    "": "has no steps",
    LEAF + "output = 1": "Did you mean outputs?",
    LEAF + 'inputs = { x = "a.out" }': "cycle.* a -> a",
    LEAF + 'inputs = { x = "nobody.out" }': "no input or step is called",
    LEAF + 'inputs = { x = "flow.toml" }': r"Name the file in \[inputs\]",
    LEAF + 'each = "x"': "not its input",
    LEAF + step("b", "cat {x}", inputs='{ x = "a.uot" }'): "Did you mean a.out?",
    LEAF + step("b", "cat {x}", inputs='{ x = "a.out" }', each='"x"'): "one file",
    LEAF + LEAF.replace(".a", ".A"): "used twice",
    LEAF + '[inputs]\nx = "absent.txt"': "cannot read .*absent.txt",
    LEAF + '[inputs]\nx = "*.csv"': "no file matches",
    LEAF + '[inputs]\nx = "."': "holds the results too",
    LEAF + '[outputs]\nsteps = "a.out"': "cannot be called steps",
    step("a", "cat {typo}"): "no such input or output",
    step("a", "echo 'a"): "step a: the command has a ' that is never closed",
    step("a", "true", outputs=OUT): "where its outputs go",
    step("a", "touch {o}", outputs='{ o = "../o" }'): "not a plain name",
    step("a", "cat < {x}") + '[inputs]\nx = "*.toml"': "several files",
    '[steps.a]\ninclude = "back.toml"': "includes form a cycle.*flow.toml -> .*back.toml -> ",
    '[steps.a]\ninclude = "absent.toml"': "Cannot read",
    '[steps.a]\ninclude = "each.toml"': "it is empty",
    SPLIT + '[steps.a]\ninclude = "each.toml"\ninputs = { y = "s.o" }': "has no input y",
    SPLIT + '[steps.a]\ninclude = "each.toml"\ninputs = { x = "s.o" }\neach = "x"': "is one file",
}


@pytest.mark.parametrize(("text", "complaint"), REFUSALS.items(), ids=list(REFUSALS.values()))
def test_a_mistake_is_refused_with_its_cause(site, text, complaint):
    site.write("back.toml", '[steps.b]\ninclude = "flow.toml"')
    site.write("each.toml", '[inputs]\nx = ""\n' + step("e", "cat {x}", each='"x"'))
    with pytest.raises(FarmError, match=complaint):
        read_plan(str(site.write("flow.toml", text)))


@pytest.mark.parametrize("seed", range(4))
def test_any_graph_is_put_in_order_unless_it_has_a_cycle(site, seed):
    chance = random.Random(seed)

    def plan_of(needs):
        steps = []
        for node, others in needs.items():
            inputs = ", ".join(f'i{other} = "s{other}.out"' for other in others)
            steps.append(step(f"s{node}", "echo > {out}", inputs=f"{{ {inputs} }}", outputs=OUT))
        return read_plan(str(site.write("flow.toml", "".join(chance.sample(steps, len(steps))))))

    for _ in range(15):
        size = chance.randint(1, 12)
        needs = {n: set(chance.sample(range(n), chance.randint(0, min(n, 3)))) for n in range(size)}
        seen = set()
        for each in plan_of(needs).steps:
            wanted = {f"s{other}" for other in needs[int(each.name[1:])]}
            assert wanted == {source.step for source in each.inputs.values()} <= seen
            seen.add(each.name)
        assert len(seen) == size
        last = ancestor = chance.randrange(size)
        while needs[ancestor] and chance.random() < 0.8:
            ancestor = chance.choice(sorted(needs[ancestor]))
        needs[ancestor].add(last)
        with pytest.raises(FarmError, match="cycle"):
            plan_of(needs)


@pytest.mark.parametrize("seed", range(4))
def test_a_mangled_file_is_read_or_refused_but_never_crashes(site, seed):
    chance = random.Random(seed)
    site.write("text.txt", "")
    texts = {name: (EXAMPLE / name).read_text() for name in ("flow.toml", "count.toml")}
    token = r'"[^"\n]*"|\w+|[^"\w]' if seed % 2 else r"\w+|\W"
    odd = ["1", "true", "[]", "[[1]]", "{}", '""', '"."', '"*"', '"\\u0000"', '"\\uE000{text}"']
    odd += ["{", "'", "`", "$((", "\0", "\udcff", "é", "2001-01-01", "x" * 300, "{#}", "{1}"]
    refused = 0
    for _ in range(150):
        victim = chance.choice(sorted(texts))
        words = re.findall(token, texts[victim])
        spots = [at for at, word in enumerate(words) if len(word) > 1]
        for at in chance.sample(spots, chance.randint(1, 2)):
            words[at] = chance.choice(odd) if chance.random() < 0.5 else words[chance.choice(spots)]
        for name, text in (texts | {victim: "".join(words)}).items():
            site.write(name, text.encode(errors="surrogateescape"))
        refused += 1
        with suppress(FarmError):
            assert read_plan(str(site.path / "flow.toml")).steps
            refused -= 1
    assert 0 < refused < 150


def test_master_submits_a_workflow_only_as_the_master_and_revives_no_other_job(site):
    site.write("flow.toml", LEAF)
    stopped = site.start("run", ":::", f"{mark('ran')}; sleep 600")
    site.await_marks(1)
    assert "already has a master" in site.run("master", "flow.toml", status=2).err
    stopped.terminate()
    stopped.finish(130)
    assert len(site.events("job_opened")) == 1
    site.start(*SLAVE, "-j", "1")
    site.run("master", "flow.toml")
    assert site.marks() == ["ran"]
