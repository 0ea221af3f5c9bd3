"""The generators behind the functions of `random` and `numpy.random` are never copied.

`from random import gauss` gives a method of the module's own generator. A copy of that would give
every call the same numbers, so it is pickled by name and stands for the loader's own generator.
"""

import sys
from importlib import import_module

from fsdispatch.stored_names import stored_as

_OWNERS = {"Random": ("random", "_inst"), "RandomState": ("numpy.random.mtrand", "_rand")}
_NAMES = {*_OWNERS, "Generator"}

COPIED = (
    "Every call of %r gets a copy of the same random generator, and so draws the same numbers. "
    "For different ones, make the generator inside the call, or pass each call its own."
)


def is_generator(value: object) -> bool:
    kind = type(value)
    return kind.__name__ in _NAMES and kind.__module__.partition(".")[0] in ("random", "numpy")


def name_of(value: object) -> tuple[str, str] | None:
    """Return the arguments for `named`, if the value is a module's own generator."""
    name = _OWNERS.get(type(value).__name__)
    return name if name and getattr(sys.modules.get(name[0]), name[1], None) is value else None


@stored_as("random_generator")
def named(module: str, attribute: str) -> object:
    return getattr(import_module(module), attribute)
