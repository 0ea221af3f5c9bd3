"""The columns that a job's results have beside their own: named values, and printed fields."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fsdispatch.client.results import Result, Row, output
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import FIELD_SEPARATOR
from fsdispatch.share.packs import Store

_OBJECT = re.compile(r'^\ufeff?(\{)\s*"', re.MULTILINE)
_decode = json.JSONDecoder().raw_decode


class ExtraColumns:
    """Every column has a name of its own, so that none can hide another."""

    def __init__(self, store: Store, job: JobState, parse: str | None) -> None:
        if parse not in (None, "json"):
            raise ValueError(f"parse must be 'json' or None, but got {parse!r}.")
        self.parses = parse is not None
        self.names: list[str] = []  # A printed field is added once a row has it.
        self._store = store
        self._job = job
        self._printed_names: dict[tuple[str, ...], str] = {}
        self._taken = set(Result.__struct_fields__)
        self._value_names = [
            self._add(name or f"input.{at}", "input") for at, name in enumerate(job.spec.columns, 1)
        ]

    def values(self, row: Row) -> dict[str, str]:
        cells = row.input.split(FIELD_SEPARATOR) if self._value_names else []
        texts = (cell.decode(errors="replace") for cell in cells)
        return dict(zip(self._value_names, texts, strict=False))

    def printed(self, row: Row) -> dict[str, Any]:
        """Return the fields of the JSON objects that begin lines. Later ones replace earlier."""
        fields: dict[str, Any] = {}
        data = b"".join(output(self._store, self._job, row, "out")) if self.parses else b""
        text, at = data.decode(errors="replace"), 0
        while match := _OBJECT.search(text, at):
            at = match.end()
            with suppress(ValueError, RecursionError):  # It only looked like JSON.
                found, at = _decode(text, match.start(1))
                fields.update((self._name_of(path), value) for path, value in _leaves(found))
        return fields

    def _name_of(self, path: tuple[str, ...]) -> str:
        if path not in self._printed_names:
            self._printed_names[path] = self._add(".".join(path), "output")
        return self._printed_names[path]

    def _add(self, name: str, prefix: str) -> str:
        while name in self._taken:
            name = f"{prefix}.{name}"
        self._taken.add(name)
        self.names.append(name)
        return name


def _leaves(fields: dict[str, Any], *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _leaves(value, *path, name)
        else:
            yield (*path, name), value
