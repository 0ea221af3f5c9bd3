"""The process behind `--preload`, which imports modules once and then forks for each script.

A forked script must not be able to tell. It gets its own `__main__`, arguments, folder and
random state, and ends as the interpreter would, short of tearing down the preloaded modules.

It runs under the scripts' own Python, which may be 3.8 and may lack fsdispatch. So it imports only
the standard library, and reads and writes the messages of `channel.py` itself.
"""

from __future__ import annotations

import atexit
import builtins
import ctypes
import gc
import importlib
import mmap
import os
import pickle
import sys
import sysconfig
import types
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import BinaryIO

assert sys.platform != "win32"
_flush_c_streams = ctypes.CDLL(None).fflush
_LENGTH_BYTES = 8
_NAMES_BYTES = 1 << 18
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OWN_FOLDER = os.path.dirname(os.path.realpath(__file__))


def serve(modules: list[str], requests: BinaryIO, replies: BinaryIO) -> None:
    sys.path[:] = [os.getcwd(), *(each for each in sys.path if each != _OWN_FOLDER)]
    problem = _preload(modules)
    gc.freeze()  # The collector would otherwise touch, and so copy, every page in each child.
    _reply(replies, problem)
    names = mmap.mmap(-1, _NAMES_BYTES)  # Each script leaves here the submodules that it imported.
    packages = tuple(name.partition(".")[0] + "." for name in modules)
    tried: set[str] = set()
    while length := requests.read(_LENGTH_BYTES):
        path, content, variables = pickle.loads(requests.read(int.from_bytes(length, "little")))
        if pid := os.fork():
            _, status, usage = os.wait4(pid, 0)
            signalled = os.WIFSIGNALED(status)
            exit_code = -os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
            listed, names[0] = names[: names.find(b"\0", 0)].decode().split(), 0
            for name in listed:
                if name not in tried:
                    tried.add(name)
                    _preload([name])  # If this fails, scripts go on importing it by themselves.
                    gc.freeze()
            _reply(replies, (exit_code, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
        else:
            requests.close()
            replies.close()
            pid, preloaded = os.getpid(), set(sys.modules)
            exit_code = _run_script(path, content, variables)
            if not exit_code and pid == os.getpid():  # The script may have forked.
                with suppress(Exception):
                    names.write(" ".join(_new_submodules(packages, preloaded)).encode() + b"\0")
            os._exit(exit_code)


def _new_submodules(packages: tuple[str, ...], preloaded: set[str]) -> list[str]:
    """List only installed ones, since a task's record must show that it read the user's own."""
    new = (
        name for name in list(sys.modules) if name not in preloaded and name.startswith(packages)
    )
    return [it for it in new if str(vars(sys.modules[it]).get("__file__")).startswith(_INSTALLED)]


def _reply(replies: BinaryIO, message: object) -> None:
    reply = pickle.dumps(message)
    replies.write(len(reply).to_bytes(_LENGTH_BYTES, "little") + reply)
    replies.flush()


def _preload(modules: list[str]) -> str:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            return f"--preload {module} failed: {error!r}. Install it for {sys.executable}"
    _flush()
    return ""


def _run_script(path: str, content: bytes, variables: dict[str, str]) -> int:
    os.setpgid(0, 0)
    folder = os.path.dirname(path)
    os.chdir(folder)
    os.environ.update(variables, PWD=folder)
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile).update(tempdir=None)  # It remembers the preloader's TMPDIR.
    sys.argv[:] = [path]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    sys.path_importer_cache.pop(sys.path[0], None)
    _reseed()
    preloaded = set(sys.modules)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(
        __file__=path, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
    )
    exit_code = 0
    try:
        exec(compile(content, path, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            exit_code = (stop.code or 0) & 0xFF
        else:
            print(stop.code, file=sys.stderr)
            exit_code = 1
    except BaseException as error:
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        exit_code = 1
    _shut_down([main, *(sys.modules[name] for name in sys.modules.keys() - preloaded)])
    return exit_code


def _reseed() -> None:
    """Reseed the generators that, unlike the standard `random`, do not do so after a fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def _shut_down(modules: list[types.ModuleType]) -> None:
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    # Dropping the script's objects runs their finalizers, which flushes files left open.
    for module in modules:
        namespace = getattr(module, "__dict__", {})
        for name, value in reversed(list(namespace.items())):
            kept = isinstance(value, (types.ModuleType, type, types.FunctionType))
            if not kept and not name.startswith("__") and isinstance(namespace, dict):
                del value
                namespace[name] = None
    gc.collect()
    io_base = sys.modules["_io"]._IOBase
    for found in gc.get_objects():
        if issubclass(type(found), io_base):
            with suppress(Exception):
                found.flush()
    _flush()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    _flush_c_streams(None)  # Compiled code has buffers of its own.


if __name__ == "__main__":
    names, reader, writer = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    os.set_inheritable(reader, False)
    os.set_inheritable(writer, False)
    os.set_blocking(reader, True)
    with open(reader, "rb") as incoming, open(writer, "wb") as outgoing:
        serve(names.split(","), incoming, outgoing)
