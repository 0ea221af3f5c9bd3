"""A farm's tuple spaces as text. Nothing is unpickled to show them."""

from collections.abc import Iterator

from fsdispatch.core.messages import Fields
from fsdispatch.core.spaces import LITERAL, Spaces
from fsdispatch.errors import FarmError
from fsdispatch.views.text import escape_controls, plural, size


def tuple_lines(spaces: Spaces, space: str | None) -> Iterator[str]:
    if space is None:
        for name, each in sorted(spaces.named.items()):
            taken = sum(s == name for t in spaces.transactions.values() for s, _ in t.taken)
            notes = [plural(len(each.tuples), "tuple")]
            notes += [f"{taken:,} taken but not committed"] if taken else []
            notes += [f"{len(each.seekers):,} waiting for a match"] if each.seekers else []
            yield f"{escape_controls(name)}: {', '.join(notes)}"
    elif space in spaces.named:
        yield from map(_describe, spaces.named[space].tuples.values())
    else:
        raise FarmError(f"This farm has no tuple space {space}. `fsdispatch tuples` lists them.")


def _describe(fields: Fields) -> str:
    texts = (
        text[1:] if text.startswith(LITERAL) else f"<{kind}, {size(len(text) * 3 // 4)}>"
        for kind, text in fields
    )
    return f"({', '.join(map(escape_controls, texts))}{',' * (len(fields) == 1)})"
