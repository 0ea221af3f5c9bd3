"""`fsdispatch slave`."""

import math
import sys

import click

from fsdispatch.cli import BAD_USAGE, INTERRUPTED, options

QUIET_CORES = 0.5


@click.command()
@options.farm_options
@click.option(
    "--id", "slave_id", metavar="ID", help="Its name in the farm. Default: a free number."
)
@options.slot_options
@click.option("--memory", type=options.SIZE, help="Memory to offer. Default: all.")
@click.option(
    "--gpus", type=options.COUNT, metavar="N", help="GPUs to offer. Default: those visible."
)
@click.option(
    "--idle-timeout",
    type=options.DURATION_OR_ZERO,
    default="15m",
    help="Leave after this long without work; 0 is never. Default: 15m.",
)
@click.option(
    "--background/--foreground", help="Detach from the terminal, and keep a log in the farm."
)
@click.option("--when-idle", is_flag=True, help="Take work only while the machine is quiet.")
@click.option(
    "--idle-load",
    type=click.FloatRange(min=0, min_open=True),
    metavar="CORES",
    help="What other programs may use while it counts as quiet. Default: 0.5.",
)
@click.option(
    "--wall-time",
    type=options.DURATION,
    help="Be gone after this long, and start no task unlikely to end by then.",
)
@click.option(
    "--allocation",
    type=click.Choice(["slurm", "gridengine"]),
    help="Take the id, slots and wall time from the batch job that this runs in.",
)
@click.option("--origin", hidden=True, default="")
def slave(
    where: options.FarmArguments,
    slave_id: str | None,
    slots: int | None,
    tags: tuple[str, ...],
    nice: int,
    memory: float | None,
    gpus: int | None,
    idle_timeout: float,
    background: bool,
    when_idle: bool,
    idle_load: float | None,
    wall_time: float | None,
    allocation: str | None,
    origin: str,
) -> int:
    """Run the farm's tasks on this machine."""
    from fsdispatch.client.frontend import Frontend
    from fsdispatch.client.local_slave import SlaveOptions, await_farm
    from fsdispatch.client.signals import Signals
    from fsdispatch.views.text import route_messages, say

    route_messages(say, verbose=True)
    offer = SlaveOptions(
        slots=slots,
        tags=tags,
        nice=nice,
        id=slave_id,
        memory_mb=None if memory is None else math.ceil(memory),
        gpus=gpus,
        idle_timeout=idle_timeout,
        wall_time=wall_time,
        idle_load=idle_load or (QUIET_CORES if when_idle else None),
        origin=origin,
    )
    if allocation:
        from fsdispatch.swarm.kinds import within_allocation

        offer = within_allocation(allocation, offer)
    settings = offer.settings()  # The wall time runs while the farm is waited for.
    if background:
        return _detach(where, has_seen_farm=bool(offer.origin))
    frontend = Frontend()
    signals = frontend.signals = Signals()

    def work() -> None:
        await_farm(where.flags, signals, idle_timeout)
        if not signals.interrupted:
            where.open(frontend).work_as(settings)

    signals.run(work)
    return INTERRUPTED if signals.interrupted else 0


def _detach(where: options.FarmArguments, *, has_seen_farm: bool) -> int:
    """Start the same command again in the background, and watch it until it has joined."""
    from fsdispatch.client.local_slave import DetachedSlave, missing_farm
    from fsdispatch.views.text import say

    typed = [word for word in sys.argv[sys.argv.index("slave") + 1 :] if word != "--"]
    argv = [sys.executable, "-P", "-m", "fsdispatch", "slave", *typed, "--foreground"]
    # Whoever starts it from afar has seen the farm, so a missing one is a missing mount.
    if not has_seen_farm and (place := missing_farm(where.flags)):
        child = DetachedSlave(argv, None)
        say(f"There is no farm at {place} yet. Is the share mounted?")
        say(
            f"The slave waits in the background, as process {child.process.pid}. "
            f"Its log is {child.log_path}."
        )
        return 0
    farm = where.open()
    farm.check_before_running_code()
    child = DetachedSlave(argv, farm.folder)
    log_is = f"Its log is {child.log_path}."
    if joined := child.await_joining():
        say(f"Slave {joined[0]} runs in the background, as process {joined[1]}. {log_is}")
        say(f"Stop it with `fsdispatch quit {joined[0]}`.")
    elif child.process.returncode is None:
        say(f"The slave, process {child.process.pid}, has not joined yet. {log_is}")
    else:
        say(child.read_log().strip() or "The slave ended at once.")
    return BAD_USAGE if child.process.returncode else 0
