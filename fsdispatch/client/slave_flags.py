"""Speaking to slaves through their flags, with no master: a ping, and the order to quit.

An answered ping proves that the slave sees this machine's writes, and this machine the slave's.
A slave that wants work puts `ready` back over anything else in its flag. If a ping crosses the
master's offer or `quit`, the master writes that again.
"""

from collections.abc import Iterable
from contextlib import ExitStack, closing

from fsdispatch.share import slaves
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.flags import QUIT, READY, Flag, FlagFile
from fsdispatch.share.slaves import Incarnation
from fsdispatch.system.host import Host

PING = "ping"
PATIENCE_SECONDS = 10.0
QUIT_SECONDS = 5.0


def ping(
    farm: FarmFolder, host: Host, targets: Iterable[Incarnation], patience: float = PATIENCE_SECONDS
) -> dict[Incarnation, float | None]:
    """Return the seconds until each answer, or None. A slave whose flag is in use is left out."""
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


def tell_to_quit(farm: FarmFolder, host: Host, targets: list[Incarnation]) -> list[Incarnation]:
    """Write `quit` until each slave shows that it has heard. Return those that never did."""
    flags = {who: FlagFile(farm, who.id) for who in targets}
    deadline = host.now() + QUIT_SECONDS
    while flags and host.now() < deadline:
        for who, file in list(flags.items()):
            beat, flag = slaves.read_first_beat(farm, who.key), file.read()
            heard = (beat and beat.leaving) or slaves.has_ended(host, beat)
            if heard or (flag and (flag.incarnation or 0) > who.number):
                flags.pop(who).close()
            elif not (flag and flag.tells_to_quit(who.number) and not flag.rejoin):
                file.write(Flag(QUIT, who.number))
        host.sleep(0.05 if flags else 0)
    for file in flags.values():
        file.close()
    return list(flags)
