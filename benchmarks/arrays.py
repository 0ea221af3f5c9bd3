"""Large values and many small calls, against the fastest way that each peer offers."""

import multiprocessing
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import joblib
import numpy

import fsdispatch
from benchmarks import rivals, tools

PRIVATE, DURABLE, RAY, LOKY, POOL = "private farm", "durable farm", "Ray", "loky", "Pool"
MB = 125_000  # This many floats take a megabyte.


class Contestant(NamedTuple):
    map: Callable[[Any, Any], list[Any]]
    submit: Any = None
    gather: Any = None
    put: Any = None
    backend: Any = LOKY


def same(value: Any) -> Any:
    return value


def plus_one(array: Any) -> Any:
    return array + 1


def part_sum(array: Any, part: int) -> float:
    return float(array[part * 2 * MB : (part + 1) * 2 * MB].sum())


def by_joblib(backend: Any, function: Any, rows: Any) -> list[Any]:
    calls = (joblib.delayed(function)(*row) for row in rows)
    return list(joblib.Parallel(2, backend=backend)(calls))


@contextmanager
def contestant(who: str) -> Iterator[Contestant]:
    if who == LOKY:
        yield Contestant(lambda function, items: by_joblib(LOKY, function, zip(items)))
    elif who == POOL:
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            yield Contestant(
                pool.map,
                lambda function, *args: pool.apply_async(function, args),
                lambda calls: [each.get() for each in calls],
            )
    elif who == RAY:
        with rivals.pool(RAY, 2) as (submit, gather, _):
            import ray

            yield Contestant(
                lambda f, items: gather([submit(f, it) for it in items]), submit, gather, ray.put
            )
    else:
        with fsdispatch.Executor(None if who == PRIVATE else "flags", slots=2) as executor:
            yield Contestant(
                lambda function, items: list(executor.map(function, items)),
                executor.submit,
                lambda calls: [each.result() for each in calls],
                executor.put,
                executor.joblib_backend(),
            )


def shared_by_put(it: Contestant, data: Any) -> bool:
    stored = it.put(data)
    return bool(sum(it.gather([it.submit(part_sum, stored, n) for n in range(40)])) > 0)


def shared_by_joblib(it: Contestant, data: Any) -> bool:
    return bool(sum(by_joblib(it.backend, part_sum, ((data, n) for n in range(40)))) > 0)


def in_and_out(it: Contestant, data: Any) -> bool:
    results = it.map(plus_one, numpy.split(data, 20))
    return bool(results[-1][-1] == data[-1] + 1)


def chains(it: Contestant, data: Any) -> bool:
    ends = numpy.split(data, 20)
    for _ in range(5):
        ends = [it.submit(plus_one, each) for each in ends]
    return bool(numpy.isclose(it.gather(ends)[-1][-1], data[-1] + 5))


def million(it: Contestant, _: Any) -> bool:
    return bool(it.map(same, range(10**6))[-1] == 10**6 - 1)


def many_by_joblib(it: Contestant, _: Any) -> bool:
    return bool(by_joblib(it.backend, same, zip(range(10**5)))[-1] == 10**5 - 1)


def one_by_one(it: Contestant, _: Any) -> bool:
    return all(it.gather([it.submit(same, n)]) == [n] for n in range(200))


def links(it: Contestant, _: Any) -> bool:
    end = 0
    for _ in range(500):
        end = it.submit(plus_one, end)
    return bool(it.gather([end]) == [500])


# Each work has the megabytes of new random numbers that it is given, and its peers.
WORKS = {
    "40 calls share a new 80 MB array, by `put`": (shared_by_put, 80, [RAY]),
    "the same through joblib": (shared_by_joblib, 80, [LOKY]),
    "20 calls with 10 MB in and out": (in_and_out, 200, [RAY, LOKY, POOL]),
    "20 arrays of 10 MB through chains of 5": (chains, 200, [RAY]),
    "`map` of a million trivial calls": (million, 0, [POOL]),
    "100,000 trivial calls through joblib": (many_by_joblib, 0, [LOKY]),
    "200 calls, one after another": (one_by_one, 0, [RAY, POOL]),
    "a chain of 500 calls": (links, 0, [RAY]),
}


def _seconds(work: Callable[[Contestant, Any], bool], megabytes: int, it: Contestant) -> float:
    data = numpy.random.default_rng().random(megabytes * MB)
    seconds, is_right = tools.timed(lambda: work(it, data))
    assert is_right
    return seconds


def _medians(
    work: Callable[[Contestant, Any], bool], megabytes: int, names: list[str]
) -> list[str]:
    """The contestants take turns, so that a busy spell of the machine slows them all."""
    with tools.scratch(), ExitStack() as stack:
        started = [stack.enter_context(contestant(who)) for who in names]
        for it in started:
            it.map(same, [numpy.ones(1)] * 50)
        rounds = [[_seconds(work, megabytes, it) for it in started] for _ in range(tools.REPEATS)]
    return [f"{statistics.median(each):.3f} s" for each in zip(*rounds, strict=True)]


def main(options: Namespace) -> None:
    tools.header("work", PRIVATE, DURABLE, "others")
    for name, (work, megabytes, peers) in WORKS.items():
        if options.only in name:
            cells = _medians(work, megabytes, [PRIVATE, DURABLE, *([] if options.alone else peers)])
            others = (f"{who} {cell}" for who, cell in zip(peers, cells[2:], strict=False))
            tools.row(name, *cells[:2], ", ".join(others))
