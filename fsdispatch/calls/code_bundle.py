"""A job stores the user's own modules as a bundle, and its workers import them from there.

On a slave a module keeps its path, so that data files and compiled parts beside it are found if
they are there. If a package's data files are not, it gets a folder with the bundle's copies.
`executor/own_modules.py` makes the bundle.
"""

import importlib.abc
import importlib.util
import linecache
import os
import sys
from collections.abc import Sequence
from hashlib import sha256
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from msgspec import Struct

from fsdispatch.core.spec import Location, PortablePath
from fsdispatch.share.farm import FarmFolder
from fsdispatch.stored_names import stored_as


@stored_as("BundledModule")
class BundledModule(Struct):
    path: PortablePath  # It names the file, or the folder of a namespace package.
    source: bytes | None
    data: dict[str, bytes] = {}  # A top-level package has its other files here, by relative path.

    def folder_at(self, path: str) -> str | None:
        """Return where its submodules are, given its path on this machine."""
        if self.source is None:
            return path
        return os.path.dirname(path) if os.path.basename(path) == "__init__.py" else None


@stored_as("WorkerRules")
class WorkerRules(Struct, frozen=True):
    initializer: Location | None = None  # This pickle holds the function with its arguments.
    max_tasks: int | None = None


@stored_as("CodeBundle")
class CodeBundle(Struct):
    modules: dict[str, BundledModule]
    folders: list[PortablePath]  # The submitter looks for its own modules in these.
    rules: WorkerRules = WorkerRules()
    revision: int = 0  # It counts how often the source of a module has been replaced.
    log_levels: dict[str, int] = {}

    @property
    def digest(self) -> str:
        digest = sha256(ascii((self.folders, self.rules)).encode())
        for name, module in sorted(self.modules.items()):
            digest.update(ascii((name, module.path, len(module.source or b""))).encode())
            digest.update(module.source or b"")
            for path, content in sorted(module.data.items()):
                digest.update(ascii((path, len(content))).encode() + content)
        return digest.hexdigest()[:24]


class BundleImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    importing: ClassVar[list[str]] = []  # The top-level code of these modules is running.

    def __init__(self, farm: FarmFolder, bundle: CodeBundle, scratch: str) -> None:
        self._copies = os.path.join(scratch, f"code-{bundle.digest}")
        self._is_copied: dict[str, bool] = {}
        self._farm = farm
        self._bundle = bundle

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        sys.path += map(self._farm.find, self._bundle.folders)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        module = self._bundle.modules.get(name)
        if module is None:
            return None
        file = self._path_of(name)
        spec = ModuleSpec(name, self, origin=file)
        spec.has_location = module.source is not None
        if folder := module.folder_at(file):
            spec.submodule_search_locations = [folder]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self._bundle.modules[module.__name__].source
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
        return SourceFileLoader(name, self._path_of(name)).get_resource_reader(name)

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def _path_of(self, name: str) -> str:
        modules, top = self._bundle.modules, name.partition(".")[0]
        path = self._farm.find(modules[name].path)
        if top not in modules or not modules[top].data:
            return path
        folder = os.path.dirname(self._farm.find(modules[top].path))
        if top not in self._is_copied:
            self._is_copied[top] = self._copy_if_missing(top, folder)
        if not self._is_copied[top]:
            return path
        return os.path.join(self._copies, top, os.path.relpath(path, folder))

    def _copy_if_missing(self, package: str, folder: str) -> bool:
        data = self._bundle.modules[package].data
        if all(os.path.exists(os.path.join(folder, path)) for path in data):
            return False
        for path, content in data.items():
            copy = Path(self._copies, package, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        return True
