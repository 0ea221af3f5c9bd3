"""Naive recursive Fibonacci, with a task for every call."""

import argparse
from operator import add

import fsdispatch


def fib(n: int) -> int | fsdispatch.Promise[int]:
    if n < 2:
        return n
    # Returning a promise ends this task, so it holds no slot while its children run.
    return fsdispatch.spawn(add, fsdispatch.spawn(fib, n - 1), fsdispatch.spawn(fib, n - 2))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("farm", nargs="?", help="a farm's folder; default: this machine alone")
parser.add_argument("-n", type=int, default=20)
parser.add_argument("--slots", type=int, help="cores of this machine to use")
options = parser.parse_args()

with fsdispatch.Executor(options.farm, slots=options.slots) as pool:
    print(f"f({options.n}) = {pool.submit(fib, options.n).result()}")
