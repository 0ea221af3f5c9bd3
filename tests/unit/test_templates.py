import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fsdispatch.commands.placeholders import Columns
from fsdispatch.commands.shell import Invocation
from fsdispatch.commands.template import Template
from fsdispatch.errors import FarmError

FRAGMENTS = [*"'\"\\`$ \t\n*?;&|<>(){}#!~=%,aé\udcff", "$(echo x)", "`echo x`", "$HOME", "{}", "-n"]
hostile = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)

# Each prints its one argument between brackets.
SPELLINGS = [
    "env printf [%s] {}",
    "env printf '[%s]' '{}'",
    "env printf '[%s]'",
    "printf '[%s]' {}",
    "printf '[%s]' '{}'",
    'printf "[%s]" "{}"',
    "printf '[%s]' $'{}'",
    'printf %s "[{}]" | cat # don\'t {}',
    'v={}; printf "[%s]" "$v"',
    "printf %s \"$(printf '[%s]' {})\"",
    'printf %s "$(printf "[%s]" "{}")"',
    "printf %s \"$(case a in a) printf '[%s]' '{}';; esac)\"",
    "printf %s \"`printf '[%s]' {}`\"",
    'printf %s "`printf \\"[%s]\\" \\"{}\\"`"',
    "v=`printf '[%s]' '{}'`; printf %s \"$v\"",
    "cat <(printf '[%s]' {})",
    "cat <<END >/dev/null\nit's\nEND\nprintf '[%s]' {}",
    "sh -c 'printf \"[%s]\" {}'",
    'sh -c \'printf "[%s]" "{}"\'',
    "bash -c \"printf '[%s]' {}\"",
    "bash -euo pipefail -c \"printf '[%s]' '{}'\" | cat",
    'bash -c "printf \\"[%s]\\" \\"{}\\""',
    "sh -c 'printf \"[%s]\" '{}",
    'sh -c \'printf "[%s]" "$1"\' sh {}',
    'timeout 9 /bin/sh -ec \'printf %s "$(printf "[%s]" {})"\'',
    'sh -c \'bash -c "printf \\"[%s]\\" {}"\'',
    "printf %s \"`sh -c 'printf [%s] {}'`\"",
]


def output(argv, env=None):
    done = subprocess.run(argv, env=os.environ | (env or {}), capture_output=True, check=True)
    return os.fsdecode(done.stdout)


def run(template, *values, number=1):
    """The task's output, which its pasted preview must give too."""
    invocation = template.fill(values, number)
    printed = output(invocation.argv, invocation.env)
    assert output(["bash", "-c", template.preview(values, number)]) == printed
    return printed


@pytest.mark.parametrize("text", SPELLINGS)
@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(value=hostile)
@example(value="a  'b' \"c\" $(echo d) `echo e` \\ * \n;\\")
@example(value="plain")
def test_a_value_is_one_literal_argument(text, value):
    assert run(Template(text), value) == f"[{value}]"


@pytest.mark.parametrize("text", ["env printf '[%s]' {}", "printf '[%s]' \"{}\"", SPELLINGS[17]])
@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(first=hostile, second=hostile)
def test_several_values_are_separate_arguments(text, first, second):
    assert run(Template(text, Columns(width=2)), first, second) == f"[{first}][{second}]"


@pytest.mark.parametrize(
    ("placeholder", "value", "expected"),
    [
        ("{.}", "d.x/a.tar.gz", "d.x/a.tar"),
        ("{.}", "d.x/a", "d.x/a"),
        ("{/}", "d/e/a.txt", "a.txt"),
        ("{/}", "d/e/", "e"),
        ("{//}", "d/e/a.txt", "d/e"),
        ("{//}", "a.txt", "."),
        ("{/.}", "d/a.txt", "a"),
        ("{1/.}", "d/a.txt", "a"),
        ("out/{#}-{1.}.gz", "a.txt", "out/7-a.gz"),
    ],
)
def test_modifiers_and_simple_templates_need_no_shell(placeholder, value, expected):
    assert Template(f"prog {placeholder}").fill([value], 7) == Invocation(
        ["prog", expected], {}, "prog"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("echo {} | awk '{print $1}'", "x\n"),
        ("echo {} | awk '{print}'", "x y\n"),
        ("echo {} | awk '{next} {print NF}'", ""),
        ("V=1; echo ${V} ${1} a{1,2} {1..2} {}", "1 a1 a2 1 2 x y\n"),
        ("echo 2024 {} | grep -Eo '[0-9]{4}'", "2024\n"),
        (r"echo \{} {''3} {}", "{} {3} x y\n"),
        (r"""echo \${} "\${.}" '${/}' '${1}' """, "$x y $x y $x y ${1}\n"),
        (r'printf %s "a\{}"', r"a\x y"),
        ("echo {}{,.bak} {/a/b,/c/d} {a..b} {01..02}", "x y x y.bak /a/b /c/d a b 01 02\n"),
        ("sh -c 'bash -c \"echo a{,b} {}\"'", "a ab x y\n"),
        ("echo {} | grep -Ec '[a-z]{,2} y{1,2}'", "1\n"),
        ("echo {} | sed -n '/x/{/y/p}'", "x y\n"),
        ("""python3 -c 'print("{0}{0:2}|".format("a"), "{:3}".format(1))' {}""", "aa |   1\n"),
        ("""jq -nc --arg v {} '{"a": $v} | {a}'""", '{"a":"x y"}\n'),
        ("echo $(( {#} * 2 ))", "2\n"),
        ("sh -c 'echo $(( {#} * 2 ))'", "2\n"),
    ],
)
@pytest.mark.parametrize("columns", [(), ("name",)])
def test_other_braces_pass_through(text, expected, columns):
    assert run(Template(text, Columns(columns)), "x y") == expected


