"""A farm's tuple spaces as text. Nothing is unpickled to show them."""

from fsdispatch.client.reader import FarmReader
from fsdispatch.core.messages import Fields
from fsdispatch.core.spaces import LITERAL
from fsdispatch.errors import FarmError
from fsdispatch.views.text import escape_controls, plural, print_line, say, size


def print_tuples(reader: FarmReader, space: str | None) -> None:
    spaces = reader.state().spaces
    if space is None:
        for name, each in sorted(spaces.named.items()):
            taken = sum(s == name for t in spaces.transactions.values() for s, _ in t.taken)
            notes = [plural(len(each.tuples), "tuple")]
            notes += [f"{taken:,} taken but not committed"] if taken else []
            notes += [f"{len(each.seekers):,} waiting for a match"] if each.seekers else []
            print_line(f"{escape_controls(name)}: {', '.join(notes)}")
        if not spaces.named:
            say("This farm has no tuple spaces.")
    elif space in spaces.named:
        for fields in spaces.named[space].tuples.values():
            print_line(_describe(fields))
    else:
        raise FarmError(f"This farm has no tuple space {space}. `fsdispatch tuples` lists them.")


def _describe(fields: Fields) -> str:
    texts = (
        text[1:] if text.startswith(LITERAL) else f"<{kind}, {size(len(text) * 3 // 4)}>"
        for kind, text in fields
    )
    return f"({', '.join(map(escape_controls, texts))}{',' * (len(fields) == 1)})"
