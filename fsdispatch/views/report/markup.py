"""Writing HTML and SVG. Whatever comes from users or tasks must pass through `text` or `block`."""

import re
from html import escape
from importlib.resources import files

from fsdispatch.views.text import escape_controls, escape_controls_in_lines

JOB_COLOURS = 5
_NOT_XML = re.compile("[\ufffe\uffff]")


def text(raw: str, limit: int = 400) -> str:
    return escape(_NOT_XML.sub("\ufffd", escape_controls(raw, limit)))


def block(raw: str) -> str:
    return escape(escape_controls_in_lines(raw))


def tag(name: str, classes: str = "", *content: str, **attributes: object) -> str:
    """Wrap markup in an element. Underscores in the attributes' names become hyphens."""
    written = "".join(
        f' {key.replace("_", "-")}="{_value(value)}"'
        for key, value in {"class": classes, **attributes}.items()
        if value != ""
    )
    return f"<{name}{written}>{''.join(content)}</{name}>"


def percent(share: float) -> str:
    return f"{round(share * 100, 2):g}%"


def job_colour(number: int) -> str:
    return f"j{(number - 1) % JOB_COLOURS}"


def meter(*parts: tuple[str, float]) -> str:
    """Draw a bar of coloured shares. However small, a share that is not zero can be seen."""
    left, bars = 0.0, []
    for kind, share in parts:
        if share:
            width = max(share, 0.006)
            x = percent(min(left, 1 - width))
            bars.append(tag("rect", kind, x=x, width=percent(width), height="100%"))
            left += width
    return tag("svg", "meter", *bars, aria_hidden="true")


def table(heads: dict[str, str], rows: list[list[str]]) -> str:
    """Make a table, for which `heads` gives each column's title and class."""
    head = tag("tr", "", *(tag("th", kind, title) for title, kind in heads.items()))
    body = (
        tag("tr", "", *(tag("td", *cell) for cell in zip(heads.values(), row, strict=True)))
        for row in rows
    )
    return tag("table", "", head, *body)


def legend(entries: dict[str, str]) -> str:
    """Make a legend, with a swatch of each class beside its markup."""
    keys = (tag("span", "", tag("i", kind), words) for kind, words in entries.items())
    return tag("p", "legend", *keys)


def note(words: str) -> str:
    return tag("p", "note", text(words))


def styles(*names: str) -> str:
    folder = files("fsdispatch.views.report")
    return "".join((folder / f"{name}.css").read_text("utf-8") for name in names)


def _value(value: object) -> str:
    return f"{round(value, 1):g}" if isinstance(value, float) else escape(str(value))
