"""`slave`."""

import logging
import os
import time
from typing import Any

from fsdispatch.cli.supervision import Signals, route_messages
from fsdispatch.core.spec import Resources
from fsdispatch.errors import FarmError
from fsdispatch.share import locate
from fsdispatch.share.farm import SLAVE_ID, FarmFolder
from fsdispatch.slave.loop import SlaveSettings
from fsdispatch.slave.thread import SlaveThread
from fsdispatch.system import machine
from fsdispatch.system.limits import check_room_for_slots
from fsdispatch.views.text import plural, say

LOOK_SECONDS = 0.25
QUIET_CORES = 0.5
_FAREWELLS = {
    "quit": "it was told to quit",
    "idle": "there was no work for --idle-timeout",
    "stopped": "it was stopped",
    "wall time": "its wall time is up",
    "superseded": "a newer slave has taken its id",
}


def settings_from(given: dict[str, Any]) -> SlaveSettings:
    gpus = machine.gpu_names(given.get("gpus"))
    slots = machine.usable_cpus() if given["slots"] is None else given["slots"]
    check_room_for_slots(slots)
    return SlaveSettings(
        id=given.get("slave_id"),
        capacity=Resources(slots, int(given.get("memory") or machine.memory_mb()), len(gpus)),
        gpus=gpus,
        tags=tuple(tag.lower() for tag in given["tags"]),
        niceness=given["nice"],
        idle_timeout_seconds=given.get("idle_timeout") or None,
    )


def slave(given: dict[str, Any]) -> int:
    if given["allocation"]:
        given = _within_allocation(given)
    settings = settings_from(given)._replace(origin=given["origin"])
    if settings.id is not None and not SLAVE_ID.fullmatch(settings.id):
        raise FarmError("--id may have up to 40 letters, digits, - and _. Try --id 02.")
    if not settings.capacity.cpus:
        raise FarmError("A slave needs at least one slot. Give -j 1 or more.")
    if given["background"]:
        from fsdispatch.cli import backgrounding

        return backgrounding.start_slave(given)
    if given["wall_time"] is not None:
        settings = settings._replace(deadline=time.monotonic() + given["wall_time"])
    if given["when_idle"] or given["idle_load"]:
        from fsdispatch.system.idle_detector import IdleDetector

        idle_detector = IdleDetector(given["idle_load"] or QUIET_CORES)
        settings = settings._replace(why_resting=idle_detector.why_resting)
    route_messages(say, logging.INFO)
    signals = Signals()

    def work() -> int:
        farm = _await_farm(given, signals, settings.idle_timeout_seconds)
        return _serve(SlaveThread(farm, settings), signals) if farm else 0

    return signals.run(work)


def _within_allocation(given: dict[str, Any]) -> dict[str, Any]:
    """Fill in from the batch job what the command line leaves open."""
    from fsdispatch.swarm.kinds import BATCH_SYSTEMS
    from fsdispatch.swarm.launcher import origin

    kind, limits = given["allocation"], [given["wall_time"]]
    try:
        allocation = BATCH_SYSTEMS[kind].allocation()
        try:
            limits.append(BATCH_SYSTEMS[kind].seconds_left(allocation))
        except FarmError as error:
            say(f"Could not ask for this job's wall time, so only --wall-time counts. {error}")
    except KeyError as missing:
        raise FarmError(
            f"This is no {kind} job: ${missing.args[0]} is not set. "
            f"Drop --allocation, or submit slaves with `fsdispatch swarm {kind} start`."
        ) from None
    if given["gpus"] is None and "CUDA_VISIBLE_DEVICES" not in os.environ:
        given = given | {"gpus": 0}  # The node's own GPUs were not given to this job.
    return given | {
        "slave_id": given["slave_id"] or allocation.slave_id,
        "slots": given["slots"] or allocation.slots,
        "memory": given["memory"] or allocation.memory_mb,
        "origin": origin(kind, allocation.name),
        "wall_time": min((limit for limit in limits if limit is not None), default=None),
    }


def _await_farm(
    given: dict[str, Any], signals: Signals, patience: float | None
) -> FarmFolder | None:
    began, told = time.monotonic(), False
    while not ((root := locate.locate(given["flags"])) and locate.is_farm(root)):
        locate.check_could_become_farm(root or "")
        if signals.interrupted:
            return None
        if patience and time.monotonic() - began > patience:
            break
        if not told:
            told, where = True, root or " or ".join(locate.DEFAULT_ROOTS)
            say(f"Waiting for a farm at {where}. Is the share mounted?")
        time.sleep(LOOK_SECONDS)
    farm = locate.open_farm(root, given["key_file"])
    locate.check_trust(farm, pointed_at=locate.is_named(given["flags"]))
    return farm


def _serve(service: SlaveThread, signals: Signals) -> int:
    signals.on_signal = lambda: service.stop(at_once=signals.aborted)
    service.start()
    while service.is_alive() and not signals.interrupted:
        service.join(0.5)
    if signals.interrupted:
        signals.on_signal()
        if service.is_alive() and not signals.aborted:
            say("Finishing the running tasks. Ctrl-C again to hand them back now.")
    service.join()
    service.check()
    if loop := service.loop:
        why = _FAREWELLS.get(loop.ending or "", "it was stopped")
        say(f"Slave {loop.who.id} has left after {plural(service.tasks_run, 'task')}: {why}.")
    return 0
