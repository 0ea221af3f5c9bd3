"""Jobs whose tasks have needs and prerequisites of their own."""

import random
from collections import Counter

from test_scheduling import Model

from fsdispatch.core import health, ranges, records
from fsdispatch.core.groups import Groups
from fsdispatch.core.lookup import job_to_resume
from fsdispatch.core.messages import Batch, Control, Link
from fsdispatch.core.requests import answer
from fsdispatch.core.spec import ONLY_ONCE, Location, Resources
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED, HELD, WAITING
from fsdispatch.core.tickets import ticket_for
from fsdispatch.swarm.demand import beyond_reach, slaves_wanted
from fsdispatch.swarm.slave_spec import SlaveSpec


def held(job):
    return list(ranges.each(job.tasks.find(HELD, hidden=True)))


def control(model, job, verb, tasks=None):
    serial = model.state.last_answered("user") + 1
    request = Control(verb, job.number, tasks)
    model.apply(records.Controlled(feed="user", serial=serial, job=job.number, control=request))


def finish_all(model, name="a"):
    model.hand_out()
    while model.state.live[f"{name}.1"].tickets:
        model.finish(name)


def test_a_ticket_carries_the_options_of_its_tasks():
    model = Model()
    model.join("a", 4, memory_mb=1000, gpus=1, tags=("x",))
    demand = Resources(4, 500, 1)
    job = model.submit(1, [Link(0, demand=demand, tags=("x",), retries=0)], retries=3, priority=2)
    model.hand_out()
    options = ticket_for(model.state, model.state.live["a.1"]).work.spec.options
    assert (options.demand, options.needs, options.priority) == (demand, ("x",), 2)
    model.finish("a", reason="exit 1")
    assert job.tasks[0] == FAILED


def test_the_master_refuses_a_task_with_retries_in_a_job_that_runs_tasks_at_most_once():
    model = Model()
    job = model.submit(1, [], at_most_once=True)
    batch = Batch([b"true"], links=[Link(0, retries=1)])
    assert answer(model.state, job.feed, Location("", 0, 0), batch, set()).refusal == ONLY_ONCE


def test_a_task_has_its_own_retries():
    model = Model(a=1)
    job = model.submit(2, [Link(1, retries=2)])
    model.hand_out()
    for _ in range(4):
        model.finish("a", reason="exit 1")
    assert (job.tasks.counts[FAILED], job.attempts_of(0), job.attempts_of(1)) == (2, 1, 3)


def test_a_large_task_is_not_starved_by_small_ones_of_its_own_job():
    model = Model(a=4)
    job = model.submit(1000, [Link(999, needs=["feed1:0"], demand=Resources(4))])
    model.hand_out()
    for _ in range(4):
        model.finish("a", count=1)
    assert held(job) == [999]


def test_only_one_slave_makes_room_for_one_large_task():
    model = Model(a=4, b=4)
    job = model.submit(100, [Link(99, needs=["feed1:0"], demand=Resources(4))])
    model.hand_out()
    model.finish("a", count=1)
    model.finish("a", count=1)
    model.finish("b", count=1)
    assert job.running == 6


def test_small_tasks_use_what_large_ones_leave():
    model = Model()
    model.join("a", 4, memory_mb=16)
    links = [Link(n, demand=Resources(1, 10 if n < 10 else 2)) for n in range(40)]
    job = model.submit(40, links)
    model.hand_out()
    for _ in range(10):
        assert Counter(task < 10 for task in held(job)) == {True: 1, False: 3}
        model.finish("a", count=1)


def test_a_task_that_no_slave_can_run_holds_up_no_other_and_says_what_it_lacks():
    model = Model(a=2)
    job = model.submit(10, [Link(0, demand=Resources(8, 0, 1)), Link(1, tags=("licence",))])
    assert not health.lack_of_slaves(model.state, job)
    assert "no slave has 8 cpus and 1 GPU" in health.why_waiting(model.state, job, 0)
    assert "no slave has the tag licence" in health.why_waiting(model.state, job, 1)
    finish_all(model)
    assert (job.tasks.counts[DONE], job.tasks.counts[WAITING]) == (8, 2)
    assert "no slave has" in health.why_waiting(model.state, job)


