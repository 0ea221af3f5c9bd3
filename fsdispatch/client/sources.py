"""From what the user typed to a job's specification and its batches of inputs.

Everything that can be checked is checked here, before a farm is touched or a task runs.
"""

import os
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import file_digest
from itertools import chain
from typing import Literal, NamedTuple
from zlib import crc32

from fsdispatch.actions.placeholders import Columns
from fsdispatch.actions.scripts import is_script, script_command
from fsdispatch.actions.stamps import content_stamp
from fsdispatch.actions.template import Template
from fsdispatch.client.inputs import sweeps
from fsdispatch.client.inputs.commands import DIRECTIVE, read_commands
from fsdispatch.client.inputs.folder import FolderScan, FoundFile
from fsdispatch.client.inputs.lines import (
    BATCH_BYTES,
    BATCH_LINES,
    is_stream,
    name_of,
    opened,
    read_lines,
)
from fsdispatch.client.inputs.named_files import NamedFiles
from fsdispatch.client.inputs.table import read_table
from fsdispatch.client.stamping import ProgramStamper
from fsdispatch.core.messages import FIELD_SEPARATOR, Batch
from fsdispatch.core.spec import Action, JobSpec, Source, Terms
from fsdispatch.errors import FarmError
from fsdispatch.share.farm import Farm
from fsdispatch.system.files import can_create_files_in, is_smb, list_afresh

SAMPLE_SIZE = 16


class Order(NamedTuple):
    """The options of `master`, `run` and `submit` that describe a job."""

    inputs: Sequence[str] = ()
    array: str | None = None
    table: str | None = None
    table_has: Sequence[str] = ()
    globs: Sequence[str] = ()
    recursive: bool = False
    null: bool = False
    command: str | None = None
    filter: str | None = None
    interpreter: str | None = None
    name: str | None = None
    env: Sequence[str] = ()
    preload: Sequence[str] = ()
    again: bool = False
    watch: bool = False
    terms: Terms = Terms()

    @property
    def has_inputs(self) -> bool:
        return bool(self.inputs) or self.array is not None or self.table is not None

    @property
    def has_program(self) -> bool:
        """Whether the inputs are values for a program, and not commands or scripts themselves."""
        return bool(self.command or self.filter)


