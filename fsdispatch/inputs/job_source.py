"""From what the user typed to a job's specification and its batches of inputs.

Everything that can be checked is checked here, before a farm is touched or a task runs.
"""

import os
import shlex
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from glob import iglob
from hashlib import file_digest
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple
from zlib import crc32

from msgspec import structs

from fsdispatch.commands.declared import Declared, as_pattern
from fsdispatch.commands.placeholders import Columns
from fsdispatch.commands.programs import setup_line
from fsdispatch.commands.scripts import is_script, script_command
from fsdispatch.commands.stamps import content_stamp
from fsdispatch.commands.template import Template
from fsdispatch.core.messages import FIELD_SEPARATOR, Batch
from fsdispatch.core.spec import Action, JobOptions, JobSpec, Listing, Source
from fsdispatch.errors import FarmError
from fsdispatch.inputs import sweeps
from fsdispatch.inputs.commands import DIRECTIVE, read_commands
from fsdispatch.inputs.demands import ColumnDemands
from fsdispatch.inputs.folder import FolderScan, FoundFile, NoTasks
from fsdispatch.inputs.lines import (
    BATCH_BYTES,
    BATCH_LINES,
    is_stream,
    name_of,
    opened,
    read_lines,
)
from fsdispatch.inputs.task_stamps import TaskStamps
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system.files import can_create_files_in, is_smb, list_afresh

if TYPE_CHECKING:
    from fsdispatch.inputs.chunks import Chunks

SAMPLE_SIZE = 16
MAX_PER_TASK = 10_000


class JobRequest(NamedTuple):
    """The options of `master`, `run` and `submit` that describe a job."""

    inputs: Sequence[str] = ()
    array: str | None = None
    table: str | None = None
    table_has: Sequence[str] = ()
    globs: Sequence[str] = ()
    recursive: bool = False
    null: bool = False
    pipe: bool = False
    block_bytes: int = 0
    lines: int = 0
    per_task: int = 0
    command: str | None = None
    filter: str | None = None
    interpreter: str | None = None
    name: str | None = None
    env: Sequence[str] = ()
    setup: str = ""
    params: Sequence[str] = ()
    preload: Sequence[str] = ()
    depends: Sequence[str] = ()
    creates: Sequence[str] = ()
    again: bool = False
    keep: bool = False
    watch: bool = False
    options: JobOptions = JobOptions()
    demands: Mapping[str, str] = {}  # These are templates, as in `JobSpec`.
    values: Sequence[tuple[str, ...]] = ()  # These rows come from Python, in place of inputs.
    columns: tuple[str, ...] = ()  # These name the cells of each row of values.

    @property
    def has_inputs(self) -> bool:
        return bool(self.inputs) or self.array is not None or self.table is not None

    @property
    def has_program(self) -> bool:
        """Whether the inputs are values for a program, and not commands or scripts themselves."""
        return bool(self.command or self.filter)


