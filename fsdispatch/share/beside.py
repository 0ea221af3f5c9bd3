"""The three files beside a task: `.out`, `.err` and `.result.json`.

`.result.json` is removed first and renamed into place last, so whenever it exists the other two
come from the attempt that it names. Every step can be repeated after a crash.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fsdispatch.core.job import Job
from fsdispatch.core.records import Completed
from fsdispatch.share.farm import FORMAT, Farm
from fsdispatch.share.logs import read_pieces
from fsdispatch.share.packs import JobFiles, Outcome, Store

RESULT = "result.json"


class Publication(NamedTuple):
    task: int
    name: str
    summary: dict[str, Any] | None  # None withdraws a result that is out of date.
    completion: Completed | None = None
    outcome: Outcome | None = None


def attempt_name(files: JobFiles, completion: Completed | None) -> str:
    return f"{files.token}-{completion.slave}-{completion.ticket}" if completion else files.token


def publish(farm: Farm, files: JobFiles, item: Publication, writer: str) -> None:
    disk = farm.disk
    result = files.beside(item.name, RESULT)
    files.refresh_beside(item.name)
    files.refuse_links(item.name)
    disk.remove(result)
    if item.summary is None:
        return
    outcome, completion = item.outcome, item.completion
    for stream in ("out", "err"):
        target = files.beside(item.name, stream)
        if outcome and completion and stream in outcome.detail.spilled:
            spill = files.spill(completion.slave, completion.ticket, item.task, stream, item.name)
            try:
                disk.rename(spill, target)
            except FileNotFoundError:  # It was renamed before a crash, or its reply was lost.
                names = disk.list(os.path.dirname(target))
                if os.path.basename(spill) in names or os.path.basename(target) not in names:
                    raise
        else:
            content = _inline_output(outcome, stream)
            disk.put(target, content, "replace", files.file_mode, sync=bool(content))
    summary = {"format": FORMAT, **item.summary, "attempt": attempt_name(files, completion)}
    draft = os.path.join(os.path.dirname(result), f".fsdispatch-{files.token}-{writer}.json")
    text = json.dumps(summary).encode() + b"\n"
    disk.put(draft, text, "replace", files.file_mode, sync=not disk.local)  # To hear of no room.
    disk.rename(draft, result)


def is_published(farm: Farm, files: JobFiles, name: str, completion: Completed) -> bool:
    """Whether the files beside the task are still those of this attempt."""
    return _published_attempt(farm, files, name) == attempt_name(files, completion)


def own_files(store: Store, job: Job, task: int, name: str) -> Iterator[str]:
    """Those of the three that are still as the job wrote them, with the proof of that last."""
    farm, files, completion = store.farm, store.files(job), job.completion_of(task)
    if _published_attempt(farm, files, name).partition("-")[0] != files.token:
        return
    for stream in ("out", "err"):
        path = files.beside(name, stream)
        with suppress(OSError):
            outcome = store.outcome(job, completion, task) if completion else None
            if os.path.isfile(path) and _holds_output(farm, path, outcome, stream):
                yield path
    yield files.beside(name, RESULT)


def _published_attempt(farm: Farm, files: JobFiles, name: str) -> str:
    try:
        files.refresh_beside(name)
        summary = json.loads(farm.disk.read(files.beside(name, RESULT)))
    except FileNotFoundError:
        if not farm.is_mounted():
            raise
        return ""
    except (NotADirectoryError, IsADirectoryError, ValueError):
        return ""
    return str(summary.get("attempt")) if isinstance(summary, dict) else ""


def _inline_output(outcome: Outcome | None, stream: str) -> bytes:
    if outcome is None:
        return b""
    return outcome.stdout if stream == "out" else outcome.detail.stderr


def _holds_output(farm: Farm, path: str, outcome: Outcome | None, stream: str) -> bool:
    if outcome is None or stream not in outcome.detail.spilled:
        content = _inline_output(outcome, stream)
        return farm.disk.read(path, 0, len(content) + 1) == content
    check = farm.seal.running_check()
    for data in read_pieces(farm, path):
        check.update(data)
    return check.hexdigest() == outcome.detail.spilled[stream]
