"""Makes the numbers of --array and the combinations of `:::`."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence

from fsdispatch.errors import FarmError

MAX_TASKS = 100_000_000
SEPARATOR = re.compile(r"(::::?\+?)([^\W\d].*)?")  # A name may follow it, with no space.

_NAME = re.compile(r"\w+(?:[-.]\w+)*")
_RANGE = re.compile(r"([0-9]{1,18})(?: *- *([0-9]{1,18})(?: *: *([0-9]{1,18}))?)?")


def parse_array(text: str) -> Iterator[str]:
    """Return the numbers of `1-100`, `1-100:5` or `1,3,7-9`, padded like their range's start."""
    ranges = [_parse_range(part.strip(), text) for part in text.split(",")]
    check_count(sum(len(numbers) for numbers, _ in ranges), f"--array {text}")
    return (str(number).zfill(digits) for numbers, digits in ranges for number in numbers)


def parse_sweep(
    words: Sequence[str], read_file: Callable[[str], list[str]]
) -> tuple[list[str], Iterator[tuple[str, ...]]]:
    """Return each group's name, if any, and the inputs. The last group changes fastest.

    As in GNU parallel, `:::` is followed by values, `::::` by files that each hold a group of
    values, and a `+` pairs a group with the one before it.
    """
    paired_groups: list[list[list[str]]] = []
    names: list[str] = []
    starts = [at for at, word in enumerate(words) if SEPARATOR.fullmatch(word)]
    for start, end in itertools.pairwise([*starts, len(words)]):
        (separator, name), given = _parse_separator(words[start]), list(words[start + 1 : end])
        if not given:
            raise FarmError(
                f"{words[start]} has no values after it. Give some, as in ::: a b :::: values.txt."
            )
        for group in map(read_file, given) if separator.startswith("::::") else [given]:
            if name and name in names:
                raise FarmError(
                    f"Two groups of values are called {name}. Give each group, and each file of "
                    "values, a name of its own."
                )
            names.append(name)
            if not (separator.endswith("+") and paired_groups):
                paired_groups.append([])
            elif len(group) != len(paired_groups[-1][0]):
                raise FarmError(
                    f"{separator} pairs a group of {len(paired_groups[-1][0])} with a group of "
                    f"{len(group)}, so some values would be left out. Give both as many values, "
                    f"or write {separator[:-1]} for every combination."
                )
            paired_groups[-1].append(group)
    check_count(math.prod(len(groups[0]) for groups in paired_groups), "Combining the ::: values")
    if len(names) == len(paired_groups):
        return names, itertools.product(*(groups[0] for groups in paired_groups))
    pairs = itertools.product(*(zip(*groups, strict=True) for groups in paired_groups))
    return names, (sum(each, ()) for each in pairs)


def _parse_separator(word: str) -> tuple[str, str]:
    name = word.lstrip(":+")
    if name and not _NAME.fullmatch(name):
        raise FarmError(
            f"{word} does not name a group of values. Write a plain name and then the values, with "
            "spaces between them, as in :::beta 0.2 0.4."
        )
    return word.removesuffix(name), name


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
