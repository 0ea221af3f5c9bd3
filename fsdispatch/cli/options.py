"""Options that several commands share, and the typed values that they become."""

import re
from collections.abc import Callable
from functools import wraps
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import click

from fsdispatch.amounts import MAX_SLOTS as MAX_SLOTS
from fsdispatch.amounts import MEGABYTES, SECONDS, amount_in
from fsdispatch.errors import FarmError

if TYPE_CHECKING:
    from fsdispatch.client.frontend import Frontend
    from fsdispatch.farm import Farm

F = TypeVar("F", bound=Callable[..., Any])
_NEGATIVE_NUMBER = re.compile(r"-\.?\d.*")
_SWEEP_SEPARATOR = re.compile(r"::::?\+?(?:[^\W\d].*)?")
_PROGRAM_OPTIONS = ("--command", "--filter")


INPUTS_HELP = """\b
INPUTS is one of:
  FOLDER            one task per script, or per file with --command
  FILE or -         one task per shell command, or per line with --command
  FILE.toml         the steps of a workflow
  ::: a b ::: 1 2   one task per combination
  ::: a b :::+ 1 2  one task per pair
  :::rate 1 2       like :::, for {rate} and a column in the results
  :::: FILE         like :::, with the file's lines as values
Typing the same command again resumes it."""


class FarmArguments(NamedTuple):
    flags: str | None
    key_file: str | None

    def open(
        self, frontend: "Frontend | None" = None, *, create: bool = False, group: bool = False
    ) -> "Farm":
        from fsdispatch.farm import Farm

        farm = Farm(self.flags, key_file=self.key_file, create=create, group=group)
        farm.frontend = frontend or farm.frontend
        return farm


class JobArguments(NamedTuple):
    inputs: tuple[str, ...]
    group: bool
    array: str | None
    table: str | None
    table_has: tuple[str, ...]
    globs: tuple[str, ...]
    recursive: bool
    null: bool
    pipe: bool
    block: float | None
    lines: int | None
    per_task: int | None
    command: str | None
    filter: str | None
    interpreter: str | None
    preload: tuple[str, ...]
    name: str | None
    env: tuple[str, ...]
    setup: str
    params: tuple[str, ...]
    depends: tuple[str, ...]
    creates: tuple[str, ...]
    again: bool
    keep: bool
    shuffle: bool
    dry_run: bool
    retries: int
    timeout: float | None
    grace: float
    max_fails: int
    at_most_once: bool
    speculate: int
    priority: int
    after: tuple[str, ...]
    max_running: int
    delay: float
    cpus: str
    memory: str
    gpus: str
    needs: tuple[str, ...]


def gathered(name: str, kind: Any) -> Callable[[F], F]:
    """Pass the options that are fields of the named tuple `kind` as one argument, `name`."""

    def decorate(function: F) -> F:
        @wraps(function)
        def call(**values: object) -> object:
            fields = {field: values.pop(field) for field in kind._fields if field in values}
            return function(**values, **{name: kind(**fields)})

        return cast(F, call)

    return decorate


class _Amount(click.ParamType):  # type: ignore[type-arg]  # It is generic only from click 8.4 on.
    """Reads a number with an optional unit."""

    def __init__(
        self, name: str, units: dict[str, float], example: str, *, zero: bool = False
    ) -> None:
        self.name, self._units, self._example, self._zero = name, units, example, zero

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        amount = amount_in(str(value), self._units)
        if amount is None or not (amount or self._zero):
            self.fail(f"{value!r} is not a {self.name}. Write it like {self._example}.", param, ctx)
        return amount


DURATION = _Amount("duration", SECONDS, "90, 90s, 15m or 2h")
DURATION_OR_ZERO = _Amount("duration", SECONDS, "90, 90s, 15m or 2h", zero=True)
SIZE = _Amount("size", MEGABYTES, "500M or 4G")
# GNU parallel takes a bare number for bytes and SIZE for megabytes, so a block needs its unit.
_BLOCK_UNITS = {"b": 2.0**-20} | {unit: size for unit, size in MEGABYTES.items() if unit}
BLOCK = _Amount("size with a unit", _BLOCK_UNITS, "500K or 10M")
COUNT = click.IntRange(min=0)


