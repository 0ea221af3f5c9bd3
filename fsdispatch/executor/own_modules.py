"""The client finds the user's own modules, and stores a bundle of them in the job.

A module is the user's own unless it is part of Python or of an installed package.
"""

import dis
import importlib.util
import os
import pickle
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from itertools import repeat
from operator import is_
from pathlib import Path
from types import CodeType, FunctionType

from msgspec import structs

from fsdispatch.calls.bytecode import code_objects
from fsdispatch.calls.code_bundle import BundledModule, BundleImporter, CodeBundle, WorkerRules
from fsdispatch.calls.encoding import pickle_result
from fsdispatch.calls.errors import one_line
from fsdispatch.calls.log_records import log_levels
from fsdispatch.calls.pickle_refs import Pickler, unpickle
from fsdispatch.core.messages import Control, Submit
from fsdispatch.core.spec import Code, JobSpec
from fsdispatch.errors import FarmError
from fsdispatch.executor.send_queue import SendQueue
from fsdispatch.share.append_file import read_frame
from fsdispatch.share.farm import FarmFolder

MAX_BYTES = 64 << 20
MAX_DATA_BYTES = 16 << 20
MAX_DATA_FILES = 1000
_NO_DATA = (".py", ".pyc", ".so", ".pyd")
_IMPORT = re.compile(
    r"(?:^|[:;])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*|[\w.,* \t]+)", re.MULTILINE
)
_STANDARD = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib"))


class CodeSender:
    """It sends the bundles. The first opens the job, so a client of tuple spaces has no job."""

    def __init__(
        self, farm: FarmFolder, spec: JobSpec, send_queue: SendQueue, *, has_job: bool
    ) -> None:
        self.has_job = has_job
        self._farm = farm
        self._spec = spec
        self._send_queue = send_queue
        self._lock = threading.RLock()
        self._modules_seen = 0
        earlier = unpickle(read_frame(farm, spec.code.at)) if spec.code else None
        self._finder = _Finder(farm, earlier)

    @property
    def revision(self) -> int:
        return self._finder.bundle.revision

    def set_rules(self, initializer: Callable[[], object] | None, max_tasks: int | None) -> None:
        """Say how the job's workers begin and end. It must come before the first call."""
        stored = None
        if initializer:
            try:
                pickled = pickle_result(initializer)
            except Exception as error:
                raise pickle.PicklingError(
                    f"The initializer and its initargs cannot be pickled ({one_line(error)}). "
                    "To share a queue or a lock, make it with multiprocessing.Manager()."
                ) from error
            self._finder.look(initializer)
            stored = self._send_queue.blobs.store(pickled)
        self._finder.bundle.rules = WorkerRules(stored, max_tasks)

    def send_new(self, function: object = None) -> None:
        """See that the job has the modules in use by now, and those that `function` imports."""
        is_reloaded = self._finder.has_new_specs()
        if function is None and self._modules_seen == len(sys.modules) and not is_reloaded:
            return
        if BundleImporter.importing:  # Each worker would start workers of its own, without end.
            raise RuntimeError(
                f"The module {BundleImporter.importing[-1]} submits calls when it is imported, "
                "and slaves must import it. Move that code into a function or the main script."
            )
        with self._lock:
            modules = len(sys.modules)  # Another thread may be importing more.
            grown = self._modules_seen != modules and self._finder.look()
            grown = (function is not None and self._finder.look(function)) or grown
            grown = self._finder.take_reloaded() or grown
            if grown or not self.has_job:
                self._send()
            self._modules_seen = modules

    def send_all_again(self) -> None:
        with self._lock:
            earlier, self._finder = self._finder.bundle, _Finder(self._farm)
            self._finder.bundle.rules = earlier.rules
            self._finder.take(earlier.modules)
            self._finder.look()
            self._finder.bundle.revision = earlier.revision + 1
            self._send()

    def _send(self) -> None:
        bundle, send_queue = self._finder.bundle, self._send_queue
        bundle.log_levels = log_levels()
        code = Code(bundle.digest, send_queue.blobs.store(Pickler.dumps(bundle)))
        if self.has_job:
            send_queue.add(Control("upgrade", code=code))
        else:
            send_queue.add(Submit(structs.replace(self._spec, code=code)))
            self.has_job = True


def snapshot_is_current(farm: FarmFolder, code: Code) -> bool:
    """Say whether this program would take every module of a job's snapshot just as it is there."""
    earlier: CodeBundle = unpickle(read_frame(farm, code.at))
    finder = _Finder(farm)
    finder.take(earlier.modules)
    now = finder.bundle.modules
    return all(
        name in now and (now[name].source, now[name].data) == (module.source, module.data)
        for name, module in earlier.modules.items()
    )