class JobSource:
    def __init__(self, request: JobRequest, cwd: str = "") -> None:
        self.request = request
        self.path: str | None = None
        self.scan: FolderScan | None = None
        self.chunks: Chunks | None = None
        self.columns: tuple[str, ...] = ()
        self.width = 1
        self.count = 0  # This many inputs have been put into batches.
        self.found_names: list[str] = []  # The folder held these at the first look.
        self.is_product: Callable[[str], bool] | None = None  # It is asked about each file.
        self._cwd = cwd or os.getcwd()
        self._env = parse_environment(request.env)
        self._script_digests: dict[bytes, str] = {}
        self._subfolders: set[str] = set()  # These are the ones that hold inputs.
        self._products: list[str] = []  # These files of the folder were left out.
        self._lack: FarmError | None = None  # An earlier job may yet make the inputs.
        _check_pipe(request)
        self.kind, self._groups = self._open_or_await()
        if request.pipe:
            self.width = 0
        elif request.per_task:
            self._give_several_to_each()
        self.action = self._choose_action()
        columns = Columns(self.columns, self.width)
        is_known = not (self._lack and self.kind == "table")
        self.template = Template(request.command, columns) if request.command and is_known else None
        version = self.chunks.version if self.chunks else ""
        self._stamps = TaskStamps(self.template, self.columns, self.values, version)
        self._demands = ColumnDemands(request.demands, request.options.demand)
        if request.demands and not self._lack:
            self._check_demands(columns)
        # A stream's chunks cannot be read before there is a farm to store them in.
        self._first_group = [] if self.chunks else next(self._groups, [])
        if not (self._first_group or self._lack) and self.kind not in ("folder", "stdin", "chunks"):
            self._lack = FarmError(f"{self.path} holds no tasks. Add some, or name another file.")
        if not request.options.after:
            self.require_inputs()

    def require_inputs(self) -> None:
        """Raise FarmError if the inputs, or the files of `--depends`, are not there."""
        if self._lack:
            raise self._lack
        check_declared(self.request, self._cwd)

    @property
    def listing(self) -> Listing:
        request = self.request
        has = tuple(request.table_has)
        return Listing(
            tuple(request.globs),
            request.recursive,
            request.null,
            has,
            request.block_bytes,
            request.lines,
            request.per_task,
        )

    @property
    def may_find_products(self) -> bool:
        """Whether what the tasks write into the folder would look like inputs."""
        is_plain = self.action == "script" and self.request.interpreter is None
        return self.scan is not None and not is_plain

    def holds(self, path: str) -> bool:
        """Say whether a file is the list or table itself, or one of the folder's inputs."""
        name = os.path.relpath(path, os.path.realpath(self.path)) if self.path else ""
        return name == "." or (self.scan is not None and self.scan.is_candidate(name))

    def exempt_from_checks(self, products: Iterable[str]) -> None:
        """In a farm with a key, let the tasks change the files that they wrote last time."""
        self._stamps.exempt(products)

    @property
    def picks_up_files(self) -> bool:
        """Whether new files become tasks. A command's own output files must not, by default."""
        request = self.request
        plain_scripts = self.action == "script" and request.interpreter is None
        return self.scan is not None and (plain_scripts or (request.watch and bool(request.globs)))

    @property
    def skipped(self) -> dict[str, list[str]]:
        """The names in the folder that are not tasks are listed here, by reason."""
        skipped = self.scan.skipped if self.scan else {}
        return skipped | ({"made by this job": self._products} if self._products else {})

    def spec(self, farm: FarmFolder, *, attached: bool, waits_for_slaves: bool) -> JobSpec:
        request, path = self.request, self.path
        typed: tuple[object, ...]
        typed = (request.name, *request.globs, *request.table_has, request.recursive)
        if request.pipe or request.per_task:
            typed += (request.block_bytes, request.lines, request.per_task, request.null)
        if path is None:
            typed += (*request.inputs, request.array, content_stamp(b"\n".join(self._first_group)))
        if request.values:
            typed += (content_stamp(ascii((request.columns, request.values)).encode()),)
        spec = JobSpec(
            name=request.name or self._default_name(),
            source=self.kind,
            action=self.action,
            cwd=farm.place(self._cwd),
            path=farm.place(path) if path else None,
            prefix=self._prefix(),
            command=request.command or request.filter or request.interpreter or "",
            env=self._env,
            setup=setup_line(request.setup, self._cwd, has_key=bool(farm.key_file)),
            preload=tuple(name for names in request.preload for name in names.split(",")),
            options=request.options,
            depends=tuple(request.depends),
            creates=tuple(request.creates),
            demands=dict(request.demands),
            again=request.again,
            keep=request.keep,
            attached=attached,
            waits_for_slaves=waits_for_slaves,
            signature=content_stamp(ascii(typed).encode()),
        )
        return self.respecified(farm, spec)

    def respecified(self, farm: FarmFolder, spec: JobSpec) -> JobSpec:
        """Put into a job's specification all that depends on what its inputs hold now."""
        spec = structs.replace(
            spec,
            source=self.kind,
            action=self.action,
            columns=self.columns,
            width=self.width,
            results=self._results_place(),
            sample=self._sample(),
        )
        self._demands = ColumnDemands(spec.demands, spec.options.demand)
        if not self._lack:
            Declared(spec)  # It raises if a placeholder is mistyped.
        if farm.key_file:
            self._stamps.add_digests(spec, self._cwd)
        return spec

    def batches(self) -> Iterator[Batch]:
        return self._batches(chain([self._first_group], self._groups))

    def late_batches(self, now: float) -> list[Batch]:
        """Return the batches of the files that have been dropped into the folder since."""
        found = self.scan.later(now) if self.scan and self.picks_up_files else []
        return list(self._batches(self._note_found(found)))

    def values(self, raw: bytes) -> list[str]:
        if self.kind == "folder":
            prefix = self._prefix()
            return [os.path.join(str(self.path) if prefix is None else prefix, os.fsdecode(raw))]
        return [os.fsdecode(value) for value in raw.split(FIELD_SEPARATOR)]

    def preview(self) -> Iterator[str]:
        for batch in self.batches():
            yield from map(self.command_line, batch.inputs, count(batch.first + 1))

    def command_line(self, raw: bytes, number: int) -> str:
        """Return the command that a task would run, or the line that a filter would get."""
        values = self.values(raw)
        line = " ".join(values)
        if self.template:
            return self.template.preview(values, number) + (f"  # {line}" if self.chunks else "")
        if self.action != "script":
            return line
        with open(line, "rb") as script:
            command = script_command(line, script.read(4096), self.request.interpreter)
        return shlex.join([*command, line])

    def check_interpreter_is_here(self) -> None:
        if self.request.interpreter:
            program = script_command("", b"", self.request.interpreter)[0]
            path = os.path.join(str(self.path), program) if os.path.dirname(program) else program
            if not shutil.which(path):
                raise FarmError(
                    f"--interpreter {program} was not found. Install it, or correct the name."
                )

    def would_take(self, file: str) -> bool:
        """Whether a file at this path would become a task, whatever it holds."""
        if not self.scan or self.action == "script" or self.request.globs:
            return False
        tasks, folder = Path(str(self.path)).resolve(), Path(file).parent.resolve()
        return folder == tasks or (self.request.recursive and folder.is_relative_to(tasks))

    def _open_or_await(self) -> tuple[Source, Iterator[list[bytes]]]:
        request = self.request
        path = request.table or (request.inputs[0] if len(request.inputs) == 1 else "-")
        try:
            return self._open()
        except FarmError as error:
            is_empty = isinstance(error, NoTasks) or not os.path.exists(path)
            if not (request.options.after and is_empty and path != "-"):
                raise
            self.path, self._lack = path, error
        if request.pipe:
            return "chunks", iter(())
        is_folder = self.scan or request.globs or request.recursive or request.interpreter
        return (
            "table" if request.table else "folder" if is_folder or request.preload else "list",
            iter(()),
        )

    def _open(self) -> tuple[Source, Iterator[list[bytes]]]:
        request = self.request
        if request.values:
            self.columns, self.width = request.columns, len(request.values[0])
            return "sweep", _grouped(request.values)
        given = [request.array is not None, request.table is not None, bool(request.inputs)]
        is_sweep = bool(request.inputs and sweeps.SEPARATOR.fullmatch(request.inputs[0]))
        several_paths = len(request.inputs) > 1 and not is_sweep
        if sum(given) != 1 or several_paths:
            raise FarmError(
                "Give one source of inputs: a folder, a file, - for standard input, --array, "
                "--table or ::: VALUES. To use several files as inputs, put ::: before them, "
                "and give the program with --command."
            )
        if request.table_has and request.table is None:
            raise FarmError("--table-has goes with a table. Name one with --table.")
        if request.array is not None:
            return "array", _grouped((value,) for value in sweeps.parse_array(request.array))
        if request.table is not None:
            from fsdispatch.inputs.table import read_table  # Other jobs start sooner without it.

            has = [word for words in request.table_has for word in words.split(",")]
            header, rows = read_table(request.table, has, request.command or "")
            self.columns, self.width = tuple(header), len(header)
            self.path = None if is_stream(request.table) else request.table
            return "table" if self.path else "stdin", _grouped(rows, _as_saved)
        if is_sweep:
            names, combinations = sweeps.parse_sweep(request.inputs, self._values_in)
            self.columns, self.width = tuple(names) if any(names) else (), len(names)
            return "sweep", _grouped(combinations)
        return (self._open_chunks if request.pipe else self._open_path)(request.inputs[0])

    def _open_chunks(self, path: str) -> tuple[Source, Iterator[list[bytes]]]:
        from fsdispatch.inputs.chunks import DEFAULT_BLOCK_BYTES, Chunks, Cutter

        request = self.request
        block, lines = request.block_bytes or DEFAULT_BLOCK_BYTES, request.lines or 1
        self.chunks = Chunks(path, Cutter(block, lines, request.per_task, null=request.null))
        self.path = path if self.chunks.version else None
        return "chunks", self.chunks.batches()

    def _give_several_to_each(self) -> None:
        if self.kind == "folder" or self.request.table or self.columns or self.width > 1:
            raise FarmError(
                "-N goes with plain values: a list, --array, or one group after :::. For the files "
                "of a folder, write ::: FOLDER/*."
            )
        if not self.request.command or self.request.per_task > MAX_PER_TASK:
            raise FarmError(f"-N needs --command, and may be at most {MAX_PER_TASK:,}. Correct it.")
        self.width = self.request.per_task
        self._groups = _joined(self._groups, self.width)

    def _values_in(self, path: str) -> list[str]:
        values = [os.fsdecode(line) for batch in self._lines(path) for line in batch]
        if not values:
            raise FarmError(f"{name_of(path)} holds no values. Add some, or name another file.")
        return values

    def _open_path(self, path: str) -> tuple[Source, Iterator[list[bytes]]]:
        request = self.request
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
            scripts_only=not request.has_program,
            interpreter_given=request.interpreter is not None,
            globs=request.globs,
            recursive=request.recursive,
            list_folder=list_afresh,
        )
        found = self.scan.first(allow_empty=request.watch)
        self.found_names = [file.name for file in found]
        if not request.filter:
            _refuse_case_twins(path, self.found_names)
        return "folder", self._note_found(found)

    def _lines(self, path: str) -> Iterator[list[bytes]]:
        with opened(path) as stream:
            if self.request.has_program or self.request.null:
                null, are_arguments = self.request.null, bool(self.request.command)
                yield from read_lines(stream, name_of(path), null=null, are_arguments=are_arguments)
            else:
                yield from read_commands(stream, name_of(path))

    def _note_found(self, found: list[FoundFile]) -> Iterator[list[bytes]]:
        self._subfolders.update(file.name.rpartition("/")[0] for file in found)
        if not self.request.has_program:
            self._script_digests.update((os.fsencode(file.name), file.stamp) for file in found)
        return _grouped((file.name,) for file in found)

    def _choose_action(self) -> Action:
        request = self.request
        chosen = [request.command, request.filter, request.interpreter]
        if sum(each is not None for each in chosen) > 1:
            raise FarmError("Give only one of --command, --filter and --interpreter.")
        if any(each is not None and not each.strip() for each in chosen):
            raise FarmError("The program to run is empty. Check the quotes around it.")
        if self.kind != "folder" and (request.globs or request.recursive or request.interpreter):
            raise FarmError("--glob, --recursive and --interpreter go with a folder. Name one.")
        if request.interpreter:
            script_command("", b"", request.interpreter)  # Raises if it cannot be split into words.
        if request.again and request.keep:
            raise FarmError("--again runs everything, and --keep keeps it. Give only one of them.")
        if request.filter and any("{" in path for path in (*request.depends, *request.creates)):
            raise FarmError(
                "With --filter, --depends and --creates take no placeholders. Use --command."
            )
        runs_scripts = self.kind == "folder" and not request.has_program
        if request.preload and not runs_scripts:
            raise FarmError("--preload goes with a folder of Python scripts. Name one.")
        if request.has_program:
            return "command" if request.command else "filter"
        if self.kind == "array" or self.columns or self.width > 1:
            raise FarmError("Say what to do with these values, as in --command './simulate {}'.")
        return "script" if runs_scripts else "shell"

    def _check_demands(self, columns: Columns) -> None:
        """Read every input now, so that a bad cell stops the job before any task has run."""
        if self.kind in ("folder", "chunks") or (self.width == 1 and not self.request.has_program):
            raise FarmError(
                f"--{min(self.request.demands)} names a column, but these inputs have none. "
                "Give a number, or a table with --table."
            )
        if self.kind != "stdin" or self.request.table:
            groups = list(self._groups)
            for group in groups:
                self._demands.links(group, columns)
            self._groups = iter(groups)

    def _batches(self, groups: Iterable[list[bytes]]) -> Iterator[Batch]:
        for group in groups:
            made = (
                {raw for raw in group if self.is_product and self.is_product(os.fsdecode(raw))}
                if self.scan
                else ()
            )
            self._products += (os.fsdecode(raw) for raw in group if raw in made) if made else ()
            if inputs := [raw for raw in group if raw not in made] if made else group:
                yield self._batch(inputs)

    def _batch(self, inputs: list[bytes]) -> Batch:
        batch = Batch(inputs, self.count)
        self.count += len(inputs)
        sweeps.check_count(self.count, self.path or "The input")
        if self.action == "filter" and b"\n" in b"".join(inputs):
            raise FarmError("An input holds a newline, which a filter cannot take. Use --command.")
        if self.action == "script":
            batch.files = [self._script_digests.pop(raw) for raw in inputs]
        self._stamps.stamp(batch)
        if self._demands:
            batch.links = self._demands.links(inputs, Columns(self.columns, self.width))
        return batch

    def _results_place(self) -> Literal["beside", "packed", "farm"]:
        """Inputs in a folder that cannot be written to get their results in the farm."""
        path = str(self.path)
        if self._lack and not os.path.exists(path):
            return "farm"
        if self.kind == "folder" and self.action != "filter":
            folders = (os.path.join(path, name) for name in self._subfolders or [""])
            return "beside" if all(map(can_create_files_in, folders)) else "farm"
        if self.path and self.kind in ("list", "table", "chunks"):
            results = f"{os.path.realpath(path)}.results"
            folder = results if os.path.lexists(results) else os.path.dirname(results)
            return "packed" if can_create_files_in(folder) else "farm"
        return "farm"

    def _sample(self) -> tuple[int, ...]:
        if self.path is None:
            return tuple(map(crc32, self._first_group[:SAMPLE_SIZE]))
        if self.chunks:
            return (crc32(self.chunks.version.encode()),)
        if self.kind == "folder" or self._lack:
            return ()
        with open(self.path, "rb") as file:
            return (crc32(file_digest(file, "sha256").digest()),)

    def _refuse_a_script(self, path: str) -> None:
        """Refuse a script given as a list, whose lines would each run in a shell of their own."""
        if self.request.has_program:
            return
        with opened(path) as stream:
            head = next(read_lines(stream, path, null=self.request.null), None)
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
        if not (self.kind == "folder" or self._lack) or os.path.isabs(str(self.path)):
            return None
        folder = os.path.normpath(str(self.path)).replace(os.sep, "/")
        return f"./{folder}" if folder.startswith("-") else folder

    def _default_name(self) -> str:
        if self.path:
            return os.path.basename(os.path.abspath(self.path))
        return "values" if self.request.values else self.kind


