"""Machines, processes and threads on one seeded clock.

A thread is a greenlet, so it can be paused, frozen or killed inside any file operation. One that
is killed is simply never resumed: as after `kill -9`, none of its `finally` blocks runs.
"""

from collections import Counter
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random

from greenlet import getcurrent, greenlet

from fsdispatch.system.host import Host
from fsdispatch.system.process_id import ProcessId


class Violation(AssertionError):
    """A guarantee was broken. The message starts with its name."""


class World:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.now = 0.0
        self.lateness = 0.0  # A thread may oversleep by this much.
        self.counts = Counter()
        self.trace = []
        self.processes = {}
        self.threads = []
        self.hub = getcurrent()
        self._queue = []
        self._order = count()

    def note(self, text):
        self.trace.append((self.now, text))

    def schedule(self, thread, when):
        thread.due = when
        heappush(self._queue, (when, next(self._order), thread))

    def sleep(self, seconds):
        self.schedule(getcurrent(), self.now + seconds)
        self.hub.switch()

    def late(self, seconds):
        return max(seconds, 0.001 + self.lateness * self.rng.random())

    def run(self, main):
        """Until `main` returns. An exception in any thread ends the run."""
        first = Process(Machine(self, "outside"), "director").spawn(main)
        try:
            while not first.dead:
                when, _, thread = heappop(self._queue)
                process = thread.process
                if when != thread.due or not process.alive:
                    continue
                if process.frozen_until > when:
                    self.schedule(thread, process.frozen_until)
                    continue
                self.now, thread.due = when, inf
                thread.switch()
        finally:
            for process in self.processes.values():
                process.alive = False
            for thread in self.threads:
                thread.throw()


class Thread(greenlet):
    due = inf
    sees_no_mount = False

    def __init__(self, process, call):
        super().__init__(call, process.world.hub)
        self.process = process


class Machine:
    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.boots = 0
        self.mount = None
        self.uptime = world.rng.uniform(1, 1e6)
        self.rate = world.rng.uniform(0.97, 1.03)
        self.epoch = 1.8e9 + world.rng.choice([0, 0, 5, -600, 86_400])

    @property
    def processes(self):
        return [p for p in self.world.processes.values() if p.machine is self and p.alive]

    def true_time(self, wall_time):
        return (wall_time - self.epoch) / self.rate

    def lose_power(self):
        self.boots += 1
        self.mount.forget_everything()
        for process in self.processes:
            process.kill()


class Process(Host):
    def __init__(self, machine, role):
        self.world = world = machine.world
        self.machine = machine
        self.role = role
        self.process = ProcessId(machine.name, f"boot{machine.boots}", len(world.processes), "0")
        self.name = f"{role} {self.process.pid} on {machine.name}"
        self.alive = True
        self.was_killed = role == "kernel"  # It acts for a process that was.
        self.frozen_until = 0.0
        self.sick_since = inf  # When a fault first struck it or its machine alone.
        self.straggled_at = inf  # When an outage began that it was slow to come back from.
        self.stalled_at = None  # A file that another machine's sickness made it wait for.
        self.traps = []  # Each is called around every file operation, until it returns True.
        self.main_thread = None
        self.service = None
        self.on_death = []
        self._random = world.rng
        world.processes[self.process] = self

    def spawn(self, call):
        thread = Thread(self, call)
        self.main_thread = thread if self.main_thread is None else self.main_thread
        self.world.threads.append(thread)
        self.world.schedule(thread, self.world.now)
        return thread

    def spring_traps(self, path, changes):
        sprung = next((trap for trap in self.traps if trap(path, changes)), None)
        if sprung:
            self.traps.remove(sprung)
        return sprung

    def fall_sick(self):
        self.sick_since = min(self.sick_since, self.world.now)

    def freeze(self, seconds):
        self.fall_sick()
        self.frozen_until = max(self.frozen_until, self.world.now + seconds)

    def kill(self):
        self.was_killed = self.was_killed or self.alive
        self.exit()

    def exit(self):
        if self.alive:
            self.fall_sick()
            self.alive = False
            for call in self.on_death:
                call()

    def now(self):
        return self.machine.uptime + self.world.now * self.machine.rate

    def wall_time(self):
        return self.machine.epoch + self.world.now * self.machine.rate

    def sleep(self, seconds):
        Event().wait(seconds)

    def new_token(self):
        return f"{int(self.wall_time() * 1000):011x}{self._random.getrandbits(36):09x}"

    def is_local(self, process):
        return process[:2] == self.process[:2]

    def is_proven_dead(self, process):
        return self.is_local(process) and not self.world.processes[process].alive


def this_process():
    return getcurrent().process


class Event:
    """Stands in for threading.Event, with one waiter."""

    def __init__(self):
        self._world = this_process().world
        self._is_set = False
        self._waiter = None

    def is_set(self):
        return self._is_set

    def clear(self):
        self._is_set = False

    def set(self):
        self._is_set = True
        if waiter := self._waiter:
            self._waiter = None
            self._world.schedule(waiter, min(waiter.due, self._world.now + self._world.late(0)))

    def wait(self, seconds):
        thread, world = getcurrent(), self._world
        self._waiter = None if self._is_set else thread
        world.sleep(world.late(0 if self._is_set else seconds))
        self._waiter, thread.sees_no_mount = None, False
        return self._is_set
