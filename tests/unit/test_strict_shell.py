"""A workflow step's script fails with any command in it, and otherwise does what bash does."""

import os
import subprocess

import pytest

from fsdispatch.commands.strict_shell import (
    FAILURE_FILE_VARIABLE,
    noted_failures,
    strict_script,
)
from fsdispatch.steps.placeholders import filled

# It ignores SIGPIPE and exits with 1 when its pipe closes, as Python and Java do.
COMPLAINS = "sh -c 'trap \"\" PIPE; while echo y; do :; done; exit 1'"


def run(script, folder):
    failures = folder / "failures"
    env = {**os.environ, FAILURE_FILE_VARIABLE: str(failures)}
    ended = subprocess.run(["bash", "-c", script], cwd=folder, env=env, capture_output=True)
    assert b"syntax error" not in ended.stderr, script
    noted = int(failures.read_text().split()[0]) if failures.exists() else 0
    return ended.returncode or noted, ended.stdout


@pytest.mark.parametrize(
    "script",
    [
        "(exit 3); echo on",
        "(exit 3) | cat",
        "(exit 3) | cat && echo on",
        "true && (exit 3) |& cat |\n cat # comment",
        "(seq 100000; exit 3) | sort | head -1",
        "for n in 1 2; do (exit 3); echo $n; done | sort",
        "(exit 3) | while read x; do :; done",
        "if true; then (exit 3) | cat; fi",
        "case a in a|b) (exit 3) | cat;; esac",
        "f() { (exit 3) | cat; }; f; true",
        "function f { (exit 3) | cat; }; f; true",
        "n=$( (exit 3) | wc -l); echo $n",
        'echo "$( (exit 3) | wc -l)" && echo on',
        "export n=$(exit 3)",
        "paste <(seq 2) <(exit 3) && echo on",
        "seq 2 | tee >(cat; exit 3) | cat",
        "(exit 3) & true & wait",
        "(exit 3) | cat &",
        "(exit 3) & wait $!",
        "( (exit 3) | cat )",
        "set -euo pipefail; (exit 3) | cat",
        "set -o pipefail; (exit 3) | cat &",
        "set -o pipefail; set +o pipefail; (exit 3) | cat",
        "(set -o pipefail); f() { set -o pipefail; }; (exit 3) | cat",
        "(exit 3) | cat; true | cat; echo ${PIPESTATUS[0]}",
        "true | (exit 3) | cat; exit ${PIPESTATUS[1]}",
        "cat <<END | (exit 3) | cat\na | b\nEND\n",
    ],
)
def test_a_failure_anywhere_fails_the_script(script, tmp_path):
    assert run(strict_script(script), tmp_path)[0] == 3


@pytest.mark.parametrize(
    "script",
    [
        "yes | head -1",
        "yes | head -1 && echo on",
        "yes | tr y n | head -1 || echo failed",
        f"{COMPLAINS} | head -1",
        f"head -1 <({COMPLAINS})",
        "if yes | grep -q y; then echo found; else echo none; fi",
        "! yes | grep -q y || echo found",
        "while yes | false; do :; done; echo on",
        "n=$(yes | head -1); echo $n `yes | head -1`",
        "false | cat || true; n=$(false) || true; echo $(false) || true",
        'if echo "$(false)"; then echo a; elif echo $(false); then :; fi',
        '[ -z "$(false)" ] && [[ -z $(false) || a =~ (a|b)|c ]] && echo a | cat',
        "case a in (b|c) echo 1;; x|a) echo 2 | cat;& *) echo 3 | cat; esac | cat",
        "case a in\n a | b)\n echo 1 | cat\n ;;\nesac\necho 2 | cat",
        "a=(x y); echo ${a[1]} $((1 | 2)) '|' \"|\" \\| | cat 2>&1 >| f; cat f",
        "seq 3 | { read a; echo $a | cat; } | (cat | cat)",
        "time -p seq 2 | cat; for ((n = 0; n < 2; n++)); do echo $n | cat; done | cat",
        "cat <<END | cat\na | $(echo b | cat)\nEND\necho done | cat",
        "echo in | cat; echo if then fi done } | cat",
        "sleep 60 & kill $!; wait; echo on",
        "for n in 1 2; do true & done; wait -n; wait; echo on",
        "set -o pipefail; true | (exit 4) | cat || echo $? ${PIPESTATUS[@]}",
        "(exit 4) | (exit 5) | cat # comment\n\nstatuses=(${PIPESTATUS[@]}); echo ${statuses[@]}",
        'if (exit 4) | cat; then echo "${PIPESTATUS[0]}" | cat; fi',
        "seq 2 | cat & wait; seq 2 | cat & wait $!",
        "echo $(<<<a cat) $() $(seq 2 # )\n); echo a > f; echo $(<f) $(< f)",
        "if true; then { seq 2 | cat; } fi; seq 2 | if true; then cat; fi\necho on",
    ],
)
def test_all_else_gives_what_plain_bash_gives(script, tmp_path):
    assert run(strict_script(script), tmp_path) == (0, run(script, tmp_path)[1])


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("true; ((n++)); true", "((n++))"),
        ("true | true; echo $(false)", "false"),
        ("true; grep x {log} |\n sort; true", "grep x null | sort"),
        ("n=$(false | true)", "false | true"),
        ("cat <(false | true)", "false | true"),
    ],
)
def test_the_command_that_failed_is_noted(command, named, tmp_path):
    invocation = filled(command, {"log": [os.devnull]})
    exports = "".join(f"{name}={value}; " for name, value in invocation.env.items())
    run(exports + strict_script(invocation.argv[-1]), tmp_path)
    assert noted_failures(invocation, str(tmp_path))[0] == (1, named)
