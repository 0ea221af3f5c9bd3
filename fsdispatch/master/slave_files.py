"""The master's reads and writes of one slave's files. Any of them may block for minutes."""

from typing import NamedTuple

from fsdispatch.core import ranges
from fsdispatch.core.messages import Profile, SlaveBeat, Ticket
from fsdispatch.master.shared import MasterContext
from fsdispatch.share import slaves
from fsdispatch.share.append_file import Entry
from fsdispatch.share.flags import Flag, FlagFile
from fsdispatch.share.slaves import Incarnation


class Look(NamedTuple):
    """What one reading of a slave's files found."""

    beat: SlaveBeat | None
    dead: bool  # Its process is proven to have ended.
    flag: Flag | None
    reports: list[Entry]
    garbled: bool  # The report goes on with a line that is not sound.


class SlaveFiles:
    def __init__(self, context: MasterContext, who: Incarnation) -> None:
        self._context = context
        self._who = who
        self._flag: FlagFile | None = None

    @property
    def is_open(self) -> bool:
        return self._flag is not None

    def read_beat(self, known: Profile | None, *, is_first: bool) -> tuple[SlaveBeat | None, bool]:
        """The heartbeat, and whether the slave's process is proven to have ended."""
        read = slaves.read_first_beat if is_first else slaves.read_beat
        beat = read(self._context.farm, self._who.key)
        profile = beat.profile if beat else known
        return beat, profile is not None and self._context.host.is_proven_dead(profile.process)

    def read_flag_and_reports(self, offset: int) -> tuple[Flag | None, list[Entry], bool]:
        """Read the flag and then the reports, because a slave reports before it says `ready`."""
        farm, flag = self._context.farm, self._open_flag().read()
        try:
            return flag, *slaves.read_reports(farm, self._who.key, offset)
        except FileNotFoundError:
            farm.require_mounted()
            return flag, [], True

    def write_ticket(self, ticket: Ticket, copy: int) -> Flag:
        """Write a ticket under a name of this copy's own, and return the flag that offers it."""
        context, label = self._context, "orders"
        if work := ticket.work:
            label = context.store.ticket_label(work)
            label += f"-and-{more}-more" if (more := ranges.count(work.tasks) - 1) else ""
        name = slaves.ticket_name(self._who, ticket.number, f"{context.term}.{copy}", label)
        slaves.write_ticket(context.farm, name, ticket)
        return Flag(name, self._who.number, ticket.number)

    def write_flag(self, flag: Flag, *, over_quit: bool, reopen: bool) -> None:
        """Write the flag, unless a successor has taken it or it has a `quit` not yet obeyed."""
        file, number = self._open_flag(), self._who.number
        if current := file.read():
            is_taken_over = (current.incarnation or 0) > number
            if is_taken_over or (current.tells_to_quit(number) and not over_quit):
                return
        if reopen:
            file.reopen()
        file.write(flag)

    def close(self) -> None:
        if self._flag:
            self._flag.close()

    def _open_flag(self) -> FlagFile:
        self._flag = self._flag or FlagFile(self._context.farm, self._who.id)
        self._flag.listener = self._context.listener
        return self._flag
