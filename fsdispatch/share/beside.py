"""The three files beside a task: `.out`, `.err` and `.result.json`.

`.result.json` is removed first and renamed into place last, so whenever it exists the other two
come from the attempt that it names. Every step can be repeated after a crash.
"""

import json
import os
from typing import Any, NamedTuple

from fsdispatch.core.records import Completed
from fsdispatch.share.farm import FORMAT, Farm
from fsdispatch.share.packs import JobFiles, Outcome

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
    disk.remove(result)
    if item.summary is None:
        return
    outcome, completion = item.outcome, item.completion
    streams = {"out": outcome.stdout, "err": outcome.detail.stderr} if outcome else {}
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
            content = streams.get(stream, b"")
            disk.put(target, content, "replace", files.file_mode, sync=bool(content))
    summary = {"format": FORMAT, **item.summary, "attempt": attempt_name(files, completion)}
    draft = os.path.join(os.path.dirname(result), f".fsdispatch-{files.token}-{writer}.json")
    disk.put(draft, json.dumps(summary).encode() + b"\n", "replace", files.file_mode, sync=False)
    disk.rename(draft, result)


def is_published(farm: Farm, files: JobFiles, name: str, completion: Completed) -> bool:
    """Whether the files beside the task are still those of this attempt."""
    try:
        summary = json.loads(farm.disk.read(files.beside(name, RESULT)))
    except (FileNotFoundError, ValueError):
        return False
    return isinstance(summary, dict) and summary.get("attempt") == attempt_name(files, completion)
