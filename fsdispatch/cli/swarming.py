"""`swarm`."""

import logging
import os
import re
import sys
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any

from fsdispatch.cli import BAD_USAGE, SOME_FAILED
from fsdispatch.cli.supervision import Signals, route_messages
from fsdispatch.client.slave_flags import tell_to_quit
from fsdispatch.errors import FarmError
from fsdispatch.share import liveness, locate, slave_logs
from fsdispatch.share.codec import encode_text
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.liveness import SlaveProbes
from fsdispatch.share.replica import Replica
from fsdispatch.share.slaves import Incarnation
from fsdispatch.swarm.kinds import BATCH_SYSTEMS
from fsdispatch.swarm.launcher import Call, Launcher, Member
from fsdispatch.swarm.members import census, in_service
from fsdispatch.swarm.scaling import Limits, Scaler, in_brief
from fsdispatch.swarm.slave_spec import SlaveSpec
from fsdispatch.swarm.ssh import Ssh, check_host, read_hosts
from fsdispatch.system.host import Host
from fsdispatch.views.text import DataStream, duration, plural, say, table

AUTO_IDLE_SECONDS = 60.0
AUTO_INTERVAL_SECONDS = 15.0
SHORTEST_WALL_SECONDS = 10.0

Given = dict[str, Any]


def start(kind: str, given: Given) -> int:
    if given["auto"]:
        return _scale(kind, given)
    for name in ("max", "interval", "leave_free"):
        if given.get(name) is not None:
            raise FarmError(f"--{name.replace('_', '-')} goes with --auto. Add that, or drop it.")
    return add(kind, given, top_up=True)


def add(kind: str, given: Given, *, top_up: bool = False) -> int:
    if kind == Ssh.kind:
        return _start_over_ssh(given, top_up=top_up)
    if not (count := given["count"]):
        raise FarmError(f"Say how many slaves, as in `fsdispatch swarm {kind} start 10`.")
    farm, slave_spec = _prepare(given)
    system = BATCH_SYSTEMS[kind](slave_spec)
    if given["dry_run"]:
        return _preview(system.submissions(count))
    assert farm
    if top_up and (present := len(in_service(_members(farm, kind, system.members())))):
        say(f"The swarm has {plural(present, 'slave')} already, running or queued.")
        count -= present
    if count > 0:
        say(f"Submitted {plural(count, 'slave')}: {in_brief(system.submit(count))}.")
        say(f"Their logs go to {farm.path(slave_logs.LOGS)}.")
    return 0


def show(kind: str, given: Given) -> int:
    _, _, members, answered = _survey(kind, given)
    rows = [_row(member) for member in members]
    if given["as_json"]:
        DataStream().write(encode_text(rows) + b"\n")
    elif rows:
        header = ["VIA" if kind == Ssh.kind else "JOB", "STATE", "SLAVE", "HOST", "SLOTS", "LEFT"]
        print("\n".join(table([[*header, "NOTE"], *map(_cells, rows)])))
    else:
        say("This swarm has no slaves.")
    return 0 if answered else SOME_FAILED


def stop(kind: str, given: Given) -> int:
    farm, launcher, members, answered = _survey(kind, given)
    if names := set(given["names"]):
        if unknown := names.difference(*map(_names, members)):
            raise FarmError(
                f"This swarm has no {min(unknown)}. `fsdispatch swarm {kind} list` shows it."
            )
        members = [member for member in members if names & _names(member)]
    asked = [] if given["now"] else [Incarnation.of(each.key) for each in members if each.key]
    cancelled = [each for each in members if given["now"] or not each.key]
    calls = launcher.cancellations(cancelled)
    if given["dry_run"]:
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
    return SOME_FAILED if failures or silent or not answered else 0


VERBS: dict[str, Callable[[str, Given], int]] = {
    "start": start,
    "add": add,
    "list": show,
    "stop": stop,
}


def _prepare(given: Given) -> tuple[FarmFolder | None, SlaveSpec]:
    """There is no farm only in a dry run, which creates none."""
    if given["time"] and given["time"] < SHORTEST_WALL_SECONDS:
        raise FarmError("--time leaves no room for a task. Give it a unit, as in 30m or 4h.")
    root = locate.locate(given["flags"]) or locate.DEFAULT_ROOTS[0]
    key_file, farm = given["key_file"] or os.environ.get(locate.KEY_VARIABLE), None
    if not given["dry_run"]:
        farm = locate.open_or_create(root, key_file, group=given["group"])
        # The slaves are pointed at it, so they will not ask whose it is.
        locate.check_trust(farm, pointed_at=locate.is_named(given["flags"]))
        slave_logs.prepare_logs(farm)
    elif locate.is_farm(root):
        farm = locate.open_farm(root, key_file)
    idle = given["idle_timeout"]
    return farm, SlaveSpec(
        farm_id=farm.manifest.id if farm else "",
        # Not the real path: a link or an automounter's name is what other machines know.
        root=given["remote_flags"] or os.path.abspath(root),
        key_file=given["remote_key_file"] or (os.path.abspath(key_file) if key_file else None),
        python=given["python"] or sys.executable,
        setup=given["setup"],
        slots=given["slots"],
        memory_mb=given["memory"] and ceil(given["memory"]),
        gpus=given["gpus"],
        tags=tuple(tag.lower() for tag in given["tags"]),
        nice=given["nice"],
        idle_seconds=AUTO_IDLE_SECONDS if idle is None and given.get("auto") else idle,
        wall_seconds=given["time"],
        when_idle=given.get("when_idle", False),
        queue=given.get("queue"),
        parallel_environment=given.get("pe", ""),
        site_options=given["site_options"],
    )


