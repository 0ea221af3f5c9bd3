"""One run: users at work in a storm of faults, then calm until all their work has ended."""

import errno
from functools import partial
from typing import NamedTuple

from fsdispatch.core import health
from fsdispatch.core.messages import Role
from fsdispatch.core.spec import Resources
from fsdispatch.errors import FarmError
from fsdispatch.master.election import MasterSettings
from fsdispatch.master.thread import MasterThread
from fsdispatch.share import feeds
from fsdispatch.share.disk import FULL
from fsdispatch.share.farm import MANIFEST
from fsdispatch.share.ledger import list_terms
from fsdispatch.share.replica import Replica
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.slave.thread import SlaveThread
from simulation import users
from simulation.audit import BesideWatch, audit, read_the_one_ledger
from simulation.share import KINDS, Mount, Share
from simulation.truth import Truth, require
from simulation.wiring import wired
from simulation.world import Machine, Process, Violation, World

STORM_SECONDS = 16.0
CALM_SECONDS = 300.0
LEASE_SECONDS = 6.0
SLAVE_IDS = ("a", "b", None)
LARGE_SLAVE = "large"
MACHINE_FAULTS = ("power cut", "cut link", "unmount")
# Most calls are polls, so most traps wait for a change to a file in one of these places.
PLACES = {
    "master": ("", "/ledger/", "/ledger/", "/tickets/", "/tasks/", "/tasks/", ".txt"),
    "slave": ("", "/tickets/", ".pack", "report", ".txt", ".out"),
    "client": ("", "/"),
}


class Mix(NamedTuple):
    """What a run chooses from."""

    faults: tuple = (
        *("kill", "kill", "freeze", "freeze", "stop", "twin"),
        *MACHINE_FAULTS,
        *("server restart", "server power cut", "full disk"),
    )
    victims: tuple = ("master", "master", "slave", "slave", "client")
    sources: tuple = ("folder", "folder", "list", "array", "python", "graph", "graph")
    options: tuple = users.OPTIONS


EVERYTHING = Mix()


