"""The three files beside a task: `.out`, `.err` and `.result.json`.

`.result.json` is removed first and renamed into place last, so whenever it exists the other two
come from the attempt that it names. Every step can be repeated after a crash.

A file that fsdispatch did not write, or that was edited since, is never overwritten. The user or
the task itself may have written it. Each of the three has a second name for that case.
"""

import errno
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from fsdispatch.core.records import Completed
from fsdispatch.errors import FarmError
from fsdispatch.share import codec, format1
from fsdispatch.share.append_file import read_pieces
from fsdispatch.share.disk import Writer
from fsdispatch.share.farm import FORMAT, TOKEN, FarmFolder
from fsdispatch.share.packs import JobFiles, Outcome

SUMMARY_SUFFIXES = ("result.json", "fsdispatch.result.json")
SUFFIXES = {"out": ("out", "stdout"), "err": ("err", "stderr")}


class Summary(msgspec.Struct):
    """What a `.result.json` says of the files around it. With no attempt, there is none."""

    attempt: str = ""
    input: str = ""
    files: dict[str, str] = {}
    checks: dict[str, str] = {}  # Of the streams that are not empty.
    submitted: tuple[str, float] = ("", 0.0)  # The master's host, and the time on its clock.
    path: str = ""  # Where it is or may be written. Empty if other files have both of its names.

    @property
    def token(self) -> str:
        return self.attempt.partition("-")[0]


class Publication(NamedTuple):
    task: int
    name: str
    summary: dict[str, Any] | None  # None withdraws a result that is out of date.
    completion: Completed | None
    outcome: Outcome | None
    superseded: Callable[[], Iterable[Outcome | None]]  # Their output may still be there.
    is_repeat: bool  # An earlier try at publishing this task may have been cut short.


def attempt_name(files: JobFiles, completion: Completed | None) -> str:
    return f"{files.token}-{completion.slave}-{completion.ticket}" if completion else files.token


def publish(
    farm: FarmFolder, files: JobFiles, item: Publication, before: Summary, writer: str
) -> list[str]:
    """Replace the files of `before`. Returns the paths that were used under their second names."""
    disk, result = farm.disk, before.path
    files.refuse_links(item.name)
    if item.summary is None:
        _withdraw(farm, files, item, before)
        return []
    if not result:
        raise _in_the_way(files.beside(item.name, SUMMARY_SUFFIXES[-1]))
    is_twin = before.input != item.name and before.input.lower() == item.name.lower()
    if is_twin and os.path.basename(before.input) in disk.list(os.path.dirname(result)):
        raise OSError(errno.EEXIST, f"SMB takes it for the result of {before.input}", result)
    _remove_summary(farm, before)
    paths = {stream: _write_stream(farm, files, item, stream, before) for stream in SUFFIXES}
    for stream, old in stream_paths(files, item.name, before).items():
        if old != paths[stream] and _is_unchanged(farm, old, before.checks.get(stream, "")):
            _remove(farm, old)
    summary = {
        "format": FORMAT,
        **item.summary,
        "attempt": attempt_name(files, item.completion),
        "files": {stream: os.path.basename(path) for stream, path in paths.items()},
        "checks": {s: check for s in SUFFIXES if (check := _check_of(farm, item.outcome, s))},
    }
    draft = os.path.join(os.path.dirname(result), f".fsdispatch-{files.token}-{writer}.json")
    text = json.dumps({**summary, "check": _summary_check(summary)}).encode() + b"\n"
    disk.put(draft, text, "replace", files.file_mode, sync=True)
    if not (disk.local or before.attempt):
        # Writing in the folder has made NFS forget missing names, which the task may have made.
        result = read_summary(farm, files, item.name).path or result
    disk.rename(draft, result)
    usual = {files.beside(item.name, each[0]) for each in (SUMMARY_SUFFIXES, *SUFFIXES.values())}
    return [path for path in (*paths.values(), result) if path not in usual]


def read_summary(farm: FarmFolder, files: JobFiles, name: str) -> Summary:
    for suffix in SUMMARY_SUFFIXES:
        path = files.beside(name, suffix)
        try:
            files.refresh_beside(name)
            if summary := parse_summary(farm.disk.read(path)):
                summary.path = path
                return summary
        except (FileNotFoundError, NotADirectoryError):
            farm.require_mounted()
            if not os.path.islink(path):
                return Summary(path=path)
        except IsADirectoryError:
            pass
    return Summary()


