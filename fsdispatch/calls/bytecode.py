"""A function's bytecode can prove that it only looks into a variable, and so cannot change it.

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
_SETS_GLOBAL = ("STORE_GLOBAL", "DELETE_GLOBAL")
_SETS_VARIABLE = (*_SETS_GLOBAL, "STORE_DEREF", "DELETE_DEREF")


class Uses(NamedTuple):
    reaches_any: bool  # It may get at variables that it does not name.
    assigned_globals: set[str]
    # Every use of a variable begins with this many look-ups: x[k], x.get, k in x or len(x).
    lookup_depths: dict[str, int]


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def names_in(code: CodeType) -> set[str]:
    return {name for each in code_objects(code) for name in each.co_names}


@lru_cache(1024)
def uses_in(code: CodeType) -> Uses:
    assigned, depths = set[str](), dict[str, int]()
    for each in code_objects(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for position, step in enumerate(steps):
            if step.opname in _SETS_GLOBAL:
                assigned.add(step.argval)
            if step.opname in _SETS_VARIABLE:
                depths[step.argval] = 0
            elif step.opname.startswith(_LOADS_VARIABLE):
                depth = _is_only_measured(steps, position) or _lookup_depth(steps, position)
                depths[step.argval] = min(depth, depths.get(step.argval, depth))
    return Uses(not _REACH_ANY_VARIABLE.isdisjoint(names_in(code)), assigned, depths)


def _is_only_measured(steps: list[dis.Instruction], position: int) -> bool:
    before, step, after = steps[position - 1], steps[position], steps[position + 1]
    is_len = (before.opname, before.argval) == ("LOAD_GLOBAL", "len") and not step.is_jump_target
    return is_len and after.opname in ("PRECALL", "CALL") and after.arg == 1


def _lookup_depth(steps: list[dis.Instruction], position: int) -> int:
    """Count the look-ups that are applied, one after another, to the value that this step gives."""
    after = steps[position + 1]
    if after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return int(after.argval == "get")
    if not after.opname.startswith(_PUSHES):
        return int(after.opname == "CONTAINS_OP")
    above = 0  # This many values lie above it on the stack.
    for later in range(position + 1, len(steps)):
        step = steps[later]
        is_subscript = step.opname == "BINARY_SUBSCR" or (
            step.opname == "BINARY_OP" and step.argrepr == "[]"
        )
        if (is_subscript and above == 1) or (step.opname == "BINARY_SLICE" and above == 2):
            return 1 + _lookup_depth(steps, later)
        if step.opname in ("COPY", "SWAP") or step.opcode in dis.hasjrel:
            break
        above += dis.stack_effect(step.opcode, step.arg)
        if above < 1:
            break
    return 0
