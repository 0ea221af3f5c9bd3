"""A call's key is a digest of its function and arguments, which is the same in every run.

A pickle is not, since it holds line numbers, random ids of classes and sets in any order. Equal
calls with different keys only cost time, so whatever is in doubt gets a key that never recurs.
"""

import io
import pickle
import secrets
from hashlib import sha256
from types import CodeType
from typing import Any

from cloudpickle import cloudpickle

from fsdispatch.calls import generators, memmaps
from fsdispatch.calls.encoding import Reference
from fsdispatch.calls.pickle_refs import PROTOCOL, Pickler
from fsdispatch.calls.promise import Promise
from fsdispatch.calls.standard_objects import reduce_cache

# cloudpickle gives each class of a script an id, and loads all pickles with that id as one class.
_CLASS_IDS = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
_CLASSES = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
_ID_LENGTH = 32
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_flags"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable", "co_qualname"),
)


def key_of(value: object) -> str:
    """Return the value's key. Call this before the value is first pickled for a job."""
    known = set(_CLASS_IDS)
    try:
        key = _digest(value)
        # An earlier run's results must load as instances of this run's classes.
        for kind in set(_CLASS_IDS) - known:
            if _CLASSES.setdefault(lasting_id := _digest(kind), kind) is kind:
                _CLASS_IDS[kind] = lasting_id
    except Exception:  # If the value cannot be sent either, its future will say why.
        return secrets.token_hex(_ID_LENGTH // 2)
    return key


def _digest(value: object) -> str:
    file = _Digest()
    _KeyPickler(file, PROTOCOL).dump(value)
    return file.digest.hexdigest()[:_ID_LENGTH]


class _Digest(io.RawIOBase):
    def __init__(self) -> None:
        self.digest = sha256()

    def write(self, data: Any) -> int:
        self.digest.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        return 0


class _KeyPickler(Pickler):
    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            return 0 if len(value) == _ID_LENGTH and value in _CLASSES else None
        if kind in (set, frozenset):
            return [kind.__name__, *sorted(map(_digest, value))]
        if kind is CodeType:
            return [getattr(value, name) for name in _CODE_FIELDS]
        if kind in (Promise, Reference) and value._key:
            return [value._key]
        return None

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "__array_interface__"):
            whole = memmaps.backing_map(value)
            if whole is not None and whole.mode in ("r+", "w+"):
                raise pickle.PicklingError("What a call writes to a file is no part of its result.")
        if generators.is_generator(value) and (name := generators.name_of(value)):
            return generators.named, name
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and reduced[2:]:
            reduced[2][0].pop("__firstlineno__", None)  # These are copies of its attributes.
        return reduced

    def _reduce_cache(self, cached: Any) -> tuple[Any, ...]:
        return reduce_cache(cached)
