"""These objects of the standard library work in a local process pool, and need help to travel."""

import sys
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

from fsdispatch.stored_names import stored_as

CACHED_FUNCTION = type(lru_cache(print))


def is_cache_of_script(value: Any) -> bool:
    """Say whether this is a function under `functools.cache` that no import would find."""
    if type(value) is not CACHED_FUNCTION:
        return False
    module, path = sys.modules.get(value.__module__), getattr(value, "__qualname__", "").split(".")
    found = reduce(lambda owner, name: getattr(owner, name, None), path, module)
    return value.__module__ == "__main__" or found is not value


def reduce_cache(cached: Any) -> tuple[Any, ...]:
    return _with_cache, (cached.__wrapped__, cached.cache_parameters())


@stored_as("with_cache")
def _with_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def reduce_proxy(value: Any) -> Any:
    """Give a proxy of a local `Manager` its key, which a pool's processes would have inherited.

    The key of a manager that listens on the network is never written to a farm.
    """
    managers = sys.modules.get("multiprocessing.managers")
    if not (managers and isinstance(value, managers.BaseProxy)):
        return None
    rebuild, (kind, token, serializer, options) = value.__reduce__()
    if isinstance(token.address, str):
        options["authkey"] = bytes(value._authkey)
    return rebuild, (kind, token, serializer, options)