def parse_summary(content: bytes) -> Summary | None:
    """Parse a `.result.json`. Return None unless fsdispatch wrote it and nobody has edited it."""
    try:
        fields = json.loads(content)
        check = fields.pop("check", None)
        summary: Summary = codec.convert(fields, Summary)
    except (ValueError, msgspec.DecodeError, AttributeError, TypeError, RecursionError):
        return None
    is_sound = check == _summary_check(fields) or format1.is_unchecked_summary(fields)
    return summary if is_sound and TOKEN.fullmatch(summary.token) else None


def output_so_far(farm: FarmFolder, path: str, offset: int) -> Iterator[bytes]:
    """Read what a running task has written. The listing keeps NFS from remembering a miss."""
    with suppress(FileNotFoundError):
        if os.path.basename(path) in farm.disk.list(os.path.dirname(path)):
            yield from read_pieces(farm, path, offset)


def stream_paths(files: JobFiles, name: str, summary: Summary) -> dict[str, str]:
    return {
        stream: files.beside(name, other if summary.files[stream].endswith(other) else usual)
        for stream, (usual, other) in SUFFIXES.items()
        if stream in summary.files
    }


def find_output_file(
    farm: FarmFolder, files: JobFiles, name: str, completion: Completed, stream: str, stored: str
) -> str:
    """Find an output file. Publishing renames it, and may be under way or have failed."""
    attempt = attempt_name(files, completion)
    found = read_summary(farm, files, name)
    if found.attempt != attempt:
        if os.path.basename(stored) in farm.disk.list(os.path.dirname(stored)):
            return stored
        found = read_summary(farm, files, name)
    published = stream_paths(files, name, found).get(stream) or files.beside(name, stream)
    if found.attempt in (attempt, "") and farm.disk.exists(published):
        return published  # With no summary, its check will tell.
    raise FarmError(
        f"{published} has been removed, or replaced by a later job's output. "
        "Type this job's command again to make it anew."
    )


def is_intact(farm: FarmFolder, files: JobFiles, name: str, completion: Completed) -> bool:
    """Whether this attempt's files are still beside the task. Nobody misses an empty one."""
    found = read_summary(farm, files, name)
    paths = stream_paths(files, name, found)
    return found.attempt == attempt_name(files, completion) and all(
        _is_there(farm, path) for stream, path in paths.items() if stream in found.checks
    )


def own_files(farm: FarmFolder, files: JobFiles, name: str) -> Iterator[str]:
    """Yield the files that are still as the job wrote them, with the summary last."""
    found = read_summary(farm, files, name)
    if found.token != files.token:
        return
    for stream, path in stream_paths(files, name, found).items():
        if _is_unchanged(farm, path, found.checks.get(stream, "")):
            yield path
    yield found.path


def _summary_check(fields: dict[str, Any]) -> str:
    return f"{crc32(json.dumps(fields).encode()):08x}"


def _is_there(farm: FarmFolder, path: str) -> bool:
    """Say whether a file exists. `os.path.exists` also says no while the share is unwell."""
    for is_last_look in (False, True):
        try:
            farm.disk.read(path, 0, 1)
            return True
        except FileNotFoundError:
            if not is_last_look:
                farm.disk.list(os.path.dirname(path))  # NFS may remember it as missing.
    return False


def _is_unchanged(farm: FarmFolder, path: str, check: str) -> bool:
    with suppress(OSError):
        return os.path.isfile(path) and _check(farm, read_pieces(farm, path)) == check
    return False


def _in_the_way(path: str) -> OSError:
    return FileExistsError(errno.EEXIST, "Another file of that name is in the way", path)


def _remove_summary(farm: FarmFolder, before: Summary) -> None:
    if before.attempt:
        _remove(farm, before.path)


def _remove(farm: FarmFolder, path: str) -> None:
    farm.disk.recall(path)
    farm.disk.remove(path)


