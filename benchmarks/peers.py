"""Each kind of task on local disk. Every contestant runs in a process of its own, in turn."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fsdispatch
from benchmarks import rivals, tools
from benchmarks.tools import command, timed, write_lines

OURS = "fsdispatch"
WHOLE = "fsdispatch, whole command"
PIPE_PART = "parallel --pipepart"
BARE = "bare loop"
PATIENCE_SECONDS = 7  # A contestant that has taken this long is not repeated.
SERVERS = ["HyperQueue", "Ray", "dask"]

Trial = Generator[float, None, None]  # Yields the seconds that each repeat took.


class Work(NamedTuple):
    trial: Callable[[str], Trial]
    contestants: list[str]
    show: Callable[[float], str]


def _as_commands(who: str, argvs: list[list[str]], slots: int) -> Trial:
    listing = write_lines("commands.txt", [shlex.join(argv) for argv in argvs])
    if who in SERVERS:
        with rivals.commands(who, slots) as run:
            run([["sleep", "0.2"]] * slots * 2)
            while True:
                yield timed(lambda: run(argvs))[0]
    for repeat in range(tools.REPEATS):
        if who == "GNU parallel":
            yield command("parallel", "-j", slots, stdin=listing)[0]
        else:
            fresh = write_lines(f"commands{repeat}.txt", [shlex.join(argv) for argv in argvs])
            yield command(OURS, "run", fresh, "-j", slots, "--flags", f"flags{repeat}")[0]


def true_lines(who: str) -> Trial:
    while who == BARE:
        once = "os.waitpid(os.posix_spawn('/bin/true', ['true'], env), 0)"
        spawn = f"import os\nenv = dict(os.environ)\nfor _ in range(2500): {once}"
        both = f"{sys.executable} -c {shlex.quote(spawn)}"
        yield command("sh", "-c", f"{both} & {both}; wait")[0]
    yield from _as_commands(who, [["/bin/true"]] * 5000, 2)


def _folder(name: str, count: int, suffix: str, text: str) -> list[str]:
    Path(name).mkdir()
    paths = [f"{name}/task{number}{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        Path(path).write_text(text.format(number))
        Path(path).chmod(0o755)
    return paths


def shell_scripts(who: str) -> Trial:
    for repeat in range(tools.REPEATS):
        paths = _folder(f"tasks{repeat}", 2000, ".sh", "#!/bin/sh\necho {}\n")
        os.sync()
        if who == OURS:
            seconds = command(OURS, "run", f"tasks{repeat}", "-j", 2, "--flags", f"flags{repeat}")[
                0
            ]
        else:
            listing = write_lines("scripts.txt", paths)
            seconds = command("parallel", "-j", 2, "--results", "{}.out", "{}", stdin=listing)[0]
        assert [Path(f"{path}.out").read_text() for path in paths] == [
            f"{n}\n" for n in range(2000)
        ]
        yield seconds


def filter_lines(who: str) -> Trial:
    listing = write_lines("lines.txt", [str(number) for number in range(200_000)])
    expected = Path(listing).read_bytes()
    while True:
        if who == OURS:
            seconds, output = command(OURS, "run", "-", "--filter", "cat", "-j", 2, stdin=listing)
        else:
            seconds, output = timed(lambda: _through_cat(expected.splitlines(keepends=True)))
        assert output == expected
        yield seconds


def _through_cat(lines: list[bytes]) -> bytes:
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        assert cat.stdin and cat.stdout
        into, out_of, answers = cat.stdin.fileno(), cat.stdout.fileno(), []
        for line in lines:
            os.write(into, line)
            answers.append(os.read(out_of, 4096))
    return b"".join(answers)


def _gigabyte(who: str, *, as_stream: bool) -> Trial:
    """Each contestant cuts blocks of 1 MiB, keeps the outputs in order, and has one priority."""
    block = b"".join(b"%15d\n" % number for number in range(1 << 16))
    with open("big.txt", "wb") as file:
        file.writelines([block] * 1024)
    os.sync()
    source = "-" if as_stream else "big.txt"
    ours = f"{OURS} run {source} --pipe --again --nice 0 -j 2 --command 'wc -l'"
    line = ours if who == OURS else "parallel --pipe -k -j 2 wc -l"
    if who == PIPE_PART:
        line = "parallel --pipepart -a big.txt --block 1M -k -j 2 wc -l"
    while True:
        seconds, output = command("sh", "-c", "cat | " * as_stream + line, stdin="big.txt")
        assert sum(map(int, output.split())) == 1 << 26
        yield seconds


def numpy_scripts(who: str) -> Trial:
    text = "import numpy\nprint(numpy.arange({}).sum())\n"
    if who != OURS:
        os.environ["OMP_NUM_THREADS"] = "1"  # As fsdispatch does by itself.
        paths = _folder("tasks", 200, ".py", text)
        yield from _as_commands(who, [[sys.executable, os.path.abspath(p)] for p in paths], 2)
    for repeat in range(tools.REPEATS):
        paths = _folder(f"tasks{repeat}", 200, ".py", text)
        options = ("--preload", "numpy", "-j", 2, "--flags", f"flags{repeat}")
        seconds = command(OURS, "run", f"tasks{repeat}", *options)[0]
        assert [int(Path(f"{p}.out").read_text()) for p in paths] == [
            sum(range(n)) for n in range(200)
        ]
        yield seconds


def same(value: int) -> int:
    return value


def add(one: int, other: int) -> int:
    return one + other


def fibonacci(n: int) -> Any:
    if n < 2:
        return n
    return fsdispatch.spawn(
        add, fsdispatch.spawn(fibonacci, n - 1), fsdispatch.spawn(fibonacci, n - 2)
    )


def _on_pool(who: str, work: Callable[[rivals.Pool], object], expected: object) -> Trial:
    with rivals.pool(who, 2) as pool:
        pool.gather([pool.submit(same, number) for number in range(50)])
        while True:
            seconds, answer = timed(lambda: work(pool))
            assert answer == expected
            yield seconds


def submits(who: str) -> Trial:
    numbers = list(range(20_000))
    return _on_pool(who, lambda pool: pool.gather([pool.submit(same, n) for n in numbers]), numbers)


def promises(who: str) -> Trial:
    def graph(pool: rivals.Pool, n: int) -> Any:
        """The peers get the leaves and sums ready-made, which spares them 10,945 tasks."""
        if who == OURS:
            return pool.submit(fibonacci, n)
        return (
            pool.submit(same, n)
            if n < 2
            else pool.submit(add, graph(pool, n - 1), graph(pool, n - 2))
        )

    return _on_pool(who, lambda pool: pool.gather([graph(pool, 20)]), [6765])


def latency(who: str) -> Trial:
    with rivals.pool(who, 2) as pool:

        def one_call() -> float:
            time.sleep(0.02)
            seconds, answer = timed(lambda: pool.gather([pool.submit(same, 7)]))
            assert answer == [7]
            return seconds

        while True:
            yield statistics.median(one_call() for _ in range(100))


def _sleeps(who: str, seconds: list[float], slots: int) -> Trial:
    argvs = [["sleep", str(each)] for each in seconds]
    if who != OURS:
        yield from _as_commands(OURS if who == WHOLE else who, argvs, slots)
        return
    with tools.background([OURS, "master", "--watch"], [OURS, "slave", "-j", str(slots)]):
        command(OURS, "submit", write_lines("warm.txt", ["sleep 0.2"] * slots * 2), "--wait")
        for repeat in range(tools.REPEATS):
            listing = write_lines(f"sleeps{repeat}.txt", [shlex.join(argv) for argv in argvs])
            command(OURS, "submit", listing, "--wait")
            yield tools.last_job_seconds()


def many_slots(who: str) -> Trial:
    return _sleeps(who, [0.5] * 640, 64)


def skewed(who: str) -> Trial:
    # Placed so that a scheduler that takes them in order can finish in 3.13 s.
    return _sleeps(who, [0.01] * 100 + [3] * 4 + [0.01] * 900, 8)


def _rate(count: int) -> Callable[[float], str]:
    return lambda seconds: f"{count / seconds:,.0f}/s"


_EVERY_PEER = [*SERVERS, "GNU parallel"]
WORKS = {
    "5,000 lines of /bin/true": Work(true_lines, [*_EVERY_PEER, BARE], _rate(5000)),
    "2,000 shell scripts": Work(shell_scripts, ["GNU parallel"], _rate(2000)),
    "200,000 lines through cat": Work(filter_lines, [BARE], _rate(200_000)),
    "1 GB through wc -l, from a file": Work(
        partial(_gigabyte, as_stream=False), ["GNU parallel", PIPE_PART], lambda s: f"{s:.2f} s"
    ),
    "1 GB through wc -l, from a pipe": Work(
        partial(_gigabyte, as_stream=True), ["GNU parallel"], lambda s: f"{s:.2f} s"
    ),
    "20,000 submit calls": Work(submits, ["ProcessPoolExecutor", "Ray"], _rate(20_000)),
    "Fibonacci f(20)": Work(promises, ["Ray", "dask"], lambda s: f"{s:.2f} s"),
    "200 numpy scripts": Work(numpy_scripts, _EVERY_PEER, _rate(200)),
    "one call when idle": Work(latency, ["Ray", "dask"], lambda s: f"{s * 1000:.2f} ms"),
    "640 sleeps on 64 slots": Work(
        many_slots, [WHOLE, *_EVERY_PEER], lambda s: f"{5 / s:.1%} busy"
    ),
    "skewed mix on 8 slots": Work(skewed, [WHOLE, *_EVERY_PEER], lambda s: f"{s:.2f} s"),
}


def _measure(work: str, who: str) -> float:
    argv = [sys.executable, "-m", "benchmarks.peers", work, who]
    return float(command(*argv)[1].rpartition(b"median ")[2].split()[0])


def main(options: Namespace) -> None:
    tools.header("work", "fsdispatch", "others, and how many times faster fsdispatch is")
    for name, work in WORKS.items():
        if options.only in name:
            ours = _measure(name, OURS)
            others = {
                who: _measure(name, who)
                for who in work.contestants
                if not options.alone or who == WHOLE
            }
            cells = [f"{who} {work.show(s)} ({s / ours:.2f}x)" for who, s in others.items()]
            tools.row(name, work.show(ours), "; ".join(cells))


if __name__ == "__main__":
    from benchmarks.peers import WORKS as IMPORTED  # So that functions travel by name.

    with tools.scratch():
        trial = IMPORTED[sys.argv[1]].trial(sys.argv[2])
        seconds = [next(trial)]
        while len(seconds) < tools.REPEATS and sum(seconds) < PATIENCE_SECONDS:
            seconds.append(next(trial))
        trial.close()
    print("median", statistics.median(seconds))
