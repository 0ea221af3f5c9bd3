"""`fsdispatch results`, in each of its formats."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from fsdispatch.client.reader import FarmReader, find_job
from fsdispatch.client.result_table import ExtraColumns
from fsdispatch.client.results import Row, facts_of, output, rows
from fsdispatch.client.status import count_tasks
from fsdispatch.client.tagging import tagged
from fsdispatch.core.job import JobState
from fsdispatch.core.state import State
from fsdispatch.core.tasks import DONE, FAILED
from fsdispatch.share.codec import encode_text
from fsdispatch.share.packs import Store, input_text
from fsdispatch.views.text import DataStream, escape_controls, plural, say, timestamp

CSV_COLUMNS = (
    "task",
    "input",
    "state",
    "exit_code",
    "stdout",
    "stderr",
    "slave",
    "attempts",
    "seconds",
    "reason",
    "cpu_seconds",
    "max_rss_mb",
)
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_SIGN = re.compile(r"[=+\-@\uff1d\uff0b\uff0d\uff20\t\r]").search  # Most cells have none.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# A spreadsheet set to another separator would start a new cell, or row, at these.
_FORMULA_WITHIN = re.compile(
    r"(?<=[;\t\n\r])(?=[ \"]*(?:[=@]|[+-](?![\d.]+(?:[eE][+-]?\d+)?(?:[;\t\n\r]|$))))"
)


def print_results(
    reader: FarmReader, name: str | None, form: str, *, failed: bool, parse: str | None
) -> bool:
    """Return False if some of what was asked for is missing."""
    state, out = reader.state(), DataStream()
    job = find_job(state, name)
    chosen = partial(rows, reader.store, job, FAILED if failed else None)
    extra = ExtraColumns(reader.store, job, parse)
    if parse:  # A header must name the fields of all the rows.
        _find_fields(job, extra, chosen())
    form = "failures" if failed and form == "text" else form
    for data in ResultsView(state, reader.store, job, extra).render(form, chosen()):
        out.write(data)
    out.flush()
    if not job.succeeded and not failed:
        say(f"Job {job.number}: {count_tasks([job])}.")
    return job.succeeded or failed


def _find_fields(job: JobState, extra: ExtraColumns, rows: Iterable[Row]) -> None:
    silent = [row.task for row in rows if not extra.printed(row) and job.tasks[row.task] == DONE]
    if silent:
        say(
            f"{plural(len(silent), 'task')} printed no JSON object at the start of a line. "
            f"See: fsdispatch show {job.label(silent[0])}"
        )


class ResultsView:
    def __init__(self, state: State, store: Store, job: JobState, extra: ExtraColumns) -> None:
        self._state = state
        self._store = store
        self._job = job
        self._extra = extra

    def render(self, form: str, rows: Iterable[Row]) -> Iterator[bytes]:
        forms: dict[str, Callable[[Iterable[Row]], Iterator[bytes]]] = {
            "text": self._text,
            "tagged": self._tagged,
            "failures": self._failures,
            "jsonl": self._jsonl,
            "csv": self._csv,
            "dispense": self._dispense,
        }
        return forms[form](rows)

    def _output(self, row: Row, stream: str) -> Iterator[bytes]:
        return output(self._store, self._job, row, stream)

    def _facts(self, row: Row) -> dict[str, Any]:
        facts, extra = facts_of(self._job, row), self._extra
        return facts | extra.values(row) | extra.printed(row) if extra.names else facts

    def _text(self, rows: Iterable[Row]) -> Iterator[bytes]:
        for row in rows:
            yield from self._output(row, "out")

    def _tagged(self, rows: Iterable[Row]) -> Iterator[bytes]:
        for row in rows:
            pieces = (("out", data) for data in self._output(row, "out"))
            yield from (data for _, data in tagged(input_text(self._job.spec, row.input), pieces))

    def _failures(self, rows: Iterable[Row]) -> Iterator[bytes]:
        for facts in (facts_of(self._job, row) for row in rows):
            cells = (escape_controls(facts[key] or "") for key in ("task", "input", "reason"))
            yield "\t".join(cells).encode() + b"\n"

    def _jsonl(self, rows: Iterable[Row]) -> Iterator[bytes]:
        for row in rows:
            facts, outcome = self._facts(row), row.outcome
            if outcome is None or not outcome.detail.output_files:
                facts["stdout"] = outcome.stdout.decode(errors="replace") if outcome else ""
                facts["stderr"] = outcome.detail.stderr.decode(errors="replace") if outcome else ""
                yield encode_text(facts) + b"\n"
                continue
            yield encode_text(facts)[:-1]
            for stream in ("out", "err"):  # It goes in pieces, since it may not fit in memory.
                yield b',"std%b":"' % stream.encode()
                pieces = codecs.iterdecode(self._output(row, stream), "utf-8", "replace")
                yield from (encode_text(piece)[1:-1] for piece in pieces)
                yield b'"'
            yield b"}\n"

    def _csv(self, rows: Iterable[Row]) -> Iterator[bytes]:
        buffer = io.StringIO()
        writer = csv.writer(buffer)

        def line(cells: Iterable[object]) -> bytes:
            buffer.seek(0)
            buffer.truncate()
            writer.writerow([_as_text(c) if isinstance(c, str) and _SIGN(c) else c for c in cells])
            return buffer.getvalue().encode(errors="replace")

        columns = [*CSV_COLUMNS, *self._extra.names]
        yield line(columns)
        for row in rows:
            facts = self._facts(row)
            for stream in ("out", "err"):
                text = b"".join(self._output(row, stream)).decode(errors="replace")
                facts[f"std{stream}"] = text.removesuffix("\n")
            cells = map(facts.get, columns)
            yield line(map(_as_cell, cells) if self._extra.parses else cells)

    def _dispense(self, rows: Iterable[Row]) -> Iterator[bytes]:
        job = self._job
        yield f"Starting [{timestamp(job.opened_time)}]\n".encode()
        for row in rows:
            if row.completion is None or job.tasks[row.task] != DONE:
                continue
            slave = self._state.slaves[row.completion.slave]
            host, when = escape_controls(slave.profile.process.host), timestamp(row.completion.time)
            yield f"Data from {host} ({slave.id}) [{when}]\n".encode()
            text = input_text(job.spec, row.input).encode(errors="surrogateescape")
            for data in (text, b"".join(self._output(row, "out"))):
                yield b" ".join(data.splitlines()) + b"\n"
        if not job.tasks.unfinished:
            yield f"Finished [{timestamp(job.last_time)}]\n".encode()


def _as_cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _as_text(cell: str) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe as it is, and never runs it."""
    cell = _FORMULA_WITHIN.sub("'", cell)
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
