"""The decisions of `swarm --auto`, against a queue that is only a list."""

import pytest

from fsdispatch.core import records
from fsdispatch.core.messages import Control, Profile, SlaveBeat
from fsdispatch.core.spec import JobOptions, JobSpec, Location, PortablePath, Resources
from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.swarm.demand import slaves_wanted
from fsdispatch.swarm.launcher import Member, clock_seconds
from fsdispatch.swarm.members import with_heartbeats
from fsdispatch.swarm.scaling import LONGEST_PAUSE_SECONDS, Limits, Scaler
from fsdispatch.swarm.slave_spec import SlaveSpec
from fsdispatch.system.process_id import ProcessId


def add_job(state, tasks, after=(), **options):
    job = state.last_job + 1
    spec = JobSpec(
        name="",
        source="array",
        action="shell",
        cwd=PortablePath("/"),
        options=JobOptions(**options),
    )
    common = {"job": job, "feed": f"feed{job}"}
    state.apply(records.JobOpened(token="", spec=spec, after=list(after), serial=1, **common))
    state.apply(records.TasksListed(at=Location("", 0, 0), tasks=[(0, tasks)], serial=2, **common))
    state.apply(records.ListingClosed(serial=3, **common))
    return state


def beat(origin="", cpus=1, **facts):
    process = ProcessId("node", "", 2, "")
    profile = Profile(process=process, nonce="", capacity=Resources(cpus), origin=origin)
    return SlaveBeat(1, profile, **facts)


class Queue:
    kind = "slurm"
    slave_spec = SlaveSpec()

    def __init__(self):
        self.listed, self.asked, self.refuses = [], [], False

    def submit(self, count):
        self.asked.append(count)
        if self.refuses:
            raise FarmError("no")
        names = [f"{len(self.asked)}_{index}" for index in range(count)]
        self.listed += [Member(name, "queued") for name in names]
        return names

    def members(self):
        return self.listed

    def cancellations(self, members):
        self.listed = [each for each in self.listed if each not in members]
        return []


@pytest.mark.parametrize(
    ("options", "slave_spec", "wanted"),
    [
        ({}, SlaveSpec(), 10),
        ({}, SlaveSpec(slots=4), 3),
        ({"demand": Resources(3)}, SlaveSpec(slots=8), 5),
        ({"demand": Resources(2)}, SlaveSpec(), 0),
        ({"demand": Resources(1, 600)}, SlaveSpec(slots=4, memory_mb=1300), 5),
        ({"demand": Resources(1, 0, 1)}, SlaveSpec(), 0),
        ({"needs": ("big",)}, SlaveSpec(), 0),
        ({"needs": ("big",)}, SlaveSpec(tags=("big",)), 10),
    ],
)
def test_ten_tasks_are_packed_into_slaves(options, slave_spec, wanted):
    assert slaves_wanted(add_job(State(), 10, **options), {}, slave_spec, 99) == wanted


def test_only_tasks_that_could_run_now_count():
    state = add_job(State(), 1)
    for earlier in range(1, 10):
        add_job(state, 1, after=[earlier])
    assert slaves_wanted(state, {}, SlaveSpec(), 99) == 1
    state.apply(records.Controlled(job=1, control=Control("pause", 1), feed="other", serial=1))
    assert slaves_wanted(state, {}, SlaveSpec(), 99) == 0


def test_slaves_that_are_there_count_unless_they_would_not_take_the_tasks():
    state = add_job(State(), 10)
    state.jobs[1].groups.plain.mean_seconds = 100
    unwilling = [beat(resting="busy"), beat(leaving=True), beat(seconds_left=90)]
    beats = {f"0{n}.1": each for n, each in enumerate([beat(cpus=4), *unwilling])}
    assert slaves_wanted(state, beats, SlaveSpec(), 99) == 6
    assert slaves_wanted(state, beats, SlaveSpec(wall_time=90), 99) == 0
    assert slaves_wanted(state, beats, SlaveSpec(wall_time=120), 99) == 6


def test_an_empty_answer_does_not_outweigh_heartbeats():
    beats = {"s1-0.1": beat("slurm 1_0"), "s1-1.1": beat("slurm 1_1"), "01.1": beat("ssh lab")}
    assert [each.name for each in with_heartbeats("slurm", [], beats)] == ["1_0", "1_1"]
    queue = Queue()
    Scaler(queue, Limits(3, 1)).step(add_job(State(), 50), beats, 0, has_master=True)
    assert queue.asked == [1]


def test_one_empty_answer_does_not_double_the_queue():
    queue, state = Queue(), add_job(State(), 50)
    scaler = Scaler(queue, Limits(5, 1))
    scaler.step(state, {}, 0, has_master=True)
    listed, queue.listed = queue.listed, []
    scaler.step(state, {}, 1, has_master=True)
    queue.listed = listed
    scaler.step(state, {}, 2, has_master=True)
    assert queue.asked == [5]


def test_no_master_no_slaves():
    queue = Queue()
    Scaler(queue, Limits(5, 1)).step(add_job(State(), 50), {}, 0, has_master=False)
    assert queue.asked == []


def test_queued_slaves_count_against_the_spare_cpus():
    queue, state = Queue(), add_job(State(), 50)
    scaler = Scaler(queue, Limits(9, 1, lambda: 3))
    for now in range(3):
        scaler.step(state, {}, now, has_master=True)
    assert queue.asked == [3]


def test_pauses_double_up_to_a_limit_and_end_with_a_slave_that_joins():
    queue, state, tried_at = Queue(), add_job(State(), 50), []
    scaler = Scaler(queue, Limits(5, 100))
    queue.refuses = True
    for now in range(0, 3300, 100):
        scaler.step(state, {}, now, has_master=True)
        tried_at += [now] * (len(queue.asked) - len(tried_at))
    assert tried_at == [0, 200, 600, 1400, 1400 + LONGEST_PAUSE_SECONDS, 3200]
    queue.refuses, queue.asked = False, []
    for now in (5000, 5100):
        scaler.step(state, {}, now, has_master=True)
    scaler.step(state, {"s1-0.1": beat("slurm 1_0")}, 5200, has_master=True)
    assert queue.asked == [1, 4]


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("9:58", 598), ("1::1", 3601), ("2-00:00:05", 172805)]
)
def test_schedulers_times(text, seconds):
    assert clock_seconds(text) == seconds
