"""Writing to the terminal safely, and making numbers easy to read."""

import codecs
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TextIO

from fsdispatch.client.escaping import escape_controls as escape_controls
from fsdispatch.client.escaping import escape_controls_in_lines as escape_controls_in_lines
from fsdispatch.errors import FarmError
from fsdispatch.share.locate import explained


def say(text: str) -> None:
    """Write a message for people to standard error."""
    sys.stderr.write(escape_controls_in_lines(text) + "\n")
    sys.stderr.flush()


def say_error(error: FarmError | OSError) -> None:
    say(f"fsdispatch: {explained(error, 'the farm') if isinstance(error, OSError) else error}")


def route_messages(to: Callable[[str], None], *, verbose: bool = False) -> None:
    """Send what the client, master and slave log to the user."""

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with suppress(OSError):
                to(record.getMessage())

    logger = logging.getLogger("fsdispatch")
    logger.handlers[:] = [Relay()]
    logger.setLevel(logging.INFO if verbose else logging.WARNING)


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def print_lines(lines: Iterable[str]) -> None:
    """Write paths or commands to standard output, byte for byte unless that is a terminal."""
    out = DataStream()
    for line in lines:
        out.write(os.fsencode(line) + b"\n")


def print_line(text: object) -> None:
    """Write a line to standard output. The caller has escaped its control characters."""
    try:
        print(text)
    except OSError as error:
        raise _write_error(error) from None


class DataStream:
    """Writes bytes unchanged into a file or pipe, and as escaped text onto a terminal."""

    def __init__(self, name: str = "out") -> None:
        self._stream = sys.stdout if name == "out" else sys.stderr
        self.is_terminal = self._stream.isatty()
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode

    def write(self, data: bytes) -> None:
        try:
            if self.is_terminal:
                self._stream.write(escape_controls_in_lines(self._decode(data)))
                return
            # Under PYTHONUNBUFFERED, a signal or a full pipe can cut a write short.
            while data := data[self._stream.buffer.write(data) or 0 :]:
                time.sleep(0.001)
        except OSError as error:
            raise _write_error(error) from None

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            raise _write_error(error) from None


def _write_error(error: OSError) -> Exception:
    if isinstance(error, BrokenPipeError):
        return error
    return FarmError(
        f"Cannot write the output: {error.strerror}. Send it elsewhere. "
        "No job is lost: `fsdispatch status` and `results` show it again."
    )


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2f}s" if seconds < 1 else f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours < 48 else f"{hours // 24}d{hours % 24:02}h"


def size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}B" if power else plural(count, "byte")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def job_numbers(numbers: Sequence[int]) -> str:
    return f"job{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def first_few(names: Sequence[str], shown: int) -> str:
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more:,} more" if more > 0 else "")


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def rate(per_second: float) -> str:
    if per_second >= 1:
        return f"{per_second:,.0f}/s" if per_second >= 10 else f"{per_second:.1f}/s"
    return f"{per_second * 60:.1f}/min" if per_second * 60 >= 1 else f"{per_second * 3600:.1f}/h"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[escape_controls(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
