"""The three files beside a task: `.out`, `.err` and `.result.json`.

`.result.json` is removed first and renamed into place last, so whenever it exists the other two
come from the attempt that it names. Every step can be repeated after a crash.

An `.out` or `.err` that is not ours is never overwritten: the user or the task itself may have
written it. The stream then goes to `.stdout` or `.stderr`, and `.result.json` says so.
"""

import errno
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from fsdispatch.core.records import Completed
from fsdispatch.share.disk import Writer
from fsdispatch.share.farm import FORMAT, Farm
from fsdispatch.share.logs import read_pieces
from fsdispatch.share.packs import JobFiles, Outcome

RESULT = "result.json"
SUFFIXES = {"out": ("out", "stdout"), "err": ("err", "stderr")}


class Publication(NamedTuple):
    task: int
    name: str
    summary: dict[str, Any] | None  # None withdraws a result that is out of date.
    completion: Completed | None
    outcome: Outcome | None
    superseded: Callable[[], Iterable[Outcome]]  # Earlier results, whose output may be there.


class Summary(NamedTuple):
    """What a `.result.json` says of the files around it."""

    attempt: str
    paths: dict[str, str]
    checks: dict[str, str]  # Of the streams that are not empty.
    input: str = ""


def attempt_name(files: JobFiles, completion: Completed | None) -> str:
    return f"{files.token}-{completion.slave}-{completion.ticket}" if completion else files.token


def publish(farm: Farm, files: JobFiles, item: Publication, writer: str) -> list[str]:
    """Returns the paths that were used in place of files that are not ours."""
    disk = farm.disk
    result = files.beside(item.name, RESULT)
    files.refuse_links(item.name)
    before = read_summary(farm, files, item.name)
    is_twin = before.input != item.name and before.input.lower() == item.name.lower()
    if is_twin and os.path.basename(before.input) in disk.list(os.path.dirname(result)):
        raise OSError(errno.EEXIST, f"SMB takes it for the result of {before.input}", result)
    if before.attempt:
        disk.recall(result)
    disk.remove(result)
    if item.summary is None:
        if before.attempt:
            farm.require_mounted()  # Or there only seemed to be nothing to remove.
        return []
    paths = {stream: _write_stream(farm, files, item, stream, before) for stream in SUFFIXES}
    summary = {
        "format": FORMAT,
        **item.summary,
        "attempt": attempt_name(files, item.completion),
        "files": {stream: os.path.basename(path) for stream, path in paths.items()},
        "checks": {s: check for s in SUFFIXES if (check := _check_of(farm, item.outcome, s))},
    }
    draft = os.path.join(os.path.dirname(result), f".fsdispatch-{files.token}-{writer}.json")
    text = json.dumps(summary).encode() + b"\n"
    disk.put(draft, text, "replace", files.file_mode, sync=True)
    disk.rename(draft, result)
    return [path for stream, path in paths.items() if not path.endswith(f".{stream}")]


def read_summary(farm: Farm, files: JobFiles, name: str) -> Summary:
    try:
        files.refresh_beside(name)
        summary = json.loads(farm.disk.read(files.beside(name, RESULT)))
        named, checks = summary.get("files", {}), dict(summary.get("checks", {}))
        paths = {
            stream: files.beside(name, other if named.get(stream, "").endswith(other) else usual)
            for stream, (usual, other) in SUFFIXES.items()
        }
    except FileNotFoundError:
        farm.require_mounted()
        return Summary("", {}, {})
    except (NotADirectoryError, IsADirectoryError, ValueError, AttributeError, TypeError):
        return Summary("", {}, {})
    return Summary(str(summary.get("attempt")), paths, checks, str(summary.get("input")))


def is_intact(farm: Farm, files: JobFiles, name: str, completion: Completed) -> bool:
    """Whether this attempt's files are still beside the task. Nobody misses an empty one."""
    found = read_summary(farm, files, name)
    return found.attempt == attempt_name(files, completion) and all(
        _is_there(farm, path) for stream, path in found.paths.items() if stream in found.checks
    )


