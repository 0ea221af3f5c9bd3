"""The `fsdispatch` command, which gathers the commands of the modules beside this one."""

import click

from fsdispatch.cli.cancel import cancel
from fsdispatch.cli.clean import clean
from fsdispatch.cli.doctor import doctor
from fsdispatch.cli.emit import emit
from fsdispatch.cli.log import log
from fsdispatch.cli.master import master
from fsdispatch.cli.options import InWrittenOrder
from fsdispatch.cli.pause import pause
from fsdispatch.cli.progress import progress
from fsdispatch.cli.quit import quit_slaves
from fsdispatch.cli.report import report
from fsdispatch.cli.results import results
from fsdispatch.cli.resume import resume
from fsdispatch.cli.retry import retry
from fsdispatch.cli.run import run
from fsdispatch.cli.show import show
from fsdispatch.cli.slave import slave
from fsdispatch.cli.status import status
from fsdispatch.cli.submit import submit
from fsdispatch.cli.swarm import swarm
from fsdispatch.cli.top import top
from fsdispatch.cli.tuples import tuples

_COMMANDS = [
    *(run, master, slave, submit),
    *(status, top, results, show, log, report, tuples),
    *(retry, cancel, pause, resume, quit_slaves, clean),
    *(swarm, doctor, progress, emit),
]


@click.group(
    cls=InWrittenOrder, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="fsdispatch")
def cli() -> None:
    """A task farm that needs only a shared folder.

    \b
    On one machine:   fsdispatch run tasks/
    On many:          fsdispatch master tasks/ --flags /mnt/shared/flags
                      fsdispatch slave --flags /mnt/shared/flags
    """
