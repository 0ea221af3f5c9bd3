"""How many slaves one master keeps busy, and the attractor example's speed-up."""

import resource
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any

import psutil

from benchmarks import tools
from benchmarks.tools import background, command, ledger, row, wait_until, write_lines
from fsdispatch.master.election import MasterSettings
from fsdispatch.master.thread import MasterThread
from fsdispatch.share.disk import Disk, Writer
from fsdispatch.share.locate import open_or_create

ROUND_TRIP_SECONDS = 0.001
STAND_IN_SECONDS = 0.5
PLOT = tools.PROJECT / "docs" / "speed-up.svg"


def _requests(count: int) -> None:
    time.sleep(count * ROUND_TRIP_SECONDS)


class DelayedWriter(Writer):
    def write(self, offset: int, data: bytes, *, sync: bool) -> None:
        _requests(2)
        super().write(offset, data, sync=False)


class DelayedDisk(Disk):
    """Each call waits for as many round trips as it takes over NFS."""

    def __init__(self) -> None:
        super().__init__(local=False)
        self._real = Disk(local=True)

    def read(self, *arguments: Any) -> bytes:
        _requests(3)
        return self._real.read(*arguments)

    def list(self, path: str) -> list[str]:
        names = self._real.list(path)
        _requests(1 + len(names) // 1000)
        return names

    def open(self, *arguments: Any, **options: Any) -> Writer:
        _requests(2)
        writer = self._real.open(*arguments, **options)
        writer.__class__ = DelayedWriter
        return writer


@contextmanager
def _delayed_master() -> Iterator[None]:
    farm = open_or_create(None)
    farm.disk = DelayedDisk()
    master = MasterThread(farm, MasterSettings())
    master.start()
    try:
        yield
    finally:
        master.stop()
        master.join()
        master.check()


def _keep_busy(
    label: str, slaves: int, seconds: float, rounds: int, master: psutil.Process
) -> None:
    wait_until(lambda: len(ledger("slave_joined")) == slaves, 1)
    command("fsdispatch", "submit", write_lines("warm", ["sleep 1"] * slaves), "--wait")
    listing = write_lines(f"sleep{seconds}.txt", [f"sleep {seconds}"] * slaves * rounds)
    before = sum(master.cpu_times()[:2])
    whole = command("fsdispatch", "submit", listing, "--wait")[0]
    cpu = (sum(master.cpu_times()[:2]) - before) / whole
    took = tools.last_job_seconds()
    facts = f"{seconds * rounds / took:.0%}", f"{slaves * rounds / took:,.0f}/s", f"{cpu:.0%}"
    row(label, f"{rounds} of {seconds} s", *facts, len(ledger("slave_gone")))


def real() -> None:
    slaves = [["fsdispatch", "slave", "-j", "1"]] * 200
    with background(["fsdispatch", "master", "--watch"], *slaves) as (master, *_):
        for seconds, rounds in ((5, 3), (1, 10)):
            _keep_busy("200 real", 200, seconds, rounds, psutil.Process(master.pid))


def simulated() -> None:
    for slaves in (500, 2000):
        crowd = [sys.executable, "-m", "benchmarks.crowd", str(slaves)]
        with tools.scratch(), _delayed_master(), background(crowd):
            _keep_busy(f"{slaves:,} simulated", slaves, 15, 2, psutil.Process())


def speed_up() -> None:
    from matplotlib.figure import Figure

    Path("tasks").mkdir()
    for number in range(100):
        Path(f"tasks/orbit{number}.sh").write_text(f"#!/bin/sh\nexec sleep {STAND_IN_SECONDS}\n")
    counts, measured = [1, 2, 3, 4, 5, 7, 10, 12, 15, 17, 20, 24, 25, 30], []
    for slaves in counts:
        tasks = Path("tasks").absolute()
        farm = [["fsdispatch", "master", "--watch"], *[["fsdispatch", "slave", "-j", "1"]] * slaves]
        with tools.scratch(), background(*farm):
            wait_until(lambda wanted=slaves: len(ledger("slave_joined")) == wanted, 0.5)
            command("fsdispatch", "submit", write_lines("warm", ["sleep 1"] * slaves), "--wait")
            command("fsdispatch", "submit", tasks, "--wait")
            measured.append(100 * STAND_IN_SECONDS / tools.last_job_seconds())
    shares = [each * ceil(100 / n) / 100 for n, each in zip(counts, measured, strict=True)]
    print(
        f"\nSpeed-up on 30 slaves: {measured[-1]:.1f} of 25. At worst {min(shares):.1%} of ideal."
    )
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    every = range(1, 31)
    axes.step(
        every,
        [100 / ceil(100 / n) for n in every],
        where="mid",
        color="0.6",
        label="ideal: 100 / ceil(100 / N)",
    )
    axes.plot(counts, measured, "o", label="fsdispatch")
    axes.set(
        xlabel="slaves", ylabel="speed-up", title="100 scripts of 0.5 s", xlim=(0, 31), ylim=(0, 27)
    )
    axes.legend(frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def main(options: Namespace) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    tools.header("slaves", "tasks each", "busy", "tasks", "master's share of a core", "slaves lost")
    for measure in (real, simulated, speed_up):
        if options.only in measure.__name__:
            with tools.scratch():
                measure()
