import io
import os
from codecs import BOM_UTF8

import pytest

from fsdispatch.errors import FarmError
from fsdispatch.inputs.lines import BATCH_LINES, MAX_LINE_BYTES, read_lines
from fsdispatch.inputs.sweeps import parse_array


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(1)


def lines_of(content, stream=io.BytesIO, **options):
    return [line for batch in read_lines(stream(content), "list", **options) for line in batch]


@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
def test_lists_as_people_save_them(stream):
    content = BOM_UTF8 + b"a\r\n\r\n \t\n b \r\xe9\nlast"
    assert lines_of(content, stream) == [b"a", b" b ", b"\xe9", b"last"]
    assert lines_of(b"a\r\n\0 \0\0b", stream, null=True) == [b"a\r\n", b" ", b"", b"b"]
    with pytest.raises(FarmError, match="line 3 holds a NUL"):
        lines_of(b"a\r\n\r\nb\0", stream)


def test_a_slow_pipe_yields_what_has_arrived():
    reader, writer = os.pipe()
    with open(reader, "rb") as stream, open(writer, "wb", buffering=0) as sink:
        sink.write(b"a\nb")
        assert next(read_lines(stream, "-")) == [b"a"]


def test_list_limits():
    assert max(map(len, read_lines(io.BytesIO(b"a\n" * 10_000), "list"))) == BATCH_LINES
    assert len(lines_of(b"x" * MAX_LINE_BYTES + b"\r\nb")) == 2
    with pytest.raises(FarmError, match="line 2 is longer"):
        lines_of(b"a\n" + b"x" * (MAX_LINE_BYTES + 1) + b"\n")
    with pytest.raises(FarmError, match="UTF-16"):
        lines_of("a\n".encode("utf-16"))


def test_arrays():
    assert list(parse_array("1,3, 7-9,0-10:5")) == ["1", "3", "7", "8", "9", "0", "5", "10"]
    assert list(parse_array("098-100")) == ["098", "099", "100"]


@pytest.mark.parametrize("text", ["", "a", "1,", "5-1", "1-5:0", "1.5", "0-100000000", "9" * 5000])
def test_bad_arrays_are_refused_at_once(text):
    with pytest.raises(FarmError, match="--array"):
        parse_array(text)
