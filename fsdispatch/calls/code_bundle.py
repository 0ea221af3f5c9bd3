"""The user's own modules as a job stores them, and a worker's importing from that.

On a slave a module keeps its path, so that data files and compiled parts beside it are found if
they are there. `caller.own_modules` takes the snapshot.
"""

import importlib.abc
import importlib.util
import linecache
import os
import sys
from collections.abc import Sequence
from hashlib import sha256
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import ClassVar

from msgspec import Struct

from fsdispatch.core.spec import PortablePath
from fsdispatch.share.farm import FarmFolder
from fsdispatch.stored_names import stored_as


@stored_as("BundledModule")
class Module(Struct):
    place: PortablePath  # Its file, or its folder if it is a namespace package.
    source: bytes | None

    def folder_at(self, path: str) -> str | None:
        """Where its submodules are, given its path on this machine."""
        if self.source is None:
            return path
        return os.path.dirname(path) if os.path.basename(path) == "__init__.py" else None


@stored_as("CodeBundle")
class Snapshot(Struct):
    modules: dict[str, Module]
    folders: list[PortablePath]  # Where the submitter looks for modules of its own.

    @property
    def digest(self) -> str:
        digest = sha256(ascii(self.folders).encode())
        for name, module in sorted(self.modules.items()):
            digest.update(ascii((name, module.place, len(module.source or b""))).encode())
            digest.update(module.source or b"")
        return digest.hexdigest()[:24]


class SnapshotImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    importing: ClassVar[list[str]] = []  # The modules whose top-level code is running.

    def __init__(self, farm: FarmFolder, snapshot: Snapshot) -> None:
        self._farm = farm
        self._snapshot = snapshot

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        sys.path += map(self._farm.find, self._snapshot.folders)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        module = self._snapshot.modules.get(name)
        if module is None:
            return None
        place = self._farm.find(module.place)
        spec = ModuleSpec(name, self, origin=place)
        spec.has_location = module.source is not None
        if folder := module.folder_at(place):
            spec.submodule_search_locations = [folder]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self._snapshot.modules[module.__name__].source
        if source is not None:
            file, text = str(module.__file__), importlib.util.decode_source(source)
            # Tracebacks must quote the code that ran, whatever the file holds by now.
            linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
            self.importing.append(module.__name__)
            try:
                exec(compile(source, file, "exec", dont_inherit=True), vars(module))
            finally:
                self.importing.remove(module.__name__)

    def get_resource_reader(self, name: str) -> object:
        path = self._farm.find(self._snapshot.modules[name].place)
        return SourceFileLoader(name, path).get_resource_reader(name)
