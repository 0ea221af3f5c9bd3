"""The tasks that a slave holds, and which slot runs which. It does no I/O of its own."""

import os
from collections import Counter, deque
from collections.abc import Collection
from math import ceil
from typing import TypeVar

from fsdispatch.core import ranges
from fsdispatch.core.messages import Detail, Results, Returned, Running, Work
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spec import Resources
from fsdispatch.share.packs import JobFiles
from fsdispatch.slave.crew import Crew
from fsdispatch.slot.protocol import Chunk, Item, Setup, Stop, Update

T = TypeVar("T")
CHUNK_SECONDS = 0.02
MAX_CHUNK_TASKS = 4096
SLOT_DIED = "the process that ran it was killed"


class Assignment:
    """One ticket's work."""

    def __init__(self, number: int, work: Work, files: JobFiles, setup: Setup) -> None:
        self.number = number
        self.work = work
        self.files = files
        self.setup = setup
        self.items: dict[int, Item] = {}  # Those with no result yet.
        self.queue: deque[int] = deque()
        self.names: dict[int, str] = {}  # Of the tasks' files, if results go beside them.
        self.emitted_counts: dict[int, int] = {}
        self.withdrawn = False  # Start no more of its tasks.
        self.cautious = False  # A slot died under one of its chunks.

    def load(self, items: dict[int, Item]) -> None:
        self.items = items
        self.queue.extend(self.items)
        if self.work.spec.results == "beside":
            self.names = {task: os.fsdecode(item[1]) for task, item in items.items()}

    def failing(self, tasks: list[int], reason: str) -> Update:
        """In place of the update that no slot can give."""
        nothing = [b""] * len(tasks)
        values = nothing.copy() if self.work.spec.action == "call" else []
        details = {task: Detail(None, reason) for task in tasks}
        return Update(Results(tasks, [0.0] * len(tasks), nothing, values, details), idle=True)


class Post:
    """What one slot is doing.

    A filter's slot may hold results that are not yet proven. It then keeps its resources, and takes
    further chunks of that job only, until those results have been collected.
    """

    def __init__(self, assignment: Assignment, gpus: tuple[str, ...]) -> None:
        self.assignment = assignment
        self.gpus = gpus
        self.tasks: list[int] = []
        self.running = 0
        self.since = 0.0
        self.progress = ""
        self.held: dict[Assignment, list[int]] = {}
        self.is_waiting = False  # It holds results, and has no chunk.
        self.is_collecting = False


