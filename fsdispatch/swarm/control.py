"""Starting, listing and stopping a swarm. Each verb tells the user what it has done."""

import os
import re
import sys
from collections.abc import Callable
from enum import IntEnum
from math import ceil
from pathlib import Path
from typing import Any

from fsdispatch.client.signals import Signals
from fsdispatch.client.slave_flags import tell_to_quit
from fsdispatch.errors import FarmError
from fsdispatch.share import locate, slave_logs
from fsdispatch.share.codec import encode_text
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.liveness import SlaveProbes
from fsdispatch.share.replica import Replica
from fsdispatch.share.slaves import Incarnation
from fsdispatch.swarm.kinds import BATCH_SYSTEMS
from fsdispatch.swarm.launcher import Call, Launcher, Member
from fsdispatch.swarm.members import census, in_service
from fsdispatch.swarm.options import SwarmOptions
from fsdispatch.swarm.scaling import Limits, Scaler, in_brief, keep_scaling
from fsdispatch.swarm.slave_spec import SlaveSpec
from fsdispatch.swarm.ssh import Ssh, check_host, read_hosts
from fsdispatch.system.host import Host
from fsdispatch.views.text import DataStream, duration, plural, route_messages, say, table

AUTO_IDLE_SECONDS = 60.0
AUTO_INTERVAL_SECONDS = 15.0
SHORTEST_WALL_SECONDS = 10.0


class Outcome(IntEnum):
    """How a verb has gone. The numbers are its exit statuses."""

    DONE = 0
    PARTLY_DONE = 1
    FAILED = 2


def start(kind: str, options: SwarmOptions) -> int:
    if options.auto:
        return _scale(kind, options)
    limits = {"max": options.max, "interval": options.interval, "leave-free": options.leave_free}
    for name, value in limits.items():
        if value is not None:
            raise FarmError(f"--{name} goes with --auto. Add that, or drop it.")
    return add(kind, options, top_up=True)


def add(kind: str, options: SwarmOptions, *, top_up: bool = False) -> Outcome:
    if kind == Ssh.kind:
        return _start_over_ssh(options, top_up=top_up)
    if not (count := options.number):
        raise FarmError(f"Say how many slaves, as in `fsdispatch swarm {kind} start 10`.")
    farm, slave_spec = _prepare(options)
    system = BATCH_SYSTEMS[kind](slave_spec)
    if options.dry_run:
        return _preview(system.submissions(count))
    assert farm
    if top_up and (present := len(in_service(_members(farm, kind, system.members())))):
        say(f"The swarm has {plural(present, 'slave')} already, running or queued.")
        count -= present
    if count > 0:
        say(f"Submitted {plural(count, 'slave')}: {in_brief(system.submit(count))}.")
        say(f"Their logs go to {farm.path(slave_logs.LOGS)}.")
    return Outcome.DONE


def show(kind: str, options: SwarmOptions) -> Outcome:
    _, _, members, answered = _find_members(kind, options)
    rows = [_row(member) for member in members]
    if options.as_json:
        DataStream().write(encode_text(rows) + b"\n")
    elif rows:
        header = ["VIA" if kind == Ssh.kind else "JOB", "STATE", "SLAVE", "HOST", "SLOTS", "LEFT"]
        print("\n".join(table([[*header, "NOTE"], *map(_cells, rows)])))
    else:
        say("This swarm has no slaves.")
    return Outcome.DONE if answered else Outcome.PARTLY_DONE


