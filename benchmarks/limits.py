"""A million queued lines, an idle slave, and start-up."""

import statistics
import time
from argparse import Namespace
from pathlib import Path

import psutil

from benchmarks import tools
from benchmarks.tools import background, command, ledger, row, timed, wait_until, write_lines

MASTER = ["fsdispatch", "master"]


def _peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def million() -> None:
    lines = [f"touch started; sleep 1000 # {number}" for number in range(1_000_000)]
    listing = write_lines("million.txt", lines)
    slave = ["fsdispatch", "slave", "-j", "2"]
    began = time.perf_counter()
    with background([*MASTER, listing], slave) as (master, _):
        wait_until(Path("started").exists)
        row("a million lines: first task starts", f"{time.perf_counter() - began:.2f} s")
        wait_until(lambda: ledger("listing_closed"), 0.05)
        row("all are in the ledger", f"{time.perf_counter() - began:.2f} s")
        row("master's peak memory", f"{_peak_mb(master.pid):.0f} MB")
        row(
            "status",
            f"{statistics.median(command('fsdispatch', 'status')[0] for _ in range(3)):.2f} s",
        )
        master.kill()
        master.wait()
        began = time.perf_counter()
        with background(MASTER):
            wait_until(lambda: len(ledger("term_began")) == 2, 0.01)
            row("master restarts", f"{time.perf_counter() - began:.2f} s")
        began = time.perf_counter()
        with background([*MASTER, listing]) as (again,):
            wait_until(lambda: len(ledger("listing_closed")) == 2, 0.05)
            seconds = time.perf_counter() - began
            row(
                "restarts and matches every line again",
                f"{seconds:.2f} s, {_peak_mb(again.pid):.0f} MB",
            )


def growth() -> None:
    seconds = []
    for count in (100_000, 1_000_000):
        listing = write_lines(f"lines{count}.txt", [str(number) for number in range(count)])
        took, output = command(
            "fsdispatch", "run", listing, "--filter", "cat", "-j", 2, "--flags", count
        )
        assert output == Path(listing).read_bytes()
        seconds.append(took)
    row(
        "100,000 and 1,000,000 filter lines",
        f"{seconds[0]:.1f} s, {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.1f}x",
    )
    row(
        "status with a million done",
        f"{command('fsdispatch', 'status', '--flags', count)[0]:.2f} s",
    )


def idle() -> None:
    with background([*MASTER, "--watch"], ["fsdispatch", "slave", "-j", "8"]) as (_, slave):
        command("fsdispatch", "submit", "--array", "1-50", "--command", "echo", "--wait")
        family = psutil.Process(slave.pid)
        wait_until(lambda: len(family.children(recursive=True)) == 1, 0.5)
        processes = [family, *family.children()]

        def cpu_seconds() -> float:
            paths = (
                p for each in processes for p in Path(f"/proc/{each.pid}/task").glob("*/schedstat")
            )
            return sum(int(path.read_text().split()[0]) for path in paths) / 1e9

        before = cpu_seconds()
        seconds, _ = timed(lambda: time.sleep(20))
        share = (cpu_seconds() - before) / seconds
        memory = [each.memory_full_info() for each in processes]
        resident = " + ".join(f"{each.rss / 2**20:.0f}" for each in memory)
        proportional = sum(each.pss for each in memory) / 2**20
        row(
            "idle slave and its supervisor",
            f"{resident} MB resident, {proportional:.0f} MB proportional",
        )
        row("their share of a core", f"{share:.2%}")


def start_up() -> None:
    seconds = statistics.median(command("fsdispatch", "--help")[0] for _ in range(15))
    row("fsdispatch --help", f"{seconds * 1000:.0f} ms")


def main(options: Namespace) -> None:
    tools.header("what", "measured")
    for measure in (million, growth, idle, start_up):
        if options.only in measure.__name__:
            with tools.scratch():
                measure()
