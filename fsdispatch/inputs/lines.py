"""Streams a list with one input on each line."""

import os
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import BinaryIO

from fsdispatch.errors import FarmError
from fsdispatch.system.files import PatientFile

MAX_LINE_BYTES = 1024 * 1024
BATCH_LINES = 4096
BATCH_BYTES = 256 * 1024


class NotText(FarmError):
    """The file cannot be read any further, whatever its lines mean."""


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def is_stream(path: str) -> bool:
    """Return whether the input can be read only once, or has no folder where results could go."""
    return path in ("-", "/dev/stdin") or path.startswith("/dev/fd/") or not os.path.isfile(path)


@contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """Open a file, a pipe, or standard input for `-`."""
    try:
        with BufferedReader(PatientFile(0 if path == "-" else path, closefd=path != "-")) as stream:
            yield stream
    except OSError as error:
        raise FarmError(
            f"Cannot read {name_of(path)}: {error.strerror}. Check its path and permissions."
        ) from None


def read_lines(
    stream: BinaryIO, name: str, *, null: bool = False, are_arguments: bool = False
) -> Iterator[list[bytes]]:
    """Yield batches of inputs as they arrive. With `null`, NUL ends each and nothing is dropped."""
    if null:
        for values in _null_separated(stream, name):
            yield from in_batches(values)
        return
    for first, lines, block in numbered_blocks(stream, name):
        if are_arguments and (b" \n" in block or b" \r" in block or block.endswith(b" ")):
            _refuse_final_spaces(lines, name, first)
        yield from in_batches(list(filter(bytes.strip, lines)))


def _refuse_final_spaces(lines: list[bytes], name: str, first: int) -> None:
    """Refuse an unseen space, since dropping it could make a command act on another file."""
    for number, line in enumerate(lines, first):
        if line.endswith(b" ") and line.strip() and not os.path.lexists(line):
            raise FarmError(
                f"{name}, line {number}: {os.fsdecode(line[-40:])!r} ends in a space, which could "
                "be a slip or part of the value. Delete it, or keep it by piping the list through "
                "tr '\\n' '\\0' and adding -0."
            )


def in_batches(inputs: list[bytes]) -> Iterator[list[bytes]]:
    return (inputs[start : start + BATCH_LINES] for start in range(0, len(inputs), BATCH_LINES))


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    read = getattr(stream, "read1", stream.read)
    while chunk := read(BATCH_BYTES):
        yield chunk


def _null_separated(stream: BinaryIO, name: str) -> Iterator[list[bytes]]:
    unfinished, count = b"", 0
    for chunk in _chunks(stream):
        values = (unfinished + chunk).split(b"\0")
        _check_length(values[0], f"{name}, value {count + 1}")
        unfinished = values.pop()
        count += len(values)
        yield values
    if unfinished:
        yield [unfinished]


def numbered_blocks(stream: BinaryIO, name: str) -> Iterator[tuple[int, list[bytes], bytes]]:
    """As lines arrive, yield the number of the first, all of them, and the bytes that held them."""
    unfinished, count, after_return = b"", 0, False
    for chunk in _chunks(stream):
        block = unfinished + (chunk.removeprefix(b"\n") if after_return else chunk)
        after_return = chunk.endswith(b"\r")
        if not block:
            continue
        _check_is_text(block, name, count)
        lines = block.splitlines()
        _check_length(lines[0], f"{name}, line {count + 1}")
        unfinished = b"" if block.endswith((b"\n", b"\r")) else lines.pop()
        if BOM_UTF8 in block:  # It may begin any line, since files get joined with cat.
            lines = [line.removeprefix(BOM_UTF8) for line in lines]
        yield count + 1, lines, block
        count += len(lines)
    if unfinished:
        yield count + 1, [unfinished.removeprefix(BOM_UTF8)], unfinished


def _check_length(first_line: bytes, where: str) -> None:
    """Refuse a line that is too long. Only one that began in an earlier block can be."""
    if len(first_line) > MAX_LINE_BYTES:
        raise NotText(
            f"{where} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
            "Put large inputs in files, and list the names of those."
        )


def _check_is_text(block: bytes, name: str, lines_before: int) -> None:
    if lines_before == 0 and block.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise NotText(f"{name} is saved as UTF-16. Save it as UTF-8.")
    if (at := block.find(b"\0")) >= 0:
        line = lines_before + len(block[: at + 1].splitlines())
        raise NotText(
            f"{name}, line {line} holds a NUL byte, as UTF-16 text and workbooks do. Save it as "
            "UTF-8 text. If it is a list whose inputs NULs separate, add -0."
        )