def test_a_job_with_many_groups_gets_no_larger_share():
    model = Model()
    model.join("a", 8, memory_mb=10_000)
    mixed = model.submit(200, [Link(n, demand=Resources(1, n)) for n in range(200)])
    plain = model.submit(200)
    model.hand_out()
    for _ in range(50):
        model.finish("a", count=1)
        assert (mixed.cores, plain.cores) == (4, 4)


def test_a_thousand_memory_sizes_are_not_searched_for_each_ticket(monkeypatch):
    visits, largest_first = [], Groups._largest_first

    def counted(*arguments):
        for group in largest_first(*arguments):
            visits.append(group)
            yield group

    monkeypatch.setattr(Groups, "_largest_first", counted)
    model, sizes = Model(), random.Random(1).sample(range(1, 1001), 1000)
    model.join("a", 4, memory_mb=900)
    job = model.submit(1000, [Link(n, demand=Resources(1, mb)) for n, mb in enumerate(sizes)])
    finish_all(model)
    assert job.tasks.counts[DONE] == 900
    assert len(visits) < 10 * 1000


def test_a_swarm_counts_each_group():
    model = Model()
    links = [Link(n, demand=Resources(3)) for n in range(4, 8)]
    job = model.submit(9, [*links, Link(8, tags=("licence",))])
    assert slaves_wanted(model.state, {}, SlaveSpec(slots=4), 99) == 4
    assert beyond_reach(model.state, SlaveSpec(slots=4)) == [job]


def test_a_join_gets_the_values_of_all_its_prerequisites():
    model, names = Model(a=1000), [f"feed1:{n}" for n in range(20_000)]
    job = model.submit(20_001, [Link(20_000, needs=[*names, names[0]])])
    model.hand_out()
    while job.tasks[20_000] != HELD:
        model.finish("a")
    assert list(ticket_for(model.state, model.state.live["a.1"]).work.values[20_000]) == names


def test_a_graph_is_never_resumed():
    model = Model()
    job = model.submit(1, [Link(0)])
    assert job_to_resume(model.state, job.spec, set()) is None


def step_between_internal_tasks(model):
    links = [Link(0, "a", is_internal=True), Link(1, "b", ["a"]), Link(2, "", ["b"])]
    links[2].is_internal = True
    job = model.submit(3, links)
    model.hand_out()
    return job


def test_internal_tasks_are_awaited_but_not_counted():
    model = Model(a=1)
    job = step_between_internal_tasks(model)
    for _ in range(3):
        assert (job.tasks.total, job.succeeded) == (1, False)
        model.finish("a")
    assert (job.tasks.total, job.tasks.find(DONE), job.succeeded) == (1, [(1, 2)], True)


def test_an_internal_task_is_seen_while_it_has_failed_by_itself():
    model = Model(a=1)
    job = step_between_internal_tasks(model)
    model.finish("a", reason="exit 1")
    assert (job.tasks.total, job.tasks.find(FAILED)) == (2, [(0, 2)])
    control(model, job, "retry")
    finish_all(model)
    assert (job.tasks.total, job.succeeded) == (1, True)


def test_retrying_a_task_brings_back_the_hidden_ones_that_it_took_with_it():
    model = Model(a=1)
    job = step_between_internal_tasks(model)
    model.finish("a")
    model.finish("a", reason="exit 1")
    assert (job.tasks.total, job.tasks.counts[FAILED], job.tasks[2]) == (1, 1, FAILED)
    control(model, job, "retry", [(1, 2)])
    finish_all(model)
    assert job.succeeded


def test_cancelling_a_job_stops_its_hidden_tasks_too():
    model = Model(a=1)
    job = step_between_internal_tasks(model)
    control(model, job, "cancel")
    assert (job.running, job.tasks.unfinished, job.tasks.counts[CANCELLED]) == (0, 0, 1)
    assert not job.succeeded
