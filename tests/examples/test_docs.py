"""The examples in the docs are run, or at least parsed where they would need more machines."""

import re
import shlex
import sys

import click
import pytest
from harness import PROJECT
from transcripts import Shell, blocks, steady_lines, steps

from fsdispatch.cli.commands import cli

PAGES = sorted(
    [PROJECT / "README.md", *PROJECT.glob("docs/**/*.md"), *PROJECT.glob("examples/*/*.md")]
)
GUIDES = [page for page in PAGES if steps(page) and page.name != "tutorial.md"]
NEEDS_MORE_MACHINES = re.compile(r"fsdispatch (master|slave|swarm|top)|bootstrap|pip |mail")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_commands_parse_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "room.txt").touch()
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?:^|\| )fsdispatch (.*)", block.replace("\\\n", " "), re.M):
            words = shlex.split(re.split(r" (?:\|+|>|&) ?", line)[0], comments=True)
            command = cli
            while isinstance(command, click.Group):
                command = command.get_command(None, words.pop(0))
            command.make_context("fsdispatch", words)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
@pytest.mark.slow
def test_a_guides_commands_print_what_it_shows(site, page):
    """A guide shows all of a command's standard output, and those of its messages that matter."""
    shell = Shell(site)
    for step in steps(page):
        printed = shell.run(step.command)
        shown, messages = steady_lines(step.shown), steady_lines(printed.err)
        output = [line for line in shown if line not in messages]
        assert output == steady_lines(printed.out), (step.command, printed.err)
        assert printed.status == 0 or output != shown, (step.command, printed.err)


@pytest.mark.parametrize(
    ("name", "printed"),
    [("README.md", "sample 7"), ("docs/workflows.md", "flow.toml.results/total.txt")],
)
@pytest.mark.slow
def test_the_commands_work_in_order(site, name, printed):
    page = PROJECT / name
    site.write("tasks/a.sh", "echo a")
    site.write("data/a.txt", "a")
    site.write("book.txt", "two words\n")
    site.write("flow.toml", "".join(blocks(page, "toml")[:1]))
    lines = "".join(blocks(page, "sh")).splitlines()
    script = [line for line in lines if not NEEDS_MORE_MACHINES.search(line)]
    shell = site.start_program("bash", "-ec", "\n".join(script), env={"HOME": str(site.path)})
    assert printed in shell.finish().out


@pytest.mark.parametrize("name", ["README.md", "docs/python.md", "docs/farm.md"])
@pytest.mark.slow
def test_whole_python_examples_print_what_their_comments_say(site, name):
    program = "".join(it for it in blocks(PROJECT / name, "python") if "import fsdispatch" in it)
    promised = re.findall(r"print\(.*\)  # (.*)", program)
    assert promised
    assert site.start_program(sys.executable, "-c", program).finish().out.splitlines() == promised


@pytest.mark.parametrize(
    ("name", "folder"), [("protocol.md", "fsdispatch"), ("guarantees.md", "tests")]
)
def test_the_files_that_the_internals_name_exist(name, folder):
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", (PROJECT / "docs" / name).read_text())
    missing = {path for path in paths if not (PROJECT / folder / path).exists()}
    assert paths
    assert missing <= {"tasks/a.py"}  # That one is the reader's own script.
