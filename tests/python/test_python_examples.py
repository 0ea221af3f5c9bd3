import random
import sys

import pytest
from harness import IN_LAB, PROJECT, wait_until

ci_share = pytest.mark.ci_share
FIBONACCI = PROJECT / "examples/fibonacci/fibonacci.py"
SEARCH = PROJECT / "examples/search/search.py"
PRIMES = PROJECT / "examples/tuple_space/primes.py"
MASTER = ("master", "--watch", "--standby", "--lease", "10")
N, F_OF_N, CALLS = (15, 610, 2959) if IN_LAB else (20, 6765, 32_836)  # The lab has one slow CPU.


def test_fibonacci_finishes_on_a_single_slot(site):
    run = site.start_program(sys.executable, FIBONACCI, "-n", "7", "--slots", "1")
    assert run.finish().out == "f(7) = 13\n"


@pytest.mark.share
@pytest.mark.timeout(400 if IN_LAB else 120)
@pytest.mark.parametrize(
    ("example", "options", "answer"),
    [
        pytest.param(FIBONACCI, ["-n", N], f"f({N}) = {F_OF_N}", marks=ci_share(only="nfs4")),
        pytest.param(SEARCH, ["--secret", 1_212_345], "found 1212345", marks=ci_share(only="nfs3")),
        pytest.param(PRIMES, [], "9592 primes below 100000", marks=ci_share(only="smb")),
    ],
    ids=["fibonacci", "search", "tuple_space"],
)
@pytest.mark.slow
def test_the_answer_is_right_while_slaves_and_the_master_are_killed(site, example, options, answer):
    def start(victim):
        if victim == "master":
            return site.start(*MASTER, machine=1)
        return site.start("slave", "--id", victim, "-j", "1", "--nice", "0", machine=int(victim))

    def completions():
        return len(site.events("completed"))

    chance = random.Random(example.name)
    running = {"master": start("master")}
    site.await_events("term_began")
    running |= {slave: start(slave) for slave in ("02", "03")}
    site.await_events("slave_joined", 2)
    client = site.start_program(sys.executable, example, "flags", *options)
    for victim in chance.sample(sorted(running), len(running)):
        moment = completions() + chance.randint(1, 4)
        wait_until(lambda moment=moment: completions() >= moment or client.poll() is not None)
        running[victim].kill()
        running[victim].wait()
        running[victim] = start(victim)
    assert client.finish().out == f"{answer}\n"

    events = [record["event"] for record in site.ledger()]
    meanwhile = events[events.index("completed") : len(events) - events[::-1].index("completed")]
    assert {"slave_gone", "term_began"} & set(meanwhile), "every kill came too late"
    counts = site.status()["tasks"]
    assert counts["failed"] == counts["waiting"] == counts["running"] == 0
    if example == SEARCH:
        assert counts["cancelled"] == 7
    else:
        assert counts["done"] == {FIBONACCI: CALLS, PRIMES: 24}[example]
