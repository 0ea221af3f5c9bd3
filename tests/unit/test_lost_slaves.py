"""Which tasks fail when slaves are lost, and which wait for a slave with more wall time."""

import random

import pytest
from test_scheduling import Model

from fsdispatch.core import health, records
from fsdispatch.core.messages import Finished, Report, Returned, Role, Running
from fsdispatch.core.reports import judge
from fsdispatch.core.scheduler import ReadySlave
from fsdispatch.core.spec import Location
from fsdispatch.core.tasks import DONE

TICK_SECONDS = 0.25


class DyingSlave(Model):
    """One slave that is started again whenever chance or a task has killed it."""

    def __init__(self, slots, lifetimes=lambda: 1e9):
        super().__init__()
        self.losses, self.pause_seconds = 0, TICK_SECONDS
        self._slots, self._lifetimes = slots, lifetimes

    def run(self, seconds, killers=()):
        """A task takes `seconds`. `killers` says, by job and task, when one kills its slave."""
        while self.state.active:
            self.join("s", self._slots, self.losses + 1)
            slave = self.state.live[f"s.{self.losses + 1}"]
            running = self._live(slave, seconds, dict(killers))
            if self.state.active:
                self.losses += 1
                heard = [Running(*key, int(ran)) for key, ran in running.items()]
                gone = records.SlaveGone(slave=slave.key, lost="killed", claimed=slave.last_ticket)
                gone.running, gone.lived_seconds = heard, self.state.now - slave.since
                self.apply(gone)
                self.hand_out()

    def _live(self, slave, seconds, killers):
        running = {}
        for _ in range(int(self._lifetimes() / TICK_SECONDS)):
            self.hand_out()
            keys = [
                (booking.job.number, task, ticket.record.ticket)
                for booking in slave.bookings
                for ticket, tasks in booking.running_tasks()
                for task in tasks
            ]
            running = {key: running.get(key, 0) + TICK_SECONDS for key in keys}
            is_killed = any(ran >= killers.get(key[:2], 1e9) for key, ran in running.items())
            if is_killed or not self.state.active:
                break
            for (_, task, ticket), ran in running.items():
                if ran >= seconds:
                    at, tasks = Location("", 0, 0), [(task, task + 1)]
                    entry = Finished(ticket=ticket, tasks=tasks, at=at, seconds=ran)
                    for record in judge(slave, Report(ticket, finished=[entry]), 0):
                        self.apply(record)
        return running


@pytest.mark.parametrize("slots", [1, 2, 12])
@pytest.mark.parametrize("start_seconds", [0.3, 1.2])
def test_tasks_outlast_a_slave_that_is_killed_every_few_seconds(slots, start_seconds):
    for seed in range(10):
        rng = random.Random(seed)
        farm = DyingSlave(slots, lambda rng=rng: rng.uniform(2.5, 5) - start_seconds)
        job = farm.submit(12)
        farm.run(seconds=3)
        assert job.succeeded, seed


@pytest.mark.parametrize("slots", [1, 4, 64])
def test_a_task_that_kills_its_slave_takes_no_other_with_it(slots):
    farm = DyingSlave(slots)
    job, other = farm.submit(70), farm.submit(3)
    farm.run(seconds=2, killers={(1, 5): 1})
    assert (list(job.failures), job.tasks.counts[DONE], other.succeeded) == ([5], 69, True)
    assert farm.losses == 8


def test_many_tasks_that_kill_slaves_each_fail_and_the_rest_succeed():
    farm = DyingSlave(4)
    job = farm.submit(12)
    farm.run(seconds=2, killers={(1, task): 0.5 for task in range(1, 12)})
    assert (sorted(job.failures), job.tasks[0]) == (list(range(1, 12)), DONE)
    assert all("took down 8 slaves" in failure.reason for failure in job.failures.values())


def test_a_task_that_kills_slaves_is_found_among_losses_by_chance():
    rng = random.Random(1)
    farm = DyingSlave(1, lambda: rng.uniform(2, 4.5))
    job = farm.submit(12)
    farm.run(seconds=3, killers={(1, 4): 0.25})
    assert list(job.failures) == [4]
    assert int(job.failures[4].reason.split()[3]) <= 10


def test_a_lone_task_survives_a_run_of_bad_luck_because_idle_slaves_are_lost_too():
    lifetimes = iter([2.5] * 14 + [4])
    farm = DyingSlave(1, lambda: next(lifetimes))
    job = farm.submit(1)
    farm.run(seconds=3)
    assert job.succeeded


def test_a_ledger_of_format_1_still_says_that_the_third_loss_failed_the_task():
    farm = DyingSlave(1)
    farm.apply(records.TermBegan(term=1, host="", role=Role.DEDICATED, follows=None))
    job = farm.submit(1)
    farm.run(seconds=2, killers={(1, 0): 1})
    assert "took down 3 slaves" in job.failures[0].reason


def offered(model, name, seconds_left):
    model.join(name, 1)
    slave = model.state.live[f"{name}.1"]
    for record in model.scheduler.plan([ReadySlave(slave, True, seconds_left)]):
        model.apply(record)
    return slave


def test_a_task_that_outlasted_a_wall_time_waits_for_more_and_lets_others_pass():
    model = Model()
    job = model.submit(2)
    first = offered(model, "a", 100)
    outlasted = Returned(1, [(0, 1)], started=True, outlasted_seconds=99)
    for record in judge(first, Report(1, "left", returned=[outlasted]), 0):
        model.apply(record)
    assert offered(model, "b", 100).tickets[1].open == [(1, 2)]
    assert not offered(model, "c", 100).tickets
    assert "over 111 s left" in health.why_waiting(model.state, job, 0)
    assert offered(model, "d", 120).tickets[1].open == [(0, 1)]


def test_a_new_slave_takes_tasks_that_fit_its_wall_time_with_no_margin():
    model = Model()
    job = model.submit(5)
    job.groups.plain.note_duration(80, 1)
    assert not offered(model, "a", 79).tickets
    assert offered(model, "b", 100).tickets