class JobSource:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.path: str | None = None
        self.scan: FolderScan | None = None
        self.columns: tuple[str, ...] = ()
        self.width = 1
        self.count = 0  # Inputs batched so far.
        self._env = parse_environment(order.env)
        self._file_stamps: dict[bytes, str] = {}
        self._subfolders: set[str] = set()  # Those that hold inputs.
        self._named_files = NamedFiles()
        self.kind, self._groups = self._open()
        self.action = self._choose_action()
        columns = Columns(self.columns, self.width)
        self.template = Template(order.command, columns) if order.command else None
        command = order.command or order.filter or ""
        self._stamper = ProgramStamper(command, self.template, self.columns, self.values)
        self._opening = next(self._groups, [])
        if not self._opening and self.kind not in ("folder", "stdin"):
            raise FarmError(f"{self.path} holds no tasks. Add some, or name another file.")

    @property
    def picks_up_files(self) -> bool:
        """Not by default with a command, whose own output files would become tasks in turn."""
        order = self.order
        plain_scripts = self.action == "script" and order.interpreter is None
        return self.scan is not None and (plain_scripts or (order.watch and bool(order.globs)))

    @property
    def skipped(self) -> dict[str, list[str]]:
        """A folder's names that are not tasks, by reason."""
        return self.scan.skipped if self.scan else {}

    def spec(self, farm: Farm, *, attached: bool, patient: bool) -> JobSpec:
        order, path = self.order, self.path
        typed = (order.name, *order.globs, *order.table_has, order.recursive)
        if path is None:
            typed += (*order.inputs, order.array, content_stamp(b"\n".join(self._opening)))
        return JobSpec(
            name=order.name or self._default_name(),
            source=self.kind,
            action=self.action,
            cwd=farm.place(os.getcwd()),
            path=farm.place(path) if path else None,
            prefix=self._prefix(),
            command=order.command or order.filter or order.interpreter or "",
            columns=self.columns,
            width=self.width,
            env=self._env,
            preload=tuple(name for names in order.preload for name in names.split(",")),
            results=self._results_place(),
            terms=order.terms,
            again=order.again,
            attached=attached,
            patient=patient,
            signature=content_stamp(ascii(typed).encode()),
            sample=self._sample(),
        )

    def batches(self) -> Iterator[Batch]:
        return map(self._batch, filter(None, chain([self._opening], self._groups)))

    def late_batches(self, now: float) -> list[Batch]:
        """For files that have been dropped into the folder since."""
        found = self.scan.later(now) if self.scan and self.picks_up_files else []
        return [self._batch(group) for group in self._note_found(found)]

    def values(self, raw: bytes) -> list[str]:
        if self.kind == "folder":
            prefix = self._prefix()
            return [os.path.join(str(self.path) if prefix is None else prefix, os.fsdecode(raw))]
        return [os.fsdecode(value) for value in raw.split(FIELD_SEPARATOR)]

    def _open(self) -> tuple[Source, Iterator[list[bytes]]]:
        order = self.order
        given = [order.array is not None, order.table is not None, bool(order.inputs)]
        several_paths = len(order.inputs) > 1 and order.inputs[0] not in sweeps.SEPARATORS
        if sum(given) != 1 or several_paths:
            raise FarmError(
                "Give one source of inputs: a folder, a file, - for standard input, --array, "
                "--table or ::: VALUES. To use several files as inputs, put ::: before them, "
                "and give the program with --command."
            )
        if order.table_has and order.table is None:
            raise FarmError("--table-has goes with a table. Name one with --table.")
        if order.array is not None:
            return "array", _grouped((value,) for value in sweeps.parse_array(order.array))
        if order.table is not None:
            has = [word for words in order.table_has for word in words.split(",")]
            header, rows = read_table(order.table, has, order.command or "")
            self.columns, self.width = tuple(header), len(header)
            self.path = None if is_stream(order.table) else order.table
            return "table" if self.path else "stdin", _grouped(rows, _as_saved)
        if order.inputs[0] in sweeps.SEPARATORS:
            self.width, combinations = sweeps.parse_sweep(order.inputs, self._values_in)
            return "sweep", _grouped(combinations)
        return self._open_path(order.inputs[0])

    def _values_in(self, path: str) -> list[str]:
        values = [os.fsdecode(line) for batch in self._lines(path) for line in batch]
        if not values:
            raise FarmError(f"{name_of(path)} holds no values. Add some, or name another file.")
        return values

    def _open_path(self, path: str) -> tuple[Source, Iterator[list[bytes]]]:
        order = self.order
        if path == "-":
            return "stdin", self._lines(path)
        try:
            mode = os.stat(path).st_mode
        except OSError as error:
            raise FarmError(
                f"Cannot read {path}: {error.strerror}. "
                "Check the path, and that the share is mounted."
            ) from None
        if not stat.S_ISDIR(mode):
            if is_stream(path):
                return "stdin", self._lines(path)
            self.path = path
            self._refuse_a_script(path)
            sweeps.check_count(sum(map(len, self._lines(path))), path)
            return "list", self._lines(path)
        self.path = path
        self.scan = FolderScan(
            path,
            scripts_only=not order.has_program,
            interpreter_given=order.interpreter is not None,
            globs=order.globs,
            recursive=order.recursive,
            list_folder=list_afresh,
        )
        found = self.scan.first(allow_empty=order.watch)
        if not order.filter:
            _refuse_case_twins(path, [file.name for file in found])
        return "folder", self._note_found(found)

    def _lines(self, path: str) -> Iterator[list[bytes]]:
        with opened(path) as stream:
            if self.order.has_program or self.order.null:
                yield from read_lines(stream, name_of(path), null=self.order.null)
            else:
                yield from read_commands(stream, name_of(path))

    def _note_found(self, found: list[FoundFile]) -> Iterator[list[bytes]]:
        self._subfolders.update(file.name.rpartition("/")[0] for file in found)
        self._file_stamps.update((os.fsencode(file.name), file.stamp) for file in found)
        return _grouped((file.name,) for file in found)

    def _choose_action(self) -> Action:
        order = self.order
        chosen = [order.command, order.filter, order.interpreter]
        if sum(each is not None for each in chosen) > 1:
            raise FarmError("Give only one of --command, --filter and --interpreter.")
        if any(each is not None and not each.strip() for each in chosen):
            raise FarmError("The program to run is empty. Check the quotes around it.")
        if self.kind != "folder" and (order.globs or order.recursive or order.interpreter):
            raise FarmError("--glob, --recursive and --interpreter go with a folder. Name one.")
        if order.interpreter:
            script_command("", b"", order.interpreter)  # Raises if it cannot be split into words.
        runs_scripts = self.kind == "folder" and not order.has_program
        if order.preload and not runs_scripts:
            raise FarmError("--preload goes with a folder of Python scripts. Name one.")
        if order.has_program:
            return "command" if order.command else "filter"
        if self.kind == "array" or self.columns or self.width > 1:
            raise FarmError("Say what to do with these values, as in --command './simulate {}'.")
        return "script" if runs_scripts else "shell"

    def _batch(self, inputs: list[bytes]) -> Batch:
        batch = Batch(inputs, self.count)
        self.count += len(inputs)
        sweeps.check_count(self.count, self.path or "The input")
        if self.action == "filter" and b"\n" in b"".join(inputs):
            raise FarmError("An input holds a newline, which a filter cannot take. Use --command.")
        if self.kind == "folder":
            batch.files = [self._file_stamps.pop(raw) for raw in inputs]
        elif self.action != "shell":
            batch.files = self._named_files.stamps(inputs)
        self._stamper.stamp(batch, as_shell_lines=self.action == "shell")
        return batch

    def _results_place(self) -> Literal["beside", "packed", "farm"]:
        """Inputs in a folder that cannot be written to get their results in the farm."""
        path = str(self.path)
        if self.kind == "folder" and self.action != "filter":
            folders = (os.path.join(path, name) for name in self._subfolders or [""])
            return "beside" if all(map(can_create_files_in, folders)) else "farm"
        if self.path and self.kind in ("list", "table"):
            results = f"{os.path.realpath(path)}.results"
            folder = results if os.path.lexists(results) else os.path.dirname(results)
            return "packed" if can_create_files_in(folder) else "farm"
        return "farm"

    def _sample(self) -> tuple[int, ...]:
        if self.path is None:
            return tuple(map(crc32, self._opening[:SAMPLE_SIZE]))
        if self.kind == "folder":
            return ()
        with open(self.path, "rb") as file:
            return (crc32(file_digest(file, "sha256").digest()),)

    def _refuse_a_script(self, path: str) -> None:
        """Its lines would run one by one and out of order, each in a shell of its own."""
        if self.order.has_program:
            return
        with opened(path) as stream:
            head = next(read_lines(stream, path, null=self.order.null), None)
        if not head or any(map(DIRECTIVE.match, head)):  # Reading the commands names a directive.
            return
        folder, name = os.path.split(path)
        if is_script(name.lower().removesuffix(".sh"), head[0]):
            raise FarmError(
                f"{path} is a script, not a list of commands. To run it as one task, give its "
                f"folder: {shlex.join([folder or '.', '--glob', name])}. If each line is a "
                "command of its own, save them as a .txt file with no #! line."
            )

    def _prefix(self) -> str | None:
        if self.kind != "folder" or os.path.isabs(str(self.path)):
            return None
        folder = os.path.normpath(str(self.path)).replace(os.sep, "/")
        return f"./{folder}" if folder.startswith("-") else folder

    def _default_name(self) -> str:
        if self.path:
            return os.path.basename(os.path.abspath(self.path))
        return self.kind


