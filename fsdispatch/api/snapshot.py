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
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from msgspec import Struct

from fsdispatch.api.steadiness import code_objects
from fsdispatch.core.spec import Place
from fsdispatch.errors import FarmError
from fsdispatch.share.farm import Farm

MAX_BYTES = 64 << 20
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+([\w.]+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_STANDARD = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib"))


class Module(Struct):
    place: Place  # Its file, or its folder if it is a namespace package.
    source: bytes | None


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
        self._considered = {"__main__", "__mp_main__", "fsdispatch", *sys.stdlib_module_names}
        self._scanned: set[CodeType] = set()
        self._bytes = 0

    def look(self, function: object = None) -> bool:
        """True if the snapshot has grown."""
        before = len(self.snapshot.modules)
        functions: list[object]
        if function is None:
            self.take(list(sys.modules))
            main = vars(sys.modules["__main__"]).values()
            functions = [
                v for v in main if isinstance(v, FunctionType | type) and v.__module__ == "__main__"
            ]
        else:
            functions = [getattr(function, "func", function)]
        for each in functions:
            members = vars(each).values() if isinstance(each, type) else [each]
            self.take(name for member in members for name in self._imported_by(member))
        return len(self.snapshot.modules) > before

    def _imported_by(self, function: object) -> Iterator[str]:
        code = getattr(function, "__code__", None)
        if isinstance(code, CodeType) and code not in self._scanned:
            self._scanned.add(code)
            for each in code_objects(code):
                yield from (
                    i.argval for i in dis.get_instructions(each) if i.opname == "IMPORT_NAME"
                )

    def take(self, names: Iterable[str]) -> None:
        for name in names:
            parent = name.rpartition(".")[0]
            if not name or name in self._considered or name in self.snapshot.modules:
                continue
            self._considered.add(name)
            self.take([parent])
            # A real package is taken whole; of a bare folder, only what is used.
            above = self.snapshot.modules.get(parent)
            if not parent or (above and above.source is None):
                with suppress(ImportError, ValueError, AttributeError, OSError):
                    self._take_spec(name, importlib.util.find_spec(name))

    def _take_spec(self, name: str, spec: ModuleSpec | None) -> None:
        if spec is None:
            return
        folder = next(iter(spec.submodule_search_locations or ()), None)
        if spec.origin is None and folder and _is_own(folder):
            self.snapshot.modules[name] = Module(self._farm.place(folder), None)
        elif spec.origin and spec.origin.endswith(".py") and _is_own(spec.origin):
            files = _package_files(name, folder) if folder else {name: spec.origin}
            for source in [self._read(each, path) for each, path in files.items()]:
                words = (w for pair in _IMPORT.findall(source) for w in b"".join(pair).split(b","))
                self.take(word.split()[0].decode() for word in words if word.strip(b". \t"))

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
        if module.source is None or os.path.basename(place) == "__init__.py":
            spec.submodule_search_locations = [
                os.path.dirname(place) if spec.has_location else place
            ]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self._snapshot.modules[module.__name__].source
        if source is not None:
            file, text = str(module.__file__), importlib.util.decode_source(source)
            # Tracebacks must quote the code that ran, whatever the file holds by now.
            linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))

    def get_resource_reader(self, name: str) -> object:
        from importlib.machinery import SourceFileLoader

        path = self._farm.find(self._snapshot.modules[name].place)
        return SourceFileLoader(name, path).get_resource_reader(name)
