"""The order in which people expect names, with `part2` before `part10`."""

import re
from collections.abc import Iterable


def in_natural_order(names: Iterable[str]) -> list[str]:
    def key(name: str) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]+)", name.casefold())
        return [int(part) if n % 2 else part for n, part in enumerate(parts)], name

    return sorted(names, key=key)
