"""`slave`."""

import logging
import os
import time
from typing import Any

from fsdispatch.cli.supervision import Supervisor, route_messages
from fsdispatch.core.spec import Resources
from fsdispatch.errors import FarmError
from fsdispatch.service.slave import SlaveService
from fsdispatch.share import opening
from fsdispatch.share.farm import SLAVE_ID, Farm
from fsdispatch.slave.loop import SlaveSettings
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
        from fsdispatch.system.quietness import Quietness

        quietness = Quietness(given["idle_load"] or QUIET_CORES)
        settings = settings._replace(why_resting=quietness.why_resting)
    route_messages(say, logging.INFO)
    supervisor = Supervisor()

    def work() -> int:
        farm = _await_farm(given, supervisor, settings.idle_timeout_seconds)
        return _serve(SlaveService(farm, settings), supervisor) if farm else 0

    return supervisor.run(work)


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
    given: dict[str, Any], supervisor: Supervisor, patience: float | None
) -> Farm | None:
    began, told = time.monotonic(), False
    while not ((root := opening.locate(given["flags"])) and opening.is_farm(root)):
        opening.check_could_become_farm(root or "")
        if supervisor.interrupted:
            return None
        if patience and time.monotonic() - began > patience:
            break
        if not told:
            told, where = True, root or " or ".join(opening.DEFAULT_ROOTS)
            say(f"Waiting for a farm at {where}. Is the share mounted?")
        time.sleep(LOOK_SECONDS)
    farm = opening.open_farm(root, given["key_file"])
    opening.check_trust(farm, pointed_at=opening.is_named(given["flags"]))
    return farm


def _serve(service: SlaveService, supervisor: Supervisor) -> int:
    supervisor.on_signal = lambda: service.stop(at_once=supervisor.aborted)
    service.start()
    while service.is_alive() and not supervisor.interrupted:
        service.join(0.5)
    if supervisor.interrupted:
        supervisor.on_signal()
        if service.is_alive() and not supervisor.aborted:
            say("Finishing the running tasks. Ctrl-C again to hand them back now.")
    service.join()
    service.check()
    if loop := service.loop:
        why = _FAREWELLS.get(loop.ending or "", "it was stopped")
        say(f"Slave {loop.who.id} has left after {plural(service.tasks_run, 'task')}: {why}.")
    return 0
