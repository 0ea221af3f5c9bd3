"""The user's own modules, taken by content when a job is submitted, and imported from that.

A module is the user's own unless it is part of Python or of an installed package. On a slave
it keeps its path, so that data files and compiled parts beside it are found if they are there.
"""

import dis
import importlib.abc
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import ClassVar

from msgspec import Struct

from fsdispatch.api.steadiness import code_objects
from fsdispatch.core.spec import Place
from fsdispatch.errors import FarmError
from fsdispatch.share.farm import Farm

MAX_BYTES = 64 << 20
_IMPORT = re.compile(
    r"(?:^|[:;])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*|[\w.,* \t]+)", re.MULTILINE
)
_STANDARD = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib"))


class Module(Struct):
    place: Place  # Its file, or its folder if it is a namespace package.
    source: bytes | None

    def folder_at(self, path: str) -> str | None:
        """Where its submodules are, given its path on this machine."""
        if self.source is None:
            return path
        return os.path.dirname(path) if os.path.basename(path) == "__init__.py" else None


class Snapshot(Struct):
    modules: dict[str, Module]
    folders: list[Place]  # Where the submitter looks for modules of its own.

    @property
    def digest(self) -> str:
        digest = sha256(ascii(self.folders).encode())
        for name, module in sorted(self.modules.items()):
            digest.update(ascii((name, module.place, len(module.source or b""))).encode())
            digest.update(module.source or b"")
        return digest.hexdigest()[:24]


def _is_own(path: str) -> bool:
    installed = "site-packages" in path or "dist-packages" in path
    return not installed and not os.path.join(path, "").startswith(_STANDARD)


class Photographer:
    """Adds to a snapshot as more modules come into use. What it has taken stays as it was."""

    def __init__(self, farm: Farm, earlier: Snapshot | None = None) -> None:
        self._farm = farm
        own = (os.path.abspath(folder) for folder in sys.path)
        folders = [farm.place(f) for f in own if _is_own(f) and os.path.isdir(f)]
        self.snapshot = earlier or Snapshot({}, folders)
        self._considered = {"__main__", "__mp_main__", "fsdispatch"}
        self._scanned: set[CodeType] = set()
        self._bytes = 0

    def look(self, function: object = None) -> bool:
        """True if the snapshot has grown."""
        before = len(self.snapshot.modules)
        if function is None:
            self.take(list(sys.modules))
        if function is None or self._scan(getattr(function, "func", function)):
            for each in list(vars(sys.modules["__main__"]).values()):
                if issubclass(type(each), FunctionType | type) and each.__module__ == "__main__":
                    for member in list(vars(each).values()) if isinstance(each, type) else [each]:
                        self._scan(getattr(member, "__func__", member))
        return len(self.snapshot.modules) > before

    def _scan(self, function: object) -> bool:
        """Take what a function imports only when it is called. True if its code is new."""
        code = getattr(function, "__code__", None)
        if not isinstance(code, CodeType) or code in self._scanned:
            return False
        self._scanned.add(code)
        self.take(_imports_of_code(code))
        return True

    def take(self, names: Iterable[str]) -> None:
        for name in names:
            if not name or name in self._considered or name in self.snapshot.modules:
                continue
            self.take([name.rpartition(".")[0]])
            if name in sys.modules:  # Any other may yet be found, once `sys.path` has changed.
                self._considered.add(name)
            with suppress(ImportError, ValueError, AttributeError, OSError):
                if name not in self.snapshot.modules and (spec := self._find(name)):
                    self._take_spec(name, spec)

    def _find(self, name: str) -> ModuleSpec | None:
        """It imports nothing, not even the module's package."""
        parent = name.rpartition(".")[0]
        above = self.snapshot.modules.get(parent)
        if not parent or (above and name in sys.modules):
            return importlib.util.find_spec(name)
        if above and (folder := above.folder_at(above.place.absolute)):
            return FileFinder(folder, (SourceFileLoader, [".py"])).find_spec(name)
        return None

    def _take_spec(self, name: str, spec: ModuleSpec) -> None:
        """A real package is taken whole; of a bare folder, only what is used."""
        folder = next(iter(spec.submodule_search_locations or ()), None)
        if spec.origin is None and folder and _is_own(folder):
            self.snapshot.modules[name] = Module(self._farm.place(folder), None)
        elif spec.origin and spec.origin.endswith(".py") and _is_own(spec.origin):
            files = _package_files(name, folder) if folder else {name: spec.origin}
            sources = {each: self._read(each, path) for each, path in files.items()}
            for each, source in sources.items():
                package = each if files[each].endswith("__init__.py") else each.rpartition(".")[0]
                self.take(_imports_of_source(source.decode(errors="replace"), package))

    def _read(self, name: str, path: str) -> bytes:
        source = Path(path).read_bytes()
        self._bytes += len(source)
        if self._bytes > MAX_BYTES:
            raise FarmError(
                f"Your own modules, such as {name}, come to more than {MAX_BYTES >> 20} MB. "
                "Install the large ones with pip, here and on the slaves."
            )
        self.snapshot.modules[name] = Module(self._farm.place(path), source)
        return source


def _imports_of_code(code: CodeType) -> Iterator[str]:
    """What follows `from x import` may be a module too."""
    module = ""
    for instruction in (i for each in code_objects(code) for i in dis.get_instructions(each)):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM" and module:
            yield f"{module}.{instruction.argval}"


def _imports_of_source(source: str, package: str) -> Iterator[str]:
    for origin, listed in _IMPORT.findall(source):
        with suppress(ImportError):
            prefix = origin and importlib.util.resolve_name(origin, package) + "."
            for words in map(str.split, re.sub(r"#.*|\(", "", listed).split(",")):
                yield from (prefix + word for word in words[:1])


def _package_files(package: str, folder: str) -> dict[str, str]:
    files = {}
    for entry in os.scandir(folder):
        stem, suffix = os.path.splitext(entry.name)
        if suffix == ".py" and stem.isidentifier():
            files[package if stem == "__init__" else f"{package}.{stem}"] = entry.path
        elif entry.name.isidentifier() and os.path.exists(os.path.join(entry.path, "__init__.py")):
            files |= _package_files(f"{package}.{entry.name}", entry.path)
    return files


class SnapshotImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    importing: ClassVar[list[str]] = []  # The modules whose top-level code is running.

    def __init__(self, farm: Farm, snapshot: Snapshot) -> None:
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
