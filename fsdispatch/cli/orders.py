"""From parsed options to the order for a job, and the farm that it goes to."""

import math
from typing import Any, Literal

from fsdispatch.client.sources import Order
from fsdispatch.core.spec import Resources, Terms
from fsdispatch.errors import FarmError
from fsdispatch.share import opening
from fsdispatch.share.farm import Farm

JobVerb = Literal["run", "master", "submit"]


def order_from(given: dict[str, Any]) -> Order:
    if given["at_most_once"] and (given["retries"] or given["speculate"]):
        raise FarmError(
            "--at-most-once rules out --retries and --speculate. Drop one or the other."
        )
    terms = Terms(
        demand=Resources(given["cpus"], math.ceil(given["memory"] or 0), given["gpus"]),
        needs=tuple(tag.lower() for tag in given["needs"]),
        priority=given["priority"],
        after=given["after"],
        retries=given["retries"],
        timeout_seconds=given["timeout"],
        max_fails=given["max_fails"],
        speculate=given["speculate"],
        at_most_once=given["at_most_once"],
        shuffle=given["shuffle"],
    )
    return Order(terms=terms, **{name: given[name] for name in Order._fields if name in given})


def farm_for_job(given: dict[str, Any]) -> Farm:
    return opening.open_or_create(given["flags"], given["key_file"], group=given["group"])
