"""A worker undoes what a call has done to its process, so that no later call depends on it.

Every call starts from a baseline, which is the state of a new worker plus what imports have
changed since. A module is imported only once, so what it sets must last. Trivial calls pay for
each look, so only a few settings are read between calls, and the others when their setter was used.
"""

import contextvars
import decimal
import gc
import locale
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, NamedTuple

from fsdispatch.slot import call_streams
from fsdispatch.slot.unseeded import NumpyGenerator, PythonGenerator


def before_each_use(name: str, action: Callable[[], object]) -> None:
    """Make a function such as "os.umask" call `action` first, if this system has the function."""
    owner_name, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    if original := getattr(owner, attribute, None):

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        # A pickle finds `os.umask` as `posix.umask`.
        for each in (owner, sys.modules[original.__module__]):
            if getattr(each, attribute, None) is original:
                setattr(each, attribute, wrapper)


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _enter(folder: str) -> None:
    """Change to the folder, or to the home folder if this machine lacks that one."""
    with suppress(OSError):
        os.chdir(folder if os.path.isdir(folder) else os.path.expanduser("~"))


def _set_environment(variables: dict[str, str]) -> None:
    for name, value in _changed_items(os.environ.copy(), variables).items():
        if value is _REMOVED:
            del os.environ[name]
        else:
            os.environ[name] = value
        if name == "TZ" and sys.platform != "win32":
            time.tzset()


def _umask() -> int:
    os.umask(mask := os.umask(0o77))
    return mask


def _set_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        if handler is not None and signal.getsignal(number) is not handler:
            signal.signal(number, handler)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # It also makes Python forget which warnings it has shown.
    warnings.filters += filters  # type: ignore[operator]


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    setters: tuple[str, ...] = ()  # If there are none, `ProcessState.reset` must read the setting.


_REMOVED = object()
_FOLDER = _Setting(_folder, _enter, ("os.chdir", "os.fchdir"))
_SETTINGS = [
    _FOLDER,
    _Setting(lambda: sys.path[:], lambda path: setattr(sys, "path", path[:])),
    _Setting(lambda: sys.argv[:], lambda argv: setattr(sys, "argv", argv[:])),
    _Setting(lambda: (sys.stdin, sys.stdout, sys.stderr), call_streams.put_back),
    _Setting(lambda: warnings.filters[:], _set_filters),
    _Setting(os.environ.copy, _set_environment, ("os.putenv", "os.unsetenv")),
    _Setting(_umask, os.umask, ("os.umask",)),
    _Setting(sys.getrecursionlimit, sys.setrecursionlimit, ("sys.setrecursionlimit",)),
    _Setting(
        sys.get_int_max_str_digits, sys.set_int_max_str_digits, ("sys.set_int_max_str_digits",)
    ),
    _Setting(socket.getdefaulttimeout, socket.setdefaulttimeout, ("socket.setdefaulttimeout",)),
    _Setting(
        gc.isenabled, lambda on: gc.enable() if on else gc.disable(), ("gc.enable", "gc.disable")
    ),
    _Setting(
        partial(locale.setlocale, locale.LC_ALL),
        partial(locale.setlocale, locale.LC_ALL),
        ("locale.setlocale",),
    ),
    _Setting(
        lambda: {number: signal.getsignal(number) for number in signal.valid_signals()},
        _set_handlers,
        ("signal.signal",),
    ),
]
if sys.platform != "win32":  # An alarm that a call leaves set would go off in a later one.
    _SETTINGS.insert(
        0,
        _Setting(
            partial(signal.getitimer, signal.ITIMER_REAL),
            lambda timer: signal.setitimer(signal.ITIMER_REAL, *timer),
            ("signal.alarm", "signal.setitimer"),
        ),
    )


