"""The folders in which tasks save their state for a later attempt.

A task makes its folder itself, so one that saves nothing costs the share nothing. A task that
starts over, after a success or a change of its input, gets a new name and finds no old state.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from fsdispatch.core.messages import Work
from fsdispatch.share.farm import FarmFolder

CHECKPOINT_VARIABLE = "FSDISPATCH_CHECKPOINT"
_NAME = re.compile(r"\d+-\d+\.checkpoint")


def checkpoint_folder(farm_root: str, token: str, task: int, restarts: int) -> str:
    return f"{farm_root}{os.sep}jobs{os.sep}{token}{os.sep}{task + 1}-{restarts}.checkpoint"


def refresh(farm: FarmFolder, work: Work) -> None:
    """Make this machine see what earlier attempts have saved, which NFS may remember as missing."""
    if farm.disk.local or not work.earlier:
        return
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if work.token in farm.list("jobs"):
            names = set(farm.list(f"jobs/{work.token}"))
            for task in work.earlier:
                folder = checkpoint_folder(farm.root, work.token, task, work.restarts.get(task, 0))
                if os.path.basename(folder) in names:
                    farm.disk.list(folder)


def stored_files(farm: FarmFolder, token: str) -> Iterator[str]:
    """Yield all that a job's tasks have saved, with a folder's files before the folder."""
    parent = farm.path(f"jobs/{token}")
    with suppress(FileNotFoundError, NotADirectoryError):
        for top in (os.path.join(parent, n) for n in farm.disk.list(parent) if _NAME.fullmatch(n)):
            for folder, _, files in () if os.path.islink(top) else os.walk(top, topdown=False):
                yield from (os.path.join(folder, name) for name in files)
                yield folder