def test_positions_from_the_end_and_the_slot():
    template = Template("prog {-1} {-2/.} {2 } {%} {#}", Columns(width=2))
    assert template.fill(["d/a.txt", "b"], 7, 3).argv == ["prog", "b", "a", "b", "3", "7"]


PARALLEL_PLACEHOLDERS = """{= s/a{2}/b/ =}|{1=uq()=}|{##}|{0#}|{0%}|{..}|{...}|{/..}|{1..}
{-1/...}|{+/}|{+.}|{+..}|{:-x}|{:2}|{2:1:3}|{#x}|{##x}|{%.gz}|{1%%x}|{/a/b}|{//a/}|{/#a/b}|{^a}
{^^a}|{,,A}|{1#}|{0}|{slot}|{host}|{uniq}|{choose_k}|{name%.gz}|{name..}"""


@pytest.mark.parametrize(
    "text", ["prog {} BRACES", "prog 'a/BRACES.out' {}", "sh -c 'prog BRACES'"]
)
def test_other_placeholders_of_gnu_parallel_never_pass_as_text(text):
    for braces in PARALLEL_PLACEHOLDERS.replace("\n", "|").split("|"):
        with pytest.raises(FarmError, match="placeholder of GNU parallel"):
            Template(text.replace("BRACES", braces), Columns(["name", "b"]))


def test_nor_do_they_in_a_string_of_another_language():
    with pytest.raises(FarmError, match="placeholder of GNU parallel"):
        Template("""python -c 'open("{%.gz}")'""")
    assert run(Template("printf '{%s}' {}"), "a") == "{a}"


def test_a_value_that_is_the_whole_script_is_run():
    assert run(Template("sh -c {}"), "echo a; echo b") == "a\nb\n"


def test_columns_ignore_case_and_spaces():
    template = Template(
        "prog {learning rate} { FILE } {file.} {1}", Columns(["Learning Rate", "file"])
    )
    assert template.fill(["007", "a.b"], 1).argv == ["prog", "007", "a.b", "a", "007"]
    assert Template("prog {n} {N}", Columns(["N", "n"])).fill(["1", "2"], 1).argv == [
        "prog",
        "2",
        "1",
    ]


def test_uses_number_and_program():
    assert Template("prog {#}").uses_number
    assert not Template("prog ${#} {}").uses_number
    assert Template("gzip < {} > {}.gz").fill(["a"], 1).program == "gzip"
    assert Template("gzip < {} > {}.gz").preview(["a"], 1) == "gzip < a > a.gz"


def test_a_nested_shell_that_lost_its_variables_fails():
    invocation = Template("env -u FSDISPATCH_VALUE_1 sh -c 'echo {}'").fill(["a"], 1)
    with pytest.raises(subprocess.CalledProcessError):
        output(invocation.argv, invocation.env)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "empty"),
        ("prog {nmae}", r"no such column. Use one of \{name\}, \{ab\}, \{AB\}"),
        ("python train.py '{nmae}'", "no such column"),
        ("prog {Ab}", r"write \{2\} or \{3\}"),
        ("prog {4}", "only 3 values"),
        ("prog {-4}", "only 3 values"),
        ("echo $(( {} + 1 ))", "singly"),
        ("python -c 'print({})'", "singly"),
        ("cat <<END\n$x{1}\nEND", r"Write \$\{x\}"),
        ("prog > {}.out", "singly"),
        ("v={}; prog", "singly"),
        ('echo "${}"', "Drop it"),
        ("echo '{}", "never closed"),
        ("echo $(cat {}", "never closed"),
        ("echo done;", "where the value belongs"),
        ("echo # note", "where the value belongs"),
    ],
)
def test_refusals_name_the_remedy(text, message):
    with pytest.raises(FarmError, match=message):
        Template(text, Columns(["name", "ab", "AB"]))


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from([*FRAGMENTS, "sh -c ", "{#}", "{x}", "<<", "$((", "${", "ssh "])))
def test_any_text_compiles_or_is_refused(fragments):
    try:
        template = Template("".join(fragments), Columns(["a", "b"]))
    except FarmError:
        return
    os.fsencode("".join(template.fill(["1", "2"], 1).argv) + template.preview(["1", "2"], 1))
