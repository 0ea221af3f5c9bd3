"""Tables are read as they were meant, and where there are two readings the user can choose each."""

import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdispatch.errors import FarmError
from fsdispatch.inputs.lines import MAX_LINE_BYTES
from fsdispatch.inputs.table import read_table


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "params.txt"

    def table_of(text, command="{id}", has=""):
        path.write_bytes(text.encode(errors="surrogateescape"))
        header, rows = read_table(str(path), has.split(), command)
        return [header, *rows]

    return table_of


def brief(rows):
    return " ".join(":".join(row) for row in rows)


@pytest.mark.parametrize("command", ["{id}", "{1}"])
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
        'id  , name\n 007 , "é, x" \n',
        '"id";"name"\n"007";"é, x"\n',
        '  id   name\n  ---  ----\n  007  "é, x"\n',
        '# Ann\'s "pilot, spring\nid,name\n# first batch, rerun\n007,"é, x"\n########\n# end\n',
        "# pilot; spring\n" * 99 + "id;name\n007;é, x\n",
        "```csv\nid;name\n007;é, x\n```\n",
        "id;name\n\ufeffid;name\n007;é, x\n",
    ],
    ids=lambda text: text[:20],
)
def test_tables_as_people_save_them(read, text, command):
    assert read(text, command) == [["id", "name"], ["007", "é, x"]]


@pytest.mark.parametrize(
    ("text", "command", "rows"),
    [
        ('"id" "f"\n"1" 5 "a \\"b\\""\n"2" NA ""\n', "{id}", '1:5:a "b" 2:NA:'),
        ('"id"\t"f"\n"gene"\t5\t"a"\n', "{id}", "gene:5:a"),
        ("id\tf\n1\t5\ta\n2\t6\tb\n", "{id}", "1:5:a 2:6:b"),
        ('"x"\n"1" 5\n"2" 6\n', "{x}", "1:5 2:6"),
        ('"","id"\n"1",5\n', "{id}", "1:5"),
        (",x\n0,5\n", "{2}", "0:5"),
        (
            "# id f\n1.0e+00 2.5e-01\n3.0e+00 4.0e+00\n# footer\n",
            "{id}",
            "1.0e+00:2.5e-01 3.0e+00:4.0e+00",
        ),
        ("# made today\n# id,f\n1,2\n3,4\n", "{1}", "1:2 3:4"),
        ("# id f\n1,2\n", "{id}", "1:2"),
        ("# id,f\n1 2\n", "{id}", "1:2"),
        ("# x\n1\n2\n", "{x}", "1 2"),
        ("##format=1\n#id\tf\na\tb\n", "{id}", "a:b"),
        ("#id\tf\na\ta.fq\n", "{2}", "a:a.fq"),
        ("#id,f\na,b\n", "{#id}", "a:b"),
        ("#,id\n1,a\n", "{id}", "1:a"),
        ("id f\n# second batch\na b\n", "{id}", "a:b"),
        ("id\tf\nlong\t\tb\n", "{id}", "long:b"),
        ("id,f,mate\n1,a\n2,b,c\n3\n", "{id}", "1:a: 2:b:c 3::"),
        ('id,f\n"#1"," a "\n', "{id}", "#1: a "),
        ("Exported,2024-01-01\nBy,Ann\n\nid,f\n1,a\n", "{id}", "1:a"),
        ('name\n"a, b"\n\udce9\n', "{name}", "a, b \udce9"),
        ("# exported today\nname\n# more\na\n", "{name}", "a"),
        ("full name\nAnn Lee\nBo Wu\n", "{full name}", "Ann Lee Bo Wu"),
        ("learning rate\n0.1\n0.2\n", "{}", "0.1 0.2"),
        ("sample,reads\nctrl,a.fq\n", "{2}", "ctrl:a.fq"),
        ("id;dose\na;0,5\n", "{id}", "a:0,5"),
        ("id;layers\na;1,2,3\n", "{layers}", "a:1,2,3"),
        ("id,k\nmean,1\nmax,1\nmean,2\n", "{id}", "mean:1 max:1 mean:2"),
        ("name,dose\nann,5\n", "{1}", "ann:5"),
        ("alpha,r1\n0.1,a.fq\n", "{1}", "0.1:a.fq"),
        ("id,k\na,<2\nb,1\n", "{id}", "a:<2 b:1"),
        ('id,k\r\na,"x\r\n\r\ny"\r\n', "{id}", "a:x\n\ny"),
        ("id,k,f\na,N/A,in/a\nb,x,in/b.fq\n", "{id}", "a:N/A:in/a b:x:in/b.fq"),
        ("id,mate\na,b\nc d,\n", "{id}", "a:b c d:"),
        ("id,k\na,NA\nb,1\n", "{id}", "a:NA b:1"),
    ],
)
def test_tables_with_one_reading(read, text, command, rows):
    assert brief(read(text, command)[1:]) == rows


