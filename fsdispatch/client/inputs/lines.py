"""Streams a list with one input on each line."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from typing import BinaryIO

from fsdispatch.errors import FarmError

MAX_LINE_BYTES = 1024 * 1024
BATCH_LINES = 4096
BATCH_BYTES = 256 * 1024


def read_lines(stream: BinaryIO, name: str, *, null: bool = False) -> Iterator[list[bytes]]:
    """Yield batches of inputs as they arrive. With `null`, NUL ends each and nothing is dropped."""
    for lines in _null_separated(stream, name) if null else _text_lines(stream, name):
        for start in range(0, len(lines), BATCH_LINES):
            yield lines[start : start + BATCH_LINES]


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


def _text_lines(stream: BinaryIO, name: str) -> Iterator[list[bytes]]:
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
        count += len(lines)
        if BOM_UTF8 in block:  # on any line, since lists get joined with cat
            lines = [line.removeprefix(BOM_UTF8) for line in lines]
        yield list(filter(bytes.strip, lines))
    if (last := unfinished.removeprefix(BOM_UTF8)).strip():
        yield [last]


def _check_length(first_line: bytes, where: str) -> None:
    """A chunk is smaller than the limit, so only a line begun in an earlier one can pass it."""
    if len(first_line) > MAX_LINE_BYTES:
        raise FarmError(
            f"{where} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
            "Put large inputs in files, and list the names of those."
        )


def _check_is_text(block: bytes, name: str, lines_before: int) -> None:
    if lines_before == 0 and block.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise FarmError(f"{name} is saved as UTF-16. Save it as UTF-8.")
    if (at := block.find(b"\0")) >= 0:
        line = lines_before + len(block[: at + 1].splitlines())
        raise FarmError(
            f"{name}, line {line} holds a NUL byte. If NULs separate the inputs, add -0; "
            "if the file is UTF-16 or not plain text, save it as UTF-8 text."
        )
