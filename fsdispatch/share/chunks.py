"""How a task of `--pipe` names its bytes, and where those of a stream are stored.

A file's chunks are read from the file itself. A stream's are the frames of one file in the farm.
"""

from fsdispatch.core.spec import Location
from fsdispatch.share.farm import FarmFolder


def chunk_input(start: int, stop: int) -> bytes:
    return b"bytes %d-%d" % (start, stop - 1)


def chunk_span(raw: bytes) -> tuple[int, int]:
    """Return a chunk's offset and size."""
    first, last = map(int, raw.removeprefix(b"bytes ").split(b"-"))
    return first, last + 1 - first


def stream_file(token: str) -> str:
    return f"jobs/{token}/{token}-0.data"


def stream_frame(farm: FarmFolder, token: str, raw: bytes, number: int) -> Location:
    """Return where a stream's chunk is stored. The first has the number 1."""
    (offset, size), framing = chunk_span(raw), farm.checksum.header_size + 1
    return Location(stream_file(token), offset + (number - 1) * framing, size + framing)
