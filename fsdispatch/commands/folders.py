"""The folders and files that may hold a task's inputs, as opposed to tools' own."""

import os
import re
from collections.abc import Collection

from fsdispatch.commands.environment import is_system_path

_TOOL_MARKS = frozenset(["pyvenv.cfg", "conda-meta", "farm.json"])
_RESULT = re.compile(r"(.+)\.(?:out|err|stdout|stderr|(?:fsdispatch\.)?result\.json)")


def is_skipped_folder(path: str) -> bool:
    name = os.path.basename(path)
    is_hidden = name.startswith(".") or name == "node_modules"
    return is_hidden or name.endswith(".results") or is_system_path(path)


def belongs_to_a_tool(names: Collection[str]) -> bool:
    """Say whether a folder with these entries is a Python environment or a farm."""
    return not _TOOL_MARKS.isdisjoint(names)


def is_by_product(path: str) -> bool:
    """Say whether Python made this file, or a master may have put it beside a task."""
    match = _RESULT.fullmatch(path)
    return "__pycache__" in path or (match is not None and os.path.isfile(match[1]))
