"""How the scheduler keeps to --max-running and --delay, and shares a GPU."""

import pytest
from test_scheduling import Model

from fsdispatch.core import health
from fsdispatch.core.messages import SlaveBeat
from fsdispatch.core.scheduler import Scheduler
from fsdispatch.core.spec import Resources, gpus_to_book
from fsdispatch.swarm.demand import slaves_wanted
from fsdispatch.swarm.slave_spec import SlaveSpec


def test_a_limited_job_leaves_the_other_cores_to_other_jobs():
    model = Model(a=4, b=4)
    limited, other = model.submit(100, max_running=3, priority=1), model.submit(100)
    model.hand_out()
    for name in "ab" * 10:
        model.finish(name, count=1)
        assert (limited.running, other.running) == (3, 5)
    assert "--max-running 3" in health.why_waiting(model.state, limited, 99)


def test_short_tasks_of_a_limited_job_still_take_few_tickets():
    model = Model(a=4, b=4)
    job = model.submit(100_000, max_running=2, speculate=1)
    model.hand_out()
    for name in "ab" * 100:
        model.finish(name, seconds=1e-4)
    assert job.succeeded and model.tickets < 100


def test_a_swarm_starts_no_slaves_for_tasks_beyond_the_limit():
    model = Model(a=1)
    model.submit(100, max_running=3)
    model.hand_out()
    beats = {"a.1": SlaveBeat(1, model.state.live["a.1"].profile)}
    assert slaves_wanted(model.state, beats, SlaveSpec("python", "flags", slots=1), 50) == 2


def test_a_delay_holds_across_slaves_and_masters():
    model = Model(a=4, b=4)
    job = model.submit(100, delay_seconds=2)
    model.pause_seconds, running = 1, []
    for step in range(8):
        if step == 5:
            model.scheduler = Scheduler(model.state, 1.0, lambda job: True)
        model.hand_out()
        running.append(job.running)
    assert running == [1, 1, 2, 2, 3, 3, 3, 4]


@pytest.mark.parametrize(
    ("asked", "at_once"),
    [(0.5, 4), (0.6, 2), (0.3, 6), (1 / 3, 6), (0.1, 20), (0.01, 200), (2.0, 1)],
)
def test_no_task_gets_parts_of_two_gpus(asked, at_once):
    model = Model()
    model.join("a", 256, gpus=2)
    job = model.submit(300, demand=Resources(gpus=gpus_to_book(asked)))
    model.hand_out()
    model.finish("a", count=1)
    assert job.running == at_once
