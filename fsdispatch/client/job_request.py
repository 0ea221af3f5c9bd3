"""Turning the arguments of `Farm.submit` into the request that the command line also makes."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import product
from numbers import Number
from operator import index
from typing import Literal, cast

from fsdispatch.client.options import Inputs, StrPath, SubmitOptions, job_options
from fsdispatch.core.spec import JobOptions as JobOptions
from fsdispatch.core.spec import Resources
from fsdispatch.inputs.demands import split_demand as split_demand
from fsdispatch.inputs.job_source import JobRequest as JobRequest
from fsdispatch.inputs.job_source import JobSource as JobSource
from fsdispatch.inputs.sweeps import check_count

_Table = tuple[tuple[str, ...], list[tuple[str, ...]]]  # These are column names, and rows.


def request_from(inputs: Inputs | None, options: SubmitOptions) -> JobRequest:
    """Check the arguments. No input is read yet, unless it is a Python value."""
    demands = {
        key: value
        for key, value in options.items()
        if key in Resources.__struct_fields__ and isinstance(value, str) and "{" in value
    }
    fixed = cast(SubmitOptions, {key: each for key, each in options.items() if key not in demands})
    stored, env = job_options(fixed, SubmitOptions.__optional_keys__)
    table, array, sweep = options.get("table"), options.get("array"), options.get("sweep")
    if sum(each is not None for each in (inputs, table, array, sweep)) != 1:
        raise TypeError("Give exactly one of inputs, table=, array= and sweep=.")
    for key in ("array", "command", "filter", "interpreter", "name", "setup"):
        if not isinstance(value := options.get(key), str | None):
            hint = " To run a Python function, use Executor." if callable(value) else ""
            raise TypeError(f"{key} must be a string, but got {value!r}.{hint}")
    paths: list[str] = []
    columns, values = tuple[str, ...](), list[tuple[str, ...]]()
    if isinstance(inputs, str | bytes | os.PathLike):
        paths = [os.fsdecode(inputs)]
    elif inputs is not None or sweep is not None:
        columns, values = _listed(inputs) if inputs is not None else _combined(sweep or [])
        if not values or not values[0]:
            raise ValueError("There are no values, so the job would have no tasks.")
    return JobRequest(
        inputs=paths,
        values=values,
        columns=columns,
        array=array,
        table=None if table is None else os.fspath(table),
        table_has=_words(options.get("table_has", ())),
        globs=_words(options.get("glob", ())),
        recursive=options.get("recursive", False),
        null=options.get("null", False),
        pipe=options.get("pipe", False),
        block_bytes=_count(options, "block_bytes"),
        lines=_count(options, "lines"),
        per_task=_count(options, "per_task"),
        command=options.get("command"),
        filter=options.get("filter"),
        interpreter=options.get("interpreter"),
        name=options.get("name"),
        env=[f"{name}={value}" for name, value in env.items()],
        setup=options.get("setup", ""),
        params=[f"{name}={_text(value)}" for name, value in options.get("params", {}).items()],
        preload=_words(options.get("preload", ())),
        depends=_words(options.get("depends", ())),
        creates=_words(options.get("creates", ())),
        again=options.get("again", False),
        keep=options.get("keep", False),
        options=stored,
        demands={key.removesuffix("_mb"): text for key, text in demands.items()},
    )


def _count(options: SubmitOptions, key: Literal["block_bytes", "lines", "per_task"]) -> int:
    if key in options and index(options[key]) < 1:
        raise ValueError(f"{key} must be at least 1.")
    return index(options.get(key, 0))


def _listed(inputs: Iterable[object]) -> _Table:
    if isinstance(inputs, Mapping):
        raise TypeError("For each combination of a dict's values, give it as sweep=.")
    if isinstance(inputs, Sized):
        check_count(len(inputs), "inputs")
    columns: tuple[str, ...] = ()
    rows: list[tuple[str, ...]] = []
    for item in inputs:
        if isinstance(item, Mapping) and not rows:
            columns = tuple(item)
        if isinstance(item, Mapping):
            row = tuple(_text(item[key]) for key in columns) if item.keys() == {*columns} else None
        else:
            cells = item if isinstance(item, tuple | list) else [item]
            row = None if columns else tuple(map(_text, cells))
        if row is None or (rows and len(row) != len(rows[0])):
            raise ValueError(
                f"Input {len(rows) + 1} is {item!r:.200}. Give each input as many values as the "
                "first, under the same keys."
            )
        rows.append(row)
    return tuple(map(_text, columns)), rows


def _combined(sweep: Sequence[Iterable[object]] | Mapping[str, Iterable[object]]) -> _Table:
    given = list(sweep.values() if isinstance(sweep, Mapping) else sweep)
    if any(isinstance(group, str | bytes) or not isinstance(group, Iterable) for group in given):
        raise TypeError("sweep takes lists of values, as in sweep={'size': [1, 2], 'mode': ['a']}.")
    groups = [list(map(_text, group)) for group in given]
    check_count(math.prod(map(len, groups)), "The sweep")
    return tuple(map(_text, sweep)) if isinstance(sweep, Mapping) else (), list(product(*groups))


def _text(value: object) -> str:
    if isinstance(value, Number):
        return str(value)
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(
            f"A command takes strings, paths and numbers, but got {value!r:.200}. "
            "To pass other values to a Python function, use Executor."
        )
    if "\0" in (text := os.fsdecode(value)):
        raise ValueError(f"The value {text!r:.200} holds a NUL, which no command can take.")
    return text


def _words(given: StrPath | Sequence[StrPath]) -> list[str]:
    return list(map(_text, [given] if isinstance(given, str | os.PathLike) else given))
