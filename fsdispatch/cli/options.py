"""Options that several commands share, and the kinds of value that they take."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
_NEGATIVE_NUMBER = re.compile(r"-\.?\d.*")
_SHIELD = "\0"  # No real argument can hold it.


class _Amount(click.ParamType[float]):
    """A number with an optional unit."""

    def __init__(
        self, name: str, units: dict[str, float], example: str, *, zero: bool = False
    ) -> None:
        self.name, self._units, self._example, self._zero = name, units, example, zero

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        match = re.fullmatch(r"(\d{1,12}\.?\d*|\.\d+) ?([a-z]*)", str(value).lower())
        if not (match and match[2] in self._units and (self._zero or float(match[1]))):
            self.fail(f"{value!r} is not a {self.name}. Write it like {self._example}.", param, ctx)
        return float(match[1]) * self._units[match[2]]


_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MEGABYTES = {"": 1.0} | {
    prefix + suffix: 1024.0**power
    for power, prefix in enumerate("kmgt", -1)
    for suffix in ("", "b", "ib")
}
DURATION = _Amount("duration", _SECONDS, "90, 90s, 15m or 2h")
DURATION_OR_ZERO = _Amount("duration", _SECONDS, "90, 90s, 15m or 2h", zero=True)
SIZE = _Amount("size", _MEGABYTES, "500M or 4G")
COUNT = click.IntRange(min=0)
MAX_SLOTS = 1024


class JobCommand(click.Command):
    """Lets negative numbers follow `:::`, where they would otherwise pass for options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = {o for p in self.params if not getattr(p, "is_flag", False) for o in p.opts}
        shielded = [
            _SHIELD + word
            if _NEGATIVE_NUMBER.fullmatch(word)
            and ":::" in args[:index]
            and args[index - 1] not in valued
            else word
            for index, word in enumerate(args)
        ]
        rest = super().parse_args(ctx, shielded)
        ctx.params["inputs"] = [word.removeprefix(_SHIELD) for word in ctx.params["inputs"] or ()]
        return rest


def _all_of(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


farm_options = _all_of(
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

job_options = _all_of(
    click.argument("inputs", nargs=-1, shell_complete=click.Path().shell_complete),
    farm_options,
    click.option("--group", is_flag=True, help="Share a new farm with its folder's group."),
    click.option("--array", metavar="1-100", help="One task per number."),
    click.option(
        "--table",
        type=click.Path(readable=False),
        metavar="FILE",
        help="One task per row of a CSV file.",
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
    click.option("--again", is_flag=True, help="Run everything, also what has succeeded before."),
    click.option("--shuffle", is_flag=True, help="Run in random order. Results keep theirs."),
    click.option("--dry-run", is_flag=True, help="Print what would run, and touch nothing."),
    click.option(
        "--retries", type=COUNT, default=0, metavar="N", help="Try a failed task N more times."
    ),
    click.option("--timeout", type=DURATION, help="Kill and fail a task that runs longer."),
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
        help="Higher goes first; equals share the farm.",
    ),
    click.option(
        "--after", multiple=True, metavar="JOB", help="Start only once this job has succeeded."
    ),
    click.option(
        "--cpus",
        type=click.IntRange(1, MAX_SLOTS),
        default=1,
        metavar="N",
        help="Cores for each task.",
    ),
    click.option("--memory", type=SIZE, help="Memory for each task, as in 4G."),
    click.option("--gpus", type=COUNT, default=0, metavar="N", help="GPUs for each task."),
    click.option(
        "--needs", multiple=True, metavar="TAG", help="Only slaves started with this --tag."
    ),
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

slot_options = _all_of(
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
