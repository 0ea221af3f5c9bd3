"""Progress and intermediate results, which a task appends to the file named in its environment.

A plain line is progress. A line that starts with a record separator is an emitted result.
"""

import os
from base64 import b64decode, b64encode
from contextlib import suppress

POSTS_VARIABLE = "FSDISPATCH_POSTS"
_EMITTED = b"\x1e"


def _post(line: bytes) -> bool:
    path = os.environ.get(POSTS_VARIABLE)
    if path:
        with open(path, "ab") as file:
            file.write(line + b"\n")
    return bool(path)


def post_progress(text: str) -> bool:
    """False if this process is not part of a task."""
    return _post(" ".join(text.split()).encode(errors="replace"))


def post_result(text: str, pickled: bytes = b"") -> bool:
    return _post(
        b"%b%b %b" % (_EMITTED, b64encode(text.encode(errors="replace")), b64encode(pickled))
    )


class ProgressFile:
    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "wb"):
            # For reading only: cmd.exe cannot append to a file that another holds for writing.
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._tail = b""

    def collect(self) -> tuple[str | None, list[tuple[str, bytes]]]:
        """The latest progress, and the text and pickle of each result, since the last call."""
        data = self._file.read()
        if not data:
            return None, []
        *lines, self._tail = (self._tail + data).split(b"\n")
        progress, results = None, []
        for line in lines:
            if not line.startswith(_EMITTED):
                progress = line[:200].decode(errors="replace").strip()
                continue
            text, _, pickled = line[1:].partition(b" ")
            with suppress(ValueError):
                results.append((b64decode(text).decode(errors="replace"), b64decode(pickled)))
        return progress, results

    def empty(self) -> None:
        if self._file.tell():
            with suppress(PermissionError, FileNotFoundError):
                os.truncate(self.path, 0)
                self._file.seek(0)
            self._tail = b""
