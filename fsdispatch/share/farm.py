"""One farm's folder: the paths in it, and the loops of this process that await its changes."""

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from fsdispatch.core.spec import PortablePath
from fsdispatch.errors import FarmError
from fsdispatch.share import codec
from fsdispatch.share.codec import Checksum
from fsdispatch.share.disk import FULL, TRANSIENT, Disk, OpenMode, Writer
from fsdispatch.share.mount import Mount
from fsdispatch.system import files
from fsdispatch.system.limits import limit_behind

FORMAT = 2
MANIFEST = "farm.json"
OWN_MASTER = "the master"
FOLDERS = ("inbox", "feeds", "jobs", "ledger", "masters", "slaves", "tickets")
SLAVE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
TOKEN = re.compile(r"[0-9a-f]{20}")  # Names a feed, and the files of the job that it opened.
_ESCAPES = re.compile(r"(^|/)\.{0,2}(/|$)|[\\:\0]")


class Manifest(Struct, omit_defaults=True):
    format: int
    id: str
    group: bool = False
    key_check: str = ""  # Present if the farm has a key.
    temporary: bool = False  # It goes with the program that made it, so nothing is synced.


class FarmFolder:
    def __init__(self, root: str, manifest: Manifest, disk: Disk, key: bytes | None = None) -> None:
        self.root = root
        self.manifest = manifest
        self.disk = disk
        self.checksum = Checksum(manifest.id, key)
        self.key_file: str | None = None
        self.mount: Mount | None = None
        self._is_deleted = False
        self.file_mode = 0o660 if manifest.group else 0o600
        self.folder_mode = 0o2770 if manifest.group else 0o700
        if key:  # Others may look on and even write: nothing that they write will be believed.
            self.file_mode |= 0o044
            self.folder_mode |= 0o055
        self.listeners: list[Callable[[str], None]] = []
        # Files that this process writes, folders that it watches, and OWN_MASTER if it is one.
        self.signalled: set[str] = set()

    def path(self, name: str) -> str:
        """Return the path of a file in the farm. A name that leads outside is refused."""
        return _inside(self.root, name)

    def open(self, name: str, opening: OpenMode, *, durable: bool = False) -> Writer:
        return self.disk.open(self.path(name), opening, self.file_mode, durable=durable)

    def list(self, name: str) -> list[str]:
        try:
            return self.disk.list(self.path(name))
        except FileNotFoundError:
            self.require_mounted()
            if name in FOLDERS:
                return []
            raise

    def restore_folders(self) -> None:
        """Make the empty folders that copying a farm, or keeping it in git, has dropped."""
        for name in set(FOLDERS).difference(self.disk.list(self.root)):
            self.ensure_folder(name)

    def ensure_folder(self, name: str) -> None:
        with suppress(FileExistsError):
            self.disk.make_folder(self.path(name), self.folder_mode)
            self.disk.sync_folder(os.path.dirname(self.path(name)))

    def is_mounted(self) -> bool:
        try:
            return MANIFEST in self.disk.list(self.root)
        except OSError:
            return False

    def require_mounted(self) -> None:
        """Raise a passing error if the share is away, since a missing file then proves nothing."""
        if not self.is_mounted():
            raise OSError(errno.EHOSTDOWN, "The share is not mounted", self.root)

    def will_pass(self, error: OSError) -> bool:
        """Say whether the share is full, unwell or away, so that the call is worth repeating."""
        return not self._is_deleted and (error.errno in FULL | TRANSIENT or not self.is_mounted())

    def require_not_deleted(self) -> None:
        """Raise FarmError if the farm was deleted, since waiting for it would never end."""
        if self.mount and not self._is_deleted:
            try:
                found = self.disk.read(self.path(MANIFEST))
            except OSError as error:
                is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
                self._is_deleted = self.mount.has_lost_farm(is_missing=is_missing)
            else:
                self.mount.has_lost_farm(is_missing=False)
                with suppress(ValueError):
                    self._is_deleted = codec.decode(found, Manifest).id != self.manifest.id
        if self._is_deleted:
            raise FarmError(
                f"The farm at {self.root} was deleted or moved while in use. "
                "Type the command again to start afresh, or name its new place with --flags."
            )

    def should_warn_of(self, error: OSError) -> bool:
        """Say whether an error that will be retried is worth a warning.

        Raises FarmError if retrying could never help. A farm that seems to have been deleted gets
        no warning, because that error will explain it.
        """
        if error.errno == errno.EFBIG:
            raise FarmError(f"Cannot write to the farm at {self.root}: {limit_behind(error)}.")
        self.require_not_deleted()
        return self.mount is None or self.mount.missing_since is None

    def changed(self, name: str, writer: Callable[[str], None] | None = None) -> None:
        """Wake the other loops of this process. They would find out by polling anyway."""
        for listener in self.listeners:
            if listener != writer:
                listener(name)

    def place(self, path: str) -> PortablePath:
        absolute = os.path.realpath(path)
        return PortablePath(absolute, self._on_share(files.path_from(self.root, absolute)))

    def find(self, place: PortablePath) -> str:
        """Return where a user's path is on this machine."""
        if relative := self._on_share(place.relative):
            nearby = os.path.normpath(os.path.join(self.root, relative))
            if self.disk.exists(nearby) or not self.disk.exists(place.absolute):
                return nearby
        return place.absolute

    def _on_share(self, relative: str | None) -> str | None:
        return relative if relative and (not self.mount or self.mount.holds(relative)) else None


@lru_cache(1 << 14)
def _inside(root: str, name: str) -> str:
    return os.path.join(root, confined(name))


def confined(name: str) -> str:
    if _ESCAPES.search(name):
        raise FarmError(f"The farm names a file outside itself ({name!r}), which was left alone.")
    return name
