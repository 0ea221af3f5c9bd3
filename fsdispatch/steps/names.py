"""The names in braces that patterns take from file names, and that outputs put into theirs."""

import re
from collections.abc import Iterable, Mapping

from fsdispatch.commands.placeholders import MODIFIERS
from fsdispatch.errors import FarmError

NAME = re.compile(r"\{([^\W\d]\w*)\}")
PLACEHOLDER = re.compile(r"\{([^{}/]+)(/\.?|)\}")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_PART_OF_PATTERN = re.compile(rf"{NAME.pattern}|\*\*/?|\[!?.[^]]*\]|.", re.DOTALL)


def names_in(pattern: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(NAME.findall(pattern)))


def matches(pattern: str, paths: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the paths that fit the pattern, each with the values of its names."""
    parts, seen = [], set()
    for part in _PART_OF_PATTERN.finditer(pattern):
        if name := part[1]:
            parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+)")
            seen.add(name)
        elif part[0].startswith("[") and len(part[0]) > 1:
            inside = re.escape(part[0][1:-1]).replace(r"\-", "-")
            parts.append(f"[{re.sub('^!(?=.)', '^', inside)}]")
        else:
            parts.append(_WILDCARDS.get(part[0]) or re.escape(part[0]))
    try:
        fits = re.compile("".join(parts), re.DOTALL).fullmatch
    except re.error as error:
        raise FarmError(f"{pattern} is no pattern ({error.msg}). Correct it") from None
    found = {path: match.groupdict() for path in paths if (match := fits(path))}
    first: dict[tuple[str, ...], str] = {}
    for path, values in found.items():
        if values and (other := first.setdefault(tuple(values.values()), path)) != path:
            raise FarmError(
                f"{other} and {path} both have {spelled(values)}. "
                "Put a name in braces where they differ"
            )
    return found


def spelled(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


def is_plain(name: str) -> bool:
    """Say whether a value can be the name of a file in a folder."""
    return (
        name not in ("", ".", "..") and "/" not in name and len(name.encode(errors="replace")) < 256
    )


def file_names(outputs: dict[str, str], values: Mapping[str, list[str]]) -> dict[str, str]:
    """Fill in the names of a step's outputs."""
    filled: dict[str, str] = {}
    for output, template in outputs.items():
        name = template.removesuffix("/")
        file = PLACEHOLDER.sub(lambda found: MODIFIERS[found[2]](values[found[1]][0]), name)
        if not is_plain(file) or file.startswith(".") or file in filled.values():
            raise FarmError(
                f"output {output} would be called {file!r}, which is taken or is no plain name. "
                f"Change {template}, or the value in it"
            )
        filled[output] = file + template[len(name) :]
    return filled
