"""`--auto`: keeping a swarm as large as the work that could run now.

It only ever adds slaves, and withdraws those still queued. Running ones leave by their own idle
timeout, so no task is cut short.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from fsdispatch.client.connection import Interrupted, watch_farm
from fsdispatch.client.signals import Signals
from fsdispatch.core.messages import Role, SlaveBeat
from fsdispatch.core.state import State
from fsdispatch.errors import FarmError
from fsdispatch.share import liveness
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.liveness import SlaveProbes
from fsdispatch.share.slave_logs import LOGS
from fsdispatch.swarm.demand import beyond_reach, slaves_wanted
from fsdispatch.swarm.launcher import Launcher, Member, origin
from fsdispatch.swarm.members import in_service, with_heartbeats
from fsdispatch.system.host import Host

log = logging.getLogger("fsdispatch")

LONGEST_PAUSE_SECONDS = 900.0
ABSENCES_BELIEVED = 2  # One empty answer may be the scheduler's own hiccup.


class Limits(NamedTuple):
    most: int
    interval_seconds: float
    spare_cpus: Callable[[], int] | None = None  # It counts idle CPUs beyond --leave-free.


class Scaler:
    def __init__(self, launcher: Launcher, limits: Limits) -> None:
        self._launcher = launcher
        self._limits = limits
        self._awaited: dict[str, int] = {}  # This counts the absences of slaves yet to join.
        self._out_of_reach: set[int] = set()
        self._failures = 0
        self._paused_until = 0.0

    def step(
        self, state: State, beats: Mapping[str, SlaveBeat], now: float, *, has_master: bool
    ) -> None:
        self._tell_of_jobs_out_of_reach(state)
        try:
            members = with_heartbeats(self._launcher.kind, self._launcher.members(), beats)
            self._follow_up(state, members, now)
            slave_spec, most = self._launcher.slave_spec, self._limits.most
            wanted = slaves_wanted(state, beats, slave_spec, most) if has_master else 0
            self._resize(in_service(members), wanted, now, may_withdraw=has_master)
        except FarmError as error:
            self._back_off(str(error), now)

    def withdraw_queued(self) -> None:
        if self._awaited:
            self._withdraw(self._own_queued(self._launcher.members()))

    def _tell_of_jobs_out_of_reach(self, state: State) -> None:
        for job in beyond_reach(state, self._launcher.slave_spec):
            if job.number not in self._out_of_reach:
                self._out_of_reach.add(job.number)
                log.warning(
                    "Job %d gets no slaves: its tasks need more than -j, --memory, --gpus, --tag "
                    "or --time give one.",
                    job.number,
                )

    def _follow_up(self, state: State, members: list[Member], now: float) -> None:
        kind = self._launcher.kind
        by_name = {member.name: member for member in members}
        joined = {slave.profile.origin for slave in state.slaves.values()}
        failed = []
        for name in list(self._awaited):
            member = by_name.get(name)
            if (member and member.beat) or origin(kind, name) in joined:
                del self._awaited[name]
                self._failures = 0
                continue
            self._awaited[name] = 0 if member else self._awaited[name] + 1
            if self._awaited[name] >= ABSENCES_BELIEVED or (member and member.state == "error"):
                del self._awaited[name]
                failed.append(member or Member(name, "leaving"))
        if failed:
            where = failed[0].note or f"see {self._launcher.slave_spec.root}/{LOGS}"
            self._back_off(f"The slave of {failed[0].name} never joined the farm; {where}.", now)

    def _resize(
        self, members: list[Member], wanted: int, now: float, *, may_withdraw: bool
    ) -> None:
        unlisted = len(self._awaited.keys() - {member.name for member in members})
        coming = unlisted + sum(member.beat is None for member in members)
        if wanted < coming and may_withdraw:
            self._withdraw(self._own_queued(members)[wanted - coming :])
        count = min(wanted - coming, self._limits.most - len(members) - unlisted)
        if self._failures:  # Ask for one at a time, until one works.
            count = min(count, 0 if self._awaited or now < self._paused_until else 1)
        if count > 0 and self._limits.spare_cpus:
            queued = unlisted + sum(member.state == "queued" for member in members)
            slots = self._launcher.slave_spec.slots or 1
            count = min(count, self._limits.spare_cpus() // slots - queued)
        if count > 0 and (names := self._launcher.submit(count)):
            self._awaited.update(dict.fromkeys(names, 0))
            log.info("Asked for %d more: %s.", len(names), in_brief(names))

    def _own_queued(self, members: list[Member]) -> list[Member]:
        return [each for each in members if each.state == "queued" and each.name in self._awaited]

    def _withdraw(self, members: list[Member]) -> None:
        for call in self._launcher.cancellations(members):
            call.run()
        for member in members:
            del self._awaited[member.name]
        if members:
            log.info("Withdrew %s from the queue.", in_brief([each.name for each in members]))

    def _back_off(self, why: str, now: float) -> None:
        if now < self._paused_until:
            return
        self._failures += 1
        doubled = self._limits.interval_seconds * 2 ** min(self._failures, 30)
        pause = min(doubled, LONGEST_PAUSE_SECONDS)
        self._paused_until = now + pause
        log.warning("%s\nAsking for no slave for %g s.", why, pause)


def keep_scaling(
    farm: FarmFolder, probes: SlaveProbes, scaler: Scaler, interval: float, signals: Signals
) -> None:
    """Resize the swarm at each interval, until a signal comes."""
    host, next_step, hindrance = Host(), 0.0, ""

    def look(state: State) -> None:
        nonlocal next_step, hindrance
        before = hindrance
        try:
            (probes.look if next_step else probes.settle)(state)
            if host.now() >= next_step:
                master = liveness.live_master(farm, host)
                has_master = master is not None and master.role != Role.LEDGER_ONLY
                hindrance = "" if has_master else "No master is running, so no slave is asked for."
                scaler.step(state, probes.living, host.now(), has_master=has_master)
                next_step = host.now() + interval
        except OSError as error:
            hindrance = f"Cannot read the farm: {error.strerror}. Still trying."
        if hindrance and hindrance != before:
            log.warning("%s", hindrance)

    try:
        with suppress(Interrupted):
            watch_farm(farm, look, min(interval, 1.0), signals)
    finally:
        scaler.withdraw_queued()
        log.info("No more slaves will be added. Those that run leave once they are idle.")


def in_brief(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])
