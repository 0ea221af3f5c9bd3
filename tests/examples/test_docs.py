"""The commands in the docs are run, or at least parsed where they would need more machines."""

import re
import shlex
import sys

import click
import pytest
from harness import PROJECT

from fsdispatch.cli.commands import cli

PAGES = sorted(
    [PROJECT / "README.md", *PROJECT.glob("docs/*.md"), *PROJECT.glob("examples/*/*.md")]
)
NEEDS_MORE_MACHINES = re.compile(r"fsdispatch (master|slave|swarm|top)|bootstrap|pip |mail")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_commands_parse_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "room.txt").touch()
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?:^|\| )fsdispatch (.*)", block.replace("\\\n", " "), re.M):
            words = shlex.split(re.split(r" (?:\|+|>|&) ?", line)[0], comments=True)
            command = cli
            while isinstance(command, click.Group):
                command = command.commands[words.pop(0)]
            command.make_context("fsdispatch", words)
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("README.md", "sample 7"),
        ("docs/jobs.md", "A got 007"),
        ("docs/inputs.md", "B got 1.25"),
        ("docs/security.md", "3"),
        ("docs/filters.md", "5"),
        ("docs/workflows.md", "flow.toml.results/total.txt"),
    ],
)
def test_the_commands_work_in_order(site, name, printed):
    page = PROJECT / name
    site.write("tasks/a.sh", "echo a")
    site.write("data/a.txt", "a")
    site.write("book.txt", "two words\n")
    site.write("words.txt", "hello\n")
    site.write("score.py", "import sys\nfor line in sys.stdin: print(len(line.strip()))")
    site.write("flow.toml", "".join(blocks(page, "toml")[:1]))
    lines = "".join(blocks(page, "sh")).splitlines()
    script = [line for line in lines if not NEEDS_MORE_MACHINES.search(line)]
    script.append("if [ -e scores.txt ]; then cat scores.txt; fi")
    shell = site.start_program("bash", "-ec", "\n".join(script), env={"HOME": str(site.path)})
    assert printed in shell.finish().out


def test_the_python_in_the_readme_works(site):
    (program,) = blocks(PROJECT / "README.md", "python")
    assert site.start_program(sys.executable, "-c", program).finish().out == "332833500\n"