def stop(kind: str, options: SwarmOptions) -> Outcome:
    farm, launcher, members, answered = _find_members(kind, options)
    if names := set(options.names):
        if unknown := names.difference(*map(_names, members)):
            raise FarmError(
                f"This swarm has no {min(unknown)}. `fsdispatch swarm {kind} list` shows it."
            )
        members = [member for member in members if names & _names(member)]
    asked = [] if options.now else [Incarnation.of(each.key) for each in members if each.key]
    cancelled = [each for each in members if options.now or not each.key]
    calls = launcher.cancellations(cancelled)
    if options.dry_run:
        for who in asked:
            print(f"fsdispatch quit {who.id}")
        return _preview(calls)
    failures = sum(not _succeeds(call) for call in calls)
    silent = tell_to_quit(farm, Host(), asked)
    if cancelled and not failures:
        say(f"Cancelled {in_brief([member.name for member in cancelled])}.")
    if asked:
        say(f"Told {plural(len(asked) - len(silent), 'slave')} to finish and leave.")
    if silent:
        say(f"No answer yet from {in_brief([who.id for who in silent])}. --now does not ask.")
    if not members:
        say("This swarm has no slaves.")
    return Outcome.PARTLY_DONE if failures or silent or not answered else Outcome.DONE


VERBS: dict[str, Callable[[str, SwarmOptions], int]] = {
    "start": start,
    "add": add,
    "list": show,
    "stop": stop,
}


def _prepare(options: SwarmOptions) -> tuple[FarmFolder | None, SlaveSpec]:
    """Return the farm and the slaves to start. A dry run creates no farm, so it may be None."""
    if options.time and options.time < SHORTEST_WALL_SECONDS:
        raise FarmError("--time leaves no room for a task. Give it a unit, as in 30m or 4h.")
    root = locate.locate(options.flags) or locate.DEFAULT_ROOTS[0]
    key_file, farm = options.key_file or os.environ.get(locate.KEY_VARIABLE), None
    if not options.dry_run:
        farm = locate.open_or_create(root, key_file, group=options.group)
        # The slaves are pointed at it, so they will not ask whose it is.
        locate.check_trust(farm, pointed_at=locate.is_named(options.flags))
        slave_logs.prepare_logs(farm)
    elif locate.is_farm(root):
        farm = locate.open_farm(root, key_file)
    idle = options.idle_timeout
    return farm, SlaveSpec(
        farm_id=farm.manifest.id if farm else "",
        # Links stay unresolved, since a link or an automounter's name is what others know.
        root=options.remote_flags or os.path.abspath(root),
        key_file=options.remote_key_file or (os.path.abspath(key_file) if key_file else None),
        python=options.python or sys.executable,
        setup=options.setup,
        slots=options.slots,
        memory_mb=ceil(options.memory) if options.memory else None,
        gpus=options.gpus,
        tags=tuple(tag.lower() for tag in options.tags),
        nice=options.nice,
        idle_seconds=AUTO_IDLE_SECONDS if idle is None and options.auto else idle,
        wall_seconds=options.time,
        when_idle=options.when_idle,
        queue=options.queue,
        parallel_environment=options.pe,
        site_options=options.site_options,
    )


def _hosts(options: SwarmOptions) -> dict[str, int | None]:
    hosts: dict[str, int | None] = dict.fromkeys(options.hosts)
    if options.hosts_file:
        text = Path(options.hosts_file).read_text("utf-8-sig", "replace")
        hosts |= read_hosts(text, options.hosts_file)
    if not hosts or any(host.isdigit() for host in hosts):
        raise FarmError("Name the machines, as in `fsdispatch swarm ssh start lab01 lab02`.")
    return {check_host(host): slots for host, slots in hosts.items()}


def _start_over_ssh(options: SwarmOptions, *, top_up: bool) -> Outcome:
    hosts = _hosts(options)
    farm, slave_spec = _prepare(options)
    ssh = Ssh(slave_spec, hosts)
    if options.dry_run:
        return _preview([ssh.submission(host) for host in hosts])
    assert farm
    members = in_service(_members(farm, ssh.kind, [])) if top_up else []
    taken = {member.name for member in members}.intersection(hosts)
    for host in sorted(taken):
        say(f"{host}: has a slave already.")
    failures = 0
    for host, error in ssh.start_on([host for host in hosts if host not in taken]):
        say(f"{host}: {error or 'started.'}")
        failures += error is not None
    if failures:
        say(
            f"{failures} of {plural(len(hosts), 'host')} failed. Each needs a login that asks "
            "nothing, the farm (--remote-flags) and fsdispatch (--python)."
        )
    return (
        Outcome.FAILED
        if failures == len(hosts)
        else Outcome.PARTLY_DONE
        if failures
        else Outcome.DONE
    )


