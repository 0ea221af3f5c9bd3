"""The scheduler and the state, driven by records alone."""

from collections import Counter

from harness import FULL_CHECK_TASKS
from invariants import apply_and_check

from fsdispatch.core import health, ranges, records
from fsdispatch.core.messages import Failure, Finished, Profile, Report
from fsdispatch.core.reports import judge
from fsdispatch.core.scheduler import ReadySlave, Scheduler
from fsdispatch.core.spec import JobOptions, JobSpec, Location, PortablePath, Resources
from fsdispatch.core.state import State
from fsdispatch.core.tasks import DONE, FAILED
from fsdispatch.system.process_id import ProcessId

NOWHERE = Location("file", 0, 0)


class Model:
    def __init__(self, **slots):
        self.state = State()
        self.tickets = self.records = 0
        self.pause_seconds = 0  # That pass before each round of tickets.
        self.scheduler = Scheduler(self.state, 1.0, lambda job: True)
        for name, cpus in slots.items():
            self.join(name, cpus)

    def apply(self, record):
        self.records += 1
        tasks = sum(len(job.tasks) for job in self.state.jobs.values())
        in_full = not self.records % (1 + tasks // FULL_CHECK_TASKS)
        assert not apply_and_check(self.state, record, in_full=in_full)

    def join(self, name, cpus, incarnation=1, *, memory_mb=0, gpus=0, tags=()):
        process = ProcessId(name, "", incarnation, "")
        profile = Profile(
            process=process, nonce=name, capacity=Resources(cpus, memory_mb, gpus), tags=tags
        )
        self.apply(records.SlaveJoined(slave=f"{name}.{incarnation}", profile=profile))

    def submit(self, count, links=(), **options):
        job = self.state.last_job + 1
        feed = f"feed{job}"
        spec = JobSpec(
            name=feed,
            source="array",
            action="graph" if links else "command",
            cwd=PortablePath("/"),
            options=JobOptions(**options),
        )
        for record in (
            records.JobOpened(feed=feed, serial=1, job=job, token=feed, spec=spec),
            records.TasksListed(
                feed=feed, serial=2, job=job, at=NOWHERE, tasks=[(0, count)], links=list(links)
            ),
            records.ListingClosed(feed=feed, serial=3, job=job),
        ):
            self.apply(record)
        return self.state.jobs[job]

    def hand_out(self):
        self.state.now += self.pause_seconds
        before = None
        while before != (before := self.tickets):
            ready_slaves = [ReadySlave(slave, ready=True) for slave in self.state.live.values()]
            for record in self.scheduler.plan(ready_slaves):
                self.apply(record)
                self.tickets += 1

    def finish(self, name, *, count=None, seconds=60.0, reason=""):
        """The slave reports tasks of its oldest ticket, if it has one."""
        slave = self.state.live[f"{name}.1"]
        for number, ticket in list(slave.tickets.items())[:1]:
            tasks = list(ranges.each(ticket.open))[:count]
            entry = Finished(
                ticket=number,
                tasks=ranges.of(tasks),
                at=NOWHERE,
                seconds=seconds * len(tasks),
                failures=[Failure(task, 1, reason) for task in tasks if reason],
            )
            for record in judge(slave, Report(number, finished=[entry]), 0):
                self.apply(record)
        self.hand_out()


def test_a_late_job_gets_an_equal_share_and_a_higher_priority_gets_all():
    model = Model(a=8)
    first = model.submit(1000)
    model.hand_out()
    second = model.submit(1000)
    running = Counter()
    for _ in range(100):
        model.finish("a", count=1)
        running[first.running, second.running] += 1
    assert running.most_common(1)[0][0] == (4, 4)
    urgent = model.submit(1000, priority=1)
    for _ in range(8):
        model.finish("a", count=1)
    assert urgent.running == 8


def test_a_big_task_is_not_starved_by_small_ones():
    model = Model(a=4)
    model.submit(1000)
    model.hand_out()
    big = model.submit(1, demand=Resources(cpus=4))
    for _ in range(4):
        model.finish("a", count=1)
    assert big.running == 1


def test_a_million_short_tasks_take_few_tickets():
    model = Model(a=4, b=4)
    job = model.submit(1_000_000)
    model.hand_out()
    for _ in range(300):
        model.finish("a", seconds=1e-4)
        model.finish("b", seconds=1e-4)
    assert job.succeeded and model.tickets < 300


def test_a_slave_on_which_all_fails_at_once_does_not_eat_the_queue():
    model = Model(sick=4, well=1)
    job = model.submit(1000)
    model.hand_out()
    for _ in range(200):
        model.finish("sick", seconds=0.01, reason="exit 1: No space left on device")
    assert job.tasks.counts[FAILED] <= 8
    assert "No space" in health.set_aside(model.state, job, model.state.live["sick.1"])


def test_a_job_that_fails_everywhere_runs_to_its_end():
    model = Model(a=2, b=2)
    job = model.submit(100)
    model.hand_out()
    for _ in range(100):
        model.finish("a", seconds=0.01, reason="exit 1")
        model.finish("b", seconds=0.01, reason="exit 1")
    assert job.tasks.counts[FAILED] == 100


def test_only_the_guilty_task_of_a_lost_ticket_fails():
    model, guilty, generation = Model(s0=1), 300, 0
    job, model.pause_seconds = model.submit(500), 0.1
    model.hand_out()
    for _ in range(2000):
        slave = model.state.live[f"s{generation}.1"]
        if any(ticket.open[0][0] == guilty for ticket in list(slave.tickets.values())[:1]):
            lost = records.SlaveGone(slave=slave.key, lost="silent", claimed=slave.last_ticket)
            model.apply(lost)
            generation += 1
            model.join(f"s{generation}", 1)
            model.hand_out()
        else:
            model.finish(slave.id, count=1, seconds=0.01)
    assert (list(job.failures), job.tasks.counts[DONE], generation) == ([guilty], 499, 8)


def test_a_slave_that_was_only_out_of_touch_does_not_count_against_its_task():
    model = Model(a=1)
    job, state = model.submit(1), model.state
    profile, model.pause_seconds = state.live["a.1"].profile, 30
    for incarnation in range(1, 20):
        model.hand_out()
        model.apply(records.SlaveGone(slave=f"a.{incarnation}", lost="silent", claimed=1))
        model.apply(records.SlaveJoined(slave=f"a.{incarnation + 1}", profile=profile))
        if incarnation == 8:
            assert not job.failures
    assert "took down" in job.failures[0].reason  # It may be what freezes them.


def test_a_machine_that_keeps_dying_does_not_fail_the_task_that_it_happens_to_hold():
    model = Model(shaky=1, steady=1)
    job = model.submit(2)
    model.hand_out()
    for incarnation in range(1, 5):
        model.apply(records.SlaveGone(slave=f"shaky.{incarnation}", lost="killed", claimed=1))
        model.join("shaky", 1, incarnation + 1)
        model.hand_out()
    model.finish("steady")
    model.finish("steady")
    assert job.succeeded


def test_a_task_that_was_lost_on_every_machine_still_runs_at_once():
    model = Model(a=1, b=1)
    job = model.submit(1)
    for name in "ab":
        model.apply(
            records.Allocated(slave=f"{name}.1", ticket=1, job=1, tasks=[(0, 1)], at_once=1)
        )
        model.apply(records.SlaveGone(slave=f"{name}.1", lost="killed", claimed=1))
        model.join(name, 1, 2)
    model.hand_out()
    assert (job.losses, job.running) == ({0: 2}, 1)