def _withdraw(farm: FarmFolder, files: JobFiles, item: Publication, before: Summary) -> None:
    """Remove this job's old result. Another job's files stay until there are new ones."""
    if before.token not in ("", files.token):
        return
    _remove_summary(farm, before)
    # Without a summary, no other job or master could tell that these files are ours. An empty one
    # may be what the running task has just opened, so it stays unless a write was cut short.
    paths = {stream: files.beside(item.name, stream) for stream in SUFFIXES}
    for stream, path in (paths | stream_paths(files, item.name, before)).items():
        is_wanted = item.is_repeat or stream in before.checks
        if is_wanted and _is_there(farm, path) and _is_ours(farm, path, stream, item, before):
            _remove(farm, path)
    if before.attempt or item.is_repeat:
        farm.require_mounted()  # Or there only seemed to be nothing to remove.


def _write_stream(
    farm: FarmFolder, files: JobFiles, item: Publication, stream: str, before: Summary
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
        if outcome and completion and stream in outcome.detail.output_files:
            if file:
                file.close()
            stored = files.output_file(
                completion.slave, completion.ticket, item.task, stream, item.name
            )
            _move_output_file(farm, files, stored, target, outcome.detail.output_files[stream])
            return target
        content = _inline_output(outcome, stream)
        file = file or farm.disk.open(target, "replace", files.file_mode)
        try:
            file.write(0, content, sync=bool(content))
        finally:
            file.close()
        return target
    raise _in_the_way(target)


def _move_output_file(
    farm: FarmFolder, files: JobFiles, stored: str, target: str, check: str
) -> None:
    try:
        farm.disk.rename(stored, target)
    except FileNotFoundError:
        if in_farm := files.output_file_in_farm(stored):  # The farm may be on another file system.
            _copy(farm, in_farm, f"{stored}.part", files.file_mode)
            farm.disk.rename(f"{stored}.part", target)
            farm.disk.remove(in_farm)
            return
        farm.disk.list(os.path.dirname(target))  # It was renamed before a crash or a lost reply.
        if _check(farm, read_pieces(farm, target)) != check:
            raise


def _copy(farm: FarmFolder, source: str, target: str, mode: int | None) -> None:
    writer, size = farm.disk.open(target, "replace", mode), 0
    try:
        for data in read_pieces(farm, source):
            writer.write(size, data, sync=False)
            size += len(data)
        writer.write(size, b"", sync=True)
    finally:
        writer.close()


def _is_ours(farm: FarmFolder, path: str, stream: str, item: Publication, before: Summary) -> bool:
    """Say whether a file holds an earlier output of this task, or part of an interrupted one."""
    if os.path.islink(path) or os.path.isdir(path):
        return False
    whole = cache(lambda: _check(farm, read_pieces(farm, path)))
    if before.attempt and not item.is_repeat:
        is_named = before.files.get(stream) == os.path.basename(path)
        return is_named and whole() == before.checks.get(stream, "")
    if stream in before.checks and whole() == before.checks[stream]:
        return True
    if not item.is_repeat:
        return any(whole() == _check_of(farm, outcome, stream) for outcome in item.superseded())
    for outcome in chain([item.outcome], item.superseded()):
        if outcome and stream in outcome.detail.output_files:
            if whole() in ("", outcome.detail.output_files[stream]):
                return True
            continue
        content = _inline_output(outcome, stream)
        if _is_part_of(content, farm.disk.read(path, 0, len(content) + 1)):
            return True
    return False


def _is_part_of(content: bytes, found: bytes) -> bool:
    """Say whether `found` is the start of `content`, with zeros for pages that never arrived."""
    if content.startswith(found):
        return True
    is_plausible = len(found) == len(content) or (any(found) and len(found) < len(content))
    return is_plausible and all(a in (0, b) for a, b in zip(found, content, strict=False))


def _inline_output(outcome: Outcome | None, stream: str) -> bytes:
    if outcome is None:
        return b""
    return outcome.stdout if stream == "out" else outcome.detail.stderr


def _check_of(farm: FarmFolder, outcome: Outcome | None, stream: str) -> str:
    output_files = outcome.detail.output_files if outcome else {}
    return output_files.get(stream) or _check(farm, [_inline_output(outcome, stream)])


def _check(farm: FarmFolder, pieces: Iterable[bytes]) -> str:
    """Return the checksum of some content, or an empty text if there is no content."""
    check, is_empty = farm.checksum.running_check(), True
    for data in pieces:
        check.update(data)
        is_empty = is_empty and not data
    return "" if is_empty else check.hexdigest()
