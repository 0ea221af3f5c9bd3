"""Which inputs name files, so that a task runs again when its file has changed."""

import os
from functools import lru_cache

from fsdispatch.commands.stamps import NO_FILES, files_stamp
from fsdispatch.core.messages import FIELD_SEPARATOR

_SEPARATORS = {b"/", os.fsencode(os.sep)}


class NamedFiles:
    """Finds inputs in folder listings, since on a share each missing name costs a request."""

    def __init__(self) -> None:
        self._names_in = lru_cache(1024)(_list)

    def stamps(self, inputs: list[bytes]) -> list[str]:
        """Return a stamp for each input, or an empty list if no input names a file."""
        joined = FIELD_SEPARATOR.join(inputs)
        has_paths = any(separator in joined for separator in _SEPARATORS)
        if not has_paths and self._names_in(b"").isdisjoint(joined.split(FIELD_SEPARATOR)):
            return []
        stamps = list(map(self._stamp, inputs))
        return stamps if any(stamps) else []

    def _stamp(self, raw: bytes) -> str:
        values = raw.split(FIELD_SEPARATOR)
        if not any(name in self._names_in(folder) for folder, name in map(os.path.split, values)):
            return ""
        stamp = files_stamp(map(os.fsdecode, values))
        return "" if stamp == NO_FILES else stamp


def _list(folder: bytes) -> frozenset[bytes]:
    try:
        return frozenset(os.listdir(folder or b"."))
    except (OSError, ValueError):
        return frozenset()