@pytest.mark.parametrize(
    ("text", "command", "line", "readings"),
    [
        ("0.1\t1\n0.2\t2\n", "{1}", 1, {"header": "0.2:2", "no-header": "0.1:1 0.2:2"}),
        ("1 2\n3 4\n", "{1} {2}", 1, {"header": "3:4", "no-header": "1:2 3:4"}),
        ("ctrl,x\nt1,y\n", "{}", 1, {"header": "t1:y", "no-header": "ctrl:x t1:y"}),
        ("a.fq\nb.fq\n", "", 1, {"header": "b.fq", "no-header": "a.fq b.fq"}),
        ("a,NA\nb,1\n", "{1}", 1, {"header": "b:1", "no-header": "a:NA b:1"}),
        ("l2,auto\nl1,0.1\n", "{1}", 1, {"header": "l1:0.1", "no-header": "l2:auto l1:0.1"}),
        ("ridge,svd\nlasso,5\n", "", 1, {"header": "lasso:5", "no-header": "ridge:svd lasso:5"}),
        ("auto,sqrt\n1,2\n", "{}", 1, {"header": "1:2", "no-header": "auto:sqrt 1:2"}),
        ("README\na.c\n", "{}", 1, {"header": "a.c", "no-header": "README a.c"}),
        ("# one\na,b\nc,d\n", "{1}", 2, {"header": "c:d", "no-header": "a:b c:d"}),
        ("id,f\n#a,x\nb,y\n", "{id}", 2, {"comments": "b:y", "no-comments": "#a:x b:y"}),
        ("id,n\nb,1\n# a,2\n", "{id}", 3, {"comments": "b:1", "no-comments": "b:1 # a:2"}),
        ("id f\n#a x\nb y\n", "{id}", 2, {"comments": "b:y", "no-comments": "#a:x b:y"}),
        ("id\n# 1\n2\n", "{id}", 2, {"comments": "2", "no-comments": "# 1 2"}),
        ("id,n\na,1\nBy Ann\n", "{id}", 3, {"comments": "a:1", "no-comments": "a:1 By Ann:"}),
        (
            "id,n,k\na,1,2\nBy Ann,,\n",
            "{id}",
            3,
            {"comments": "a:1:2", "no-comments": "a:1:2 By Ann::"},
        ),
        ("id,n\na,2\nTotal,2\n", "{id}", 3, {"totals": "a:2", "no-totals": "a:2 Total:2"}),
        ("id,n\nSubtotal,0\na,2\n", "{id}", 2, {"totals": "a:2", "no-totals": "Subtotal:0 a:2"}),
        ("n,id\n2,a\n2,TOTAL (1)\n", "{id}", 3, {"totals": "2:a", "no-totals": "2:a 2:TOTAL (1)"}),
        (
            "id,n\na,2\nSum,2\nMean,2\n",
            "{id}",
            4,
            {"totals": "a:2", "no-totals": "a:2 Sum:2 Mean:2"},
        ),
        ("id,n\na,2\n,2\n", "{id}", 3, {"totals": "a:2", "no-totals": "a:2 :2"}),
        ("id,n\n,-\na,2\n", "{id}", 2, {"units": "a:2", "no-units": ":- a:2"}),
        ("id,n\n-,mg/kg\na,<2\n", "{id}", 2, {"units": "a:<2", "no-units": "-:mg/kg a:<2"}),
        ("id,n\nx,g\na,5%\nb,nd\n", "{id}", 2, {"units": "a:5% b:nd", "no-units": "x:g a:5% b:nd"}),
        ("id,n\nUnit,g\na,low\n", "{id}", 2, {"units": "a:low", "no-units": "Unit:g a:low"}),
        ("id,n\nx,[g]\na,low\n", "{id}", 2, {"units": "a:low", "no-units": "x:[g] a:low"}),
        ("id,n\n,mg\na,2\n", "{id}", 2, {"units": "a:2", "no-units": ":mg a:2"}),
        (
            "id;n\n1.250;x\n-0,5;1 234,5\n",
            "{id}",
            3,
            {"decimal-commas": "1250:x -0.5:1234.5", "text-numbers": "1.250:x -0,5:1 234,5"},
        ),
        (
            'id,n\n"1,500",1\n',
            "{id}",
            2,
            {"decimal-commas": "1.500:1", "thousands-commas": "1500:1", "text-numbers": "1,500:1"},
        ),
        ("id,b;size\n1,x;3\n", "{1}", 1, {"commas": "1:x;3", "semicolons": "1,x:3"}),
        ("id f\n1 5 a\n2 6 b\n", "{id}", 2, {"row-names": "1:5:a 2:6:b"}),
        ("id\nLee, Jo\nWu, Al\n", "{id}", 2, {"one-column": "Lee, Jo Wu, Al"}),
    ],
)
def test_the_message_names_the_line_and_each_reading(read, text, command, line, readings):
    with pytest.raises(FarmError, match=rf"line {line}\b") as doubt:
        read(text, command)
    assert re.findall(r"--table-has ([a-z-]+)", str(doubt.value)) == list(readings)
    assert {word: brief(read(text, command, word)[1:]) for word in readings} == readings