class ProcessState:
    """A process has one at most. Call `reset` between calls, and run each in `new_context()`."""

    def __init__(self, folder: str) -> None:
        self._baseline = {each: each.read() for each in _SETTINGS} | {_FOLDER: folder}
        self._used: set[_Setting] = set()  # These may have changed since the last reset.
        self._folder = ""
        self._expected: tuple[Any, ...] = ()
        self._generators: list[PythonGenerator | NumpyGenerator] = [PythonGenerator()]
        # numpy keeps its error handling and print options in the context, as `decimal` does.
        self._context = contextvars.Context()
        self._decimal_settings: dict[str, Any] = {}
        self.new_context: Callable[[], contextvars.Context] = self._context.copy
        self._lasting_threads: set[int] = set()
        for setting in _SETTINGS:
            for name in setting.setters:
                before_each_use(name, partial(self._used.add, setting))
        importer: Any = sys.modules["_frozen_importlib"]  # Python has no public hook for this.
        importer._load_unlocked = self.lasting()(importer._load_unlocked)

    @property
    def is_lasting(self) -> bool:
        return threading.get_ident() in self._lasting_threads

    def enter_folder(self) -> None:
        """Enter the working folder again, since it may have been missing or been replaced."""
        _enter(self._baseline[_FOLDER])

    def check_folder(self) -> None:
        """Notice if compiled code has changed the folder. It costs a system call."""
        if _folder() != self._folder:
            self._used.add(_FOLDER)

    def reset(self) -> None:
        for generator in self._generators:
            if generator.may_be_seeded():
                generator.renew()
        now = sys.stdin, sys.stdout, sys.stderr, sys.path, sys.argv, warnings.filters
        if self._used or now != self._expected:
            for setting, value in self._baseline.items():
                if (setting in self._used or not setting.setters) and setting.read() != value:
                    setting.write(value)
            self._used.clear()
            self._folder = _folder()
            lists = sys.path[:], sys.argv[:], warnings.filters[:]
            self._expected = sys.stdin, sys.stdout, sys.stderr, *lists

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """Add what the block changes to the baseline. Only a seed is undone at its end."""
        if self.is_lasting:
            yield
            return
        settings = {each: each.read() for each in _SETTINGS}
        variables, decimal_settings = contextvars.copy_context(), _decimal_settings()
        self._lasting_threads.add(threading.get_ident())
        try:
            with self._keeping_generators():
                yield
        finally:
            self._lasting_threads.remove(threading.get_ident())
            for setting, before in settings.items():
                if (after := setting.read()) != before:
                    self._baseline[setting] = _merged(self._baseline[setting], before, after)
                    self._used.add(setting)
            for variable, value in contextvars.copy_context().items():
                is_new = variables.get(variable, _REMOVED) is not value
                if is_new and not isinstance(value, decimal.Context):
                    self._context.run(variable.set, value)
            if changed := _changed_items(decimal_settings, _decimal_settings()):
                self._decimal_settings |= changed
                self.new_context = self._context_with_decimal_settings

    @contextmanager
    def _keeping_generators(self) -> Iterator[None]:
        """Let the rest of a call draw the same way, whether or not it was the one to import."""
        is_call = threading.current_thread() is threading.main_thread()
        seeded = {each: each.get_state() for each in self._generators if each.may_be_seeded()}
        try:
            yield
        finally:
            numpy_random = sys.modules.get("numpy.random")
            if len(self._generators) == 1 and hasattr(numpy_random, "RandomState"):
                self._generators.append(NumpyGenerator(numpy_random))
            for generator in self._generators if is_call else ():
                if generator in seeded:
                    generator.set_state(seeded[generator])
                elif generator.may_be_seeded():
                    generator.renew()

    def _context_with_decimal_settings(self) -> contextvars.Context:
        """A call changes its `decimal.Context` in place, so each needs its own."""
        context = self._context.copy()
        context.run(decimal.setcontext, decimal.Context(**self._decimal_settings))
        return context


def _decimal_settings() -> dict[str, Any]:
    context, names = decimal.getcontext(), ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    return {name: getattr(context, name) for name in names} | {"traps": dict(context.traps)}


def _changed_items(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    removed = dict.fromkeys(before.keys() - after.keys(), _REMOVED)
    return removed | {key: it for key, it in after.items() if before.get(key, _REMOVED) != it}


def _merged(baseline: Any, before: Any, after: Any) -> Any:
    """Apply a change to the baseline, without what the running call had changed before it."""
    if isinstance(baseline, dict):
        items = baseline | _changed_items(before, after)
        return {key: value for key, value in items.items() if value is not _REMOVED}
    if isinstance(baseline, list):
        removed_by_call = [item for item in baseline if item not in before and item not in after]
        return [item for item in after if item in baseline or item not in before] + removed_by_call
    return after
