"""Reads one workflow file and checks its form. `plan` checks what its names refer to."""

import re
import tomllib
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

from fsdispatch.errors import FarmError

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,59}")
_FILE_NAME = re.compile(r'(?![.])[^\0-\x1f/\\:*?"<>|]{1,100}(?<![. ])/?')  # SMB takes these.


class StepTable(NamedTuple):
    """A [steps.NAME] table. It has either a command or a file to include."""

    command: str
    include: str
    inputs: dict[str, str]
    each: list[str]
    outputs: dict[str, str]


class Document(NamedTuple):
    inputs: dict[str, str]
    steps: dict[str, StepTable]
    outputs: dict[str, str]


def read_document(path: str) -> Document:
    try:
        with open(path, encoding="utf-8-sig") as file:
            tables = tomllib.loads(file.read())
    except OSError as error:
        raise FarmError(
            f"Cannot read {path}: {error.strerror}. Check the path, and that the share is mounted."
        ) from None
    except UnicodeDecodeError:
        raise FarmError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise FarmError(
            f"{path} is not valid TOML: {error}. Correct it there; text needs quotes around it."
        ) from None
    _check_keys(tables, Document._fields, path)
    steps = tables.get("steps")
    if not (steps and isinstance(steps, dict)):
        raise FarmError(f"{path} has no steps. Add a [steps.NAME] table with a command.")
    _check_names(steps, f"{path}, [steps]")
    if "inputs" in steps:
        raise FarmError(f"{path}: a step cannot be called inputs. Give it another name.")
    return Document(
        _texts(tables, "inputs", path, 'text = "book.txt"'),
        {name: _step_table(table, f"{path}, step {name}") for name, table in steps.items()},
        _texts(tables, "outputs", path, 'total = "step.output"'),
    )


def choices(wrong: str, known: Collection[str]) -> str:
    if close := get_close_matches(wrong, known, 1):
        return f"Did you mean {close[0]}?"
    return f"Use one of: {', '.join(known)}." if known else "Add it."


def _step_table(table: object, where: str) -> StepTable:
    if not isinstance(table, dict):
        raise FarmError(f'{where}: it is not a table. Write command = "..." under [steps.NAME].')
    _check_keys(table, StepTable._fields, where)
    actions = [table[key] for key in ("command", "include") if key in table]
    if len(actions) != 1 or not _is_text(actions[0]) or not actions[0].strip():
        raise FarmError(f'{where}: give it either command = "..." or include = "other.toml".')
    each = table.get("each", [])
    each = [each] if isinstance(each, str) else each
    if not (isinstance(each, list) and all(map(_is_text, each))):
        raise FarmError(f'{where}: each must name one of its inputs, as in each = "piece".')
    inputs = _texts(table, "inputs", where, 'piece = "split.pieces"')
    outputs = _texts(table, "outputs", where, 'counts = "counts.txt"')
    if outputs and "include" in table:
        raise FarmError(f"{where}: its outputs are those of the included file. Remove `outputs`.")
    _check_names([*inputs, *outputs], where)
    for name, file in outputs.items():
        if not _FILE_NAME.fullmatch(file):
            raise FarmError(
                f"{where}: output {name} is {file!r}, which is not a plain name. "
                'Write it like "counts.txt", or like "pieces/" for a folder.'
            )
    _check_distinct((file.rstrip("/") for file in outputs.values()), where)
    command = table.get("command", "").strip()
    return StepTable(command, table.get("include", ""), inputs, each, outputs)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def _texts(parent: dict[str, Any], key: str, where: str, example: str) -> dict[str, str]:
    table = parent.get(key, {})
    if not (isinstance(table, dict) and all(map(_is_text, table.values()))):
        raise FarmError(f"{where}: {key} must be a table of names and texts, such as {example}.")
    _check_names(table, f"{where}, {key}")
    return table


def _check_keys(table: dict[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise FarmError(f"{where}: unknown key {key!r}. {choices(key, known)}")


def _check_names(names: Collection[str], where: str) -> None:
    for name in names:
        if not _NAME.fullmatch(name):
            raise FarmError(
                f"{where}: {name!r} cannot be a name. "
                "Use up to 60 letters, digits, _ and -, and start with a letter."
            )
    _check_distinct(names, where)


def _check_distinct(names: Iterable[str], where: str) -> None:
    seen = set()
    for name in names:
        if name.casefold() in seen:  # Some shares ignore letter case.
            raise FarmError(f"{where}: the name {name} is used twice. Rename one.")
        seen.add(name.casefold())
