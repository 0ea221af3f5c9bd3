"""A value that lands in code is filled in if it cannot change that code, and fails otherwise."""

import pytest
from test_templates import run

from fsdispatch.commands import template
from fsdispatch.commands.template import Template
from fsdispatch.errors import FarmError

HOSTILE = ["a'b", 'a"b', "a;b", "$(b)", "`b`", "a\nb", "a\\", "a&b", "a)b"]


@pytest.mark.parametrize(
    ("text", "value", "printed", "refused"),
    [
        ("echo $((500 + {}))", "-1", "499", ["010", "x", "1.5", "1+1", "", "9" * 20]),
        ("echo $((10#{} + 1))", "010", "11", ["-1"]),
        ("n=5; echo $((n-{}))", "1", "4", ["-1"]),
        ("sh -c 'echo $(({} * 2))'", "4", "8", ["x"]),
        ("(( {} > 1 )) && echo yes", "2", "yes", ["x"]),
        ("[[ -n a && {} -gt 1 ]] && echo yes", "2", "yes", ["x"]),
        ("let n={}+1; echo $n", "2", "3", ["x"]),
        ("declare -i n={}; echo $n", "2", "2", ["x"]),
        ("a[{}]=x; echo ${!a[@]}", "2", "2", ["x"]),
        ("a=(p q); echo ${a[{}]}", "1", "q", ["x", "01"]),
        ("s=abc; echo ${s:{}:1}", "1", "b", ["x"]),
        ("echo ${UNSET:-{}}", "d/a.txt", "d/a.txt", ["a b", "a}"]),
        ("s=abc; echo ${s/b/{}}", "x", "axc", ["x/y"]),
        ("echo {1..{}} {{}..4}", "3", "1 2 3 3 4", ["1.5", "1,2"]),
        ('PYTHON=python3; "$PYTHON" -c "print({})"', "1", "1", ["1+1"]),
        ("eval echo {}", "d/a-1.txt", "d/a-1.txt", ["a b", "*", "~", ""]),
        ("if true; then eval 'echo $(({} + 1))'; fi", "1", "2", ["x"]),
        ("trap 'echo {}' EXIT", "a", "a", ["a b"]),
        ("env -i sh -c 'echo {}'", "a", "a", ["a b"]),
        ('bash -c "echo $(basename {})"', "d/a", "a", ["a b"]),
        ("echo 'echo {}' | sh", "a", "a", ["a b"]),
        ("cat <<END\nx = {}\nEND", "0.5", "x = 0.5", []),
        ("cat <<'END'\n{}\n$x\nEND", "a", "a\n$x", ["END"]),
        ("cat <<END\n$(({} + 1))\nEND", "1", "2", ["x"]),
        ("cat <<END | python3\nprint({} * 2)\nEND", "2", "4", ["1-1"]),
        ("python3 - <<'END'\nprint('{}')\nEND", "d/a.txt", "d/a.txt", []),
        ("python3 <<< 'print({})'", "1", "1", ["1-1"]),
        ("python3 -c 'print({} * 2)'", "-1e+2", "-200.0", ["1+1", "1-1", "a.b", "007", ""]),
        ("python3 -c 'print(1e{})'", "-1", "0.1", ["1-1"]),
        ("python3 -c 'print({}**2)'", "3", "9", ["-3"]),
        ("""timeout 9 python3 -W error -uc 'print("{}")'""", "d/é 007", "d/é 007", []),
        ("""python3 -c 'import os; os.system("echo {}")'""", "a", "a", ["a b"]),
        ("awk -v a=1 -F , 'BEGIN { print a + {} }'", "2", "3", ["010", "2/1"]),
        ("echo a-1 | awk '/{}/ { print 6/2/3 }'", "a-1", "1", ["a/b", "a*"]),
        ("""perl -le'print "{}"'""", "a.b", "a.b", ["a@b", "$x"]),
        ("echo x | perl -w -pe 's/x/{}/'", "a.txt", "a.txt", ["a/b"]),
        ("echo x | sed 's/x/{}/'", "0.5", "0.5", ["a/b"]),
        ("echo x | sed -e s/y/z/ -e 's|x|{}|g'", "d/a b", "d/a b", ["a|b"]),
        ("seq 3 | sed -n {}p", "2", "2", ["1,2", "d"]),
        ("echo x | sed '1i {}'", "a b", "a b\nx", []),
        ("echo a b | awk '{ print ${} }'", "2", "b", ["1-1"]),
        ('echo a b | awk "{ print \\${} }"', "2", "b", ["1-1"]),
        ("""p() { python3 "$@"; }; p -c 'print({} * 2)'""", "2", "4", ["1-1"]),
        ("""p() { python3 "$@"; }; p -c 'x = "{}"; print(x)'""", "d/a b", "d/a b", []),
        ("""s() { sed "$@"; }; echo x | s 's/x/{}/'""", "a b", "a b", ["a/b"]),
        ('printf "{}\\n"', "a b", "a b", None),
    ],
)
def test_with_real_programs(text, value, printed, refused):
    compiled = Template(text)
    assert run(compiled, value) == printed + "\n"
    for other in ["100%", "a\\n"] if refused is None else refused + HOSTILE:
        with pytest.raises(FarmError, match="could change"):
            compiled.fill([other], 1)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("ssh -p 22 host gzip {}", "ssh HOST xargs -0"),
        ("ssh host <<END\ngzip {}\nEND", "here-document"),
        ("csh -c 'echo {}'", "as an argument"),
        ("sudo sh -c 'echo {}'", "as an argument"),
        ("sh -c 'eval {}'", "without eval"),
        ("sbatch --wrap='prog {}'", "in a script"),
        ("Rscript --vanilla -e 'library(x)' -e 'f({})'", "V={} Rscript"),
        ("node -p '{} + 1'", "V={} node"),
        ("my-wrapper julia -t 4 -e 'f({})'", "V={} julia"),
        ("jq -r --arg a b '.[{}]' f.json", "--arg v {}"),
        ("sqlite3 -csv a.db 'select 5-{}'", "binds it"),
        ("psql -d db -c \"select '{}'\"", "binds it"),
        ("echo '{} * 2' | bc -l", "V={} bc"),
        ("su - ann -c 'gzip {}'", "as an argument"),
        ("mysql -u ann db -e 'select {}'", "binds it"),
        ("python3 - a <<< 'print(1 + {})'", "V={} python3"),
        ("""root -q 'fit.C("{}")'""", "set a variable"),
        ("""curl -d '{"name": "{}"}' URL""", "set a variable"),
        ("""python train.py --options '{"rate": {}}'""", "set a variable"),
        ("""bcftools view -i 'ID="{}"' a.vcf""", "set a variable"),
    ],
)
def test_other_programs_that_take_code(text, remedy):
    compiled = Template(text)
    assert "42" in compiled.preview(["42"], 1)
    for value in HOSTILE:
        with pytest.raises(FarmError) as refusal:
            compiled.fill([value], 1)
        assert remedy in str(refusal.value) and repr(value) in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "python -c 'import sys' {}",
        "python -u train.py -c conf/{}.yaml",
        "python -m tool -c x{}",
        "echo x{} | python script.py",
        "echo x{} | python -c 'input()'",
        "echo x{} | xargs python",
        "echo x{} || python",
        "perl -pi -e s/a/b/ in/{}",
        "awk -v v=1 '{ print v }' 'my data/{}'",
        "jq .a -r in/{}",
        "sbatch -J 'job {}' -e logs/{} job.sh x{}",
        "git commit -m \"Add '{}' (at last)\"",
        "prog --title 'Result ({})' --name=\"{}\" '{} (copy).txt' s/{}/out/a",
        "cp {a,{}.b} out",
        "echo 'f({})'",
        'v={}; prog "f($v)"',
        "awk -f prog.awk in/{}",
        "sed -i s/a/b/ in/{}",
        "sed -f edit.sed in/{}",
        "sed -n -e p in/{}",
        "jq --arg v x{} . in/{}",
        "sqlite3 db/{} 'select 1'",
        "Rscript fit.R -e x{}",
        "ssh -i keys/{} me@{} uptime",
        "printf '%s\\0' x{} | ssh host xargs -0 gzip",
        "./benchmark sed 'in/{}'",
        "srun python main.py eval 'a {}' watch in/{}",
        "echo $(( $(wc -l < {}) / 4 ))",
        "[[ $(wc -l < {}) -gt 1 ]]",
        "[ {} -gt 1 ]",
        "V={} perl -e 'print $ENV{V}'",
        "ssh host {}",
        "sed {} file",
        "echo {} | bc",
    ],
)
def test_an_argument_or_a_whole_program_may_be_any_text(text):
    for value in HOSTILE:
        filled = Template(text).fill([value], 1)
        assert any(value in each for each in [*filled.argv, *filled.env.values()])


@pytest.mark.parametrize(
    "text", ["awk -v v={} 'BEGIN { print v }'", "echo | awk '{ print v }' v={}"]
)
def test_awk_is_given_no_escapes_in_a_variable(text):
    assert run(Template(text), "it's a/b") == "it's a/b\n"
    with pytest.raises(FarmError, match="ENVIRON"):
        Template(text).fill(["C:\\new"], 1)


def test_the_rule_holds_on_windows(monkeypatch):
    monkeypatch.setattr(template, "HAS_POSIX_SHELL", False)
    compiled = Template('python.exe -c "print({})"')
    assert compiled.fill(["5"], 1).argv == ["python.exe", "-c", "print(5)"]
    with pytest.raises(FarmError, match="could change"):
        compiled.fill(["5); f("], 1)


def test_such_a_value_fails_its_task_alone(site):
    done = site.run("run", "--command", "echo $(({} + 1))", ":::", "1", "010", "2", status=1)
    assert done.out == "2\n3\n"
    assert "shell arithmetic, which the value '010' could change" in done.err