def _hosts(given: Given) -> dict[str, int | None]:
    hosts: dict[str, int | None] = dict.fromkeys(given["hosts"])
    if given["hosts_file"]:
        text = Path(given["hosts_file"]).read_text("utf-8-sig", "replace")
        hosts |= read_hosts(text, given["hosts_file"])
    if not hosts or any(host.isdigit() for host in hosts):
        raise FarmError("Name the machines, as in `fsdispatch swarm ssh start lab01 lab02`.")
    return {check_host(host): slots for host, slots in hosts.items()}


def _start_over_ssh(given: Given, *, top_up: bool) -> int:
    hosts = _hosts(given)
    farm, slave_spec = _prepare(given)
    ssh = Ssh(slave_spec, hosts)
    if given["dry_run"]:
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
    return BAD_USAGE if failures == len(hosts) else SOME_FAILED if failures else 0


def _scale(kind: str, given: Given) -> int:
    hosts = _hosts(given) if kind == Ssh.kind else {}
    if given.get("count") or not (most := given["max"] or len(hosts)):
        raise FarmError("--auto takes a limit, not a count. Write it like --auto --max 20.")
    if hosts and not given["slots"]:
        raise FarmError("--auto must know how many tasks a slave takes. Say so with -j.")
    farm, slave_spec = _prepare(given)
    system = None if hosts else BATCH_SYSTEMS[kind](slave_spec)
    if given["dry_run"]:
        calls = system.submissions(most) if system else map(Ssh(slave_spec).submission, hosts)
        return _preview(list(calls))
    assert farm
    limits = Limits(most, given["interval"] or AUTO_INTERVAL_SECONDS)
    probes = SlaveProbes(farm, Host())
    if system:
        system.submissions(1)  # What can never work is an error, not a reason to back off.
        system.members()
        if (reserve := given["leave_free"]) is not None:
            limits = limits._replace(spare_cpus=lambda: system.idle_cpus() - reserve)
    launcher = system or Ssh(
        slave_spec, hosts, lambda: {member.name for member in census(kind, [], probes.living)}
    )
    route_messages(say, logging.INFO)
    signals, scaler = Signals(), Scaler(launcher, limits)
    say(f"Keeping up to {plural(most, 'slave')} at work on {farm.root}. Ctrl-C ends this.")
    return signals.run(
        lambda: _keep_scaling(farm, probes, scaler, limits.interval_seconds, signals)
    )


def _keep_scaling(
    farm: FarmFolder, probes: SlaveProbes, scaler: Scaler, interval: float, signals: Signals
) -> int:
    replica, host = Replica(farm), Host()
    probes.settle(replica.catch_up())
    next_step, hindrance = 0.0, ""
    while not signals.interrupted:
        before = hindrance
        try:
            probes.look(replica.catch_up())
            if host.now() >= next_step:
                master = liveness.live_master(farm, host)
                has_master = master is not None and master.role != "clerk"
                hindrance = "" if has_master else "No master is running, so no slave is asked for."
                scaler.step(replica.state, probes.living, host.now(), has_master=has_master)
                next_step = host.now() + interval
        except OSError as error:
            hindrance = f"Cannot read the farm: {error.strerror}. Still trying."
        if hindrance and hindrance != before:
            say(hindrance)
        host.sleep(min(interval, 1.0))
    scaler.withdraw_queued()
    say("No more slaves will be added. Those that run leave once they are idle.")
    return 0


def _members(farm: FarmFolder, kind: str, listed: list[Member]) -> list[Member]:
    return census(kind, listed, SlaveProbes(farm, Host()).settle(Replica(farm).catch_up()).living)


def _survey(kind: str, given: Given) -> tuple[FarmFolder, Launcher, list[Member], bool]:
    """The last says whether the scheduler answered. Heartbeats count either way."""
    farm = locate.open_farm(given["flags"], given["key_file"])
    slave_spec = SlaveSpec(farm.manifest.id, site_options=given.get("site_options", ()))
    launcher = Ssh(slave_spec) if kind == Ssh.kind else BATCH_SYSTEMS[kind](slave_spec)
    try:
        listed, answered = launcher.members(), True
    except FarmError as error:
        say(f"{error}\nGoing by heartbeats alone, which queued slaves do not have.")
        listed, answered = [], False
    return farm, launcher, _members(farm, kind, listed), answered


def _names(member: Member) -> set[str]:
    """Its own, its slave's, and that of its whole array job."""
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


def _preview(calls: list[Call]) -> int:
    for call in calls:
        DataStream().write(os.fsencode(f"{call}\n"))
    return 0
