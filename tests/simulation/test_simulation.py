"""A fixed set of simulated runs. `python -m simulation`, in this folder, runs any number."""

import os
import subprocess
import sys

import pytest

from fsdispatch.core import attempts
from fsdispatch.core.spaces import Spaces
from fsdispatch.core.spec import JobOptions, Resources
from fsdispatch.share.append_file import AppendFile
from fsdispatch.share.ledger import LedgerWriter
from simulation.disk import FakeDisk
from simulation.scenario import Mix, Scenario
from simulation.world import Violation

SEEDS_PER_TEST = 40


@pytest.mark.parametrize("first", range(1, 4 * SEEDS_PER_TEST, SEEDS_PER_TEST))
def test_the_guarantees_hold(first):
    started = faults = 0
    for seed in range(first, first + SEEDS_PER_TEST):
        print(f"python -m simulation --seeds {seed} --trace")
        counts = Scenario(seed).run().world.counts
        started, faults = started + counts["attempts"], faults + counts["faults"]
    assert started > 5 * SEEDS_PER_TEST
    assert faults > SEEDS_PER_TEST


@pytest.mark.slow
def test_a_seed_replays_exactly_however_strings_hash():
    def story(hash_seed):
        output = subprocess.check_output(
            [sys.executable, "-m", "simulation", "--seeds", "1-8", "--trace"],
            cwd=os.path.dirname(os.path.dirname(__file__)),
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            text=True,
        )
        return output.splitlines()[:-1]  # The last line says how long it took.

    first = story("1")
    assert any("FAULT" in line for line in first)
    assert first == story("2")


def commit_without_looking_for_a_newer_term(patch):
    patch.setattr(LedgerWriter, "commit", lambda self: self._log.flush())


def acknowledge_requests_that_could_not_be_written(patch):
    flush = AppendFile.flush

    def flush_and_hope(self, **options):
        try:
            flush(self, **options)
        except OSError:
            if not self.name.endswith(".feed"):
                raise
            self._pending, self.flushed = [], self.size

    patch.setattr(AppendFile, "flush", flush_and_hope)


def count_a_stall_against_the_slaves(patch):
    patch.setattr("fsdispatch.core.heartbeat_timer.MAX_GRACE_SECONDS", 0.0)


def requeue_what_may_have_started_at_most_once(patch):
    requeue = attempts.requeue
    patch.setattr(
        attempts,
        "requeue",
        lambda job, tasks, *, started, why: requeue(job, tasks, started=False, why=why),
    )


def publish_without_withdrawing_the_old_result(patch):
    patch.setattr(FakeDisk, "remove", lambda self, path: None)


def leave_the_summary_unsynced(patch):
    put = FakeDisk.put
    patch.setattr(FakeDisk, "put", lambda self, *what, sync: put(self, *what, sync=not self.local))


def keep_the_tuples_of_a_failed_attempt(patch):
    settle = Spaces.settle
    patch.setattr(Spaces, "settle", lambda self, owner, *, commit: settle(self, owner, commit=True))


def book_cores_but_no_memory(patch):
    fits = Resources.fits

    def fits_cores(self, demand):
        is_empty = self.memory_mb in (1000, 2000)
        return fits(self, demand if is_empty else Resources(demand.cpus, 0, demand.gpus))

    patch.setattr(Resources, "fits", fits_cores)


# Each with a mix that leads to the rule sooner than the usual one does.
BREAKS = {
    book_cores_but_no_memory: ("no slave is overbooked", Mix(sources=("graph",))),
    commit_without_looking_for_a_newer_term: (
        "one master decides",
        Mix(faults=("freeze", "cut link"), victims=("master",)),
    ),
    acknowledge_requests_that_could_not_be_written: (
        "nothing acknowledged is lost",
        Mix(faults=("full disk",)),
    ),
    count_a_stall_against_the_slaves: ("no healthy slave is lost", Mix(faults=("server restart",))),
    requeue_what_may_have_started_at_most_once: (
        "at most once",
        Mix(faults=("kill",), victims=("slave",), options=(JobOptions(at_most_once=True),)),
    ),
    publish_without_withdrawing_the_old_result: ("result files agree", Mix(sources=("folder",))),
    leave_the_summary_unsynced: (
        "result files agree|no needless rerun",
        Mix(faults=("server power cut",), sources=("folder",)),
    ),
    keep_the_tuples_of_a_failed_attempt: ("no tuple is lost or doubled", Mix(sources=("python",))),
}


@pytest.mark.parametrize("break_rule", BREAKS)
@pytest.mark.slow
def test_a_broken_rule_is_caught(break_rule, monkeypatch):
    guarantee, mix = BREAKS[break_rule]
    break_rule(monkeypatch)
    with pytest.raises(Violation, match=guarantee):
        for seed in range(1, 500):
            Scenario(seed, mix).run()
    monkeypatch.undo()
    Scenario(seed, mix).run()
