"""Fills in a step's command, which is a template in which a name can stand for several paths."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise

from fsdispatch.commands.placeholders import BRACES, LIKE_A_NAME, Field, positions_of, readings
from fsdispatch.commands.shell import Invocation, direct_words
from fsdispatch.commands.template import Template

_REDIRECTED = re.compile(r"([^<>]+?)(?: +< *\{([\w-]+)\})? +> *\{([\w-]+)\}")


def names_used(command: str, counts: Mapping[str, int]) -> list[str]:
    """Check a command, given how many paths each name stands for, and return the names in it."""
    names = _StepNames(counts)
    used = Template(command, names).positions_used
    return [name for name, span in zip(counts, names.spans, strict=True) if span.start in used]


def filled(command: str, paths: Mapping[str, Sequence[str]]) -> Invocation:
    return _template(command, _counts(paths)).fill([*chain(*paths.values())], 0)


def filled_line(command: str, paths: Mapping[str, Sequence[str]]) -> str:
    return _template(command, _counts(paths)).preview([*chain(*paths.values())], 0)


@lru_cache(16)
def redirections(command: str) -> tuple[str, str, str]:
    """Split `program < {a} > {b}`, where `< {a}` may be missing. Any other line has no names."""
    match = _REDIRECTED.fullmatch(command)
    if match and direct_words(BRACES.sub("x", match[1])) and not match[1].startswith("{"):
        return match[1], match[2] or "", match[3]
    return command, "", ""


def _counts(paths: Mapping[str, Sequence[str]]) -> tuple[tuple[str, int], ...]:
    return tuple((name, len(each)) for name, each in paths.items())


@lru_cache(16)
def _template(command: str, counts: tuple[tuple[str, int], ...]) -> Template:
    return Template(command, _StepNames(dict(counts)))


class _StepNames:
    """The `Vocabulary` of a step: the names of its inputs and outputs."""

    subject = "the command"
    appends_values = False
    has_arrays = True

    def __init__(self, counts: Mapping[str, int]) -> None:
        self._names = list(counts)
        self.spans = [range(*ends) for ends in pairwise(accumulate(counts.values(), initial=0))]

    def fields(self, inside: str) -> list[Field] | None:
        for name, modifier in readings(inside):
            if len(matches := positions_of(name, self._names)) == 1:
                return [Field(position, modifier) for position in self.spans[matches[0]]]
        return [] if LIKE_A_NAME.fullmatch(inside) else None

    def why_unknown(self, braces: str) -> str:
        names = ", ".join(f"{{{name}}}" for name in self._names)
        return "the step has no such input or output, and no such value." + (
            names and f" Use one of {names}."
        )

    def why_several(self, count: int) -> str:
        return "it stands for several files. Pass them as arguments, or use `each`."
