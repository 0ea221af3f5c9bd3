"""Writes the reference pages for the commands and for the Python API, from the code.

python docs/generate_reference.py

The pages must come out the same under every supported Python and click. So signatures are taken
from the source text, and of click's objects only what we ourselves put into them is used.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import fsdispatch
from fsdispatch.cli.commands import cli

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/generate_reference.py. Edit the code, and run that script. -->"
LINE_WIDTH = 100
MADE_BY_USERS = ("Executor", "Farm")  # The other classes are only handed out.


def prose(text: str) -> str:
    """Help text as Markdown. What would be markup there stays text, and options become code."""
    pieces = re.split(r"(`[^`]*`)", re.sub(r"(?<= )'(.*?)'(?!\w)", r"`\1`", " ".join(text.split())))
    for n in range(0, len(pieces), 2):
        escaped = re.sub(r"([<*$\\]|(?<!\w)_)", r"\\\1", pieces[n])
        pieces[n] = re.sub(r"(?<![\w-])(--[a-z][a-z-]*|--|-[a-z])(?![\w-])", r"`\1`", escaped)
    return "".join(pieces)


def paragraphs(text: str | None) -> Iterator[str]:
    """Indented `name: meaning` lines become a list. Other indented text keeps its layout.

    So does a paragraph that begins with a backspace, which is click's mark for that.
    """
    for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
        if entries := re.match(r"(?:\w+:\n)?(    \w+: .*)", paragraph, re.DOTALL):
            _, *parts = re.split(r"^    (\w+): ", entries[1], flags=re.MULTILINE)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            yield "\n".join(f"- `{name}`: {prose(meaning)}" for name, meaning in pairs)
        elif paragraph.startswith(("\b", " ")):
            yield fenced("text", textwrap.dedent(paragraph.removeprefix("\b\n")))
        else:
            yield prose(paragraph)


def fenced(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def link(heading: str) -> str:
    return f"[`{heading}`](#{heading.replace(' ', '-').lower()})"


def table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = [header, ("---", "---"), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def commands_below(path: str, group: click.Group) -> Iterator[tuple[str, click.Command]]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        assert command is not None
        yield f"{path} {name}".strip(), command
        if isinstance(command, click.Group):
            yield from commands_below(f"{path} {name}", command)


def option_row(option: click.Option) -> tuple[str, str]:
    names = ", ".join(option.opts + option.secondary_opts)
    if isinstance(option.type, click.Choice):
        names += " " + "|".join(option.type.choices)
    elif not option.is_flag:
        names += " " + (option.metavar or option.type.name.upper())
    return f"`{names}`", prose(f"{option.help or ''}{' May be repeated.' * option.multiple}")


def command_section(
    path: str, command: click.Command, first_seen: dict[object, str]
) -> Iterator[str]:
    """What an earlier command has in the same words is linked to, and not repeated."""
    yield f"{'#' * min(2 + path.count(' '), 4)} {path}"
    if not isinstance(command, click.Group):
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        yield fenced("text", f"fsdispatch {path} {usage}")
    yield from paragraphs(command.help)
    if command.epilog:
        source = first_seen.setdefault(command.epilog, path)
        yield from paragraphs(command.epilog) if source == path else [f"See also {link(source)}."]
    options_of: dict[str, list[click.Option]] = {path: []}
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            source = first_seen.setdefault(option_row(option), path)
            options_of.setdefault(source, []).append(option)
    if own := options_of.pop(path):
        yield table(("option", "meaning"), list(map(option_row, own)))
    for source, options in options_of.items():
        names = ", ".join(f"`{option.opts[-1]}`" for option in options)
        yield f"As for {link(source)}: {names}."


def commands_page() -> Iterator[str]:
    commands = dict(commands_below("", cli))
    yield "# Commands"
    yield (
        "Every command also takes `-h` or `--help`, and `fsdispatch --version` prints the version. "
        "[Statuses, variables, formats and limits](details.md) explains durations and sizes."
    )
    summaries = [
        (link(path), next(paragraphs(command.help)))
        for path, command in commands.items()
        if " " not in path
    ]
    yield table(("command", "what it does"), summaries)
    first_seen: dict[object, str] = {}
    for path, command in commands.items():
        yield from command_section(path, command, first_seen)


def definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def annotation(node: ast.expr) -> str:
    """Without the quotes that let an annotation name a class before it is defined."""
    return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


def signature(name: str, function: Any) -> str:
    node = definition(function)
    given = node.args
    for names in (given.posonlyargs, given.args):
        if names and names[0].arg in ("self", "cls"):
            del names[0]
    for argument in ast.walk(given):
        if isinstance(argument, ast.arg) and argument.annotation:
            argument.annotation = ast.Name(annotation(argument.annotation))
    arguments = ast.unparse(given).replace("=", " = ")
    returns = "" if node.name == "__init__" else f" -> {annotation(node.returns)}"
    if len(line := f"{name}({arguments}){returns}") <= LINE_WIDTH:
        return line
    one_on_each_line = re.sub(r", (?![^\[(]*[\])])", ",\n    ", arguments)
    return f"{name}(\n    {one_on_each_line},\n){returns}"


def class_section(name: str, cls: type) -> Iterator[str]:
    """A method that is inherited, or overridden with no docstring, is left to its base class."""
    node = definition(cls)
    bases = ", ".join(map(ast.unparse, node.bases))
    fields = [
        f"    {field.target.id}: {annotation(field.annotation)}"
        for field in node.body
        if isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_")
    ]
    yield fenced("python", "\n".join([f"class {name}({bases})".removesuffix("()"), *fields]))
    yield from paragraphs(ast.get_docstring(node))
    for method in dict.fromkeys(it.name for it in node.body if isinstance(it, ast.FunctionDef)):
        member = inspect.getattr_static(cls, method)
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        as_in_base = not function.__doc__ and any(hasattr(base, method) for base in cls.__mro__[1:])
        is_internal = method.startswith("_") or (function.__doc__ or "").startswith("Internal:")
        if method == "__init__" and name in MADE_BY_USERS:
            yield fenced("python", signature(name, function))
        elif not (is_internal or as_in_base):
            yield f"### {name}.{method}"
            if isinstance(member, property):
                yield fenced("python", f"{method}: {annotation(definition(function).returns)}")
            else:
                yield fenced("python", signature(method, function))
            yield from paragraphs(function.__doc__)


def title(name: str) -> str:
    """The kind keeps apart the links to names that differ only in case, as `Space` and `space`."""
    return f"{'class' if name[0].isupper() else 'function'} {name}"


def types_named_by(names: list[str]) -> dict[str, Any]:
    """The classes, such as `Load`, that public signatures name but nobody needs to import."""
    found = {name: getattr(fsdispatch, name) for name in names}
    unread = list(found)
    while unread:
        thing = found[name := unread.pop()]
        code = "".join(part for part in section(name, thing) if part.startswith("```python"))
        for word in re.findall(r"\b[A-Z]\w+", code):
            named = getattr(inspect.getmodule(thing), word, None)
            is_ours = inspect.isclass(named) and named.__module__.startswith("fsdispatch.")
            if is_ours and word not in found:
                found[word] = named
                unread.append(word)
    return {name: found[name] for name in sorted(found) if name not in names}


def section(name: str, thing: Any) -> Iterator[str]:
    yield f"## {title(name)}"
    if inspect.isclass(thing):
        yield from class_section(name, thing)
    else:
        yield fenced("python", signature(name, thing))
        yield from paragraphs(thing.__doc__)


def python_page() -> Iterator[str]:
    names = sorted(fsdispatch.__all__)
    yield "# The Python API"
    yield "These names are all that is public. Each is imported from `fsdispatch`."
    yield ", ".join(f"[`{name}`](#{title(name).replace(' ', '-').lower()})" for name in names)
    for name in names:
        yield from section(name, getattr(fsdispatch, name))
    yield "# Types that the signatures name"
    for name, thing in types_named_by(names).items():
        yield from section(name, thing)


def pages() -> dict[Path, str]:
    return {
        FOLDER / name: "\n\n".join([NOTICE, *parts]) + "\n"
        for name, parts in {"commands.md": commands_page(), "api.md": python_page()}.items()
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