def _is_there(farm: Farm, path: str) -> bool:
    """Not by `exists`, which also says no while the share is unwell."""
    for is_last_look in (False, True):
        try:
            farm.disk.read(path, 0, 1)
            return True
        except FileNotFoundError:
            if not is_last_look:
                farm.disk.list(os.path.dirname(path))  # NFS may remember it as missing.
    return False


def own_files(farm: Farm, files: JobFiles, name: str) -> Iterator[str]:
    """Those of the three that are still as the job wrote them, with the proof of that last."""
    found = read_summary(farm, files, name)
    if found.attempt.partition("-")[0] != files.token:
        return
    for stream, path in found.paths.items():
        with suppress(OSError):
            if os.path.isfile(path) and _check(farm, read_pieces(farm, path)) == found.checks.get(
                stream, ""
            ):
                yield path
    yield files.beside(name, RESULT)


def _write_stream(
    farm: Farm, files: JobFiles, item: Publication, stream: str, before: Summary
) -> str:
    outcome, completion = item.outcome, item.completion
    for suffix in SUFFIXES[stream]:
        target = files.beside(item.name, suffix)
        file: Writer | None = None
        try:
            file = farm.disk.open(target, "new", files.file_mode)
        except FileExistsError:
            if not _is_ours(farm, target, stream, item, before):
                continue
            farm.disk.recall(target)
        if outcome and completion and stream in outcome.detail.spilled:
            if file:
                file.close()
            spill = files.spill(completion.slave, completion.ticket, item.task, stream, item.name)
            _move_spill(farm, spill, target, outcome.detail.spilled[stream])
            return target
        content = _inline_output(outcome, stream)
        file = file or farm.disk.open(target, "replace", files.file_mode)
        try:
            file.write(0, content, sync=bool(content))
        finally:
            file.close()
        return target
    raise FileExistsError(errno.EEXIST, "Another file of that name is in the way", target)


def _move_spill(farm: Farm, spill: str, target: str, check: str) -> None:
    try:
        farm.disk.rename(spill, target)
    except FileNotFoundError:  # It was renamed before a crash, or its reply was lost.
        farm.disk.list(os.path.dirname(target))
        if _check(farm, read_pieces(farm, target)) != check:
            raise


def _is_ours(farm: Farm, path: str, stream: str, item: Publication, before: Summary) -> bool:
    """It holds an output of this task, or the start of one whose writing was cut short."""
    if os.path.islink(path) or os.path.isdir(path):
        return False
    whole = cache(lambda: _check(farm, read_pieces(farm, path)))
    if stream in before.checks and whole() == before.checks[stream]:
        return True
    for outcome in chain([item.outcome], item.superseded()):
        if outcome and stream in outcome.detail.spilled:
            if whole() in ("", outcome.detail.spilled[stream]):
                return True
            continue
        content = _inline_output(outcome, stream)
        if _is_part_of(content, farm.disk.read(path, 0, len(content) + 1)):
            return True
    return False


def _is_part_of(content: bytes, found: bytes) -> bool:
    """A write that was cut short leaves its start, with zeros for pages that never arrived."""
    if content.startswith(found):
        return True
    is_plausible = len(found) == len(content) or (any(found) and len(found) < len(content))
    return is_plausible and all(a in (0, b) for a, b in zip(found, content, strict=False))


def _inline_output(outcome: Outcome | None, stream: str) -> bytes:
    if outcome is None:
        return b""
    return outcome.stdout if stream == "out" else outcome.detail.stderr


def _check_of(farm: Farm, outcome: Outcome | None, stream: str) -> str:
    spilled = outcome.detail.spilled if outcome else {}
    return spilled.get(stream) or _check(farm, [_inline_output(outcome, stream)])


def _check(farm: Farm, pieces: Iterable[bytes]) -> str:
    """Empty for no content."""
    check, is_empty = farm.seal.running_check(), True
    for data in pieces:
        check.update(data)
        is_empty = is_empty and not data
    return "" if is_empty else check.hexdigest()
