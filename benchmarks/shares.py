"""Tiny Python tasks over real NFS and SMB, with 1 ms added to every round trip.

The submitter is on client 1 and two workers are on client 2. The clock runs from the first
submission until every task is known to be done, with the workers already up.
"""

import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsdispatch
from benchmarks import tools
from benchmarks.tools import background, command, timed, wait_until

PROTOCOLS = ("nfs3", "nfs4", "smb")
OUR_TASKS = 50_000
PEER_TASKS = 300  # They slow down as their queues grow, so this flatters them.
IDLE_SECONDS = 20


def same(value: int) -> int:
    return value


def _requests(*clients: int) -> int:
    counts = (command("lab", "rpcs", client)[1].split()[1::2] for client in clients)
    return sum(int(count) for each in counts for count in each)


def _queue(who: str, path: str) -> tuple[Callable[[], Any], Callable[[], bool], Callable[[], int]]:
    """How to add a task, run one if there is any, and count those that are left."""
    if who == "dirq":
        from dirq.QueueSimple import QueueSimple

        queue = QueueSimple(path)

        def work() -> bool:
            names = [
                name for name in queue if queue.lock(name) and (queue.get(name), queue.remove(name))
            ]
            return bool(names)

        return lambda: queue.add(b"7"), work, queue.count
    if who == "huey":
        from huey import FileHuey

        huey = FileHuey("benchmark", path=path)
        task = huey.task(name="same")(same)
        return (
            lambda: task(7),
            lambda: bool((t := huey.dequeue()) and huey.execute(t)),
            huey.pending_count,
        )
    from taskqueue import PrintTask, TaskQueue
    from taskqueue.taskqueue import QueueEmptyError

    tasks = TaskQueue(f"fq://{path}", progress=False)

    def lease_and_run() -> bool:
        try:
            leased = tasks.lease(seconds=60)
        except QueueEmptyError:
            return False
        leased.execute()
        tasks.delete(leased)
        return True

    return lambda: tasks.insert(PrintTask()), lease_and_run, lambda: tasks.enqueued


def _work_for(who: str, number: str) -> None:
    _, work, _ = _queue(who, f"/mnt/c2/{who}")
    Path(f"/tmp/{who}{number}").touch()
    while True:
        try:
            if not work():
                time.sleep(0.005)
        except OSError:  # Another worker got there first.
            continue


def _peer_rate(who: str) -> float:
    add, _, left = _queue(who, f"/mnt/c1/{who}")
    worker = ["lab", "on", "c2", sys.executable, "-m", "benchmarks.shares", who]
    with background([*worker, "1"], [*worker, "2"]):
        wait_until(lambda: all(Path(f"/tmp/{who}{n}").exists() for n in "12"), 0.2)
        began = time.perf_counter()
        for _ in range(PEER_TASKS):
            add()
        # A queue that stalls is credited with what it has finished by then.
        wait_until(lambda: not left() or time.perf_counter() - began > 90, 0.05)
        return (PEER_TASKS - left()) / (time.perf_counter() - began)


def _ours() -> str:
    from benchmarks.shares import same

    slave = ["lab", "on", "c2", "fsdispatch", "slave", "-j", "2", "--flags", "/mnt/c2/flags"]
    with background(slave), fsdispatch.Executor("/mnt/c1/flags") as pool:
        list(pool.map(time.sleep, [0.5] * 4))
        list(pool.map(same, range(100)))
        before = _requests(1, 2)
        seconds, answers = timed(lambda: list(pool.map(same, range(OUR_TASKS))))
        per_task = (_requests(1, 2) - before) / OUR_TASKS
        assert answers == list(range(OUR_TASKS))
        time.sleep(3)
        before = _requests(2)
        time.sleep(IDLE_SECONDS)
        idle = (_requests(2) - before) / IDLE_SECONDS
        start, _ = timed(lambda: pool.submit(same, 7).result())
    return f"{OUR_TASKS / seconds} {per_task} {idle} {start}"


def _in_lab(protocol: str, who: str) -> list[float]:
    lab = [tools.PROJECT / "tests/lab/netfs-lab", "--fs", protocol, "--delay", "1", "--"]
    argv = [*lab, sys.executable, "-m", "benchmarks.shares", who]
    output = subprocess.check_output(argv, cwd=tools.PROJECT, text=True)
    return [float(word) for word in output.splitlines()[-1].split()]


def main(options: Namespace) -> None:
    tools.header("share", "fsdispatch", "requests a task", "idle slave", "then one call", "peers")
    for protocol in (each for each in PROTOCOLS if options.only in each):
        rate, per_task, idle, start = _in_lab(protocol, "fsdispatch")
        peers = {
            who: _in_lab(protocol, who)[0]
            for who in ("task-queue", "huey", "dirq")
            if not options.alone
        }
        cells = [
            f"{who} {r:,.0f}/s ({rate / r:,.0f}x)" if r else f"{who} stalled"
            for who, r in peers.items()
        ]
        tools.row(
            protocol,
            f"{rate:,.0f}/s",
            f"{per_task:.3f}",
            f"{idle:.1f} requests/s",
            f"{start:.2f} s",
            "; ".join(cells),
        )


if __name__ == "__main__":
    if len(sys.argv) > 2:
        _work_for(*sys.argv[1:])
    print(_ours() if sys.argv[1] == "fsdispatch" else _peer_rate(sys.argv[1]))
