"""What the benchmarks share: scratch folders, processes and clocks."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).parent.parent
REPEATS = 3


@contextmanager
def scratch(parent: str | None = None) -> Iterator[Path]:
    """A fresh working folder, whose farm is ./flags."""
    os.environ["FSDISPATCH_FLAGS"] = "flags"
    os.environ["PYTHONPATH"] = str(PROJECT)
    with (
        tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder,
        chdir(folder),
    ):
        yield Path(folder)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result


def command(*argv: object, status: int = 0, stdin: str | None = None) -> tuple[float, bytes]:
    """How long a whole command takes, and what it prints."""
    with open(stdin or os.devnull, "rb") as source:
        words = [str(word) for word in argv]
        seconds, done = timed(lambda: subprocess.run(words, stdin=source, capture_output=True))
    assert done.returncode == status, (words, done.stderr[-2000:])
    return seconds, done.stdout


@contextmanager
def background(*commands: list[str]) -> Iterator[list[subprocess.Popen[bytes]]]:
    quiet = subprocess.DEVNULL
    started = [subprocess.Popen(argv, stdin=quiet, stdout=quiet, stderr=quiet) for argv in commands]
    try:
        yield started
    finally:
        for process in started:
            process.terminate()
        for process in started:
            process.wait()


def wait_until(
    condition: Callable[[], object], pause: float = 0.002, patience: float = 900
) -> None:
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)


def write_lines(name: str, lines: list[str]) -> str:
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


def ledger(event: str, farm: str = "flags") -> list[dict[str, Any]]:
    segments = sorted(Path(farm).glob("ledger/*.jsonl"))
    lines = (line for path in segments for line in path.read_text().split("\n")[:-1])
    return [json.loads(line) for line in lines if f'"event":"{event}"' in line]


def last_job_seconds() -> float:
    """From the master's reading of the last job to its last result, on the master's clock."""
    return float(ledger("completed")[-1]["time"] - ledger("job_opened")[-1]["time"])


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))
