import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdispatch.commands.shell import Invocation, line_invocation


@pytest.mark.parametrize(
    ("line", "argv"),
    [
        ("gzip -k a.txt", ["gzip", "-k", "a.txt"]),
        ("  ./sim\t--x=1  é\xa0b ", ["./sim", "--x=1", "é\xa0b"]),
        ("""prog 'a $b' "c 'd'"e ''""", ["prog", "a $b", "c 'd'e", ""]),
    ],
)
def test_simple_lines_need_no_shell(line, argv):
    assert line_invocation(line) == Invocation(argv, {}, argv[0])


@pytest.mark.parametrize(
    ("line", "program"),
    [
        ("prog *.txt", "prog"),
        ("prog $HOME > out", "prog"),
        ("prog a | sort", "prog"),
        ("prog a || other", None),
        ("prog a; other", None),
        ("prog () (true)", None),
        ("$PROG a", None),
        ("A=1 prog", None),
        ("cd somewhere", None),
        ("exit 3", None),
        ("time prog", None),
        ("# comment", None),
    ],
)
def test_other_lines_go_to_a_shell(line, program):
    invocation = line_invocation(line)
    assert invocation.argv[1:] == ["-c", line]
    assert invocation.program == program


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"a =,:%@^+-é\t\r", "''", "'$ \"'", '"\' *"']), max_size=10))
def test_a_direct_line_gets_the_arguments_a_shell_would_give(fragments):
    line = "prog " + "".join(fragments)
    printed = subprocess.check_output(["bash", "-c", "printf '%s\\0' " + line])
    assert line_invocation(line).argv == os.fsdecode(printed).split("\0")[:-1]
