"""Reads what a step asks for, in the spellings of the command line."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import astuple

from fsdispatch.amounts import MAX_SLOTS, MEGABYTES, SECONDS, amount_in
from fsdispatch.core.spec import SetupLine, gpus_to_book
from fsdispatch.errors import FarmError
from fsdispatch.steps.tasks import StepOptions
from fsdispatch.workflows.document import with_params, words


def step_options(
    table: dict[str, Any], params: dict[str, str], outer: StepOptions, where: str
) -> StepOptions:
    """Return the options in a step's table. Those that it lacks come from the `outer` include."""

    def refusal(key: str, example: str) -> FarmError:
        shown = with_params(str(table[key]), params)
        return FarmError(f"{where}: {key} cannot be {shown!r}. Write it like {key} = {example}.")

    def amount(key: str, example: str, units: Mapping[str, float] = {"": 1}) -> float:
        number = amount_in(with_params(str(table[key]), params), units)
        if number is None or (len(units) > 1 and not number):
            raise refusal(key, example)
        return number

    def count(key: str, least: int, most: float = math.inf) -> int:
        if (number := amount(key, "2")) % 1 or not least <= number <= most:
            raise refusal(key, "2")
        return int(number)

    demand, needs, timeout, retries, setup = astuple(outer)
    demand = dict(demand)
    if "cpus" in table:
        demand["cpus"] = count("cpus", 1, MAX_SLOTS)
    if "memory" in table:
        demand["memory_mb"] = math.ceil(amount("memory", '"4G"', MEGABYTES))
    if "gpus" in table:
        try:
            demand["gpus"] = gpus_to_book(amount("gpus", "1"))
        except ValueError as error:
            raise FarmError(f"{where}: {error}") from None
    if "needs" in table:
        tags = words(table, "needs", where, "bigmem")
        needs = tuple(with_params(tag, params).lower() for tag in tags)
    if "timeout" in table:
        timeout = amount("timeout", '"2h"', SECONDS)
    if "retries" in table:
        retries = count("retries", 0)
    if "setup" in table:
        if not isinstance(line := table["setup"], str) or "\0" in line:
            raise refusal("setup", '"module load bwa"')
        setup = SetupLine(line.strip())
    return StepOptions(demand, needs, timeout, retries, setup)