class Scenario:
    def __init__(self, seed, mix=EVERYTHING):
        self.mix = mix
        self.world = world = World(seed)
        self.rng = rng = world.rng
        world.lateness = rng.choice([0.05, 0.3, 0.5, 0.5, 0.7, 0.7])
        self.share = share = Share(world, rng.choice(KINDS))
        share.locks = rng.choice(["work", "do nothing", "go stale"])
        self.truth = Truth(key=b"sixteen bytes of key" if rng.random() < 0.1 else None)
        self.machines = [Machine(world, f"m{number}") for number in range(4)]
        for machine in self.machines:
            Mount(share, machine, local=machine is self.machines[0] and rng.random() < 0.25)
        self.farm = self.truth.farm_for(Mount(share, Machine(world, "observer"), local=True))
        self.replica = Replica(self.farm)
        self.beside = BesideWatch(share, self.truth)
        self._slaves = dict.fromkeys(rng.sample(SLAVE_IDS, rng.randint(1, 3)))
        self._create_farm()
        share.lag = rng.choice([0.02, 0.1, 0.3])
        share.noise = rng.choice([0, 0, 0.005, 0.03])
        world.note(f"{share.kind}, where locks {share.locks}; noise {share.noise}")

    def run(self):
        with wired(self.truth):
            self.world.run(self._direct)
        audit(self)
        return self

    def _create_farm(self):
        farm = self.farm
        farm.disk.make_folder(farm.root)
        farm.disk.make_folder(farm.root.replace("flags", users.TASK_FOLDER))
        farm.disk.put(farm.path(MANIFEST), b"{}", "new", None, sync=True)
        farm.restore_folders()

    def _direct(self):
        world, rng = self.world, self.rng
        events = [(float(second), self._supervise) for second in range(int(STORM_SECONDS) + 1)]
        events += [(rng.uniform(0, STORM_SECONDS), self._strike) for _ in range(rng.randint(0, 12))]
        events += [
            (rng.uniform(0, STORM_SECONDS), self._stand_in) for _ in range(rng.randint(0, 2))
        ]
        for when, event in sorted([*events, *self._plan_acts()], key=lambda each: each[0]):
            world.sleep(max(0.0, when - world.now))
            event()
        world.note("the faults stop")
        self.share.noise = 0
        for process in world.processes.values():
            process.traps.clear()
        while unfinished := self._what_is_unfinished():
            if world.now > CALM_SECONDS:
                read_the_one_ledger(self)  # A client that was misled waits for ever.
                raise Violation(f"all work ends: {unfinished}")
            self._start_what_tasks_lack()
            self._supervise()
            world.sleep(1)

    def _start_what_tasks_lack(self):
        """A slave that can run any task comes last, so no other task may have waited for it."""
        state = self.replica.state
        stuck = [job for job in state.active.values() if not state.has_ended(job)]
        if any("no slave has" in health.lack_of_slaves(state, job) for job in stuck):
            self._slaves.setdefault(LARGE_SLAVE)

    def _what_is_unfinished(self):
        state = self.replica.catch_up()
        for job in state.jobs.values():
            if job.paused == "paused" and not self._running("operator"):
                self._start_client(partial(users.resume, job.number), "operator")
        if not state.term or state.term.term != list_terms(self.farm)[-1]:
            return "no master has begun its term"
        for feed, serial in self.truth.acknowledged.items():
            known = state.feeds.get(feed)
            if not (known and known.serial >= serial):
                return f"nothing acknowledged is lost, but feed {feed} is not answered in full"
        if clients := self._running("client"):
            return clients[0].name
        for job in state.jobs.values():
            if not state.has_ended(job):
                return f"job {job.number}, with the counts {job.tasks.counts}"
        unread = set(feeds.announcements(self.farm).values()) - state.feeds.keys()
        if unread or any(not feed.closed for feed in state.feeds.values()):
            return "a feed stays open"
        loops = [each.service.loop for each in self._running("slave") if each.service]
        ids = [loop.who.id for loop in loops if loop and not loop.has_left]
        if len(set(ids)) < len(ids):
            return f"one incarnation per id, but these serve: {ids}"
        masters = [each.service for each in self._running("master") + self._running("stand-in")]
        if sum(bool(each and each.loop) for each in masters) > 1:
            return "one master decides, but two serve"
        if any(each and each.unconfirmed_tasks for each in masters):
            return "a deposed master has files to write again"
        return ""

    # ---- Processes

    def _running(self, role):
        return [each for each in self.world.processes.values() if each.alive and each.role == role]

    def _supervise(self):
        """Start again what has ended, as a person or an init system would."""
        if not self._running("master") and self.rng.random() < 0.7:
            self._start_master()
        for slave_id, process in self._slaves.items():
            if not (process and process.alive) and self.rng.random() < 0.5:
                self._slaves[slave_id] = self._start_slave(slave_id)

    def _start(self, role, main):
        process = Process(self.rng.choice(self.machines), role)
        mount = process.machine.mount
        if self.world.now < max(mount.cut_until, mount.unmounted_until):
            process.fall_sick()
        self.world.note(f"{process.name} starts")

        def run():
            main(process)
            process.exit()

        process.spawn(run)
        return process

    def _serve(self, make_service, settings, process):
        farm = self.truth.farm_for(process.machine.mount, process)
        process.service = service = make_service(farm, settings)
        try:
            service.serve()
        except FarmError as refusal:
            self.world.note(f"{process.name} exits: {refusal}")
        except OSError as error:
            is_attended = process.role == "stand-in" or not getattr(settings, "standby", True)
            is_refused = error.errno in FULL and is_attended
            require(is_refused, "no repair by hand", process.name, "died of", repr(error))

    def _start_master(self):
        settings = MasterSettings(Role.DEDICATED, LEASE_SECONDS, standby=self.rng.random() < 0.5)
        self._start("master", partial(self._serve, MasterThread, settings))

    def _stand_in(self):
        """The master that a command starts for as long as it runs, in case there is no other."""
        settings = MasterSettings(
            self.rng.choice([Role.LEDGER_ONLY, Role.EMBEDDED]), LEASE_SECONDS, standby=True
        )
        process = self._start("stand-in", partial(self._serve, MasterThread, settings))

        def stop_later():
            process.sleep(self.rng.uniform(0.5, 5))
            process.service.stop()

        process.spawn(stop_later)

    def _start_slave(self, slave_id):
        settings = SlaveSettings(slave_id, Resources(self.rng.randint(2, 4), 1000))
        if slave_id == LARGE_SLAVE or self.rng.random() < 0.2:
            settings = SlaveSettings(slave_id, Resources(4, 2000, 1), ("0",), (users.TAG,))
        return self._start("slave", partial(self._serve, SlaveThread, settings))

    def _start_client(self, act, role="client"):
        self._start(role, lambda _: users.perform(self.truth, act))

    def _plan_acts(self):
        rng, truth, acts = self.rng, self.truth, []
        for source in dict.fromkeys(rng.choices(self.mix.sources, k=2)):
            options = rng.choice(self.mix.options)
            if source in ("python", "graph"):
                act = partial(users.make_calls, truth, rng, source, options)
                acts.append((rng.uniform(0, 4), act))
                continue
            command = users.Command(truth, rng, source, options)
            acts.append((rng.uniform(0, 4), command.type))
            for _ in range(rng.choice([0, 1, 1, 2])):
                acts.append((rng.uniform(2, STORM_SECONDS), command.edit_and_type))
        for _ in range(rng.randint(0, 3)):
            acts.append((rng.uniform(2, STORM_SECONDS), partial(users.control, rng)))
        return [(when, partial(self._start_client, act)) for when, act in acts]

    # ---- Faults

    def _strike(self):
        """Choose a fault, and set it off just before or after one of a process's next calls."""
        rng = self.rng
        victims = self._running(rng.choice(self.mix.victims))
        if not victims:
            return
        victim, calls = rng.choice(victims), rng.randrange(8)
        kind, place = rng.choice(self.mix.faults), rng.choice(PLACES[victim.role])
        if kind in MACHINE_FAULTS and victim.machine.mount.local:
            return
        deadline = self.world.now + 3

        def trap(path, changes):
            nonlocal calls
            calls -= not place or (changes and place in path) or self.world.now > deadline
            if calls >= 0:
                return False
            self._inflict(kind, victim, path)
            return True

        victim.traps.append(trap)

    def _inflict(self, kind, victim, path):
        world, rng, machine = self.world, self.rng, victim.machine
        seconds = rng.choice([0.5, 2, 5, 9, 14]) * rng.uniform(0.8, 1.2)
        world.counts["faults"] += 1
        world.counts[f"fault: {kind}"] += 1
        world.note(f"FAULT {kind} ({seconds:.1f} s): {victim.name}, at {path}")
        if kind in MACHINE_FAULTS:
            for process in machine.processes:
                process.fall_sick()
        match kind, victim.role:
            case "kill", _:
                victim.kill()
            case "freeze", _:
                victim.freeze(seconds)
                if victim.role == "master" and rng.random() < 0.7:
                    self._start_master()
            case "stop", "master":
                victim.service.stop(dismiss_slaves=rng.random() < 0.5)
            case "stop", "slave":
                victim.service.stop(at_once=rng.random() < 0.5)
            case "twin", "slave":
                if rng.random() < 0.5:
                    victim.freeze(seconds)
                self._start_slave(victim.service.loop.who.id if victim.service.loop else "a")
            case "twin", "master":
                self._start_master()
            case "stop" | "twin", "client":
                victim.kill()
            case "power cut", _:
                machine.lose_power()
            case "cut link", _:
                machine.mount.cut(seconds, fails_fast=self._fails_fast())
                if victim.role == "master" and rng.random() < 0.7:
                    self._start_master()
            case "unmount", _:
                machine.mount.unmounted_until = world.now + seconds
            case "server restart", _:
                self._restart_server(seconds)
            case "server power cut", _:
                for local in (each for each in self.machines if each.mount.local):
                    local.lose_power()
                self.share.lose_unsynced_writes()
                self._restart_server(seconds)
            case "full disk", _:
                self.share.full_until = world.now + seconds
                self.share.full_error = rng.choice([errno.ENOSPC, errno.EDQUOT])

    def _fails_fast(self):
        return self.share.kind == "smb" and self.rng.random() < 0.5

    def _restart_server(self, seconds):
        remote = [machine for machine in self.machines if not machine.mount.local]
        for machine in remote:
            # After a long outage, some machines take as long again to come back.
            lag = self.rng.choice([0, 0, 0.9 * seconds]) if seconds > 4 else 0
            machine.mount.cut(seconds + lag, fails_fast=self._fails_fast())
            for process in machine.processes:
                if len(remote) < len(self.machines):  # To the server itself, it is cut off.
                    process.fall_sick()
                elif lag:
                    process.straggled_at = min(process.straggled_at, self.world.now)
