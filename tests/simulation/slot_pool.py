"""Plays a slave's slots. The words in a task's input say what it does."""

from functools import partial

from fsdispatch.core.messages import AttemptId, Detail, Effect, Emission
from fsdispatch.slot.protocol import Stop, Update
from simulation import users
from simulation.truth import Attempt
from simulation.world import Event, Process, this_process

EMISSIONS = 3
MISHAP_CHANCE = 0.01


class FakeSlotPool:
    def __init__(self, truth, slots, niceness):
        self.truth = truth
        self.slave = this_process()
        self.supervisor = Process(
            self.slave.machine, "supervisor"
        )  # It runs on if the slave is frozen.
        self.slave.on_death.append(self.dismiss)
        self.is_stopping = False
        self._runs = {}
        self._updates = []
        self._wake_reader = Event()

    def send(self, slot, message):
        if isinstance(message, Stop):
            self._runs[slot].stop(message.tasks)
        else:
            self._runs[slot] = run = ChunkRun(self, slot, message)
            self.supervisor.spawn(run.run)

    def tell(self, slot, update):
        self._updates.append((slot, update))
        self._wake_reader.set()

    def wait(self, seconds, *, listen=True):
        self._wake_reader.wait(seconds)
        self._wake_reader.clear()
        updates, self._updates = self._updates, []
        return updates

    def wake(self):
        self._wake_reader.set()

    def stop_tasks(self, by):
        self.is_stopping = True
        for run in self._runs.values():
            run.stop(set())

    def dismiss(self):
        self.supervisor.kill()

    close = dismiss


class ChunkRun:
    """One slot at one chunk."""

    def __init__(self, slot_pool, slot, chunk):
        self._slot_pool, self._slot, self._chunk = slot_pool, slot, chunk
        self._world = slot_pool.slave.world
        self._items = list(chunk.items)
        self._update = Update()
        self._stopped = set()
        self._ear = Event()

    def stop(self, tasks):
        self._stopped |= tasks
        self._ear.set()

    def run(self):
        rng, started = self._world.rng, []
        while self._items:
            attempt = Attempt(self._slot_pool.slave, self._chunk, self._items.pop(0))
            if rng.random() < MISHAP_CHANCE:
                self._update.refused.append((attempt.task, "no such program"))
                continue
            self._slot_pool.truth.begin(attempt)
            started.append(attempt)
            if rng.random() < MISHAP_CHANCE:
                for each in started:
                    each.lost_its_slot = True
                self._slot_pool.tell(self._slot, None)
                return
            self._perform(attempt)
            if self._update.stopped:
                self._update.unstarted += [item[0] for item in self._items]
                break
        self._update.idle = True
        self._slot_pool.tell(self._slot, self._update)

    def _perform(self, attempt):
        world, task = self._world, attempt.task
        words, began = attempt.words, world.now
        output_files = {"out": ""} if "large" in words else {}
        pause = world.rng.uniform(0.1, 1.5) if "long" in words else 0
        for step in range(EMISSIONS):
            text = f"{attempt.name} {task} {step}\n".encode()
            attempt.output["out"] += text
            if output_files:
                self._update.output.append((task, "out", text))
            if "emits" in words:
                self._update.emitted.append((task, Emission(str(step))))
            if pause:
                self._announce(task)
                self._ear.wait(pause)
                self._ear.clear()
                self._update.stopped = self._slot_pool.is_stopping
                if task in self._stopped or self._update.stopped:
                    return
        if self._chunk.setup.spec.has_promises:
            attempt.effect = self._call(attempt, words)
        failed = "fails" in words or ("flaky" in words and world.rng.random() < 0.5)
        attempt.succeeded = not failed
        if failed:
            attempt.output["err"] = f"{attempt.name} went wrong\n".encode()
        self._finish(attempt, output_files, world.now - began + 0.001)

    def _announce(self, task):
        """As a real slot does after a tick: give back the rest, and say what runs."""
        update, self._update = self._update, Update()
        update.unstarted, self._items = [item[0] for item in self._items], []
        update.running = task
        self._slot_pool.tell(self._slot, update)

    def _finish(self, attempt, output_files, seconds):
        update, task, effect = self._update, attempt.task, attempt.effect
        results = update.results
        results.tasks.append(task)
        results.seconds.append(seconds)
        results.stdout.append(b"" if output_files else attempt.output["out"])
        if not attempt.succeeded:
            results.details[task] = Detail(
                1, "exit 1", attempt.output["err"], output_files=output_files
            )
            if "flaky" in attempt.words and self._world.rng.random() < 0.5:
                results.details[task].outgrown_mb = self._world.rng.choice([100, 700, 1500])
        elif output_files:
            results.details[task] = Detail(output_files=output_files)
        if effect is None:
            return
        results.values.append(attempt.name.encode())
        if attempt.succeeded and effect != Effect(task):
            for link in effect.children:
                link.position = len(update.children)
                update.children.append(link.promise.encode())
            update.effects.append(effect)

    def _call(self, attempt, words):
        """A child's input is the name of its promise."""
        effect, stem = Effect(attempt.task), f"{attempt.name}/{attempt.task}/"
        prize, options = f"{stem}prize", self._chunk.setup.spec.options
        link = partial(users.link_with_needs, self._world.rng, options, 0)
        if "spawns" in words:
            parts = [
                f"{stem}left-long",
                f"{stem}right-{self._world.rng.choice(['flaky', 'emits'])}",
            ]
            effect.forward = f"{stem}join"
            effect.children = [*(link(part) for part in parts), link(effect.forward, parts)]
        elif "races" in words:
            effect.promises, effect.forward = [prize], prize
            for racer in (f"{stem}racer-{kind}" for kind in ("long", "long-flaky", "fails")):
                effect.children.append(link(racer, [], [prize]))
        elif "racer" in words:
            effect.delivers = [attempt.input.decode().rpartition("/")[0] + "/prize"]
        elif "takes" in words:
            self._announce(attempt.task)
            setup = self._chunk.setup
            owner = AttemptId(setup.job, attempt.task, setup.slave, self._chunk.ticket)
            if token := users.take_in_task(self._slot_pool.truth, owner):
                effect.puts.append((users.SPACE, users.worked_on(token)))
        return effect
