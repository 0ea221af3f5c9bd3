"""Reads one workflow file and checks its form. `plan` checks what its names refer to."""

import re
import tomllib
from collections import UserString
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

from fsdispatch.errors import FarmError
from fsdispatch.steps.names import PLACEHOLDER

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,59}")
_FILE_NAME = re.compile(r'(?![.])[^\0-\x1f/\\:*?"<>|]{1,100}(?<![. ])/?')  # SMB takes these.
OPTIONS = ("cpus", "memory", "gpus", "needs", "timeout", "retries", "setup")


class _Number(UserString):
    """A number with a fraction, which a command gets as it was written."""


class StepTable(NamedTuple):
    """A [steps.NAME] table. It has either a command or a file to include."""

    command: str
    include: str
    inputs: dict[str, str]
    each: list[str]
    by: list[str]
    outputs: dict[str, str]
    params: dict[str, str]
    options: dict[str, Any]  # These are its keys among `OPTIONS`.


class Sheet(NamedTuple):
    """An entry of [inputs] that is a table, with one piece for each row."""

    table: str
    key: list[str]
    has: list[str]


class Document(NamedTuple):
    inputs: dict[str, str | Sheet]
    params: dict[str, str]
    steps: dict[str, StepTable]
    outputs: dict[str, str]


def read_document(path: str) -> Document:
    try:
        with open(path, encoding="utf-8-sig") as file:
            tables = tomllib.loads(file.read(), parse_float=_Number)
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
    inputs, params = _inputs(tables.get("inputs", {}), path), _params(tables, path)
    _check_names([*inputs, *params], f"{path}, inputs and params")
    return Document(
        inputs,
        params,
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
    _check_keys(table, StepTable._fields[:-1] + OPTIONS, where)
    actions = [table[key] for key in ("command", "include") if key in table]
    if len(actions) != 1 or not _is_text(actions[0]) or not actions[0].strip():
        raise FarmError(f'{where}: give it either command = "..." or include = "other.toml".')
    each, by = words(table, "each", where, "piece"), words(table, "by", where, "sample")
    if (wrong := "by" if "include" in table else "params") in table:
        raise FarmError(
            f"{where}: `by` goes with a command, and `params` with an include. Remove `{wrong}`."
        )
    inputs = _texts(table, "inputs", where, 'piece = "split.pieces"')
    outputs = _texts(table, "outputs", where, 'counts = "counts.txt"')
    if outputs and "include" in table:
        raise FarmError(f"{where}: its outputs are those of the included file. Remove `outputs`.")
    _check_names([*inputs, *outputs], where)
    for name, file in outputs.items():
        if not _FILE_NAME.fullmatch(PLACEHOLDER.sub("x", file)):
            raise FarmError(
                f"{where}: output {name} is {file!r}, which is not a plain name. "
                'Write it like "counts.txt", or like "pieces/" for a folder.'
            )
    _check_distinct((file.rstrip("/") for file in outputs.values()), where)
    command = table.get("command", "").strip()
    options = {key: table[key] for key in OPTIONS if key in table}
    params = _params(table, where)
    return StepTable(command, table.get("include", ""), inputs, each, by, outputs, params, options)


def _inputs(table: object, path: str) -> dict[str, str | Sheet]:
    if not (
        isinstance(table, dict) and all(isinstance(v, dict) or _is_text(v) for v in table.values())
    ):
        raise FarmError(
            f'{path}: inputs must be a table of names and texts, such as text = "book.txt".'
        )
    inputs = dict(table)
    for name, entry in table.items():
        if isinstance(entry, dict):
            _check_keys(entry, Sheet._fields, where := f"{path}, input {name}")
            if not _is_text(entry.get("table")):
                raise FarmError(f'{where}: name its file, as in {{ table = "samples.csv" }}.')
            key, has = words(entry, "key", where, "sample"), words(entry, "has", where, "header")
            inputs[name] = Sheet(entry["table"], key, has)
    return inputs


def _params(parent: dict[str, Any], where: str) -> dict[str, str]:
    table = parent.get("params", {})
    if isinstance(table, dict):
        table = {
            name: str(value).lower() if isinstance(value, int) else getattr(value, "data", value)
            for name, value in table.items()
        }
    return _texts({"params": table}, "params", where, "quality = 20")


def words(table: dict[str, Any], key: str, where: str, example: str) -> list[str]:
    value = table.get(key, [])
    value = [value] if isinstance(value, str) else value
    if not (isinstance(value, list) and all(map(_is_text, value))):
        raise FarmError(
            f'{where}: {key} must be a name or a list of names, as in {key} = "{example}".'
        )
    return list(dict.fromkeys(value))


def with_params(text: str, params: dict[str, str]) -> str:
    return re.sub(r"\{([^{}]+)\}", lambda found: params.get(found[1], found[0]), text)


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
