"""`fsdispatch swarm`."""

from collections.abc import Callable
from typing import Any

import click

from fsdispatch.cli import options

_Decorator = Callable[[Any], Any]
_POSITIVE = click.IntRange(min=1)


class _InWrittenOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class _WithSiteOptions(click.Command):
    """This command keeps whatever follows `--` for the site's own program."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["site_options"] = tuple(args[split + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- SITE OPTIONS]"]


def _slots(default: str) -> _Decorator:
    return click.option(
        "-j",
        "--slots",
        type=click.IntRange(1, options.MAX_SLOTS),
        metavar="N",
        help=f"Cores for each slave. Default: {default}.",
    )


_DRY_RUN = click.option("--dry-run", is_flag=True, help="Print the commands, and run none.")
_SLAVE = [
    click.option(
        "--memory", "memory_mb", type=options.SIZE, help="Memory for each slave, as in 8G."
    ),
    click.option("--gpus", type=options.COUNT, metavar="N", help="GPUs for each slave."),
    click.option("--tag", "tags", multiple=True, help="Something that they have, for --needs."),
    click.option(
        "--time", "wall_time", type=options.DURATION, help="Each slave's wall time, as in 4h."
    ),
    click.option(
        "--idle-timeout",
        type=options.DURATION_OR_ZERO,
        help="Leave after this long without work. Default: 15m, or 1m with --auto.",
    ),
    click.option(
        "--nice", type=click.IntRange(0, 19), metavar="N", help="How far tasks yield. Default: 10."
    ),
    click.option(
        "--setup",
        multiple=True,
        metavar="COMMAND",
        help="Run this in bash first, as in 'module load gcc'.",
    ),
    click.option("--python", metavar="PATH", help="The Python to run there. Default: this one."),
    click.option("--remote-flags", metavar="DIR", help="The farm's path there, if it differs."),
    click.option("--remote-key-file", metavar="FILE", help="The key's path there, if it differs."),
    options.farm_options,
    click.option("--group", is_flag=True, help="Share a new farm with its folder's group."),
    _DRY_RUN,
]
_AUTO = [
    click.option("--auto", is_flag=True, help="Stay, and add slaves while tasks wait for them."),
    click.option(
        "--max", "most", type=_POSITIVE, metavar="N", help="With --auto: at most N slaves."
    ),
    click.option(
        "--interval", type=options.DURATION, help="With --auto: how often to look. Default: 15s."
    ),
]
_LEAVE_FREE = click.option(
    "--leave-free",
    type=options.COUNT,
    metavar="N",
    help="With --auto: leave N idle CPUs to others.",
)
_STOP = [
    click.argument("names", nargs=-1, metavar="[SLAVE|JOB|HOST]..."),
    click.option("--now", is_flag=True, help="Kill their tasks, which other slaves run again."),
    options.farm_options,
    _DRY_RUN,
]
_LIST = [options.farm_options, click.option("--json", "as_json", is_flag=True, help="For scripts.")]


@click.group(cls=_InWrittenOrder)
def swarm() -> None:
    """Start, list and stop slaves on a cluster, or over SSH.

    \b
    fsdispatch swarm slurm start 20 --time 4h -- --account=physics
    fsdispatch swarm gridengine start --auto --max 50
    fsdispatch swarm ssh start lab01 lab02 lab03
    """


def _add_verb(kind: click.Group, verb: str, text: str, parameters: list[_Decorator]) -> None:
    @options.all_of(*parameters)
    def callback(**arguments: Any) -> int:
        from fsdispatch.cli.swarm_verbs import VERBS

        return VERBS[verb](kind.name, **arguments)

    kind.command(verb, cls=None if verb == "list" else _WithSiteOptions, help=text)(callback)


def _add_kind(
    name: str, text: str, start: tuple[str, list[_Decorator]], add: tuple[str, list[_Decorator]]
) -> None:
    kind = _InWrittenOrder(name, help=text)
    swarm.add_command(kind)
    _add_verb(kind, "start", *start)
    _add_verb(kind, "add", *add)
    _add_verb(kind, "list", "Show the slaves that run or are queued.", _LIST)
    _add_verb(kind, "stop", "Have slaves finish their tasks and leave. Default: all.", _STOP)


def _add_batch_system(name: str, title: str, program: str, own: list[_Decorator]) -> None:
    count = click.argument("number", metavar="[COUNT]", type=_POSITIVE, required=False)
    shared = [count, _slots("1"), *own, *_SLAVE]
    passing = f"\n\nWhat follows -- goes to {program}."
    _add_kind(
        name,
        f"Slaves as {title} array jobs.",
        (f"Bring the swarm up to COUNT slaves.{passing}", [*_AUTO, _LEAVE_FREE, *shared]),
        (f"Submit COUNT more slaves.{passing}", shared),
    )


_add_batch_system(
    "slurm",
    "Slurm",
    "sbatch",
    [click.option("-p", "--partition", "queue", metavar="NAME", help="Where to submit.")],
)
_add_batch_system(
    "gridengine",
    "Grid Engine",
    "qsub",
    [
        click.option("-q", "--queue", metavar="NAME", help="Where to submit."),
        click.option(
            "--pe",
            "parallel_environment",
            metavar="NAME",
            help="The parallel environment for -j above 1. Default: smp.",
        ),
    ],
)
_SSH = [
    click.argument("hosts", nargs=-1, metavar="[HOST]..."),
    click.option(
        "--hosts",
        "hosts_file",
        type=click.Path(exists=True, dir_okay=False),
        metavar="FILE",
        help="More hosts, one on each line, as in an MPI host file.",
    ),
    _slots("all"),
    click.option("--when-idle", is_flag=True, help="Take work only while the machine is quiet."),
    *_SLAVE,
]
_add_kind(
    "ssh",
    "Slaves on machines that you can log in to.",
    ("Start a slave on each host that has none.\n\nWhat follows -- goes to ssh.", [*_AUTO, *_SSH]),
    ("Start one more slave on each host.\n\nWhat follows -- goes to ssh.", _SSH),
)