class Bench:
    def __init__(self, crew: Crew, capacity: Resources, gpus: tuple[str, ...]) -> None:
        self.assignments: dict[int, Assignment] = {}
        self.returned: list[Returned] = []
        self.may_hold = True  # Otherwise a filter's results are collected after every chunk.
        self._crew = crew
        self._free = capacity
        self._free_gpus = list(gpus)
        self._posts: dict[int, Post] = {}
        self._idle = list(reversed(range(capacity.cpus)))
        self._last_chunk: dict[int, tuple[str, tuple[str, ...]]] = {}  # Job and GPUs, by slot.
        self._latest: dict[int, Work] = {}  # By job.
        self._mean_seconds: dict[int, float] = {}
        # For --max-fails, by job: how many more tasks may fail, and how many have failed since
        # the last ticket came. The master may have written the next before it heard of those.
        self._fails_left: dict[int, int] = {}
        self._recent_failures: Counter[int] = Counter()

    @property
    def is_busy(self) -> bool:
        return bool(self._posts)

    @property
    def has_idle_core(self) -> bool:
        return self._free.cpus > 0 or any(post.is_waiting for post in self._posts.values())

    @property
    def hungry(self) -> list[int]:
        """The jobs whose filters would have to be started again if no more lines came."""
        waiting = (post for post in self._posts.values() if post.is_waiting)
        return sorted({post.assignment.work.job for post in waiting})

    @property
    def wants_work(self) -> bool:
        if self.has_idle_core:
            return True
        unfinished: dict[int, int] = {}
        for each in self.assignments.values():
            unfinished[each.work.job] = unfinished.get(each.work.job, 0) + len(each.items)
        return any(0 < count <= self._latest[job].refill_at for job, count in unfinished.items())

    def add(self, assignment: Assignment) -> None:
        self.assignments[assignment.number] = assignment
        work = self._latest[assignment.work.job] = assignment.work
        if work.fails_left:
            self._fails_left[work.job] = work.fails_left - self._recent_failures[work.job]
        else:
            self._fails_left.pop(work.job, None)
        self._recent_failures.clear()

    def running(self, now: float) -> list[Running]:
        return [
            Running(
                post.assignment.work.job,
                post.running,
                post.assignment.number,
                round(now - post.since, 1),
                post.progress,
            )
            for post in self._posts.values()
        ]

    def dispatch(self, now: float) -> None:
        for assignment in self.assignments.values():
            if self._fails_left.get(assignment.work.job, 1) <= 0:
                self.withdraw(assignment)  # If the job goes on after all, the master sends more.
            if not assignment.queue:
                continue
            job, demand = assignment.work.job, assignment.work.spec.terms.demand
            lanes = self._latest[job].lanes
            posts = {s: post for s, post in self._posts.items() if post.assignment.work.job == job}
            used = len(posts)
            while assignment.queue and used < lanes and self._free.fits(demand):
                slot = self._occupy(assignment)
                self._start(slot, assignment, self._take_chunk(assignment, lanes), now)
                used += 1
            for slot, post in posts.items():
                is_same = post.assignment.work.edition == assignment.work.edition
                if post.is_waiting and is_same and assignment.queue:
                    self._start(slot, assignment, self._take_chunk(assignment, lanes), now)

    def absorb(
        self, slot: int, update: Update | None, now: float
    ) -> tuple[Assignment, Update] | None:
        """Account for a slot's update, or its death. Returns what there is to store."""
        post = self._posts.get(slot)
        if post is None:
            return None
        assignment, items = post.assignment, post.assignment.items
        update = update or self._last_words(post)
        if update.waits is False and not update.idle:
            if post.is_waiting:
                self._end_chunk(slot, now, may_wait=False)
            return None
        results = update.results
        if update.held:
            post.held.setdefault(assignment, []).extend(update.held)
            self._note_pace(assignment, update.held.values())
        if results.tasks:
            for task in results.tasks:
                items.pop(task, None)
            self._note_pace(assignment, results.seconds)
            self._count_failures(assignment.work, results)
        for task, reason in update.refused:
            self._give_back(assignment, [task], unable=reason)
        if not post.is_collecting:
            assignment.queue.extendleft(t for t in reversed(update.unstarted) if t in items)
        elif update.unstarted:
            post.held.setdefault(assignment, [])[:0] = update.unstarted
        if assignment.withdrawn:
            self.withdraw(assignment)
        if update.idle:
            self._end_chunk(slot, now, may_wait=bool(update.waits))
        elif update.running is not None:
            accounted = {*results.tasks, *update.unstarted, *update.held}
            post.tasks = [task for task in post.tasks if task not in accounted]
            if update.progress or post.running != update.running:
                post.progress = update.progress
            post.running, post.since = update.running, now - update.running_seconds
        return assignment, update

    def stop(self, ticket: int, tasks: Ranges) -> None:
        """Kill tasks that the master has already taken back."""
        assignment = self.assignments.get(ticket)
        if assignment is None:
            return
        stopped = {task for task in ranges.each(tasks) if assignment.items.pop(task, None)}
        assignment.queue = deque(task for task in assignment.queue if task not in stopped)
        for slot, post in self._posts.items():
            if post.assignment is assignment and (mine := stopped.intersection(post.tasks)):
                self._crew.send(slot, Stop(mine))

    def withdraw(self, assignment: Assignment, unable: str = "") -> None:
        """Hand back the tasks that have not started, now and as slots give them up."""
        if not assignment.withdrawn:
            for slot, post in self._posts.items():
                if post.assignment is assignment and len(post.tasks) > 1:
                    self._crew.send(slot, Stop(set()))
        assignment.withdrawn = True
        tasks, assignment.queue = list(assignment.queue), deque()
        self._give_back(assignment, tasks, unable=unable)

    def abandon(self, now: float, *, wall_time: bool) -> None:
        """Hand back everything. The crew has been dismissed."""
        for slot, post in list(self._posts.items()):
            if wall_time and not (post.is_waiting or post.is_collecting):
                seconds = now - post.since
                self._give_back(post.assignment, [post.running], started=True, outlasted=seconds)
            for assignment, tasks in ((post.assignment, post.tasks), *post.held.items()):
                self._give_back(assignment, tasks, started=True)
            self._release(slot)
        for assignment in self.assignments.values():
            self.withdraw(assignment)

    def retire_finished(self) -> None:
        busy = [post.assignment for post in self._posts.values()]
        for number, assignment in list(self.assignments.items()):
            if not assignment.items and assignment not in busy:
                del self.assignments[number]

    def _take_chunk(self, assignment: Assignment, lanes: int) -> list[int]:
        queue, mean = assignment.queue, self._mean_seconds.get(assignment.work.job)
        size = 1
        if mean is not None and not assignment.cautious:
            fair = ceil(len(queue) / lanes)
            size = max(1, min(int(CHUNK_SECONDS / (mean + 1e-6)), fair, MAX_CHUNK_TASKS))
        return [queue.popleft() for _ in range(size)]

    def _occupy(self, assignment: Assignment) -> int:
        work = assignment.work
        # The slot that last ran this job has its program warm, on the GPUs that it had then.
        warm = (s for s in reversed(self._idle) if self._last_chunk.get(s, ("",))[0] == work.token)
        slot = next(warm, self._idle[-1])
        self._idle.remove(slot)
        familiar = self._last_chunk.get(slot, ("", ()))[1]
        self._free_gpus.sort(key=lambda gpu: gpu not in familiar)
        demand = work.spec.terms.demand
        gpus, self._free_gpus = (
            tuple(self._free_gpus[: demand.gpus]),
            self._free_gpus[demand.gpus :],
        )
        self._free = self._free.less(demand, 1)
        self._posts[slot] = Post(assignment, gpus)
        self._last_chunk[slot] = work.token, gpus
        return slot

    def _start(self, slot: int, assignment: Assignment, tasks: list[int], now: float) -> None:
        post, work = self._posts[slot], assignment.work
        post.assignment, post.tasks, post.is_waiting = assignment, tasks, False
        post.running, post.since, post.progress = tasks[0], now, ""
        chunk = Chunk(
            setup=assignment.setup,
            ticket=assignment.number,
            slot=slot + 1,
            items=[assignment.items[task] for task in tasks],
            earlier=_part(work.earlier, tasks),
            values=_part(work.values, tasks),
            gpus=post.gpus,
            load=work.load,
            holds=post.is_collecting or bool(post.held),
            collects=post.is_collecting,
        )
        self._crew.send(slot, chunk)

    def _end_chunk(self, slot: int, now: float, *, may_wait: bool) -> None:
        """Let a slot that holds results wait for more lines, or else collect those results."""
        post = self._posts[slot]
        if may_wait and post.held and self.may_hold and not post.is_collecting:
            post.tasks, post.is_waiting = [], True
            return
        while post.held:
            assignment, held = next(iter(post.held.items()))
            tasks = [task for task in held[:MAX_CHUNK_TASKS] if task in assignment.items]
            del held[:MAX_CHUNK_TASKS]
            if not held:
                del post.held[assignment]
            if tasks:
                post.is_collecting = True
                self._start(slot, assignment, tasks, now)
                return
        self._release(slot)

    def _release(self, slot: int) -> None:
        post = self._posts.pop(slot)
        self._free = self._free.less(post.assignment.work.spec.terms.demand, -1)
        self._free_gpus += post.gpus
        self._idle.append(slot)

    def _note_pace(self, assignment: Assignment, seconds: Collection[float]) -> None:
        work = assignment.work
        earlier = self._mean_seconds.get(work.job)
        mean = sum(seconds) / len(seconds)
        self._mean_seconds[work.job] = mean if earlier is None else (mean + earlier) / 2

    def _count_failures(self, work: Work, results: Results) -> None:
        if work.job not in self._fails_left:
            return
        failed = (task for task, detail in results.details.items() if detail.reason)
        # One that has had fewer attempts than --retries allows is sure to run again.
        if count := sum(work.earlier.get(task, 0) >= work.spec.terms.retries for task in failed):
            self._recent_failures[work.job] += count
            self._fails_left[work.job] -= count

    def _last_words(self, post: Post) -> Update:
        """A slot has died. Blame its task if it had only one, or else try them one at a time."""
        for assignment, held in post.held.items():
            assignment.queue.extendleft(t for t in reversed(held) if t in assignment.items)
            if assignment.withdrawn:
                self.withdraw(assignment)
        assignment, post.held, post.is_collecting = post.assignment, {}, False
        tasks = [task for task in post.tasks if task in assignment.items]
        if len(tasks) != 1:
            assignment.cautious = True
            return Update(unstarted=tasks, idle=True)
        return assignment.failing(tasks, SLOT_DIED)

    def _give_back(
        self,
        assignment: Assignment,
        tasks: list[int],
        *,
        started: bool = False,
        unable: str = "",
        outlasted: float = 0.0,
    ) -> None:
        held = sorted(task for task in tasks if assignment.items.pop(task, None))
        if held:
            returned = Returned(assignment.number, ranges.of(held), started, unable, outlasted)
            self.returned.append(returned)


def _part(by_task: dict[int, T], tasks: list[int]) -> dict[int, T]:
    return {task: by_task[task] for task in tasks if task in by_task} if by_task else {}