def _refuse_case_twins(folder: str, names: list[str]) -> None:
    """They can be made on the server, but their results would be the same files over SMB."""
    first_spelling: dict[str, str] = {}
    twins = ((first_spelling.setdefault(name.lower(), name), name) for name in names)
    if (pair := next((pair for pair in twins if pair[0] != pair[1]), None)) and is_smb(folder):
        raise FarmError(
            f"{pair[0]} and {pair[1]} in {folder} differ only in letter case, so SMB cannot keep "
            "their results apart. Rename one."
        )


def _as_saved(cells: str) -> bytes:
    """A table is UTF-8 whatever the locale, which may have no way to write its text."""
    return cells.encode(errors="surrogateescape")


def _grouped(
    rows: Iterable[Sequence[str]], encode: Callable[[str], bytes] = os.fsencode
) -> Iterator[list[bytes]]:
    group: list[bytes] = []
    size = 0
    for row in rows:
        group.append(encode("\0".join(row)))
        size += len(group[-1])
        if len(group) == BATCH_LINES or size > BATCH_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def parse_environment(settings: Sequence[str]) -> dict[str, str]:
    env = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not name or (not equals and name not in os.environ):
            raise FarmError(f"--env {setting}: no such variable is set. Write --env NAME=VALUE.")
        env[name] = value if equals else os.environ[name]
    return env
