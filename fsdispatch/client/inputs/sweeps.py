"""Inputs that are counted out: the numbers of --array and the combinations of `:::`."""

import itertools
import math
import re
from collections.abc import Iterator

from fsdispatch.errors import FarmError

MAX_TASKS = 100_000_000

_RANGE = re.compile(r"([0-9]{1,18})(?: *- *([0-9]{1,18})(?: *: *([0-9]{1,18}))?)?")


def parse_array(text: str) -> Iterator[str]:
    """The numbers of `1-100`, `1-100:5` or `1,3,7-9`, padded like the start of their range."""
    ranges = [_parse_range(part.strip(), text) for part in text.split(",")]
    check_count(sum(len(numbers) for numbers, _ in ranges), f"--array {text}")
    return (str(number).zfill(digits) for numbers, digits in ranges for number in numbers)


def combinations(groups: list[list[str]]) -> Iterator[tuple[str, ...]]:
    """One value from each group, in every way, with the last group changing fastest."""
    if not groups or not all(groups):
        raise FarmError("A ::: has no values after it. Give some, as in ::: a b ::: 1 2.")
    check_count(math.prod(map(len, groups)), "Combining the ::: values")
    return itertools.product(*groups)


def _parse_range(part: str, text: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(part)
    if not match:
        raise FarmError(
            f"--array {text}: {part!r} is not a whole number or a range. "
            "Write it like 1-100, 1-100:5 or 1,3,7-9."
        )
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise FarmError(f"--array {text}: {part} runs backwards. Write {match[2]}-{match[1]}.")
    if step == 0:
        raise FarmError(f"--array {text}: {part} has a step of 0. Use a step of 1 or more.")
    return range(first, last + 1, step), len(match[1])


def check_count(count: int, source: str) -> None:
    if count > MAX_TASKS:
        raise FarmError(
            f"{source} makes {count:,} tasks, and a job holds at most {MAX_TASKS:,}. "
            "Give each task a range of the work, or submit several jobs."
        )