def _check_pipe(request: JobRequest) -> None:
    inputs = request.inputs
    if not request.pipe:
        if request.block_bytes or request.lines:
            raise FarmError("--block and -L say how --pipe cuts its input. Add --pipe.")
    elif len(inputs) != 1 or sweeps.SEPARATOR.fullmatch(inputs[0]):
        raise FarmError("--pipe cuts up one input. Name a file, or - for standard input.")
    elif not request.command:
        raise FarmError("Say what is to read each chunk, as in --pipe --command 'wc -l'.")
    elif request.block_bytes and request.per_task:
        raise FarmError("--block and -N both set the size of a chunk. Give only one of them.")


def _joined(groups: Iterable[list[bytes]], size: int) -> Iterator[list[bytes]]:
    """Make one input of each `size` values, as soon as they have arrived."""
    values: list[bytes] = []
    for group in groups:
        values += group
        if whole := len(values) - len(values) % size:
            yield [FIELD_SEPARATOR.join(values[at : at + size]) for at in range(0, whole, size)]
            del values[:whole]
    if values:
        yield [FIELD_SEPARATOR.join(values)]


def _refuse_case_twins(folder: str, names: list[str]) -> None:
    """Refuse names that differ only in case, whose results would be the same files over SMB."""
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


def check_declared(request: JobRequest, cwd: str) -> None:
    for path in request.depends:
        if "{" not in path and not next(
            iglob(as_pattern(path, cwd), root_dir=cwd, recursive=True), None
        ):
            raise FarmError(f"--depends {path}: there is no such file. Correct the path.")


def parse_environment(settings: Sequence[str]) -> dict[str, str]:
    env = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not name or (not equals and name not in os.environ):
            raise FarmError(f"--env {setting}: no such variable is set. Write --env NAME=VALUE.")
        env[name] = value if equals else os.environ[name]
    return env
