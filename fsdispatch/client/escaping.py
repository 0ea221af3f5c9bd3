"""Making names and output from tasks safe to show on a terminal."""

import re

# These are terminal escapes and other controls, marks that reorder text, and undecodable bytes.
_ACTIVE = "\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_ACTIVE_IN_BLOCK = re.compile(f"[{_ACTIVE}]")
_ACTIVE_IN_LINE = re.compile(f"[\t\n{_ACTIVE}]")
_COLOUR = re.compile("\x1b\\[[0-9;]*[mK]")


def escape_controls(text: str, limit: int = 400) -> str:
    """Return the text as one line, of limited length, that can do nothing to a terminal."""
    shortened = text if len(text) <= limit else text[: limit - 3] + "..."
    return _ACTIVE_IN_LINE.sub(_spelled, _COLOUR.sub("", shortened))


def escape_controls_in_lines(text: str) -> str:
    plain = _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _ACTIVE_IN_BLOCK.sub(_spelled, plain)


def _spelled(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else ascii(match[0])[1:-1]
