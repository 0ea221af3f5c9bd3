"""Deciding whether a task is the cause of its slaves being lost.

Slaves are lost by chance, as when a cluster preempts them, and some are killed by a task that they
run. Two kinds of evidence tell these apart. A task that keeps being lost shares its slave with
ever fewer others, so that no other task can be the cause. And a loss whose tasks have all ended
since was chance, so such losses show how often chance alone loses a task on this farm. Before a
task fails it is held back for a while, to see whether slaves are lost without it too.
"""

from collections import deque
from math import exp, factorial
from typing import NamedTuple

from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.records import SlaveGone

ALONE_AFTER = 5
FAIL_AFTER = 8  # A task fails after this many losses, unless chance explains them.
ALWAYS_FAIL_AFTER = 50
TOO_UNLIKELY = 1e-5
MAX_HOLD_SECONDS = 30.0
LOSSES_KEPT = 1000
HALF_A_HEARTBEAT_SECONDS = 0.5  # On average, a task ran this much longer than was last heard.


def most_company(losses: int, slots: int) -> int | None:
    """How many tasks a slave may hold while one of them has been lost this often."""
    if losses <= 1:
        return None
    return 1 if losses >= ALONE_AFTER else max(1, slots >> (losses - 1))


class Loss(NamedTuple):
    """One slave that was lost. If it held no task, it counts as one task that ran all its life."""

    tasks: list[tuple[JobState, Ranges]]
    running: int  # This many of the tasks were running.
    seconds: float  # They had run for this long, all together.
    heard_seconds: dict[tuple[int, int], float]  # Each had run this long, by job and task.
    worked_seconds: float  # The farm had this total at the time.

    def held(self, job: JobState, task: int) -> bool:
        return any(of is job and ranges.contains(tasks, task) for of, tasks in self.tasks)

    @property
    def was_chance(self) -> bool:
        runs = (
            run for job, tasks in self.tasks for span in tasks for run in job.result_runs(*span)
        )
        return all(result for _, _, result in runs)


class Losses:
    """The latest losses of a farm's slaves."""

    def __init__(self) -> None:
        self.worked_seconds = 0.0  # It sums all the attempts that have given a result.
        self.latest: deque[Loss] = deque(maxlen=LOSSES_KEPT)

    def add(self, record: SlaveGone, tasks: list[tuple[JobState, Ranges]], running: int) -> Loss:
        heard = {(each.job, each.task): each.seconds for each in record.running}
        seconds = sum(heard.values()) if tasks else record.lived_seconds
        running = running if tasks else 1
        seconds += running * HALF_A_HEARTBEAT_SECONDS
        self.latest.append(Loss(tasks, running, seconds, heard, self.worked_seconds))
        return self.latest[-1]

    def point_at(self, job: JobState, task: int) -> bool:
        """Whether chance cannot explain the losses of a task that has at least FAIL_AFTER."""
        count, own = job.losses[task], self._of(job, task)
        if count >= ALWAYS_FAIL_AFTER or not own:
            return count >= ALWAYS_FAIL_AFTER
        # Chance may have been rare for most of the job, and frequent only of late.
        rate = max(map(self._chance_rate, (job.worked_seconds_before, own[0].worked_seconds)))
        return _poisson_tail(count, rate * self.seconds_at_risk(job, task)) < TOO_UNLIKELY

    def seconds_at_risk(self, job: JobState, task: int) -> float:
        """How long the task ran on the slaves that were lost, all together."""
        heard = (loss.heard_seconds.get((job.number, task), 0.0) for loss in self._of(job, task))
        return sum(heard) + job.losses[task] * HALF_A_HEARTBEAT_SECONDS

    def _of(self, job: JobState, task: int) -> list[Loss]:
        return [loss for loss in self.latest if loss.held(job, task)][-job.losses[task] :]

    def _chance_rate(self, since: float) -> float:
        """Losses by chance for each second that a task runs, since `worked_seconds` was that."""
        chance = [each for each in self.latest if each.worked_seconds >= since and each.was_chance]
        if not chance:
            return 0.0
        seconds = self.worked_seconds - since + sum(loss.seconds for loss in chance)
        return sum(loss.running for loss in chance) / seconds


def _poisson_tail(count: int, expected: float) -> float:
    """The probability of at least `count` events."""
    return 1 - sum(exp(-expected) * expected**n / factorial(n) for n in range(count))
