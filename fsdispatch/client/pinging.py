"""Proving that a slave sees this machine's writes, and this machine the slave's.

A slave that wants work puts `ready` back over anything else in its flag. If a ping crosses the
master's offer or `quit`, the master writes that again.
"""

from collections.abc import Iterable
from contextlib import ExitStack, closing

from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.flags import READY, Flag, FlagFile
from fsdispatch.share.slaves import Incarnation
from fsdispatch.system.host import Host

PING = "ping"
PATIENCE_SECONDS = 10.0


def ping(
    farm: FarmFolder, host: Host, targets: Iterable[Incarnation], patience: float = PATIENCE_SECONDS
) -> dict[Incarnation, float | None]:
    """Seconds until each answer, or None. Those whose flags are in use are left out."""
    answers: dict[Incarnation, float | None] = {}
    pending: dict[Incarnation, tuple[FlagFile, Flag, float]] = {}
    with ExitStack() as stack:
        for who in targets:
            file = stack.enter_context(closing(FlagFile(farm, who.id)))
            flag = file.read()
            if flag and (flag.says, flag.incarnation) == (READY, who.number):
                pending[who] = file, flag, host.now()
                file.write(Flag(PING, who.number))
        while pending:
            host.sleep(0.02)
            for who, (file, before, since) in list(pending.items()):
                waited, flag = host.now() - since, file.read()
                if flag and flag.says == READY:
                    answers[who] = host.now() - since
                elif flag is None or flag.says == PING:
                    if waited < patience:
                        continue
                    answers[who] = None
                    if flag:
                        file.write(before)
                del pending[who]
    return answers