def _scale(kind: str, options: SwarmOptions) -> int:
    hosts = _hosts(options) if kind == Ssh.kind else {}
    if options.number or not (most := options.max or len(hosts)):
        raise FarmError("--auto takes a limit, not a count. Write it like --auto --max 20.")
    if hosts and not options.slots:
        raise FarmError("--auto must know how many tasks a slave takes. Say so with -j.")
    farm, slave_spec = _prepare(options)
    system = None if hosts else BATCH_SYSTEMS[kind](slave_spec)
    if options.dry_run:
        calls = system.submissions(most) if system else map(Ssh(slave_spec).submission, hosts)
        return _preview(list(calls))
    assert farm
    limits = Limits(most, options.interval or AUTO_INTERVAL_SECONDS)
    probes = SlaveProbes(farm, Host())
    if system:
        system.submissions(1)  # What can never work is an error, not a reason to back off.
        system.members()
        if (reserve := options.leave_free) is not None:
            limits = limits._replace(spare_cpus=lambda: system.idle_cpus() - reserve)
    launcher = system or Ssh(
        slave_spec, hosts, lambda: {member.name for member in census(kind, [], probes.living)}
    )
    route_messages(say, verbose=True)
    signals, scaler = Signals(), Scaler(launcher, limits)
    say(f"Keeping up to {plural(most, 'slave')} at work on {farm.root}. Ctrl-C ends this.")

    signals.run(lambda: keep_scaling(farm, probes, scaler, limits.interval_seconds, signals))
    return 130


def _members(farm: FarmFolder, kind: str, listed: list[Member]) -> list[Member]:
    return census(kind, listed, SlaveProbes(farm, Host()).settle(Replica(farm).catch_up()).living)


def _find_members(
    kind: str, options: SwarmOptions
) -> tuple[FarmFolder, Launcher, list[Member], bool]:
    """Find the swarm's members. The last value says whether the scheduler has answered."""
    farm = locate.open_farm(options.flags, options.key_file)
    slave_spec = SlaveSpec(farm.manifest.id, site_options=options.site_options)
    launcher = Ssh(slave_spec) if kind == Ssh.kind else BATCH_SYSTEMS[kind](slave_spec)
    try:
        listed, answered = launcher.members(), True
    except FarmError as error:
        say(f"{error}\nGoing by heartbeats alone, which queued slaves do not have.")
        listed, answered = [], False
    return farm, launcher, _members(farm, kind, listed), answered


def _names(member: Member) -> set[str]:
    """Return what a member may be called: its own name, its slave's and its array job's."""
    array = re.sub(r"^(\d+)[._]\d+$", r"\1", member.name)
    return {member.name, member.key and Incarnation.of(member.key).id, array} - {""}


def _row(member: Member) -> dict[str, Any]:
    beat = member.beat
    return {
        "name": member.name,
        "state": member.state,
        "slave": beat and Incarnation.of(member.key).id,
        "host": beat and beat.profile.process.host,
        "slots": beat and beat.profile.capacity.cpus,
        "seconds_left": beat and beat.seconds_left,
        "note": member.note,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    left = row["seconds_left"]
    return [str(cell or "") for cell in (row | {"seconds_left": left and duration(left)}).values()]


def _succeeds(call: Call) -> bool:
    try:
        call.run()
    except FarmError as error:
        say(str(error))
        return False
    return True


def _preview(calls: list[Call]) -> Outcome:
    for call in calls:
        DataStream().write(os.fsencode(f"{call}\n"))
    return Outcome.DONE
