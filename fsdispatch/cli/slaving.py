"""`slave`."""

import logging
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
from fsdispatch.views.text import plural, say

LOOK_SECONDS = 0.25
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
    return SlaveSettings(
        id=given.get("slave_id"),
        capacity=Resources(slots, int(given.get("memory") or machine.memory_mb()), len(gpus)),
        gpus=gpus,
        tags=tuple(tag.lower() for tag in given["tags"]),
        niceness=given["nice"],
        idle_timeout_seconds=given.get("idle_timeout") or None,
    )


def slave(given: dict[str, Any]) -> int:
    settings = settings_from(given)
    if settings.id is not None and not SLAVE_ID.fullmatch(settings.id):
        raise FarmError("--id may have up to 40 letters, digits, - and _. Try --id 02.")
    if not settings.capacity.cpus:
        raise FarmError("A slave needs at least one slot. Give -j 1 or more.")
    route_messages(say, logging.INFO)
    supervisor = Supervisor()

    def work() -> int:
        farm = _await_farm(given, supervisor, settings.idle_timeout_seconds)
        return _serve(SlaveService(farm, settings), supervisor) if farm else 0

    return supervisor.run(work)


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
