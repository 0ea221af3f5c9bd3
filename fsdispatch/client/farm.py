"""`Farm`, the public client."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from operator import index
from typing import Self

from fsdispatch.client.connection import Connection
from fsdispatch.client.options import StrPath
from fsdispatch.errors import FarmError
from fsdispatch.share import format1, locate, masters
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session
from fsdispatch.system.host import Host

TEMPORARY_PREFIX = "fsdispatch-farm-"


class Farm:
    def __init__(
        self,
        folder: StrPath | None = None,
        *,
        key_file: StrPath | None = None,
        create: bool = True,
        group: bool = False,
    ) -> None:
        named = None if folder is None else os.fspath(folder)
        key = None if key_file is None else os.fspath(key_file)
        try:
            self.folder = (
                locate.open_or_create(named, key, group=group)
                if create
                else locate.open_farm(named, key)
            )
        except OSError as error:
            raise locate.explained(error, named or "the farm") from None
        self.is_temporary = False
        self._is_named = locate.is_named(named)

    @classmethod
    def temporary(cls, *, key_file: StrPath | None = None) -> Self:
        import tempfile

        _remove_dead_temporary_farms(tempfile.gettempdir())
        root = tempfile.mkdtemp(prefix=TEMPORARY_PREFIX)
        try:
            farm = cls(root, key_file=key_file)
        except BaseException:
            shutil.rmtree(root, ignore_errors=True)
            raise
        farm.is_temporary = True
        return farm

    def close(self) -> None:
        if self.is_temporary:
            shutil.rmtree(self.folder.root, ignore_errors=True)

    def connect(
        self, slots: int = 0, session_type: Callable[[FarmFolder], Session] = Session
    ) -> Connection:
        if index(slots) < 0:
            raise ValueError("slots must be 0, or greater than 0 to run tasks here.")
        try:
            locate.check_trust(self.folder, pointed_at=self._is_named)
            format1.refuse_old_master(self.folder)
            return Connection(session_type(self.folder), slots, is_private=self.is_temporary)
        except OSError as error:
            raise locate.explained(error, self.folder.root) from None


def _remove_dead_temporary_farms(parent: str) -> None:
    """Remove the temporary farms of programs that were killed before they could do so."""
    from glob import escape, glob

    for root in glob(f"{escape(parent)}/{TEMPORARY_PREFIX}*"):
        with suppress(OSError, FarmError):
            folder = locate.open_farm(root)
            locate.check_trust(folder, pointed_at=False)
            beat = masters.look_for_master(folder)[2]
            if beat and beat.role == "guest" and Host().is_proven_dead(beat.process):
                shutil.rmtree(root)
