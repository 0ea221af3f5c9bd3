"""A list of commands is cut where a shell would cut it."""

import io
import subprocess

import pytest
from test_input_readers import Trickle

from fsdispatch.errors import FarmError
from fsdispatch.inputs.commands import read_commands

WHOLE_COMMANDS = [
    "echo a\\\\",
    "echo a # it's not continued \\",
    "echo 'a\\'",
    "echo a\\ ",
    "echo a#b $# ${#x} \\# '#' \\'",
    "sleep 1 &",
    "echo '&&' \\|",
    "echo if for do { case",
    "echo $((1 << 2)) $[1<<2]; ((x = (1 << 2)))",
    "cat <<< word <(:) if",
    "echo $'\\'' 'a\nb'",
    'echo "$(echo "it\'s")" "${x:-"a"}" $\'\\\'\' `echo \\`:\\``',
    "case a in (b) :;; for) :;; a) echo $(case b in b) :;; esac);; esac",
    "for ((i = 0; i < 2; i++)); do if :; then { :; } fi done",
    "x=(if a) y=()",
    "f() { :; }; function g { :; }",
    "find . -exec echo {} \\;",
    "cd sub &&\n\n  # why\n  make ||\n  echo failed",
    "seq 3 | # count\n  wc -l",
    "for n in 1 2\ndo\n  echo $n # done\ndone > out",
    "true; if true\nthen echo fi\nfi",
    "seq 2 | while read n; do\n  echo $n\ndone",
    "case a in\n  a)\n    echo a;;\nesac",
    "(\n  cd sub\n)",
    "{\n  echo }\n}",
    "f()\n{\n  :\n}",
    "echo $(\n  date\n)",
    "python -c '\nprint(1) \\\n\n#SBATCH\n'",
    'prog --text="a\nb"',
    "cat <<'A' <<-B | wc\nit's \\\n# text\nA\n\t(\n\tB",
]


def commands_of(text, stream=io.BytesIO):
    batches = read_commands(stream(text.encode()), "list")
    return [command.decode() for batch in batches for command in batch]


@pytest.mark.parametrize("command", WHOLE_COMMANDS)
def test_a_command_ends_where_a_shell_ends_it(command):
    assert subprocess.run(["bash", "-nc", command], capture_output=True).stderr == b""
    text = f"first\n{command}\n\nlast"
    assert commands_of(text) == ["first", command, "last"]
    assert commands_of(text.replace("\n", "\r\n"), Trickle) == ["first", command, "last"]


@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
@pytest.mark.parametrize(
    ("text", "commands"),
    [
        ("a \\\r\n  b\\\nc\nd", ["a   bc", "d"]),
        ("a\\\\\\\nb", ["a\\\\b"]),
        ('a "b\\\nc"', ['a "bc"']),
        ("a\\\n#b \\\nc", ["a#b c"]),
        ("a \\\n# b \\\nc", ["a # b \\", "c"]),
        ("a \\\n\nb \\\n", ["a ", "b "]),
        ("# one \\\na\n  #two\n#\n##SBATCH -n 1\n# SBATCH\n#$HOME/x\n#PBSish", ["a"]),
    ],
)
def test_continued_lines_and_comments(text, commands, stream):
    assert commands_of(text, stream) == commands


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#DISBATCH BARRIER", "#DISBATCH is a directive for disBatch"),
        ("#SBATCH --mem=4G", "#SBATCH is a directive for Slurm"),
        ("#PBS -l nodes=1", "#PBS is a directive"),
        ("#$ -cwd", r"#\$ is a directive for Grid Engine"),
        (" #BSUB -n 4", "#BSUB is a directive"),
        ("#HQ --cpus=2", "#HQ is a directive"),
        ("echo O'Brien\necho O'Neil", "whose ' is left open"),
        ("```sh\necho a\n```", "whose ` is left open"),
        ("echo 'a\nb", "whose ' is left open"),
        ("a &&", "whose && is left open"),
        ("for n in 1; do\n:", "whose for is left open"),
        ("cat <<END\na", "whose <<END is left open"),
        ("a \\ \nb", "a space after a final backslash"),
        ("(\n" + ("x" * 9999 + "\n") * 200, "longer than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals_name_the_line(text, message):
    with pytest.raises(FarmError, match=f"^list, line 3.*{message}"):
        commands_of(f"first\n\n{text}\n")


def test_values_are_data_and_commands_are_not(site):
    text = "#x\necho a \\\nb\n"
    assert site.run("run", "-", input=text).out == "a b\n"
    site.write("list.txt", text)
    assert site.run("run", "list.txt", "--command", "printf '%s\\n' {}").out == text


def test_a_batch_script_is_refused_for_its_directive(site):
    site.write("job.sh", "#!/bin/bash\n" + "echo a\n" * 9 + "#SBATCH -n 4\n")
    assert "line 11: #SBATCH" in site.run("run", "job.sh", status=2).err
    assert not site.flags.exists()


@pytest.mark.parametrize("line", [b"cd sub", b"export A=1", b"module load gcc"])
def test_a_line_that_only_prepares_for_later_ones_is_refused(line):
    with pytest.raises(FarmError, match="a shell of its own"):
        list(read_commands(io.BytesIO(line + b"\nrm -f x\n"), "list"))
    whole = [line + b" && rm -f x", b"(\n" + line + b"\nrm -f x\n)"]
    assert list(read_commands(io.BytesIO(b"\n".join(whole) + b"\n"), "list")) == [whole]