class JobCommand(click.Command):
    """Lets the values after `:::` begin with a dash, where click would take them for options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        start = next((n for n, word in enumerate(args) if _SWEEP_SEPARATOR.fullmatch(word)), None)
        if start is None or "--" in args[:start] or ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        takes_value = {
            name: not param.is_flag
            for param in self.get_params(ctx)
            if isinstance(param, click.Option)
            for name in param.opts
        }
        options, values = _split_sweep(args[:start], args[start:], takes_value)
        return super().parse_args(ctx, [*options, "--", *values])


def _option_name(word: str) -> str:
    return word[:2] if re.fullmatch(r"-[jLN]\d+", word) else word.partition("=")[0]


def _split_sweep(
    before: list[str], words: list[str], takes_value: dict[str, bool]
) -> tuple[list[str], list[str]]:
    """Separate our options from a sweep's values, and refuse a word that could be either.

    Options may follow the values only where they cannot be values: after commands or file names,
    which never begin with a dash, and from the job's only `--command` or `--filter` onwards.
    """
    program = next((w for w in before + words if _option_name(w) in _PROGRAM_OPTIONS), None)
    options, values = list(before), list[str]()
    separator = first_option = ""
    remaining = iter(words)
    for word in remaining:
        name = _option_name(word)
        is_ours = word == "--" or (name in takes_value and not _NEGATIVE_NUMBER.fullmatch(word))
        if _SWEEP_SEPARATOR.fullmatch(word):
            separator, first_option = word, ""
            values.append(word)
        elif is_ours or (re.match("--?[a-zA-Z]", word) and (first_option or not program)):
            is_the_program = word == program and word not in options
            may_be_a_value = program and not (first_option or is_the_program or "::::" in separator)
            if may_be_a_value or word == "--":
                raise _option_or_value(word)
            first_option = first_option or word
            options += [word, *islice(remaining, int(takes_value.get(word, False)))]
        elif first_option:
            raise _option_or_value(first_option)
        else:
            values.append(word)
    return options, values


def _option_or_value(word: str) -> FarmError:
    return FarmError(
        f"{word} after ::: could be a value or an option of fsdispatch. If it is an option, move "
        "it before the first :::. If it is a value, put -- there, as in "
        f"--command 'make {{}}' -- ::: {word}"
    )


def all_of(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


farm_options = all_of(
    gathered("where", FarmArguments),
    click.option(
        "--flags",
        type=click.Path(),
        metavar="DIR",
        help="The farm. Default: $FSDISPATCH_FLAGS, ./flags or /mnt/shared/flags.",
    ),
    click.option(
        "--key-file",
        type=click.Path(),
        metavar="FILE",
        help="The farm's key, if it has one. Default: $FSDISPATCH_KEY_FILE.",
    ),
)

job_options = all_of(
    gathered("job", JobArguments),
    click.argument("inputs", nargs=-1, shell_complete=click.Path().shell_complete),
    farm_options,
    click.option("--group", is_flag=True, help="Share a new farm with its folder's group."),
    click.option("--array", metavar="1-100", help="One task per number."),
    click.option(
        "--table",
        type=click.Path(readable=False),
        metavar="FILE",
        help="One task per row of a table; - is standard input.",
    ),
    click.option(
        "--table-has",
        multiple=True,
        metavar="WHAT",
        help="Settle a doubt about the table, as in no-header, totals or decimal-commas.",
    ),
    click.option(
        "--glob",
        "globs",
        multiple=True,
        metavar="PATTERN",
        help="Only the folder's files that match.",
    ),
    click.option("--recursive", is_flag=True, help="Look in subfolders too."),
    click.option("-0", "--null", is_flag=True, help="Inputs end with a zero byte, not a newline."),
    click.option(
        "--pipe", is_flag=True, help="Cut the input into chunks, each for one --command to read."
    ),
    click.option("--block", type=BLOCK, metavar="SIZE", help="The size of a chunk. Default: 1M."),
    click.option(
        "-L",
        "--lines",
        type=click.IntRange(min=1),
        metavar="N",
        help="With --pipe, never cut inside a record of N lines.",
    ),
    click.option(
        "-N",
        "--per-task",
        type=click.IntRange(min=1),
        metavar="N",
        help="Give N inputs to each command, or N records with --pipe.",
    ),
    click.option(
        "--command", metavar="TEMPLATE", help="Run this for each input, as in 'gzip -k {}'."
    ),
    click.option(
        "--filter", metavar="PROGRAM", help="Send each input as a line to a long-lived program."
    ),
    click.option("--interpreter", metavar="PROGRAM", help="Run the folder's files with this."),
    click.option(
        "--preload",
        multiple=True,
        metavar="MODULE",
        help="Fork Python scripts from a parent that has imported this.",
    ),
    click.option("--name", help="What to call the job."),
    click.option(
        "--env", multiple=True, metavar="NAME[=VALUE]", help="Pass a variable to the tasks."
    ),
    click.option(
        "--setup",
        default="",
        metavar="COMMAND",
        help="Run this once on each slave, as in 'module load bwa'. Tasks get its variables.",
    ),
    click.option(
        "--set", "params", multiple=True, metavar="NAME=VALUE", help="Set a workflow's parameter."
    ),
    click.option(
        "--depends",
        multiple=True,
        metavar="PATH",
        help="Run again when this file, folder or pattern changes, though nothing names it.",
    ),
    click.option(
        "--creates",
        multiple=True,
        metavar="PATH",
        help="Each task must make this file, and runs again if it is gone. It may hold {}.",
    ),
    click.option("--keep", is_flag=True, help="Keep what has succeeded, whatever has changed."),
    click.option("--again", is_flag=True, help="Run everything, also what has succeeded before."),
    click.option("--shuffle", is_flag=True, help="Run in random order. Results keep theirs."),
    click.option(
        "--dry-run", is_flag=True, help="Print what would run and why, and touch nothing."
    ),
    click.option(
        "--retries", type=COUNT, default=0, metavar="N", help="Try a failed task N more times."
    ),
    click.option("--timeout", type=DURATION, help="Stop and fail a task that runs longer."),
    click.option(
        "--grace",
        type=DURATION_OR_ZERO,
        default="10s",
        help="Time for a task to save its state after SIGTERM. Default: 10s.",
    ),
    click.option(
        "--max-fails",
        type=COUNT,
        default=0,
        metavar="N",
        help="Start no more tasks after N have failed.",
    ),
    click.option(
        "--at-most-once",
        is_flag=True,
        help="Fail a task whose slave is lost, rather than run it again.",
    ),
    click.option(
        "--speculate",
        type=COUNT,
        default=0,
        metavar="N",
        help="Let idle slaves race up to N copies of a straggler.",
    ),
    click.option(
        "--priority",
        type=int,
        default=0,
        metavar="N",
        help="Higher goes first; equals share the farm. Default: 0.",
    ),
    click.option(
        "--after", multiple=True, metavar="JOB", help="Start only once this job has succeeded."
    ),
    click.option(
        "--max-running",
        type=COUNT,
        default=0,
        metavar="N",
        help="Run at most N tasks at once, on all slaves together.",
    ),
    click.option(
        "--delay", type=DURATION_OR_ZERO, default=0, help="Wait this long between starting tasks."
    ),
    click.option(
        "--cpus", default="1", metavar="N", help="Cores for each task, or a {column}. Default: 1."
    ),
    click.option(
        "--memory",
        default="0",
        metavar="SIZE",
        help="Memory for each task, as in 4G, or a {column}.",
    ),
    click.option(
        "--gpus",
        default="0",
        metavar="N",
        help="GPUs for each task, as in 2 or 0.5, or a {column}.",
    ),
    click.option(
        "--needs", multiple=True, metavar="TAG", help="Only slaves started with this --tag."
    ),
)

tag_output_option = click.option(
    "--tag-output", is_flag=True, help="Put the task's input and a tab before each line."
)
lease_option = click.option(
    "--lease",
    type=DURATION,
    default=30,
    help="How long a silent slave keeps its tasks. Default: 30s.",
)
keep_slaves_option = click.option(
    "--keep-slaves", is_flag=True, help="Leave the slaves waiting at the end."
)

notify_option = click.option(
    "--notify",
    metavar="COMMAND",
    help="Run this when a job ends, first fails or emits a result, "
    "with the event as JSON on its input.",
)
report_option = click.option(
    "--report", type=click.Path(), metavar="FILE", help="Keep this page fresh while serving."
)

slot_options = all_of(
    click.option(
        "-j",
        "--slots",
        type=click.IntRange(0, MAX_SLOTS),
        metavar="N",
        help="Cores to use on this machine. Default: all.",
    ),
    click.option(
        "--tag", "tags", multiple=True, help="Something that this machine has, for --needs."
    ),
    click.option(
        "--nice",
        type=click.IntRange(0, 19),
        default=10,
        metavar="N",
        help="How far tasks yield to other programs, 0 to 19. Default: 10.",
    ),
)
