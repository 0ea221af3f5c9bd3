"""Says whether the record of an attempt at a step still holds.

A slave judges each step when its turn comes, since an earlier step may have rewritten a file that
it reads. One record cannot show what the other steps wrote, so the submitter leaves notes on that.
"""

import os
from collections.abc import Sequence

from msgspec import Struct, structs

from fsdispatch.commands.changes import Changes, Evidence, Present
from fsdispatch.commands.declared import as_pattern
from fsdispatch.core.origin import GONE, UNSTEADY, Origin


class Notes(Struct):
    """What the submitter has found out about the files that steps wrote outside the results."""

    untouched: set[str] = set()  # These are as the workflow's own steps left them.
    overwritten: dict[str, str] = {}  # Another job has written these. Each has the reason to give.


class Judge:
    def __init__(self, present: Present, notes: Notes, depends: Sequence[str]) -> None:
        self._present = present
        self._notes = notes
        self._depends = [os.fsencode(as_pattern(each, present.base)) for each in depends]

    def essential(self, origin: Origin) -> Origin:
        """Leave out the logs and scratch files of the steps. A plain read still counts."""

        def is_own(name: bytes) -> bool:
            return os.fsdecode(name) in self._notes.untouched

        def is_used_up(name: bytes) -> bool:
            return is_own(name) and self._present.stamp(name) == GONE

        read = {
            name: stamp
            for name, stamp in origin.read.items()
            if not (is_own(name) and (stamp == UNSTEADY or name in origin.written))
            and not is_used_up(name)
        }
        maybe_read = {name: stamp for name, stamp in origin.maybe_read.items() if not is_own(name)}
        written = origin.written | dict.fromkeys(filter(is_used_up, origin.written), GONE)
        return structs.replace(origin, read=read, maybe_read=maybe_read, written=written)

    def why_outdated(self, origin: Origin, *, is_latest: bool) -> str:
        """Return an empty text if the record holds. `is_latest` says that no attempt came later."""
        changes = Changes(self._present, lambda: [Evidence(origin, [0])])
        for name in changes.replaced:
            if reason := self._notes.overwritten.get(os.fsdecode(name)):
                changes.blame([0], reason)
            elif not is_latest and name not in origin.appended:
                changes.blame([0], f"{os.fsdecode(name)} was overwritten")
        for name in (name for pattern in self._depends for name in self._present.matches(pattern)):
            # For a file that `--depends` names for the first time, only its time can tell.
            is_new = name not in origin.read and os.fsdecode(name) not in self._notes.untouched
            if is_new and self._present.stamp(name).changed / 1e6 > origin.started:
                changes.blame([0], f"{os.fsdecode(name)} changed")
        return changes.reasons.get(0, "")
