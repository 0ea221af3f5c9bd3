"""Count primes with a client and workers that share nothing but a tuple space."""

import argparse
import uuid
from math import isqrt

import fsdispatch

PIECES = 20


def work(space: fsdispatch.Space) -> None:
    """If this task is lost, the range goes back into the space and the count never appears."""
    _, numbers = space.take("range", ...)
    if numbers is not None:
        primes = sum(n > 1 and all(n % d for d in range(2, isqrt(n) + 1)) for n in numbers)
        space.out("count", numbers.start, primes)
        fsdispatch.spawn(work, space)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("farm", nargs="?", help="a farm's folder; default: this machine alone")
parser.add_argument("--below", type=int, default=100_000)
parser.add_argument("--workers", type=int, default=4)
options = parser.parse_args()

with fsdispatch.Executor(options.farm) as pool:
    space = pool.space(f"primes-{uuid.uuid4().hex[:8]}")  # Spaces outlive their clients.
    with space.transaction():
        for piece in range(PIECES):
            space.out("range", range(piece, options.below, PIECES))
    for _ in range(options.workers):
        pool.submit(work, space)
    total = sum(space.take("count", piece, int)[2] for piece in range(PIECES))
    for _ in range(options.workers):
        space.out("range", None)  # Each worker takes one, and stops.
    print(f"{total} primes below {options.below}")
