"""The logs of slaves that have no terminal."""

import os
import re
from typing import BinaryIO

from fsdispatch.share.farm import FarmFolder
from fsdispatch.system import files

LOGS = "logs"


def prepare_logs(farm: FarmFolder) -> None:
    """Make the logs' folder. Without it a scheduler fails the job, with nowhere to say why."""
    farm.ensure_folder(LOGS)


def create_log(farm: FarmFolder, host: str, token: str) -> tuple[str, BinaryIO]:
    prepare_logs(farm)
    path = farm.path(f"{LOGS}/{re.sub(r'[^A-Za-z0-9.-]', '_', host)}-{token}.log")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | files.OPEN_FLAGS
    return path, open(os.open(path, flags, farm.file_mode), "ab")


def read_log(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()
