"""Replays the ledger, and checks each record against what really happened."""

from collections import Counter

from invariants import apply_and_check

from fsdispatch.core import ranges, records
from fsdispatch.core.state import State
from fsdispatch.core.tasks import DONE, HELD, REFUSED, WAITING
from simulation.truth import require


class History:
    def __init__(self, scenario, store):
        self.state = State()
        self.requested_runs = Counter()  # How often a user has asked for each task once more.
        self.allocations = set()
        self.damaged_jobs = set()  # A power cut took inputs that were listed but not acknowledged.
        self._scenario = scenario
        self._attempts = scenario.truth.attempts
        self._store = store
        self._held = set()
        self._states = {}
        self._term_began = 0.0

    def add(self, record):
        job = self.state.jobs.get(getattr(record, "job", 0))
        match record:
            case records.Allocated() if job:
                self._check_allocation(job, record)
            case records.Completed():
                self._check_acceptance(job, record)
            case records.TasksListed() if self._is_lost(record.at):
                acknowledged = self._scenario.truth.acknowledged.get(record.feed, 0)
                require(acknowledged < record.serial, "nothing acknowledged is lost", record)
                self.damaged_jobs.add(job)
            case records.TasksListed():
                self._check_reruns(job, record)
            case records.SlaveGone() if record.lost:
                self._check_loss(record)
            case records.Noted():
                require(record.kind != "damage", "nothing acknowledged is lost", record.text)
        faults = apply_and_check(self.state, record)
        require(not faults, "the invariants hold", *faults)
        if isinstance(record, records.TermBegan):
            self._term_began = self._true_time(record)
        for each in [job] if job else self.state.jobs.values():
            self._check_revivals(each, record)
        self._check_releases(record)

    def _is_lost(self, at):
        try:
            self._store.batch(at)
        except OSError:
            return True
        return False

    def _true_time(self, record):
        master = next(m for m in self._scenario.machines if m.name == self.state.term.host)
        return master.true_time(record.time)

    def _check_allocation(self, job, record):
        allowed = (WAITING, REFUSED, HELD) if job.spec.options.speculate else (WAITING, REFUSED)
        for task in ranges.each(record.tasks):
            require(job.tasks[task] in allowed, "no needless rerun", record)
            self.allocations.add((job.token, task, record.slave, record.ticket))

    def _check_acceptance(self, job, record):
        failed = [each.task for each in (*record.failed, *record.retried)]
        for task in (*ranges.each(record.done), *failed):
            key = job.token, task, record.slave, record.ticket
            require(key in self._held, "one accepted attempt", "void attempt in", record)
            attempt = self._attempts.get(key)
            if not attempt and task in failed and self._is_lost(job.batch_of(task).at):
                continue
            require(attempt, "one accepted attempt", key, "never ran")
            if task in failed:
                excused = attempt.succeeded is False or attempt.lost_its_slot
                require(excused, "a result is its attempt's", key, "did not fail:", record)
            else:
                require(attempt.succeeded, "a result is its attempt's", key, "did not succeed")

    def _check_reruns(self, job, record):
        version = self._store.batch(record.at).version
        for task in ranges.each(record.rerun):
            changed = self._store.batch(job.batch_of(task).at).version != version
            spoiled = self._scenario.beside.had_late_writes(job, self._store.input_of(job, task))
            require(changed or job.spec.again or spoiled, "no needless rerun", task, "in", record)

    def _check_loss(self, record):
        world = self._scenario.world
        slave = world.processes[self.state.slaves[record.slave].profile.process]
        is_fair = slave.sick_since <= self._true_time(record) + 0.01
        # Only one who was there for an outage gives others time to come back from it.
        is_by_a_newcomer = record.lost == "it was started again"
        watched = self._true_time(record) if is_by_a_newcomer else self._term_began
        is_fair = is_fair or slave.straggled_at < watched
        require(is_fair, "no healthy slave is lost", slave.name, record)

    def _check_revivals(self, job, record):
        """A task that has ended changes only when a user asks for it again."""
        now = [job.tasks[task] for task in range(len(job.tasks))]
        before, self._states[job.number] = self._states.get(job.number, []), now
        for task, (old, new) in enumerate(zip(before, now, strict=False)):
            if old != new and (old >= DONE or (old == HELD and _is_a_new_request(record))):
                require(
                    _is_a_new_request(record), "one accepted attempt", task, "undone by", record
                )
                self.requested_runs[job.token, task] += 1

    def _check_releases(self, record):
        """An attempt that has started is given up only for a reason."""
        held = {
            (ticket.booking.job.token, task, slave.key, number)
            for slave in self.state.live.values()
            for number, ticket in slave.tickets.items()
            for task in ranges.each(ticket.open)
        }
        released, self._held = sorted(self._held - held), held
        for attempt in filter(None, map(self._attempts.get, released)):
            match record:
                case records.SlaveGone():
                    excused = bool(record.lost)
                case records.HandedBack():
                    excused = record.started
                case _:
                    excused = True
            require(excused or attempt.lost_its_slot, "no needless rerun", attempt.key, record)


def _is_a_new_request(record):
    if isinstance(record, records.Controlled):
        return record.control.verb == "retry"
    return isinstance(record, records.TasksListed | records.ListingClosed)
