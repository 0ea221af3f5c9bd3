"""Sets of task numbers as half-open ranges, so that a run of short tasks costs one entry."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, starmap

Ranges = list[tuple[int, int]]


def of(numbers: Iterable[int]) -> Ranges:
    """Ranges that list the numbers in their given order."""
    if isinstance(numbers, list) and len(numbers) > 16:  # Most long lists are one run.
        start, stop = numbers[0], numbers[-1] + 1
        if stop - start == len(numbers) and numbers == list(range(start, stop)):
            return [(start, stop)]
    ranges: Ranges = []
    start = stop = 0
    for number in numbers:
        if number != stop:
            if stop > start:
                ranges.append((start, stop))
            start = number
        stop = number + 1
    if stop > start:
        ranges.append((start, stop))
    return ranges


def each(ranges: Ranges) -> Iterator[int]:
    return chain.from_iterable(starmap(range, ranges))


def count(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def contains(ranges: Ranges, number: int) -> bool:
    return any(start <= number < stop for start, stop in ranges)


def overlap(ranges: Ranges, start: int, stop: int) -> Ranges:
    """The parts of sorted ranges between `start` and `stop`."""
    nearby = ranges[max(0, bisect_left(ranges, (start, 0)) - 1) : bisect_left(ranges, (stop, 0))]
    return [(max(low, start), min(high, stop)) for low, high in nearby if high > start]


def split(ranges: Ranges, by: Ranges) -> tuple[Ranges, Ranges]:
    """The parts of `ranges` inside `by`, and those outside. Both must be sorted."""
    inside: Ranges = []
    outside: Ranges = []
    index = 0
    for start, stop in ranges:
        while start < stop:
            while index < len(by) and by[index][1] <= start:
                index += 1
            if index == len(by) or by[index][0] >= stop:
                outside.append((start, stop))
                break
            low, high = max(start, by[index][0]), min(stop, by[index][1])
            if start < low:
                outside.append((start, low))
            inside.append((low, high))
            start = high
    return inside, outside
