"""Every other command and call, on a small farm and a large one, and on awkward inputs."""

import itertools
import os
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsdispatch
from benchmarks import tools
from benchmarks.tools import command, row, timed, write_lines

COMMANDS = [
    "status",
    "results",
    "results --format jsonl",
    "results --format csv",
    "results --failed",
    "show 1.7",
    "show 9",
    "log",
    "report",
    "run lines.txt --filter cat",
    "submit --array 1-10 --command true",
    "pause",
    "resume",
    "cancel",
    "retry 1.7",
    "clean",
    "clean --all",
]


def _run(*arguments: object, status: int = 0) -> float:
    return command("fsdispatch", *arguments, status=status)[0]


def _each_command(count: int) -> list[float]:
    with tools.scratch():
        _run("run", write_lines("lines.txt", [str(n) for n in range(count)]), "--filter", "cat")
        return [_run(*words.split()) for words in COMMANDS]


def commands() -> None:
    tools.header("command", "100 tasks", "1,000,000 tasks")
    for words, small, large in zip(COMMANDS, _each_command(100), _each_command(10**6), strict=True):
        row(f"`{words}`", f"{small:.2f} s", f"{large:.2f} s")
    print()


def big_output() -> str:
    ran = _run("run", write_lines("big.txt", ["head -c 500000000 /dev/zero >&2"] * 2))
    return f"two outputs of 500 MB, stored and printed: {ran:.1f} s"


def big_folder() -> str:
    Path("tasks").mkdir()
    for number in range(50_000):
        Path(f"tasks/t{number}.sh").write_text(f"#!/bin/sh\necho {number}\n")
    first, again = _run("run", "tasks"), _run("run", "tasks")
    return f"50,000 scripts in a folder: {first:.0f} s; typed again, {again:.1f} s"


def failures() -> str:
    ran = _run("run", "--array", "1-10000", "--command", "/bin/false", status=1)
    return f"10,000 tasks that all fail: {ran:.1f} s"


def many_jobs() -> str:
    with tools.background(["fsdispatch", "master", "--watch"]):
        for number in range(200):
            last = _run("submit", "--array", "1-20", "--command", f"/bin/echo {number}")
        with tools.background(["fsdispatch", "slave"]):
            ran = _run(
                "submit", "--array", "1-20", "--command", "/bin/true", "--priority", -1, "--wait"
            )
    return f"200 jobs of 20: the last submit {last:.2f} s; all run in {ran:.1f} s"


def _on_pool(what: str, work: Callable[[fsdispatch.Executor], Any], expected: object) -> str:
    with fsdispatch.Executor(slots=2) as pool:
        list(pool.map(time.sleep, [0.2, 0.2]))
        seconds, answer = timed(lambda: work(pool))
    assert answer == expected, answer
    return f"{what}: {seconds:.2f} s"


def chain() -> str:
    def work(pool: fsdispatch.Executor) -> Any:
        link: Any = 0
        for _ in range(2000):
            link = pool.submit(lambda n: n + 1, link)
        return link.result()

    return _on_pool("a chain of 2,000 calls", work, 2000)


def fan_in() -> str:
    def work(pool: fsdispatch.Executor) -> Any:
        return pool.submit(len, [pool.submit(abs, n) for n in range(20_000)]).result()

    return _on_pool("one call that needs 20,000", work, 20_000)


def shared_argument() -> str:
    data = itertools.repeat(os.urandom(50 << 20), 200)
    return _on_pool("200 calls that share 50 MB", lambda pool: set(pool.map(len, data)), {50 << 20})


def big_values() -> str:
    def work(pool: fsdispatch.Executor) -> int:
        return sum(map(len, pool.map(bytes.upper, (os.urandom(10 << 20) for _ in range(50)))))

    return _on_pool("50 calls with 10 MB in and out", work, 500 << 20)


def closures() -> str:
    def work(pool: fsdispatch.Executor) -> int:
        return sum(f.result() for f in [pool.submit(lambda n=n: n) for n in range(10_000)])

    return _on_pool("10,000 different lambdas", work, sum(range(10_000)))


def emits() -> str:
    def work(pool: fsdispatch.Executor) -> int:
        pool.submit(lambda: [fsdispatch.emit(n) for n in range(20_000)])
        return sum(pool.emitted())

    return _on_pool("20,000 emitted results", work, sum(range(20_000)))


def tuples() -> str:
    def work(pool: fsdispatch.Executor) -> int:
        space = pool.space()
        for number in range(1000):
            space.out("n", number)
        return sum(space.take("n", int)[1] for _ in range(1000))

    return _on_pool("1,000 tuples written and taken", work, sum(range(1000)))


def life_cycle() -> str:
    def once() -> None:
        with fsdispatch.Executor(slots=2) as pool:
            assert pool.submit(abs, -1).result() == 1

    once()
    return f"a private Executor, one call and shutdown: {timed(once)[0]:.2f} s"


AWKWARD = [
    big_output,
    big_folder,
    failures,
    many_jobs,
    chain,
    fan_in,
    shared_argument,
    big_values,
    closures,
    emits,
    tuples,
    life_cycle,
]


def main(options: Namespace) -> None:
    if options.only in "commands":
        commands()
    for measure in AWKWARD:
        if options.only in measure.__name__:
            with tools.scratch():
                print(f"- {measure()}", flush=True)