def test_words_could_be_one_column_or_several(read):
    text = "full name\nAnn Lee\n"
    with pytest.raises(FarmError, match=r"line 1.*has spaces.*has one-column"):
        read(text, "{1}", "header")
    with pytest.raises(FarmError, match="has spaces"):
        read(text + "Bo van Wu\n", "{1}", "header")
    assert read(text, "{1}", "header spaces")[1:] == [["Ann", "Lee"]]
    assert read(text, "{1}", "header one-column")[1:] == [["Ann Lee"]]


def test_the_user_may_name_rows_that_do_not_stand_out(read):
    assert read("id,n\ns,1/s\na,b\nYhteensä,c\n", has="units totals")[1:] == [["a", "b"]]


def test_a_long_table_keeps_every_row_and_is_checked_to_its_end(read):
    text = "id,n\n" + "".join(f"sample{n},{n}\n" for n in range(40_000)) + "Sum,9\n"
    with pytest.raises(FarmError, match="line 40002"):
        read(text)
    assert [int(row[1]) for row in read(text, has="totals")[1:]] == list(range(40_000))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.just("0"), st.text(',;\t"\n a0\\', max_size=5)), min_size=1),
    separator=st.sampled_from(",;\t "),
)
def test_what_csv_writes_is_read_back(read, rows, separator):
    """Only quotes keep the spaces around a cell, or an empty cell between spaces."""
    table = [["id", "text"], *map(list, rows)]
    needs_quotes = any(cell != cell.strip() or "\t" in cell or not cell for _, cell in rows)
    for quoting in [csv.QUOTE_ALL] if needs_quotes else [csv.QUOTE_ALL, csv.QUOTE_MINIMAL]:
        text = io.StringIO()
        csv.writer(text, delimiter=separator, quoting=quoting).writerows(table)
        assert read(text.getvalue()) == table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,b\n", "no rows"),
        ("id b\n1 2\n3\n", "line 3 has 1 cell,"),
        ("id,b\n" + "1,2\n" * 500 + "1,2,3\n", "line 502 has 3 cells"),
        ("who,,what\nid,name,rate\n1,a,2\n", "two rows"),
        ("rate\n0,1\n0,2\n", "title or the header"),
        ("name\nSmith, Jo\nDoe, Al\n", "title or the header"),
        ('id,b\n1,"2\n3,4\n', "line 2: a quoted cell"),
        ("id\tb\n1\t2\n3\t\0\n", "line 3 holds a NUL"),
        ("id\n\uff11\n", "full-width"),
        ("a\0,\0b\0", "UTF-16"),
        ("a\n" + "x" * (MAX_LINE_BYTES + 1), "line 2 is longer"),
    ],
    ids=lambda text: text[:20].replace("\0", ""),
)
def test_bad_tables_are_refused_before_any_row(read, text, message):
    with pytest.raises(FarmError, match=message):
        read(text)


@pytest.mark.parametrize(("has", "message"), [("x", "Use one of"), ("units no-units", "both")])
def test_bad_choices(read, has, message):
    with pytest.raises(FarmError, match=message):
        read("id\n1\n", has=has)


def test_a_table_must_be_readable(tmp_path):
    for path in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(FarmError, match=path.name):
            read_table(str(path))


def test_a_table_may_come_from_a_pipe(site):
    words = ("run", "--table", "-", "--command", "echo {2}")
    refused = site.run(*words, input="1;0,5\n2;7\n", status=2)
    assert "standard input, line 1" in refused.err and not site.flags.exists()
    choices = ("--table-has", "no-header,semicolons", "--table-has", "decimal-commas")
    assert site.run(*words, *choices, input="1;0,5\n2;7\n").out == "0.5\n7\n"
    line = "fsdispatch run --table <(printf 'id f\\n1 a\\n') --command 'echo {f}'"
    assert site.start_program("bash", "-c", line).finish().out == "a\n"


def test_a_remark_at_the_end_of_a_row_is_cut_or_kept_as_the_user_says(read):
    text = 'id,dose\na,3 # redo\nb,"4 # quoted"\n'
    with pytest.raises(FarmError, match=r"line 2.*--table-has comments"):
        read(text, "{dose}")
    assert brief(read(text, "{dose}", "comments")) == "id:dose a:3 b:4 # quoted"
    assert brief(read(text, "{dose}", "no-comments")) == "id:dose a:3 # redo b:4 # quoted"


def test_sums_between_the_rows_are_left_out_with_the_totals(read):
    assert brief(read("id,n\na,2\nSum,2\nb,4\nSum,4\n", has="totals")) == "id:n a:2 b:4"
