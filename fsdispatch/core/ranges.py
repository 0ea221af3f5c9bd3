"""Sets of task numbers as half-open ranges, so that a run of short tasks costs one entry."""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, starmap

Ranges = list[tuple[int, int]]
# Scattered numbers, such as the tasks of a shuffled list, are packed at four bytes each.
Numbers = Ranges | bytes
MOST_UNPACKED = 64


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


def compact(numbers: list[int]) -> Numbers:
    """Keep the numbers in their given order, and pack them if they would take many ranges."""
    ranges = of(numbers)
    return ranges if len(ranges) <= MOST_UNPACKED else struct.pack(f">{len(numbers)}i", *numbers)


def each(numbers: Numbers) -> Iterator[int]:
    if isinstance(numbers, bytes):
        return iter(struct.unpack(f">{count(numbers)}i", numbers))
    return chain.from_iterable(starmap(range, numbers))


def count(numbers: Numbers) -> int:
    if isinstance(numbers, bytes):
        return len(numbers) // 4
    return sum(stop - start for start, stop in numbers)


def unpacked(numbers: Numbers) -> Ranges:
    return of(each(numbers)) if isinstance(numbers, bytes) else numbers


def end(numbers: Numbers) -> int:
    """Return one more than the highest of the numbers."""
    if isinstance(numbers, bytes):
        return max(each(numbers)) + 1
    return max((stop for _, stop in numbers), default=0)


def contains(ranges: Ranges, number: int) -> bool:
    return any(start <= number < stop for start, stop in ranges)


def index(numbers: Numbers, number: int) -> int:
    """Count the numbers that come before this one."""
    position = 0
    if isinstance(numbers, bytes):
        while (position := numbers.index(number.to_bytes(4, "big"), position)) % 4:
            position += 1
        return position // 4
    for start, stop in numbers:
        if start <= number < stop:
            return position + number - start
        position += stop - start
    raise ValueError(number)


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
