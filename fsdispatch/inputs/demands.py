"""Reads `--cpus`, `--memory` and `--gpus`, which are amounts or name columns, as in `{threads}`."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from math import ceil

from msgspec import structs

from fsdispatch.amounts import MAX_SLOTS, MEGABYTES, amount_in
from fsdispatch.commands.placeholders import Columns
from fsdispatch.core.messages import FIELD_SEPARATOR, Link
from fsdispatch.core.spec import Resources, gpus_to_book
from fsdispatch.errors import FarmError

_ONE_COLUMN = re.compile(r"\{([^{}]*)\}([a-zA-Z]*)")
_WANTED = {
    "cpus": f"a whole number from 1 to {MAX_SLOTS}",
    "memory": "a size, such as 500M or 4G",
    "gpus": "a whole number, or a part of one GPU such as 0.5",
}


def split_demand(typed: Mapping[str, str]) -> tuple[Resources, dict[str, str]]:
    """Return what every task asks for, and the options that name columns instead."""
    demand, templates = Resources(), {name: text for name, text in typed.items() if "{" in text}
    for option in typed.keys() - templates.keys():
        if not (changed := _with_amount(demand, option, typed[option])):
            raise FarmError(f"--{option} takes {_WANTED[option]}, but got {typed[option]!r}.")
        demand = changed
    return demand, templates


class ColumnDemands:
    """Gives each input the demand that its cells state."""

    def __init__(self, templates: Mapping[str, str], default: Resources) -> None:
        self._templates = templates
        self._default = default

    def __bool__(self) -> bool:
        return bool(self._templates)

    def links(self, inputs: Sequence[bytes], columns: Columns) -> list[Link]:
        """Return a link for each input that does not ask for the default. Raises FarmError."""
        places = {option: self._place(option, columns) for option in self._templates}
        links = []
        for position, raw in enumerate(inputs):
            cells, demand = os.fsdecode(raw).split(FIELD_SEPARATOR.decode()), self._default
            for option, (column, unit) in places.items():
                cell = cells[column].strip()
                changed = _with_amount(demand, option, cell + unit) if cell else demand
                if changed is None:
                    raise FarmError(
                        f"--{option} {self._templates[option]} gives {cell + unit!r:.50} for the "
                        f"row {' '.join(cells)!r:.100}. Make it {_WANTED[option]}."
                    )
                demand = changed
            if demand != self._default:
                links.append(Link(position, demand=demand))
        return links

    def _place(self, option: str, columns: Columns) -> tuple[int, str]:
        """Return the option's column, and the unit that follows it."""
        text = self._templates[option]
        match = _ONE_COLUMN.fullmatch(text)
        fields = columns.fields(match[1]) if match else None
        if match and fields == []:
            raise FarmError(f"--{option} {text}: {columns.why_unknown(f'{{{match[1]}}}')}")
        if (
            not (match and fields)
            or len(fields) > 1
            or fields[0].position < 0
            or fields[0].modifier
        ):
            raise FarmError(f"--{option} {text} must name one column, as in {{size}} or {{2}}.")
        return fields[0].position, match[2]


@lru_cache(1024)
def _with_amount(demand: Resources, option: str, text: str) -> Resources | None:
    """Return the demand with one amount replaced, or None if the text does not suit the option."""
    amount = amount_in(text, MEGABYTES if option == "memory" else {"": 1.0})
    if amount is None:
        return None
    if option == "memory":
        return structs.replace(demand, memory_mb=ceil(amount))
    if option == "gpus":
        with suppress(ValueError):
            return structs.replace(demand, gpus=gpus_to_book(amount))
    elif amount.is_integer() and 1 <= amount <= MAX_SLOTS:
        return structs.replace(demand, cpus=int(amount))
    return None
