"""Reads the sizes and durations that users write, such as 4G and 15m."""

import re
from collections.abc import Mapping

MAX_SLOTS = 1024
SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
MEGABYTES = {"": 1.0} | {
    prefix + suffix: 1024.0**power
    for power, prefix in enumerate("kmgt", -1)
    for suffix in ("", "b", "ib")
}


def amount_in(text: str, units: Mapping[str, float]) -> float | None:
    """Return a number times its unit, or None if the text is no such thing."""
    match = re.fullmatch(r"(\d{1,12}\.?\d*|\.\d+) ?([a-z]*)", text.lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None
