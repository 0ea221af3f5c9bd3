"""A step's command: a template in which a name can stand for several values."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from fsdispatch.actions.template import Template
from fsdispatch.errors import FarmError

_OWN_WORDS = {
    "--command": "the command",
    "the table has no such column": "the step has no such input or output",
    " Use one of .": "",
}


class Command(Template):
    def __init__(self, text: str, values: Mapping[str, Sequence[str]]) -> None:
        self.values = [value for each in values.values() for value in each]
        ends = accumulate(map(len, values.values()), initial=0)
        self._positions = [range(*span) for span in pairwise(ends)]
        try:
            super().__init__(text, [*values, ""])  # With no column, a misspelt name would be text.
        except FarmError as error:
            message = str(error)
            if "but each input has" in message:
                message = message.partition("but each input has")[0] + (
                    "but it stands for several files. Pass them as arguments, or use `each`."
                )
            for general, own in _OWN_WORDS.items():
                message = message.replace(general, own)
            raise FarmError(message) from None
        used = {field.position for field in self._fields}
        spans = zip(values, self._positions, strict=True)
        self.names_used = [name for name, span in spans if span[0] in used]

    def _fields_named(self, inside: str) -> list[Any] | None:
        if not inside.lstrip()[:1].isidentifier():
            return None  # As in `find -exec rm {} +`. A step's values have names only.
        fields = super()._fields_named(inside)
        return fields and [
            field._replace(position=position)
            for field in fields
            for position in self._positions[field.position]
        ]

    def _append_values(self, text: str) -> None:
        """A command gets only what it names."""
