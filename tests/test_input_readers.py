import csv
import io
import os
from codecs import BOM_UTF8

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdispatch.client.inputs.lines import BATCH_LINES, MAX_LINE_BYTES, read_lines
from fsdispatch.client.inputs.sweeps import parse_array
from fsdispatch.client.inputs.table import read_table
from fsdispatch.errors import FarmError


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


def table_of(folder, text):
    path = folder / "params.csv"
    path.write_bytes(text.encode(errors="surrogateescape"))
    header, rows = read_table(str(path))
    return [header, *rows]


@pytest.mark.parametrize(
    "text",
    [
        'id,name\n007,"é, x"\n',
        "\ufeffid;name\r\n007;é, x",
        "id\tname\r007\té, x\r",
        "sep=;\nid;name\n007;é, x\n",
        "\n;;\nid;name;;\n;;;\n007;é, x;;\n;;;\n",
        'My runs\n\nid,name\n007,"é, x"\n',
        "Runs, March;\nid;name\n007;é, x\n",
        'id, name\n007, "é, x"\n',
        '"id";"name"\n"007";"é, x"\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert table_of(tmp_path, text) == [["id", "name"], ["007", "é, x"]]


def test_one_column_and_unnamed_index(tmp_path):
    assert table_of(tmp_path, 'name\n"a, b"\n\udce9\n') == [["name"], ["a, b"], ["\udce9"]]
    assert table_of(tmp_path, "# exported today\nname\n# 1\n") == [["name"], ["# 1"]]
    assert table_of(tmp_path, ",x\n0,5\n") == [["", "x"], ["0", "5"]]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.just("0"), st.text(',;\t"\n a0', max_size=5)), min_size=1),
    separator=st.sampled_from(",;\t"),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, separator):
    table = [["id", "text"], *map(list, rows)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(table)
    assert table_of(tmp_path_factory.getbasetemp(), text.getvalue()) == table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b\n1,2\n3\n", "line 3 has 1 cell,"),
        ("a,b\n" + "1,2\n" * 500 + "1,2,3\n", "line 502 has 3 cells"),
        ("who,,what\nid,name,rate\n1,a,2\n", "two rows"),
        ("a,b;c\n1,2;3\n", "commas or semicolons"),
        ("rate\n0,1\n0,2\n", "title or the header"),
        ("name\nSmith, Jo\nDoe, Al\n", "title or the header"),
        ('a,b\n1,"2\n3,4\n', "line 2: a quoted cell"),
        ("a\0,\0b\0", "UTF-16"),
        ("a\n" + "x" * (MAX_LINE_BYTES + 1), "line 2 is longer"),
    ],
    ids=lambda text: text[:20].replace("\0", ""),
)
def test_bad_tables_are_refused_before_any_row(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(FarmError, match=message):
        read_table(str(tmp_path / "t.csv"))


def test_a_table_must_be_a_file(tmp_path):
    for path in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(FarmError, match=path.name):
            read_table(str(path))


def test_arrays():
    assert list(parse_array("1,3, 7-9,0-10:5")) == ["1", "3", "7", "8", "9", "0", "5", "10"]
    assert list(parse_array("098-100")) == ["098", "099", "100"]


@pytest.mark.parametrize("text", ["", "a", "1,", "5-1", "1-5:0", "1.5", "0-100000000", "9" * 5000])
def test_bad_arrays_are_refused_at_once(text):
    with pytest.raises(FarmError, match="--array"):
        parse_array(text)
