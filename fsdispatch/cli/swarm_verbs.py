"""What the verbs of `fsdispatch swarm` do. It is apart so that other commands start sooner."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Literal, Unpack

import msgspec

from fsdispatch.cli import INTERRUPTED, SOME_FAILED
from fsdispatch.cli.options import FarmArguments
from fsdispatch.errors import FarmError
from fsdispatch.swarm.options import SwarmOptions
from fsdispatch.swarm.ssh import read_hosts
from fsdispatch.swarm.swarm import AUTO_INTERVAL_SECONDS, Swarm, SwarmMember, SwarmResult
from fsdispatch.views.text import DataStream, duration, print_lines, route_messages, say, table

Kind = Literal["slurm", "gridengine", "ssh"]


def launch(
    kind: Kind,
    where: FarmArguments,
    *,
    top_up: bool,
    group: bool,
    dry_run: bool,
    number: int | None = None,
    hosts: tuple[str, ...] = (),
    hosts_file: str | None = None,
    auto: bool = False,
    most: int | None = None,
    interval: float | None = None,
    leave_free: int | None = None,
    **options: Unpack[SwarmOptions],
) -> int:
    for name, value in {"max": most, "interval": interval, "leave-free": leave_free}.items():
        if value is not None and not auto:
            raise FarmError(f"--{name} goes with --auto. Add that, or drop it.")
    if auto and kind != "ssh" and (number or not most):
        raise FarmError("--auto takes a limit, not a count. Write it like --auto --max 20.")
    if memory := options.get("memory_mb"):
        options["memory_mb"] = math.ceil(memory)
    slaves = _hosts(hosts, hosts_file) if kind == "ssh" else number or most or 0

    def act(swarm: Swarm, *, dry_run: bool = False) -> SwarmResult:
        if not auto:
            return (swarm.start if top_up else swarm.add)(slaves, dry_run=dry_run)
        seconds = interval or AUTO_INTERVAL_SECONDS
        return swarm.scale(
            slaves, most=most, interval=seconds, leave_free=leave_free, dry_run=dry_run
        )

    # A dry run finds the mistakes before a farm is created.
    preview = act(Swarm(kind, where.flags, where.key_file, None, options), dry_run=True)
    if dry_run:
        return _conclude(preview)
    route_messages(say, verbose=True)
    swarm = where.open(create=True, group=group).swarm(kind, **options)
    if not auto:
        return _conclude(act(swarm))
    swarm.signals.run(lambda: act(swarm))
    return INTERRUPTED


def show(kind: Kind, where: FarmArguments, as_json: bool) -> int:
    route_messages(say)
    swarm = where.open().swarm(kind)
    members = swarm.members()
    if as_json:
        DataStream().write(msgspec.json.encode(members) + b"\n")
    elif members:
        header = ["VIA" if kind == "ssh" else "JOB", "STATE", "SLAVE", "HOST", "SLOTS", "LEFT"]
        print("\n".join(table([[*header, "NOTE"], *map(_cells, members)])))
    else:
        say("This swarm has no slaves.")
    return 0 if swarm.has_answered else SOME_FAILED


def stop(
    kind: Kind,
    where: FarmArguments,
    names: tuple[str, ...],
    now: bool,
    dry_run: bool,
    site_options: tuple[str, ...],
) -> int:
    route_messages(say, verbose=True)
    swarm = where.open().swarm(kind, site_options=site_options)
    return _conclude(swarm.stop(*names, now=now, dry_run=dry_run))


VERBS: dict[str, Callable[..., int]] = {
    "start": partial(launch, top_up=True),
    "add": partial(launch, top_up=False),
    "list": show,
    "stop": stop,
}


def _hosts(typed: Iterable[str], file: str | None) -> dict[str, int | None]:
    listed = read_hosts(Path(file).read_text("utf-8-sig", "replace"), file) if file else {}
    return dict.fromkeys(typed) | listed


def _cells(member: SwarmMember) -> list[str]:
    left = member.seconds_left and duration(member.seconds_left)
    cells = member.name, member.state, member.slave, member.host, member.slots, left, member.note
    return [str(cell or "") for cell in cells]


def _conclude(result: SwarmResult) -> int:
    print_lines(result.commands)
    return 0 if result.is_complete else SOME_FAILED
