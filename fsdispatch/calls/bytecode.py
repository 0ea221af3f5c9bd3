"""Finds the variables that a function's bytecode proves it cannot change.

This spares a worker from looking through a large table after each call that only looks things up.
"""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_REACH_ANY_VARIABLE = frozenset(
    {"globals", "locals", "vars", "eval", "exec", "__globals__", "__closure__", "f_globals"}
)
_PUSHES = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF")
_LOADS_VARIABLE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT")


class Uses(NamedTuple):
    reaches_any: bool  # It may get at variables that it does not name.
    sets_globals: bool
    may_change: frozenset[str]  # Their uses go beyond x[k], x.get, k in x and len(x).


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def names_in(code: CodeType) -> set[str]:
    return {name for each in code_objects(code) for name in each.co_names}


@lru_cache(1024)
def uses_in(code: CodeType) -> Uses:
    sets_globals, may_change = False, set()
    for each in code_objects(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            sets_globals |= step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
            if step.opname.startswith(_LOADS_VARIABLE) and not _is_lookup(steps, position):
                may_change.add(step.argval)
    reaches_any = not _REACH_ANY_VARIABLE.isdisjoint(names_in(code))
    return Uses(reaches_any, sets_globals, frozenset(may_change))


def _is_lookup(steps: list[dis.Instruction], position: int) -> bool:
    """Say whether the value that is loaded at this position is only looked into."""
    before, after = steps[position - 1], steps[position + 1]
    if after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return bool(after.argval == "get")
    if after.opname in ("PRECALL", "CALL"):
        return after.arg == 1 and (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
    if not after.opname.startswith(_PUSHES):
        return after.opname == "CONTAINS_OP"
    above = 0  # This many values lie above it on the stack.
    for step in map(steps.__getitem__, range(position + 1, len(steps))):
        is_subscript = step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == (
            "BINARY_OP",
            "[]",
        )
        if (is_subscript and above == 1) or (step.opname == "BINARY_SLICE" and above == 2):
            return True
        if step.opname in ("COPY", "SWAP") or step.opcode in dis.hasjrel:
            return False
        above += dis.stack_effect(step.opcode, step.arg)
        if above < 1:
            return False
    return False
