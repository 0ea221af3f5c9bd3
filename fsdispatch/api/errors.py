"""What a call can raise besides its own exceptions, and how those travel."""

import pickle
import traceback
from contextlib import suppress
from typing import Any

import cloudpickle


class TaskError(Exception):
    """A call failed without raising: its process died, it timed out, or it could not start."""


class BrokenPromise(TaskError):
    """No task can deliver the promise any more."""


class TransactionError(Exception):
    """A transaction was rolled back, because its client was out of touch for a whole lease."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call raised."""


def pack_exception(error: BaseException, text: str) -> bytes:
    """The exception itself if it survives the trip, else what can be saved of it."""
    for candidate in (error, _Bare(error, vars(error)), _Bare(error, {})):
        with suppress(Exception):
            pickled = cloudpickle.dumps(candidate)
            if str(pickle.loads(pickled)) == str(error) or candidate is not error:
                return pickle.dumps((pickled, text))
    return pickle.dumps((pickle.dumps(TaskError(one_line(error))), text))


def unpack_exception(packed: bytes, where: str) -> BaseException:
    pickled, text = pickle.loads(packed)
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception as problem:
        error = TaskError(f"{text.strip().splitlines()[-1]} (which cannot be loaded: {problem!r})")
    error.__cause__ = RemoteTraceback(f"in {where}:\n{text.rstrip()}")
    return error


def one_line(error: BaseException) -> str:
    return traceback.format_exception_only(type(error), error)[0].strip().partition("\n")[0]


class _Bare:
    """Rebuilds an exception without calling an `__init__` that wants other arguments."""

    def __init__(self, error: BaseException, attributes: dict[str, Any]) -> None:
        self._parts = type(error), error.args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
