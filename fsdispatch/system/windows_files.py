"""Opening files, and failing, as the protocol expects of POSIX."""

import _winapi
import ctypes
import errno
import msvcrt
import os
import sys
from collections.abc import Callable
from ctypes import wintypes
from functools import wraps
from typing import ParamSpec, TypeVar

assert sys.platform == "win32"

P = ParamSpec("P")
T = TypeVar("T")

_SHARE_ALL = 7  # Reading, writing, and deleting or renaming.
_NORMAL = 0x80
_DISPOSITIONS = {
    os.O_CREAT | os.O_EXCL: 1,
    os.O_CREAT | os.O_TRUNC: 2,
    0: 3,
    os.O_CREAT: 4,
    os.O_TRUNC: 5,
}
# Python reports these as ENOENT, EACCES or EINVAL, which would pass for lasting faults of a file.
_ERRNOS = {
    **dict.fromkeys([32, 33, 303], errno.EBUSY),  # Open elsewhere, locked, or about to be deleted.
    **dict.fromkeys([51, 53, 54, 55, 58, 59, 64, 67, 70, 71], errno.EHOSTDOWN),
    **dict.fromkeys([1222, 1225, 1231, 1232, 1236], errno.EHOSTDOWN),
    121: errno.ETIMEDOUT,
    39: errno.ENOSPC,
    1295: errno.EDQUOT,
}

_create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
_create_file.restype = ctypes.c_ssize_t


def open_file(path: str, flags: int, mode: int = 0o666) -> int:
    """Open a file as `os.open` does, but let others rename and delete it meanwhile."""
    access = _winapi.GENERIC_READ
    if flags & (os.O_WRONLY | os.O_RDWR):
        access |= _winapi.GENERIC_WRITE
    disposition = _DISPOSITIONS[flags & (os.O_CREAT | os.O_EXCL | os.O_TRUNC)]
    handle = _create_file(
        path, wintypes.DWORD(access), _SHARE_ALL, None, disposition, _NORMAL, None
    )
    if handle == -1:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code).rstrip("."), path, code)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def with_posix_errors(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def translating(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except OSError as error:
            # Reads and writes go through the C library, which calls any network error EINVAL.
            is_vague = error.winerror is None and error.errno == errno.EINVAL
            number = errno.EHOSTDOWN if is_vague else _ERRNOS.get(error.winerror)
            if number is None:
                raise
            raise OSError(number, error.strerror, error.filename) from error

    return translating
