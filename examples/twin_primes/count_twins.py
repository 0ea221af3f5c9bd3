"""For each line "LOW HIGH", print how many twin primes (p, p + 2) have LOW <= p < HIGH."""

import sys
from math import isqrt

SEGMENT = 1_000_000


def prime_flags(low: int, high: int, primes: list[int]) -> bytearray:
    """1 for each prime in [low, high), given low >= 2 and the primes up to the root of high."""
    flags = bytearray([1]) * (high - low)
    for prime in primes:
        first = max(prime * prime, low + -low % prime)
        flags[first - low :: prime] = bytes(len(range(first, high, prime)))
    return flags


def primes_up_to(limit: int) -> list[int]:
    if limit < 2:
        return []
    flags = prime_flags(2, limit + 1, primes_up_to(isqrt(limit)))
    return [number for number, is_prime in enumerate(flags, start=2) if is_prime]


def count_twins(low: int, high: int) -> int:
    primes = primes_up_to(isqrt(high + 1))
    pairs = 0
    for start in range(max(low, 2), high, SEGMENT):
        # Two numbers more, since the larger twin may lie past the end.
        flags = prime_flags(start, min(start + SEGMENT, high) + 2, primes)
        pairs += (int.from_bytes(flags[:-2]) & int.from_bytes(flags[2:])).bit_count()
    return pairs


def main() -> None:
    for line in sys.stdin:
        bounds = line.split()
        if len(bounds) != 2 or not all(bound.isdecimal() for bound in bounds):
            sys.exit(f"Expected two whole numbers, LOW HIGH, but got {line.strip()!r}.")
        print(count_twins(int(bounds[0]), int(bounds[1])), flush=True)


if __name__ == "__main__":
    main()
