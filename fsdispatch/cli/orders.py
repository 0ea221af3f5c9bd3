"""From parsed options to the order for a job, and the farm that it goes to."""

import math
from typing import Any, Literal

from fsdispatch.core.spec import JobOptions, Resources
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest
from fsdispatch.share import locate
from fsdispatch.share.farm import FarmFolder

JobVerb = Literal["run", "master", "submit"]


def request_from(given: dict[str, Any]) -> JobRequest:
    if given["at_most_once"] and (given["retries"] or given["speculate"]):
        raise FarmError(
            "--at-most-once rules out --retries and --speculate. Drop one or the other."
        )
    options = JobOptions(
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
    return JobRequest(
        options=options, **{name: given[name] for name in JobRequest._fields if name in given}
    )


def farm_for_job(given: dict[str, Any]) -> FarmFolder:
    return locate.open_or_create(given["flags"], given["key_file"], group=given["group"])
