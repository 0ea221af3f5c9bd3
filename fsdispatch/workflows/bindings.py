"""What the names in a workflow file stand for, and how a step's inputs make up its pieces."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import structs

from fsdispatch.errors import FarmError
from fsdispatch.steps.names import names_in
from fsdispatch.steps.tasks import UNNAMED, Source, is_unnamed
from fsdispatch.workflows.document import choices

Axes = tuple[str, ...]


class Binding(NamedTuple):
    source: Source
    kind: Literal["file", "folder", "table", "row"]  # This is what each of its pieces is.
    file: str = ""  # A step's output has this name, with its placeholders.
    names: Mapping[str, Axes] = {}  # Its pieces have these values, each fixed by some axes.
    outer: Axes = ()  # The file that uses it is included once for each value of these axes.

    @property
    def is_several(self) -> bool:
        return self.kind != "table" and len(self.source.axes) > len(self.outer)

    def within(self, outer: Axes) -> "Binding":
        """Return it as a file sees it that is included for each value of `outer`.

        Unnamed axes are numbered from the outside in, so that those of equal depth pair.
        """
        own, number = tuple(a for a in self.outer if a in outer), sum(map(is_unnamed, outer))
        axes = []
        for axis in self.source.axes:
            if is_unnamed(axis) and axis not in own:
                axis = f"{UNNAMED}{(number := number + 1)}"
            axes.append(axis)
        return self._replace(source=structs.replace(self.source, axes=tuple(axes)), outer=own)

    def entries(self, pattern: str) -> "Binding":
        """Return the entries of its folders that match a pattern."""
        names = names_in(pattern)
        if taken := [name for name in names if name in self.names]:
            raise FarmError(f"its pieces have a {{{taken[0]}}} already. Choose another name.")
        axes = self.source.axes + (names or (UNNAMED,))
        source = structs.replace(self.source, axes=axes, split=pattern)
        return Binding(source, "file", "", {**self.names, **{n: (n,) for n in names}}, self.outer)

    def pieces(self, name: str) -> "Binding":
        """Return what `each` takes from it."""
        if self.kind == "table":
            return self._replace(kind="row")
        if self.is_several:
            return self
        if self.kind == "folder":
            return self.entries("*")
        raise FarmError(
            f"each names {name}, which is one {self.kind}. "
            'Add a step that splits it into a folder, with an output like "pieces/".'
        )

    def whole(self) -> "Binding":
        """Return what a step takes from it without `each`. Of a table, that is the file."""
        is_table = self.kind == "table"
        return Binding(Source(self.source.step, self.source.name), "file") if is_table else self


Bindings = dict[str, Binding]


def axes_of(inputs: Bindings, each: list[str], by: list[str], *, checks: bool) -> Axes:
    """Return the axes of a step's pieces. Without `checks`, an input may still be missing."""
    axes = [axis for binding in inputs.values() for axis in binding.outer]
    known: set[str] = set()
    for key in each:
        binding = inputs[key]
        own = {*binding.source.axes, *binding.names}
        shared = own & known & {*axes, *binding.source.axes}
        if checks and known and not shared:
            raise FarmError(
                f"{each[0]} and {key} have no name in common, so their pieces cannot be paired. "
                'Give both the same one, as in "reads/{sample}.fq".'
            )
        known |= own
        axes += binding.source.axes
    joined = [n for k, b in inputs.items() if b.is_several and k not in each for n in b.names]
    for name in by if checks else ():
        if name not in joined:
            remedy = choices(name, joined) if joined else "Name the pieces, as in {sample}.fq."
            raise FarmError(f"by names {name!r}, which no input that it joins has. {remedy}")
    return tuple(dict.fromkeys(axes + by))


def matched(binding: Binding, axes: Axes, by: list[str], *, is_one: bool) -> Source:
    """Return an input's source, with the axes on which its pieces must agree with a task."""
    own = {*binding.source.axes, *binding.names}
    wanted = axes if is_one else (*binding.outer, *by)
    return structs.replace(binding.source, matched=tuple(a for a in wanted if a in own))
