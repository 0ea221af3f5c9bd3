"""The peers, each behind the same two interfaces, with their servers up before the clock starts."""

import os
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import fsdispatch
from benchmarks.tools import wait_until

Commands = Callable[[list[list[str]]], None]


class Pool(NamedTuple):
    submit: Callable[..., Any]
    gather: Callable[[list[Any]], list[Any]]
    map: Callable[..., Any] | None = None


def _results(futures: list[Any]) -> list[Any]:
    return [future.result() for future in futures]


def _run(argv: list[str]) -> tuple[int, bytes]:
    done = subprocess.run(argv, capture_output=True)
    return done.returncode, done.stdout


@contextmanager
def pool(name: str, slots: int) -> Iterator[Pool]:
    if name == "Ray":
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        ray.init(
            num_cpus=slots,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            logging_level="ERROR",
        )
        remotes: dict[object, Any] = {}

        def submit(function: Callable[..., Any], *args: object) -> Any:
            if function not in remotes:
                remotes[function] = ray.remote(function)
            return remotes[function].remote(*args)

        try:
            yield Pool(submit, ray.get)
        finally:
            ray.shutdown()
    elif name == "dask":
        from distributed import Client

        workers = min(slots, 2)
        options = {"dashboard_address": None, "host": "127.0.0.1", "silence_logs": 50}
        with Client(n_workers=workers, threads_per_worker=slots // workers, **options) as client:
            yield Pool(lambda *call: client.submit(*call, pure=False), client.gather)
    else:
        with (
            fsdispatch.Executor(slots=slots)
            if name == "fsdispatch"
            else ProcessPoolExecutor(slots) as executor
        ):
            yield Pool(executor.submit, _results, executor.map)


@contextmanager
def commands(name: str, slots: int) -> Iterator[Commands]:
    if name == "HyperQueue":
        with _hyperqueue(slots) as run:
            yield run
        return
    with pool(name, slots) as calls:

        def run_as_calls(argvs: list[list[str]]) -> None:
            outcomes = calls.gather([calls.submit(_run, argv) for argv in argvs])
            assert [code for code, _ in outcomes] == [0] * len(argvs)

        yield run_as_calls


@contextmanager
def _hyperqueue(slots: int) -> Iterator[Commands]:
    from hyperqueue import JobState
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    with LocalCluster(worker_config=WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()

        def run(argvs: list[list[str]]) -> None:
            job, marker = JobState(), Path("hq-done").absolute()
            tasks = [job.program(argv, stdout=None, stderr=None) for argv in argvs]
            # Its own wait polls once a second. This task runs only if all the others succeed.
            job.program(["touch", str(marker)], deps=tasks, stdout=None, stderr=None)
            client.submit(job)
            wait_until(marker.exists)
            marker.unlink()

        yield run
