"""Python calls fail with these errors, or with their own exception, which is sent whole."""

import io
import pickle
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from fsdispatch.calls.pickle_refs import Pickler, pickle_context, unpickle
from fsdispatch.stored_names import stored_as

TRIAL_SECONDS = 5.0


class TaskError(Exception):
    """A call failed without raising: its process died, it timed out, or it could not start."""


class BrokenPromise(TaskError):
    """Every task that could deliver an `OpenPromise` has ended without doing so."""


class TransactionError(Exception):
    """A transaction was rolled back, because its client was out of touch for a whole lease.

    The tuples that it took are back in their space, so the transaction can be tried again.
    """


class RemoteTraceback(Exception):
    """This is the `__cause__` of an exception that a call raised."""


def pack_exception(error: BaseException, text: str) -> bytes:
    """Pickle an exception whole if it loads again unchanged, or else as much as will load."""
    with suppress(Exception):
        pickled = Pickler.dumps(error)
        copy = _try_loading(pickled)
        if (type(copy), str(copy), repr(copy)) == (type(error), str(error), repr(error)):
            return pickle.dumps((pickled, text))
    with suppress(Exception):
        return pickle.dumps((_pickle_by_parts(error), text))
    return pickle.dumps((Pickler.dumps(TaskError(one_line(error))), text))


def unpack_exception(packed: bytes, where: str) -> BaseException:
    pickled, text = pickle.loads(packed)
    try:
        error: BaseException = unpickle(pickled)
        if not isinstance(error, BaseException):
            raise TypeError(f"It became a {type(error).__name__}.")
    except BaseException as problem:
        error = TaskError(f"{text.strip().splitlines()[-1]} (which cannot be loaded: {problem!r})")
    # An exception may be frozen, as a dataclass can be.
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"in {where}:\n{text.rstrip()}"))
    return error


def add_note(error: BaseException, note: str) -> None:
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and note not in notes:
        notes.append(note)


def one_line(error: BaseException) -> str:
    lines = traceback.format_exception_only(type(error), error)
    # A SyntaxError starts with indented lines that quote the source.
    return next((line for line in lines if line[0] != " "), lines[0]).strip().partition("\n")[0]


def _try_loading(pickled: bytes) -> Any:
    """Load a pickle, and raise an ordinary exception if that exits or never ends."""
    loaded: Future[Any] = Future()
    context = dict(vars(pickle_context))

    def load() -> None:
        vars(pickle_context).update(context)
        try:
            loaded.set_result(pickle.loads(pickled))
        except BaseException as error:
            loaded.set_exception(pickle.UnpicklingError(one_line(error)))

    threading.Thread(target=load, daemon=True).start()
    return loaded.result(TRIAL_SECONDS)


class _PartsPickler(Pickler):
    """It rebuilds exceptions without their own constructors, which may want other arguments."""

    within: tuple[int, ...]  # These are the ids of the exceptions that contain the value.

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        if id(value) in self.within:
            return str, (repr(value),)
        base: Any = next(kind for kind in type(value).__mro__ if kind.__module__ == "builtins")
        _, args, *state = base.__reduce__(value)
        part = partial(_pickle_part, within=(*self.within, id(value)))
        attributes = {name: part(each) for name, each in dict(*state).items()}
        return _rebuild, (type(value), base, list(map(part, args)), attributes)


def _pickle_by_parts(value: object, within: tuple[int, ...] = ()) -> bytes:
    file = io.BytesIO()
    pickler = _PartsPickler(file)
    pickler.within = within
    pickler.dump(value)
    _try_loading(file.getvalue())
    return file.getvalue()


def _pickle_part(value: object, within: tuple[int, ...]) -> bytes:
    try:
        return _pickle_by_parts(value, within)
    except Exception:
        return pickle.dumps(repr(value))


@stored_as("rebuild_exception")
def _rebuild(kind: type, base: Any, parts: list[bytes], attributes: dict[str, bytes]) -> Any:
    args = list(map(unpickle, parts))
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    for name, pickled in attributes.items():
        BaseException.__setattr__(error, name, unpickle(pickled))
    return error