class _Finder:
    """It adds to a bundle as more modules come into use. What it has taken stays as it was."""

    def __init__(self, farm: FarmFolder, earlier: CodeBundle | None = None) -> None:
        self._farm = farm
        own = (os.path.abspath(folder) for folder in sys.path)
        folders = [farm.place(f) for f in own if _is_own(f) and os.path.isdir(f)]
        self.bundle = earlier or CodeBundle({}, folders)
        self._considered = {"__main__", "__mp_main__", "fsdispatch"}
        self._scanned: set[CodeType] = set()
        self._bytes = 0
        # Python makes a new spec whenever it loads a module. These are the last that were seen.
        self._specs: dict[str, object] = {}

    def has_new_specs(self) -> bool:
        specs = self._specs
        return bool(specs) and not all(map(is_, _specs_of(specs), specs.values()))

    def take_reloaded(self) -> bool:
        """Take again the modules that have been loaded again. Return True if any has changed."""
        modules, before, has_changed = self.bundle.modules, self._specs, False
        self._specs = dict(zip(modules, _specs_of(modules), strict=True))
        for name, spec in self._specs.items():
            old = modules[name]
            is_new = before.get(name, spec) is not spec
            if is_new and isinstance(spec, ModuleSpec) and spec.origin and old.source is not None:
                with suppress(OSError):
                    self._bytes -= len(old.source)
                    self._take_files({name: spec.origin})
                    has_changed |= modules[name] != old
        self.bundle.revision += has_changed
        return has_changed

    def look(self, function: object = None) -> bool:
        """Add the modules in use, or those of one function. Return True if any were new."""
        before = len(self.bundle.modules)
        if function is None:
            self.take(list(sys.modules))
        if function is None or self._scan(getattr(function, "func", function)):
            for each in list(vars(sys.modules["__main__"]).values()):
                if issubclass(type(each), FunctionType | type) and each.__module__ == "__main__":
                    for member in list(vars(each).values()) if isinstance(each, type) else [each]:
                        self._scan(getattr(member, "__func__", member))
        return len(self.bundle.modules) > before

    def _scan(self, function: object) -> bool:
        """Take what a function imports when it is called. Return True if its code is new."""
        code = getattr(function, "__code__", None)
        if not isinstance(code, CodeType) or code in self._scanned:
            return False
        self._scanned.add(code)
        self.take(_imports_of_code(code))
        return True

    def take(self, names: Iterable[str]) -> None:
        for name in names:
            if not name or name in self._considered or name in self.bundle.modules:
                continue
            self.take([name.rpartition(".")[0]])
            if name in sys.modules:  # Any other may yet be found, once `sys.path` has changed.
                self._considered.add(name)
            with suppress(ImportError, ValueError, AttributeError, OSError):
                if name not in self.bundle.modules and (spec := self._find(name)):
                    self._take_spec(name, spec)

    def _find(self, name: str) -> ModuleSpec | None:
        """Find a module without importing anything, not even its package."""
        parent = name.rpartition(".")[0]
        above = self.bundle.modules.get(parent)
        if not parent or (above and name in sys.modules):
            return importlib.util.find_spec(name)
        if above and (folder := above.folder_at(above.path.absolute)):
            return FileFinder(folder, (SourceFileLoader, [".py"])).find_spec(name)
        return None

    def _take_spec(self, name: str, spec: ModuleSpec) -> None:
        """Take a module. A package is taken whole, but a namespace package only as it is used."""
        folder = next(iter(spec.submodule_search_locations or ()), None)
        if spec.origin is None and folder and _is_own(folder):
            self.bundle.modules[name] = BundledModule(self._farm.place(folder), None)
        elif spec.origin and spec.origin.endswith(".py") and _is_own(spec.origin):
            self._take_files(_package_files(name, folder) if folder else {name: spec.origin})

    def _take_files(self, files: dict[str, str]) -> None:
        sources = {name: self._read(name, path) for name, path in files.items()}
        for name, source in sources.items():
            package = name if files[name].endswith("__init__.py") else name.rpartition(".")[0]
            self.take(_imports_of_source(source.decode(errors="replace"), package))

    def _read(self, name: str, path: str) -> bytes:
        source = Path(path).read_bytes()
        self._bytes += len(source)
        if self._bytes > MAX_BYTES:
            raise FarmError(
                f"Your own modules, such as {name}, come to more than {MAX_BYTES >> 20} MB. "
                "Install the large ones with pip, here and on the slaves."
            )
        is_top_package = "." not in name and os.path.basename(path) == "__init__.py"
        data = _data_files(os.path.dirname(path)) if is_top_package else {}
        self.bundle.modules[name] = BundledModule(self._farm.place(path), source, data)
        return source


def _imports_of_code(code: CodeType) -> Iterator[str]:
    """Yield the names that code imports. What follows `from x import` may be a module too."""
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


def _data_files(package: str) -> dict[str, bytes]:
    """Return the files of a package that are no modules, or none if there are too many."""
    data, room = dict[str, bytes](), MAX_DATA_BYTES
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = [it for it in subfolders if not it.startswith((".", "__pycache__"))]
        for path in (Path(folder, name) for name in names):
            with suppress(OSError):
                if path.is_file() and path.name[0] != "." and path.suffix not in _NO_DATA:
                    room -= path.stat().st_size
                    if room < 0 or len(data) >= MAX_DATA_FILES:
                        return {}
                    data[path.relative_to(package).as_posix()] = path.read_bytes()
    return data


def _specs_of(names: Iterable[str]) -> Iterator[object]:
    return map(getattr, map(sys.modules.get, names), repeat("__spec__"), repeat(None))


def _is_own(path: str) -> bool:
    installed = "site-packages" in path or "dist-packages" in path
    return not installed and not os.path.join(path, "").startswith(_STANDARD)
